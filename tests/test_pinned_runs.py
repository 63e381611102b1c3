"""A seeded program gives the same weights and logs from one commit to the next.

A commit that is meant to change random draws pins them again: python -m tests.test_pinned_runs
"""

import contextlib
import functools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import Augmented, Regression, flat, hook, loader, make, mlp, newest, rows
from tests.trainers.test_gan import gan, pairs
from tests.trainers.test_operator import fields, operator

STEADY = {"warmup": False}
PINNED = Path(__file__).parent / "fixtures/pinned-runs.json"
EVERY_RUN = {"seed": 3, "log_every": "2 steps", "run_dir": "run"}


class Dropout(nn.Module):
    """Torch's own draws other numbers on other processors."""

    def forward(self, x):
        return x * (torch.rand_like(x) > 0.3) if self.training else x


def noisy_model():
    first, _, last = mlp()
    return nn.Sequential(first, nn.BatchNorm1d(8).double(), Dropout(), nn.Tanh(), last)


def noisy(cls=Regression, train=None, callbacks=(), **config):
    train = DataLoader(Augmented(22), 4, shuffle=True) if train is None else train
    valid = DataLoader(Augmented(10), 3)
    # The gradient of a bias before BatchNorm is rounding noise, which differs between processors.
    # With its usual eps, Adam would blow that up.
    config = EVERY_RUN | {"optimizer": {"lr": 0.02, "eps": 1e-3}} | config
    return make(cls, noisy_model(), train, valid, callbacks, **config)


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Hooked(Regression):
    """Every hook draws, and leaves its mark on the weights or the logs."""

    def shake(self, name):
        self.state.extra[name] = self.state.extra.get(name, 0) + 1
        self.model[0].bias.data.add_(0.01 * noise())
        self.log(name, noise() + self.state.extra[name])

    def on_fit_start(self):
        self.model[0].weight.requires_grad_(False)
        self.shake("fits")

    def on_epoch_start(self):
        self.model[0].weight.requires_grad_(self.state.epoch > 0)
        self.shake("epochs")

    def before_update(self):
        self.model[-1].weight.grad.add_(0.1 * noise())
        self.log("updates", noise())

    def on_step_end(self):
        self.shake("steps")

    def on_valid_start(self):
        self.drawn = noise()

    def valid_step(self, batch):
        return {"loss": self.train_step(batch), "noise": noise()}

    def on_valid_end(self, metrics):
        metrics["drawn"] = self.drawn + noise()

    def on_epoch_end(self):
        self.shake("ends")

    def on_fit_end(self):
        self.shake("finishes")


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(4, dtype=torch.float64) + noise()
            yield x, x.sum(0, keepdim=True).sin()


def spoil_step_3(trainer):
    if trainer.state.step == 3:
        trainer.model[0].weight.grad[0, 0] = torch.inf


def two_networks(**config):
    config |= {"r1_gamma": 2, "r1_every": 2, "path_length": 1, "path_length_every": 2}
    config |= {
        "ema": {"decay": 0.7} | STEADY,
        "d_steps": 2,
        "optimizer": {"lr": 0.01},
        "max_epochs": 3,
    }

    def evaluate(generator, batches):
        return {"spread": sum(generator(torch.randn_like(z)).std() for _, z in batches)}

    train = pairs(4, shuffle=True)
    return gan(train=train, valid=pairs(8), evaluate=evaluate, **EVERY_RUN | config)


RUNS = {
    "shuffling, dropout and augmentation": noisy,
    "accumulation": lambda: noisy(
        train=DataLoader(Augmented(22), 4, shuffle=True, drop_last=True),
        accumulate=2,
        micro_batch=2,
        grad_clip=0.2,
        max_epochs=3,
    ),
    "ema": lambda: noisy(
        ema={"decay": 0.8, "copy_back_every": "7 steps", "buffers": "average"} | STEADY
    ),
    "schedules": lambda: noisy(
        optimizer={"class": "SGD", "lr": 0.1, "momentum": 0.9},
        schedules={"lr": {"warmup": "3 steps"}, "momentum": {"decay": "linear"}},
    ),
    "plateau": lambda: noisy(
        scheduler={"class": "ReduceLROnPlateau", "patience": 0, "threshold": 0.2},
        validate_every="2 steps",
    ),
    "hooks": lambda: noisy(Hooked, max_epochs=3),
    "a bad step": lambda: noisy(
        callbacks=[hook(before_update=spoil_step_3)],
        scheduler={"class": "LinearLR", "frequency": "step"},
    ),
    "a line search": lambda: make(
        train=loader(shuffle=True), optimizer={"class": "LBFGS", "max_iter": 2}, **EVERY_RUN
    ),
    "a stream": lambda: noisy(train=DataLoader(Stream(), 4), steps_per_epoch=4, max_epochs=3),
    "a gan": two_networks,
    "an operator": lambda: operator(
        train=fields(shuffle=True),
        valid=fields(),
        config=EVERY_RUN | {"normalize": ["x", "y"], "accumulate": 2, "max_epochs": 3},
    ),
}


