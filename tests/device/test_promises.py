"""The promises on a device: the simulated one in CI, and a real one in `make gpu`."""

import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests.device.target import (
    DEVICE,
    DTYPE,
    NAME,
    TOLERANCE,
    cuda_only,
    make,
    on_cpu,
    real_only,
    simulated,
)
from tests.distributed.ranks import FSDP, strategy_options, whole
from tests.support import (
    QUIET,
    Regression,
    assert_identical,
    distance,
    final_state,
    hook,
    loader,
    mlp,
    newest,
    points,
)
from treadle.distributed import ddp, reducers, world
from treadle.system import backends
from treadle.testing import check_trainer

PRECISIONS = ["fp32", "bf16", "fp16"]
OPTIMIZERS = {
    "adamw": {"class": "AdamW", "lr": 0.02, "eps": 1e-3},
    "sgd": {"class": "SGD", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "unfused": {"class": "RMSprop", "lr": 0.01, "eps": 1e-3},
}


def normed(dtype=DTYPE):
    first, *rest = mlp(dtype=dtype)
    return nn.Sequential(first, nn.BatchNorm1d(8).to(dtype), *rest)


def outcomes(build):
    """The last checkpoints and results of one run on the device and one on the CPU."""
    results = [build(device).fit() for device in (DEVICE, "cpu")]
    return [newest(result.run_dir) for result in results], results


def assert_same_as_on_cpu(build):
    (ours, cpus), results = outcomes(build)
    for key in ("model", "ema"):
        assert cpus[key] is None or distance(ours[key], cpus[key]) < TOLERANCE
    assert ours["skipped_steps"] == cpus["skipped_steps"]
    for name, value in results[1].metrics.items():
        if name.endswith(("loss", "grad_norm")):
            assert results[0].metrics[name] == pytest.approx(value, rel=TOLERANCE, abs=TOLERANCE)
    return results[0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_supervised_run_equals_the_cpus(optimizer):
    def build(device):
        config = {"max_epochs": 3, "accumulate": 2, "grad_clip": 0.3, "ema": {"decay": 0.7}}
        config |= {"optimizer": OPTIMIZERS[optimizer], "device": device, "seed": 0}
        loaders = loader(22, dtype=DTYPE, shuffle=True), loader(10, 3, DTYPE)
        return treadle.SupervisedTrainer(normed(), *loaders, QUIET | config, loss=F.mse_loss)

    assert_same_as_on_cpu(build)


class Spoilt(Regression):
    """Steps 0 and 5 have no finite loss, step 3 no finite gradient, and step 14 a spike."""

    def train_step(self, batch):
        step = self.state.step
        loss = super().train_step([batch[0] * (math.nan if step in (0, 5) else 1), batch[1]])
        if step == 3:
            loss = loss + (self.model[0].bias * 0).sqrt().sum()
        return None if step == 7 else loss * (1e4 if step == 14 else 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_bad_steps_leave_weights_moments_and_buffers_alone(optimizer):
    options = {"optimizer": OPTIMIZERS[optimizer], "spike_guard": {"factor": 100}, "max_steps": 18}
    result = assert_same_as_on_cpu(
        lambda device: make(Spoilt, normed(), device=device, ema=True, **options)
    )
    assert result.skipped_steps == 5


def test_too_many_bad_steps_raise_with_the_weights_intact():
    data = [(torch.full((4, 4), math.nan, dtype=DTYPE), torch.ones(4, 1, dtype=DTYPE))] * 9
    trainer = make(model=normed(), train=data, max_bad_steps=3)
    with pytest.raises(treadle.DivergedError, match="step 2"):
        trainer.fit()
    assert distance(on_cpu(trainer.model), normed()) == 0


def test_hooks_of_the_optimiser_do_not_see_a_bad_step():
    stepped = []
    watch = hook(
        on_fit_start=lambda t: t.optimizer.register_step_post_hook(
            lambda *_: stepped.append(t.state.step)
        )
    )
    make(Spoilt, callbacks=[watch], max_steps=7).fit()
    assert stepped == [1, 2, 4, 6]


def two_networks(device, **config):
    class Paired(treadle.GANTrainer):
        def latents(self, batch):
            spoilt = (self.state.step, self.state.phase) in ((2, "discriminator"), (4, "generator"))
            return batch[1] * (math.nan if spoilt else 1)

    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))
    config |= {"max_steps": 8, "ema": {"decay": 0.5}, "r1_gamma": 1, "r1_every": 3, "seed": 0}
    config |= {"device": device, "optimizer": {"lr": 0.01, "eps": 1e-3}}
    loaders = loader(dtype=DTYPE), loader(8, dtype=DTYPE)
    return Paired(generator.to(DTYPE), mlp(dtype=DTYPE), *loaders, QUIET | config)


def test_gan_with_a_bad_update_in_each_phase_equals_the_cpus():
    assert assert_same_as_on_cpu(two_networks).skipped_steps == 2


class Fourier(nn.Module):
    """Under autocast, its transform is handed 16 bits."""

    def __init__(self, dtype):
        super().__init__()
        self.lift = nn.Linear(12, 12, dtype=dtype)
        self.modes = nn.Parameter(torch.randn(7, dtype=dtype.to_complex()))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(self.lift(x)) * self.modes)


