"""What matters on an accelerator, as far as the CPU can show it; and the tests that need one."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests.distributed.ranks import strategy_options, whole
from tests.support import (
    Regression,
    assert_identical,
    distance,
    final_state,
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
    def train_step(self, batch):
        self.log("size", batch[0].abs().mean())
        return {"loss": (loss := super().train_step(batch)), "twice": 2 * loss}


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
    assert counts[200] - counts[1] == 199 * reads


def test_everything_is_placed_on_the_device():
    class Taught(Logging):
        def train_step(self, batch):
            assert batch[0].is_meta and self.teachers[0][0].weight.is_meta
            return super().train_step((batch[0], self.teachers[0](batch[0])))

    trainer = make(
        Taught, mlp(noisy=True), valid=loader(), device="meta", ema=True, grad_clip=1, accumulate=2
    )
    trainer.teachers = [mlp()]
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


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_on_a_gpu_is_exact(precision):
    def run(run_dir, steps):
        train = loader(dtype=torch.float32, shuffle=True, pin_memory=True, num_workers=1)
        options = {
            "device": "cuda",
            "precision": precision,
            "deterministic": True,
            "ema": True,
            "seed": 0,
        }
        make(
            Logging,
            mlp(dtype=torch.float32, noisy=True),
            train,
            run_dir=run_dir,
            max_steps=steps,
            **options,
        ).fit()
        return final_state(run_dir)

    run("run", 7)
    assert_identical(run("run", 12), run("whole", 12))


@pytest.mark.gpu
def test_tensor_of_extra_comes_back_on_the_gpu():
    trainers = [make(device="cuda", run_dir="run") for _ in range(2)]
    trainers[0].state.extra["centre"] = torch.ones(2, device="cuda")
    for trainer in trainers:
        trainer.fit()
    assert trainers[1].state.extra["centre"].is_cuda


@pytest.mark.gpu
def test_overlapped_copies_give_the_result_of_the_cpu():
    trainers = [make(device=device, accumulate=2) for device in ("cpu", "cuda")]
    for trainer in trainers:
        trainer.fit()
    assert distance(trainers[0].model, trainers[1].model.cpu()) < 1e-9


def on_gpus(strategy):
    trainer = make(device="cuda", **strategy_options(strategy))
    trainer.fit()
    return {key: value.cpu() for key, value in whole(trainer.model).items()}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "allreduce", "fsdp"])
def test_two_gpus_equal_one_process(strategy):
    (alone := make(accumulate=2)).fit()
    assert distance(treadle.launch(on_gpus, 2, strategy), alone.model) < 1e-9
