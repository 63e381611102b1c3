"""What a run changes is saved, and neither validations nor stops change its weights."""

import dataclasses
import random
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from tests.support import (
    Augmented,
    Regression,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
    points,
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


def test_view_is_saved_without_its_base():
    keep = hook(on_step_end=lambda t: setattr(t.model, "small", torch.randn(10**6)[:2]))
    result = make(callbacks=[keep]).fit()
    assert list(newest(result.run_dir)["loop"]["variables"]["values"]) == [("self.model", "small")]
    assert result.last_checkpoint.stat().st_size < 10**5


#: How a bank of so many rows is made, and how one row is written.
BANKS = {
    "tensor": (lambda n: torch.zeros(n, 16), lambda bank, n: bank[n].add_(1)),
    "tensor's data": (lambda n: torch.zeros(n, 16), lambda bank, n: bank.data[n].add_(1)),
    "array": (lambda n: np.zeros((n, 16)), lambda bank, n: np.add.at(bank, (n, 1), 1)),
    "lists": (lambda n: [[0] for _ in range(n)], lambda bank, n: bank[n].append(1)),
}


@pytest.mark.parametrize("rows", [100, 40_000])
@pytest.mark.parametrize("kind", BANKS)
def test_bank_is_saved_at_any_size_and_stays_the_object_that_others_hold(kind, rows):
    build, write = BANKS[kind]
    for steps in (3, 5):
        step = hook(on_step_end=lambda trainer: write(trainer.bank, trainer.state.step))
        trainer = make(callbacks=[step], run_dir="run", max_steps=steps)
        trainer.bank = bank = build(rows)
        trainer.fit()
    assert [n for n in range(8) if sum(bank[n])] == [1, 2, 3, 4, 5]


def test_tensor_that_steps_rebind_is_not_restored_into_the_one_that_it_began_as():
    for steps in (3, 5):
        step = hook(on_step_end=lambda trainer: setattr(trainer, "now", trainer.now + 1))
        trainer = make(callbacks=[step], run_dir="run", max_steps=steps)
        trainer.now = trainer.initial = torch.zeros(())
        trainer.fit()
    assert (trainer.initial, trainer.now) == (0, 5)


def test_only_an_attribute_that_outweighs_the_model_is_named_and_only_once(caplog):
    def keep(trainer):
        trainer.scratch, trainer.last = torch.randn(10**6), torch.randn(1000)

    (trainer := make(callbacks=[hook(on_step_end=keep)], save_every="2 steps")).table = np.ones(
        10**6
    )
    saved = newest(trainer.fit().run_dir)["loop"]["variables"]["values"]
    (said,) = caplog.messages
    assert "self.scratch adds 4 MB" in said and "underscore" in said and len(saved) == 2


class Tally:
    def __init__(self):
        self.count, self.inner = 0, SimpleNamespace(seen=[])

    def __call__(self):
        self.count += 1
        self.inner.seen.append(None)
        return self.count + len(self.inner.seen)


@pytest.mark.parametrize("made_in", ["__init__", "on_fit_start", "on_epoch_start"])
@pytest.mark.parametrize("owner", OWNERS)
def test_plain_helper_object_survives_a_resume_and_a_validation(owner, made_in):
    class Helped(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * OWNERS[owner](self).helpers["a"]()

    def give(trainer):
        OWNERS[owner](trainer).helpers = {"a": Tally()}

    def build(run_dir):
        callbacks = [
            hook(**{"on_fit_end": id} | ({} if made_in == "__init__" else {made_in: give}))
        ]
        valid = loader() if run_dir == "run" else None
        trainer = make(Helped, valid=valid, callbacks=callbacks, optimizer="SGD", run_dir=run_dir)
        if made_in == "__init__":
            give(trainer)
        return trainer

    assert gap_after_a_resume(build) == 0


def test_object_that_the_run_makes_and_no_checkpoint_can_hold_is_named(caplog):
    make(callbacks=[hook(on_epoch_end=lambda t: setattr(t, "tally", t.__class__))]).fit()
    (said,) = caplog.messages
    assert "self.tally, which a checkpoint cannot hold" in said


@pytest.mark.parametrize("width", [4, 40_000])
@pytest.mark.parametrize("cache", ["table", "_table"])
def test_cached_length_comes_back_with_its_cache_or_not_at_all(cache, width, caplog):
    def use(trainer):
        layer, needed = trainer.model[0], [3, 9, 2, 4, 7][trainer.state.step - 1]
        if needed > layer.length:
            layer.length = needed
            setattr(layer, cache, torch.ones(needed, width))
        assert len(getattr(layer, cache)) == layer.length

    for steps in (3, 5):
        trainer = make(callbacks=[hook(on_step_end=use)], run_dir="run", max_steps=steps)
        trainer.model[0].length = 0
        trainer.fit()
    assert trainer.model[0].length == (9 if cache == "table" else 7)
    assert caplog.text.count("will not restore self.model.0.length") == 2 * (cache == "_table")


def test_length_is_not_restored_without_a_cache_that_lies_in_a_private_dict():
    def use(trainer):
        layer = trainer.model[0]
        if not layer.length:
            layer.length, layer._tables["cos"] = 3, torch.ones(3)
        assert len(layer._tables["cos"]) == 3

    for steps in (3, 5):
        trainer = make(callbacks=[hook(on_step_end=use)], run_dir="run", max_steps=steps)
        trainer.model[0].length, trainer.model[0]._tables = 0, {"cos": None}
        trainer.fit()


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def test_slots_shapes_and_nested_defaultdicts_resume_without_a_warning(caplog):
    def note(trainer):
        trainer.slotted.count += 1
        trainer.shape = torch.Size([trainer.state.step])
        trainer.table["all"][trainer.state.step].append(None)
        trainer.gain.data += 1

    for steps in (3, 5):
        trainer = make(callbacks=[hook(on_step_end=note)], run_dir="run", max_steps=steps)
        trainer.slotted, trainer.table = Slotted(), defaultdict(lambda: defaultdict(list))
        trainer.gain = nn.Parameter(torch.zeros(()), requires_grad=False)
        trainer.fit()
    assert trainer.slotted.count == len(trainer.table["all"]) == trainer.gain == 5
    assert [message[:13] for message in caplog.messages] == ["Changed since"]


def test_function_that_a_hook_swaps_is_named(caplog):
    (trainer := make(callbacks=[hook(on_epoch_end=lambda t: setattr(t, "loss", max))])).loss = min
    trainer.fit()
    assert "self.loss, which a checkpoint cannot hold" in caplog.text


def test_contents_of_a_private_attribute_are_never_read():
    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ != "__get__":  # As of its shape.
                reads.extend(x for x in args if x is cached)
            return function(*args, **(kwargs or {}))

    cached, reads = torch.ones(3), []
    (trainer := make(valid=loader()))._cache = {"a": cached}
    with Noting():
        trainer.fit()
    assert not reads


@pytest.mark.parametrize("stop", [3, 5, 7])
@pytest.mark.parametrize("samples", [20, 2000])
def test_dataset_that_is_repacked_after_each_epoch_resumes(samples, stop):
    class Packed(Dataset):
        def __init__(self):
            self.packs = list(torch.arange(samples).view(5, -1))

        def __len__(self):
            return len(self.packs)

        def __getitem__(self, index):
            return data[self.packs[index]]

    def repack(trainer):
        trainer.train_loader.dataset.packs = list(torch.randperm(samples).view(4, -1))

    def build(**options):
        train, callbacks = DataLoader(Packed(), None), [hook(on_epoch_end=repack)]
        return make(train=train, callbacks=callbacks, max_epochs=3, **options)

    data = points(samples)
    assert gap_after_a_resume(build, stop_at(stop)) == 0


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
