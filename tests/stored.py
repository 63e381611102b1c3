"""Programs whose interrupted runs are kept as fixtures. Only their data's order is random.

`python -m tests.stored FOLDER` stores a run of each there, and how it ends when it is continued.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests.distributed.ranks import FSDP, run_cases, strategy_options, whole
from tests.support import QUIET, Regression, flat, make, newest, rows, signal_at

X = torch.arange(80.0, dtype=torch.float64).view(20, 4).sin()
Y = X.sum(1, keepdim=True).cos()
# With its usual eps, Adam would blow up rounding noise, which differs between processors.
EVERY_RUN = {"seed": 0, "max_steps": 14, "log_every": "4 steps", "optimizer": {"eps": 1e-3}}


def filled(*layers):
    model = nn.Sequential(*layers).double()
    values = torch.arange(sum(p.numel() for p in model.parameters()), dtype=torch.float64).cos()
    nn.utils.vector_to_parameters(values, model.parameters())
    return model


def normed():
    return filled(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 1))


def shuffled(batch_size=4):
    return DataLoader(TensorDataset(X, Y), batch_size, shuffle=True)


def plain(**config):
    config |= {"scheduler": {"class": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5}}
    return make(model=normed(), train=shuffled(), valid=shuffled(), patience=9, **config)


def with_ema(**config):
    config |= {"ema": {"decay": 0.5, "copy_back_every": "9 steps"}, "spike_guard": True}
    config |= {"schedules": {"lr": {"warmup": "3 steps"}}, "top_k": 2, "keep_every": "6 steps"}
    return make(model=normed(), train=shuffled(), valid=shuffled(), **config)


class Gain:
    value = 1.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Hooked(Regression):
    """Its hooks change all that a checkpoint has to bring back."""

    def build_optimizer(self):
        return torch.optim.SGD(self.model[-1].parameters(), 0.05, 0.9)

    def on_fit_start(self):
        self.gain = Gain()
        self.state.extra["seen"] = torch.zeros((), dtype=torch.float64)

    def on_epoch_start(self):
        if self.state.epoch == 1:
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.02})
            self.model[-1].bias.requires_grad_(False)
            self.config.extra["weight"] = 2.0

    def train_step(self, batch):
        self.state.extra["seen"] += batch[0].sum()
        self.gain.value *= 0.9
        self.log("seen", self.state.extra["seen"])
        return super().train_step(batch) * self.gain.value * self.config.extra.get("weight", 1)

    valid_step = Regression.train_step


def hooked(**config):
    config |= {"optimizer": None, "scheduler": {"class": "StepLR", "step_size": 4}}
    return make(Hooked, normed(), shuffled(), monitor="train/loss", **config)


class Translating(treadle.GANTrainer):
    def latents(self, batch):
        return batch[:, :2].cos()


def gan(**config):
    config |= QUIET | {"ema": {"decay": 0.5}, "d_steps": 2, "r1_gamma": 1, "r1_every": 3}
    networks = filled(nn.Linear(2, 4)), filled(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))
    return Translating(*networks, DataLoader(X, 4, shuffle=True), config=config)


def operator(**config):
    data = DataLoader(TensorDataset(X[:, None], 2 + X[:, None].roll(1, -1)), 4, shuffle=True)
    config |= QUIET | {"normalize": ["x", "y"], "pictures": {"batches": []}}
    return treadle.OperatorTrainer(filled(nn.Conv1d(1, 1, 3, padding=1)), data, data, config)


class Policy(treadle.OnPolicyTrainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.start, self.teacher = treadle.Frozen(self.model), treadle.Averaged(self.model, 0.5)

    def collect(self, batch):
        return batch[0], batch[1] + self.start(batch[0]) - self.teacher(batch[0])

    train_step = Regression.train_step


def on_policy(**config):
    return make(Policy, normed(), shuffled(), passes=2, minibatch=2, **config)


class Remembering(Regression):
    """Its steps change plain attributes of each kind, on itself and on a layer."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.bank, self.sums = torch.zeros(14, dtype=torch.float64), np.zeros(2)
        self.recent, self.is_warm, self.model[0].calls = deque(maxlen=3), False, 0

    def train_step(self, batch):
        self.bank[self.state.step] = batch[0].mean()
        self.sums += batch[1].mean().item()
        self.recent.append({"step": self.state.step})
        self.model[0].calls += 1
        self.is_warm |= self.state.step == 3
        counts = self.recent[0]["step"] + self.model[0].calls + self.is_warm
        return super().train_step(batch) * (counts + self.bank.sum() + self.sums[0])


def attributes(**config):
    return make(Remembering, normed(), shuffled(), **config)


class Decaying(Regression):
    """Only `on_epoch_start` changes its attributes."""

    scale = 1.0

    def on_epoch_start(self):
        self.scale *= 0.5
        if not self.state.epoch:
            self.anchor = self.model[0].weight.detach().clone()

    def train_step(self, batch):
        pull = (self.model[0].weight - self.anchor).square().sum()
        return self.scale * super().train_step(batch) + pull


def decaying(**config):
    return make(Decaying, normed(), shuffled(), **config)


def two_ranks(**config):
    config |= {"optimizer": None} | strategy_options("ddp")
    return make(Hooked, normed(), shuffled(2), shuffled(), **config)


def sharded(**config):
    model = filled(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))
    config |= {"ema": {"decay": 0.5}, "top_k": 0} | strategy_options("fsdp")
    return make(model=model, train=shuffled(2), valid=shuffled(), **config)


#: Each program, with the step at which it is interrupted. An epoch has five.
ALONE = {"plain": (plain, 5), "ema": (with_ema, 7), "mid-epoch": (hooked, 7)}
ALONE |= {"gan": (gan, 7), "operator": (operator, 7), "on-policy": (on_policy, 7)}
ALONE |= {"attributes": (attributes, 7), "decaying": (decaying, 7)}
ON_RANKS = {"two-ranks": (two_ranks, 7)} | ({"sharded": (sharded, 7)} if FSDP else {})


def build(name, **config):
    return (ALONE | ON_RANKS)[name][0](**EVERY_RUN | {"run_dir": name} | config)


def ending(name, **config):
    """Every number that the run leaves, once it has been taken to its end."""
    trainer = build(name, **config)
    result = trainer.fit()
    found = dict(flat(whole(trainer.model), "weight"))
    with trainer.eval_weights():
        found |= flat(whole(trainer.model), "evaluated")
    for row in rows(result.run_dir):
        found |= {f"step {row['step']} {key}": value for key, value in row.items()}
    for metric, top in newest(result.run_dir)["ledger"]["best"].items():
        found |= {f"best {metric} {entry['name']}": entry["score"] for entry in top}
    return found | {"history": len(result.history)}


def _interrupt(name):
    trainer = build(name)
    trainer.callbacks.append(signal_at((ALONE | ON_RANKS)[name][1]))
    with contextlib.suppress(SystemExit):
        trainer.fit()


def _store(folder, scratch):
    for name in ALONE:
        _interrupt(name)
    run_cases(2, {name: (_interrupt, name) for name in ON_RANKS}, scratch)
    for name in ALONE | ON_RANKS:
        shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns(".lock", "environ*"))
    endings = {name: ending(name) for name in ALONE}
    on_ranks = run_cases(2, {name: (ending, name) for name in ON_RANKS}, scratch)
    endings |= {name: first for name, (first, _) in on_ranks.items()}
    (folder / "endings.json").write_text(json.dumps(endings) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(sys.argv[1]).absolute()
        with contextlib.chdir(scratch):
            _store(target, scratch)