def operator(device, dtype=DTYPE, model=None, **config):
    torch.manual_seed(0)
    x = torch.randn(8, 1, 12, dtype=dtype)  # Twelve is no power of two.
    data = DataLoader(TensorDataset(x, x.roll(1, -1)), 4)
    model = model or Fourier(dtype)
    config |= {"max_epochs": 2, "normalize": ["x", "y"], "ema": True, "seed": 0, "device": device}
    return treadle.OperatorTrainer(model, data, data, QUIET | config)


def test_operator_equals_the_cpus():
    assert_same_as_on_cpu(lambda device: operator(device, optimizer={"eps": 1e-3}))


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_fno_trains_in_16_bits(precision):
    options = {"precision": precision, "grad_scaler": {"init_scale": 8}}
    result = operator(DEVICE, torch.float32, **options).fit()
    assert result.skipped_steps == 0 and math.isfinite(result.metrics["valid/l2"])


@real_only
def test_neuraloperators_fno_trains_in_bf16():
    model = pytest.importorskip("neuralop.models").FNO((4,), 1, 1, 8, n_layers=1)
    assert operator(DEVICE, torch.float32, model, precision="bf16").fit().skipped_steps == 0


@pytest.mark.skipif(DEVICE == "cpu", reason="the CPU's autocast has these rules of its own")
def test_rules_for_fourier_transforms_end_with_the_fit():
    operator(DEVICE, torch.float32, precision="bf16").fit()
    with torch.autocast(DEVICE, torch.bfloat16), pytest.raises(RuntimeError):
        torch.fft.rfft(torch.ones(12, dtype=torch.bfloat16, device=DEVICE))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_resume_is_exact(precision):
    def run(run_dir, steps, seed=0):
        options = {"precision": precision, "deterministic": True, "ema": True, "accumulate": 2}
        train, valid = loader(40, dtype=torch.float32, shuffle=True), loader(dtype=torch.float32)
        model = mlp(dtype=torch.float32, noisy=True)
        options |= {"run_dir": run_dir, "max_steps": steps, "seed": seed, "top_k": 0}
        make(model=model, train=train, valid=valid, **options).fit()
        return {k: v for k, v in final_state(run_dir).items() if k != "monitor"}

    run("run", 7)
    assert_identical(resumed := run("run", 12), run("whole", 12))
    assert distance(resumed["model"], run("control", 12, seed=1)["model"]) > 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_split_batch_gives_the_update_of_a_whole_one(precision):
    def update(batch_size, **options):
        options |= {"optimizer": {"class": "SGD", "lr": 1}, "grad_scaler": {"init_scale": 64}}
        train = loader(14, batch_size, torch.float32)
        trainer = make(
            train=train, dtype=torch.float32, max_steps=1, precision=precision, **options
        )
        trainer.fit()
        return on_cpu(trainer.model)

    tolerance = {"fp32": 1e-5, "bf16": 3e-2, "fp16": 3e-3}[precision]
    assert distance(update(14), update(6, accumulate=3, micro_batch=4)) < tolerance
    assert distance(update(14), update(2)) > 0.1


def test_fp16_overflow_lowers_the_scale_and_spares_the_weights():
    options = {"precision": "fp16", "grad_scaler": {"init_scale": 2**22}, "max_steps": 15}
    result = (trainer := make(dtype=torch.float32, **options)).fit()
    assert 0 < result.skipped_steps < 15
    assert result.metrics["train/loss_scale"] == 2 ** (22 - result.skipped_steps)
    assert 0 < distance(on_cpu(trainer.model), mlp(dtype=torch.float32)) < 0.1


def test_validate_and_predict_equal_the_cpus():
    data = loader(11, 3, DTYPE, shuffle=True)
    ours, cpus = (make(device=device, micro_batch=2) for device in (DEVICE, "cpu"))
    assert ours.validate(data) == pytest.approx(cpus.validate(data), abs=TOLERANCE)
    torch.testing.assert_close(ours.predict(data), cpus.predict(data), rtol=0, atol=TOLERANCE)


def test_validating_leaves_the_devices_random_numbers_alone():
    class Noisy(Regression):
        def train_step(self, batch):
            return super().train_step([batch[0] + torch.randn_like(batch[0]), batch[1]])

    options = {"validate_every": "1 step", "valid": loader(dtype=DTYPE)}
    plain, validated = make(Noisy), make(Noisy, **options)
    plain.fit()
    validated.fit()
    assert distance(on_cpu(plain.model), on_cpu(validated.model)) == 0