def on_two_ranks(strategy):
    options = strategy_options(strategy) | {"accumulate": 2, "grad_clip": 0.5, "max_epochs": 3}
    return outcome(noisy(ema={"decay": 0.8} | STEADY, run_dir=strategy, **options))


def gan_on_two_ranks():
    return outcome(two_networks(run_dir="gan"))


ON_RANKS = {strategy: (on_two_ranks, strategy) for strategy in STRATEGIES}
ON_RANKS["a gan on two ranks"] = (gan_on_two_ranks,)


def outcome(trainer):
    """Every number that a run leaves: its weights, its logs, and then a prediction."""
    run_dir = trainer.fit().run_dir
    found = dict(flat(whole(trainer.model), "weight"))
    for row in rows(run_dir):
        found |= {f"step {row['step']} {name}": value for name, value in row.items()}
    if isinstance(trainer, Regression):
        found |= flat({"x": trainer.predict(DataLoader(Augmented(4), 2))}, "prediction")
    return found


def checkpoint_keys():
    def keys(tree, depth):
        if not (isinstance(tree, dict) and depth):
            return None
        return {str(key): keys(value, depth - 1) for key, value in tree.items()}

    trainer = noisy(ema=True, scheduler="LinearLR", max_steps=3)
    trainer.head = nn.Linear(1, 1).requires_grad_(False)
    trainer.fit()
    saved = newest("run")
    del saved["config"]
    return keys(saved, 2) | {"optimizers": keys(saved["optimizers"], 2)}


@functools.cache
def pinned():
    return json.loads(PINNED.read_text())


def assert_as_pinned(name, found):
    assert found == pytest.approx(pinned()[name], rel=0, abs=1e-9)


@pytest.mark.parametrize("name", RUNS)
def test_seeded_run_is_as_pinned(name):
    assert_as_pinned(name, outcome(RUNS[name]()))


def test_another_seed_gives_another_run():
    with pytest.raises(AssertionError):
        assert_as_pinned("shuffling, dropout and augmentation", outcome(noisy(seed=4)))


@pytest.mark.slow
def test_seeded_runs_on_two_ranks_are_as_pinned(tmp_path):
    for name, (first, _) in run_cases(2, ON_RANKS, tmp_path).items():
        assert_as_pinned(name, first)


def test_checkpoint_has_the_released_keys():
    def paths(tree):
        return {(k, *rest) for k, sub in (tree or {}).items() for rest in {(), *paths(sub)}}

    of_the_loop = ("feed", "averages", "cadence.", "copy_back", "ema_state", "epoch_start")
    of_the_loop += ("extra_", "flags", "micro_batch", "rates")
    released = {
        k: v for k, v in pinned()["checkpoint keys"].items() if not k.startswith(of_the_loop)
    }
    assert paths(checkpoint_keys()) >= paths(released)


def pin_again():
    """Only the runs that have changed, and it names them."""
    found = {}
    for name, build in RUNS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            torch.manual_seed(0)
            found[name] = outcome(build())
    with tempfile.TemporaryDirectory() as folder:
        found |= {name: first for name, (first, _) in run_cases(2, ON_RANKS, folder).items()}
    changed = {k: x for k, x in found.items() if x != pytest.approx(pinned()[k], rel=0, abs=1e-9)}
    lines = [f"{json.dumps(k)}: {json.dumps(x)}" for k, x in (pinned() | changed).items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print("Changed:", *changed, sep="\n  ")


if __name__ == "__main__":
    pin_again()
