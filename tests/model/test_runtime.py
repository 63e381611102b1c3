"""Placing, global switches and compiling. tests/device has what needs an accelerator."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from tests.support import (
    Regression,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
)
from tests.trainers.test_gan import gan


class Reads(TorchDispatchMode):
    """Counts what would wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        aten = torch.ops.aten
        self.count += operation in (
            aten._local_scalar_dense.default,
            aten.nonzero.default,
            aten.equal.default,
        )
        return operation(*arguments, **options or {})


class Fetches(TorchFunctionMode):
    """On the CPU these never reach the dispatcher."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function in (torch.Tensor.tolist, torch.Tensor.numpy)
        return function(*arguments, **options or {})


class Logging(Regression):
    """A value with an axis is kept as a device's is. The CPU's plain scalars are read at once."""

    def train_step(self, batch):
        self.log("size", batch[0].abs().mean()[None])
        return {"loss": (loss := super().train_step(batch)), "twice": 2 * loss[None]}


@pytest.mark.parametrize(
    ("cls", "reads"),
    [
        (Logging, 1),
        (
            type("Control", (Logging,), {"on_step_end": lambda self: self.model[0].bias[0].item()}),
            2,
        ),
    ],
)
def test_one_read_of_the_device_for_each_update(cls, reads):
    counts = {}
    note = hook(
        on_step_end=lambda t: counts.update({t.state.step: dispatched.count + fetched.count})
    )
    options = {"accumulate": 2, "grad_clip": 1, "ema": True, "log_every": "never", "max_steps": 200}
    trainer = make(cls, mlp(noisy=True), list(loader(1600)), callbacks=[note], **options)
    with Reads() as dispatched, Fetches() as fetched:
        trainer.fit()
    assert counts[200] - counts[2] == 198 * reads  # The first step's loss is recorded too.


def test_everything_is_placed_on_the_device():
    class Taught(Logging):
        def train_step(self, batch):
            assert batch[0].is_meta and self.teachers[0][0].weight.is_meta
            return super().train_step((batch[0], self.teachers[0](batch[0])))

    trainer = make(
        Taught, mlp(noisy=True), valid=loader(), device="meta", ema=True, grad_clip=1, accumulate=2
    )
    trainer.teachers = [mlp().eval()]
    assert trainer.fit().steps == 6


def test_channels_last_and_global_settings_last_only_for_the_fit():
    seen = []

    class Looking(Regression):
        def train_step(self, batch):
            layouts = [
                t.is_contiguous(memory_format=torch.channels_last)
                for t in (batch[0], self.model.weight)
            ]
            seen.append(
                (
                    *layouts,
                    torch.get_float32_matmul_precision(),
                    torch.are_deterministic_algorithms_enabled(),
                )
            )
            return super().train_step(batch)

    data = DataLoader(TensorDataset(torch.rand(2, 3, 5, 5), torch.rand(2, 2, 3, 3)), 2)
    make(
        Looking,
        nn.Conv2d(3, 2, 3),
        data,
        channels_last=True,
        matmul_precision="high",
        deterministic=True,
    ).fit()
    assert set(seen) == {(True, True, "high", True)}
    assert (
        torch.get_float32_matmul_precision() == "highest"
        and not torch.are_deterministic_algorithms_enabled()
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


def test_compile_is_in_place_equal_to_eager_and_never_recompiles():
    from torch._dynamo.utils import counters

    graphs = {}
    note = hook(
        on_step_end=lambda t: graphs.update({t.state.step: counters["stats"]["unique_graphs"]})
    )
    options = {
        "valid": loader(),
        "ema": {"decay": 0.5},
        "schedules": {"lr": {}},
        "max_epochs": 4,
        "save_every": "3 steps",
    }
    before = counters["stats"]["unique_graphs"]
    compiled = make(model=mlp(), callbacks=[note], compile=True, **options).fit()
    eager = make(model=mlp(), **options).fit()
    assert before < graphs[1] and graphs[6] == graphs[20] <= before + 2
    for key in ("model", "ema"):
        assert distance(newest(compiled.run_dir)[key], newest(eager.run_dir)[key]) < 1e-9


def test_phase_with_double_backward_runs_eagerly_under_compile():
    trainers = [
        gan(nets=(nn.Linear(3, 4).double(), Net()), r1_gamma=1, compile=on, max_steps=2)
        for on in (True, False)
        if torch.manual_seed(0)
    ]
    for trainer in trainers:
        trainer.fit()
    assert distance(*(trainer.model for trainer in trainers)) < 1e-9


def test_each_compiled_module_keeps_its_own_fixed_shapes():
    from torch._dynamo.testing import CompileCounter

    counter, compile_ = CompileCounter(), torch.compile
    with mock.patch("torch.compile", lambda function: compile_(function, backend=counter)):
        for width in range(2, 13):
            model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1)).double()
            make(model=model, compile=True, max_steps=1).fit()
    assert counter.frame_count == 11
