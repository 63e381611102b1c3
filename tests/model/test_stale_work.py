"""Nothing that is kept for speed outlasts what it was made from, or is kept for good."""

import gc
import os
import random
import time
import tracemalloc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from tests.support import Regression, distance, hook, loader, make, mlp, points


class Shuffling(nn.Module):
    def forward(self, x):
        random.shuffle(order := [0, 1, 2, 3])
        return x[:, order] * random.sample(range(1, 9), 1)[0] + random.choice([0, 1])


def add_hook(trainer):
    if trainer.state.epoch == 1:
        trainer.model[0].register_forward_hook(lambda module, inputs, output: output + 5)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="too old")
@pytest.mark.parametrize(("kind", "shuffles"), [(True, False), ("step", False), ("step", True)])
def test_compiled_run_sees_new_draws_and_new_hooks_and_is_freed(kind, shuffles):
    def run(**options):
        model = nn.Sequential(Shuffling(), mlp()) if shuffles else mlp()
        callbacks = [] if shuffles else [hook(on_epoch_start=add_hook)]
        make(model=model, train=loader(8), callbacks=callbacks, seed=0, **options).fit()
        return model

    compiled = run(compile=kind)
    assert distance(compiled, run()) < 1e-9
    weight, compiled = weakref.ref(next(compiled.parameters())), None
    run()
    gc.collect()
    assert weight() is None or kind is True


SHIFT = [0.0]
SETTINGS = types.ModuleType("settings")
SETTINGS.shift = 0.0


class Noting(Dataset):
    """Each sample's target is the process that has loaded it."""

    factor = 1.0

    def __init__(self):
        self.x, self.offset = points(8).tensors[0], 0.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = self.x[index] * self.factor + self.offset + SHIFT[0] + SETTINGS.shift
        return x, torch.tensor([os.getpid()]).double()


CHANGES = {
    "attribute": lambda data: setattr(data, "offset", data.offset + 1),
    "tensor": lambda data: data.x.data.add_(1),
    "class": lambda data: setattr(Noting, "factor", Noting.factor + 1),
    "global": lambda data: SHIFT.append(SHIFT.pop() + 1),
    "module": lambda data: setattr(SETTINGS, "shift", SETTINGS.shift + 1),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_persistent_workers_see_whatever_an_epoch_hook_changes(change):
    class Watching(Regression):
        def train_step(self, batch):
            workers.add(batch[1][0].item())
            inputs.add(batch[0].sum().item())
            return super().train_step([batch[0], batch[1] * 0])

    workers, inputs = set(), set()
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    train = DataLoader(Noting(), 8, num_workers=1, **options)
    hooks = [hook(on_epoch_end=lambda _: CHANGES[change](train.dataset))] if change else []
    make(Watching, train=train, callbacks=hooks, max_epochs=3).fit()
    assert len(workers) == len(inputs) == (3 if change else 1)


def test_validation_that_outlasts_its_interval_leaves_training_its_time(monkeypatch):
    class Timed(Regression):
        def train_step(self, batch):
            now[0] += 1 if self.model.training else 30
            validated.extend([] if self.model.training else [self.state.step])
            return super().train_step(batch)

    now, validated = [time.monotonic()], []
    monkeypatch.setattr("treadle.engine.control.time", type("", (), {"monotonic": lambda: now[0]}))
    make(Timed, valid=loader(4), max_steps=30, validate_every="9.5 s").fit()
    assert validated == [10, 20, 30]


def test_predict_keeps_no_books_for_each_sample():
    trainer, data = treadle.Trainer(mlp()), DataLoader(points(100_000), 1000)
    trainer.predict(loader())
    tracemalloc.start()
    trainer.predict(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 100_000


def test_option_that_is_spoilt_between_two_predictions_is_refused():
    (trainer := make()).predict(loader())
    trainer.config.micro_batch = -1
    with pytest.raises(treadle.ConfigError, match="micro_batch"):
        trainer.predict(loader())


def test_each_prediction_sets_the_memory_format():
    trainer = make(model=nn.Conv2d(2, 2, 3), channels_last=True)
    for _ in range(3):
        trainer.model.to(memory_format=torch.contiguous_format)
        trainer.predict([torch.randn(1, 2, 4, 4)])
        assert trainer.model.weight.is_contiguous(memory_format=torch.channels_last)


def test_validation_takes_back_a_buffers_new_dtype():
    class Casting(Regression):
        def valid_step(self, batch):
            self.model.count = self.model.count.double()
            return super().valid_step(batch)

    (model := mlp()).register_buffer("count", torch.ones(2, dtype=torch.float32))
    make(Casting, model).validate(loader())
    assert model.count.dtype == torch.float32