@pytest.mark.skipif(NAME == "cpu", reason="the CPU has no such limit")
def test_running_out_of_memory_splits_the_batch():
    if DEVICE == "sim":
        simulated.machine.largest = capacity = 2**20
    else:
        capacity = torch.get_device_module(DEVICE).get_device_properties(0).total_memory

    class Greedy(Regression):
        def train_step(self, batch):  # Two samples fit, and four do not.
            torch.empty(len(batch[0]), capacity * 3 // 10, dtype=torch.uint8, device=self.device)
            return super().train_step(batch)

    with pytest.raises(torch.OutOfMemoryError, match="micro_batch"):
        make(Greedy).fit()
    split, plain = make(Greedy, on_oom="split"), make()
    assert newest(split.fit().run_dir)["loop"]["micro_batch"]["found"] in (1, 2)  # Or fragments.
    plain.fit()
    assert distance(on_cpu(split.model), on_cpu(plain.model)) < TOLERANCE


def test_what_the_user_made_on_the_cpu_follows_to_the_device():
    def run(steps):
        model = mlp(dtype=DTYPE)
        given = {"optimizer": torch.optim.Adagrad(model.parameters())}
        trainer = make(model=model, given=given, run_dir="run", max_steps=steps)
        if steps == 2:
            trainer.state.extra["centre"] = torch.ones(2, device=DEVICE)
        assert trainer.fit().steps == steps
        return trainer

    run(2)
    assert run(4).state.extra["centre"].device.type == DEVICE


def test_rate_on_the_device_is_no_change_at_a_resume(caplog):
    for steps in (2, 4):
        model = mlp(dtype=DTYPE).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1, device=DEVICE))
        given = {"scheduler": (torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "step")}
        make(model=model, given=given, run_dir="run", max_steps=steps).fit()
    assert "max_steps" in caplog.text and "optimiser" not in caplog.text


def test_float64_data_trains_on_any_device():
    trainer = make(train=DataLoader(points(dtype=torch.float64), 4))
    assert trainer.fit().skipped_steps == 0


def test_check_trainer_and_trial_runs_work_there():
    assert check_trainer(lambda: make(model=nn.Sequential(mlp(dtype=DTYPE), nn.Dropout(0.1))))
    assert not torch.are_deterministic_algorithms_enabled()
    trainer = make()
    shares = [value for name, value in trainer.benchmark(3, 1).items() if name.endswith("_share")]
    assert 0 < sum(shares) <= 1 and trainer.find_lr(steps=10).suggestion > 0
    assert distance(on_cpu(trainer.model), mlp(dtype=DTYPE)) == 0


@pytest.mark.usefixtures("compiler")
def test_compiled_run_equals_the_eager_one():
    compiled, eager = make(compile=True, accumulate=2), make(accumulate=2)
    compiled.fit()
    eager.fit()
    assert distance(on_cpu(compiled.model), on_cpu(eager.model)) < TOLERANCE


@pytest.mark.usefixtures("compiler")
@pytest.mark.skipif(not backends.torch_is_at_least(2, 11), reason="too old")
def test_compiled_step_equals_the_eager_one(caplog):
    options = {"schedules": {"lr": {}}, "ema": True}

    def trainer(**more):
        model = normed()
        given = {"optimizer": torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)}
        return make(model=model, given=given, **options, **more)

    compiled, eager = trainer(compile="step"), trainer()
    compiled.fit()
    eager.fit()
    assert "compile: step" not in caplog.text
    assert distance(on_cpu(compiled.model), on_cpu(eager.model)) < TOLERANCE


@real_only
@pytest.mark.parametrize("kind", ["ddp", "allreduce"])
def test_one_rank_reduces_over_the_devices_own_back_end(kind, monkeypatch):
    """A run on one rank would reduce nothing, so it is handed the reducer of a larger one."""

    def make_reducer(strategy, *_):
        if kind == "ddp":
            return ddp.DDP(strategy.world, strategy.modules.parameters)
        return reducers.AllReduce(strategy.world)

    (alone := make(Spoilt, max_steps=9)).fit()
    monkeypatch.setattr("treadle.model.strategy.Strategy.make_reducer", make_reducer)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", ""))
    backend = world.backend_for(alone.device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert (reduced := make(Spoilt, max_steps=9)).fit().skipped_steps == 4
    finally:
        dist.destroy_process_group()
    assert distance(on_cpu(reduced.model), on_cpu(alone.model)) < TOLERANCE


def on_ranks(strategy, optimizer):
    trainer = make(optimizer=OPTIMIZERS[optimizer], **strategy_options(strategy))
    trainer.fit()
    return {key: value.cpu() for key, value in whole(trainer.model).items()}


@cuda_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "allreduce", *FSDP])
def test_two_gpus_equal_one_process(strategy):
    optimizer = "sgd" if strategy == "fsdp" else "adamw"
    (alone := make(accumulate=2, optimizer=OPTIMIZERS[optimizer])).fit()
    assert distance(treadle.launch(on_ranks, 2, strategy, optimizer), on_cpu(alone.model)) < 1e-9


def test_contrastive_run_equals_the_cpus():
    class Matching(treadle.ContrastiveTrainer):
        def embed(self, batch):
            return self.model(batch[0]), batch[1]

        def joint_loss(self, guesses, truths):
            return (guesses - truths.T).square().neg().log_softmax(1).diagonal().neg().mean()

    options = {"accumulate": 3, "optimizer": OPTIMIZERS["sgd"], "valid": loader(dtype=DTYPE)}
    assert_same_as_on_cpu(lambda device: make(Matching, normed(), device=device, **options))
