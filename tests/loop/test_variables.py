"""What a run changes is saved, and neither validations nor stops change its weights."""

import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import (
    Augmented,
    Regression,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
    signal_at,
    stop_at,
)

#: How each kind of value is made, and what a step does to it. That gives it, and a factor.
VALUES = {
    "counter": (lambda: 0, lambda n: (n + 1, n + 1)),
    "string": (lambda: "", lambda s: (s + "x", len(s) + 1)),
    "list": (list, lambda xs: (xs.append(1) or xs, len(xs))),
    "dict": (dict, lambda d: (d.update({len(d): None}) or d, len(d))),
    "tensor in place": (lambda: torch.ones(()), lambda t: (t.mul_(0.9), t.item())),
    "new tensor": (lambda: torch.ones(()), lambda t: (t * 0.9, t.item())),
    "array": (lambda: np.ones(2), lambda a: (a * 0.9, a[0])),
    "torch's generator": (torch.Generator, lambda g: (g, torch.rand((), generator=g).item())),
    "numpy's generator": (lambda: np.random.default_rng(0), lambda g: (g, g.random())),
    "python's generator": (lambda: random.Random(0), lambda g: (g, g.random())),
}
OWNERS = {
    "trainer": lambda trainer: trainer,
    "layer": lambda trainer: trainer.model[0],
    "callback": lambda trainer: trainer.callbacks[0],
}


def scaled(kind, owner, name="value", **options):
    build, advance = VALUES[kind]

    class Scaled(Regression):
        def train_step(self, batch):
            value, factor = advance(getattr(OWNERS[owner](self), name))
            setattr(OWNERS[owner](self), name, value)
            return super().train_step(batch) * factor

    trainer = make(Scaled, callbacks=[hook(on_fit_end=id)], optimizer="SGD", **options)
    setattr(OWNERS[owner](trainer), name, build())
    return trainer


def ending(trainer):
    trainer.fit()
    return trainer.model


def gap_after_a_resume(build, stop=None):
    (first := build(run_dir="run")).callbacks.append(stop or stop_at(3))
    first.fit()
    return distance(ending(build(run_dir="run")), ending(build(run_dir="whole")))


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("kind", VALUES)
def test_value_that_steps_change_survives_a_resume(kind, owner):
    assert gap_after_a_resume(lambda **options: scaled(kind, owner, **options)) == 0


def test_leading_underscore_opts_out():
    assert gap_after_a_resume(lambda **options: scaled("counter", "trainer", "_n", **options)) > 0


@pytest.mark.parametrize("kind", VALUES)
def test_validation_takes_back_what_the_training_step_writes(kind):
    often = scaled(kind, "trainer", valid=loader(), validate_every="2 steps")
    assert distance(ending(often), ending(scaled(kind, "trainer"))) == 0


def test_optimised_parameter_is_saved_under_any_name():
    class Hiding(Regression):
        def build_optimizer(self):
            return torch.optim.SGD([*self.model.parameters(), *self._head.parameters()], 0.1)

        def train_step(self, batch):
            return (self._head(self.model(batch[0])) - batch[1]).square().mean()

    def build(**options):
        trainer = make(Hiding, **options)
        trainer._head = nn.Linear(1, 1, dtype=torch.float64)
        return trainer

    assert gap_after_a_resume(build) == 0


def test_what_only_a_starting_hook_writes_is_written_again():
    start = hook(on_fit_start=lambda t: setattr(t, "began", time.monotonic()))
    (first := make(callbacks=[start], run_dir="run", max_steps=2)).fit()
    (second := make(callbacks=[start], run_dir="run", max_steps=4)).fit()
    assert second.began > first.began


def test_flag_is_not_restored_without_the_handle_that_came_with_it():
    class Writing(Regression):
        is_open, file = False, None

        def on_epoch_end(self):
            if not self.is_open:
                self.is_open, self.file = True, Path("notes").open("a")  # noqa: SIM115
            print(self.state.epoch, file=self.file, flush=True)

    for epochs in (1, 2):
        (trainer := make(Writing, run_dir="run", max_epochs=epochs)).fit()
        trainer.file.close()
    assert len(np.loadtxt("notes")) == 2


def test_view_is_saved_without_its_base_and_a_large_tensor_not_at_all():
    def keep(trainer):
        trainer.large = torch.randn(10**6)
        trainer.model.small = torch.randn(10**6)[:2]

    result = make(callbacks=[hook(on_step_end=keep)]).fit()
    assert list(newest(result.run_dir)["loop"]["variables"]["values"]) == [("self.model", "small")]
    assert result.last_checkpoint.stat().st_size < 10**5


class Rotating(Augmented):
    shift = 0

    def __getitem__(self, index):
        return super().__getitem__((index + self.shift) % len(self))

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.shift = state["shift"]


def test_datasets_state_is_saved_as_the_epochs_hook_left_it():
    def rotate(trainer):
        trainer.train_loader.dataset.shift += 3

    def build(**options):
        train, callbacks = DataLoader(Rotating(), 4), [hook(on_epoch_end=rotate)]
        return make(train=train, callbacks=callbacks, max_epochs=3, **options)

    assert gap_after_a_resume(build, stop_at(5)) == 0


@pytest.mark.parametrize("step", [3, 5, 7])
def test_closing_validation_leaves_no_trace_in_a_run_that_goes_on(step):
    def halve(trainer, metrics):
        trainer.optimizer.param_groups[0]["lr"] /= 2
        trainer.model[0].bias.data.mul_(0.5)

    def build(**options):
        callbacks = [hook(on_valid_end=halve)]
        return make(model=mlp(), valid=loader(), callbacks=callbacks, max_epochs=3, **options)

    assert gap_after_a_resume(build, stop_at(step)) == 0


def test_signal_saves_a_value_that_changed_since_the_last_log():
    (trainer := scaled("counter", "trainer", run_dir="run")).callbacks.append(signal_at(4))
    with pytest.raises(SystemExit):
        trainer.fit()
    assert newest("run")["loop"]["variables"]["values"] == {("self", "value"): 4}
