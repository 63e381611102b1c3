"""Trained 16-bit parameters lose no update."""

import pytest
import torch
from torch import nn

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import Regression, distance, hook, loader, make, mlp, stop_at, weights
from treadle import ConfigError
from treadle.cli import main


def tuner(dtype, *callbacks, frozen=False, **options):
    model = mlp(dtype=torch.bfloat16, noisy=True).to(dtype)
    model[0].requires_grad_(not frozen)
    options = {"optimizer": {"lr": 2e-5}, "max_epochs": 4, "seed": 0} | options
    data = loader(dtype=torch.float32)
    return make(model=model, train=data, valid=data, callbacks=callbacks, **options)


def fitted(trainer):
    trainer.fit()
    return whole(trainer.model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_trains_as_an_fp32_model_does_under_that_autocast(precision):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    wide = tuner(dtype, precision=precision)
    wide.model.float()
    assert distance(fitted(narrow := tuner(dtype)), fitted(wide)) == 0
    assert narrow.validate() == wide.validate() and narrow.config.precision == "fp32"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bf16_true_opts_out_and_loses_small_updates(dtype):
    found = fitted(tuner(dtype, precision="bf16-true"))["0.weight"]
    unmoved = found == mlp(dtype=torch.bfloat16, noisy=True)[0].weight
    assert found.dtype == torch.bfloat16 and unmoved.float().mean() > 0.8


def test_frozen_parameters_stay_narrow_and_exports_are_narrow_again():
    found = fitted(trainer := tuner(torch.bfloat16, frozen=True, run_dir="run", ema=True))
    assert (found["0.weight"].dtype, found["4.weight"].dtype) == (torch.bfloat16, torch.float32)
    assert main(["export", "run", "out.pt", "--which", "last"]) == 0
    with trainer.eval_weights():
        assert_same(trainer.model.state_dict(), torch.load("out.pt"))
        assert {param.dtype for param in trainer.model.parameters()} == {torch.bfloat16}
    assert_same(weights(trainer.model), found)


def assert_same(a, b):
    assert distance(a, b) == 0 and all(a[key].dtype == b[key].dtype for key in a)


@pytest.mark.parametrize("stop", [3, 8])
def test_thawed_parameter_is_widened_and_resumes_exactly(stop):
    def run(run_dir, *more):
        thaw = hook(on_epoch_start=lambda t: t.model[0].requires_grad_(t.state.epoch > 0))
        return fitted(tuner(torch.bfloat16, thaw, *more, frozen=True, run_dir=run_dir, ema=True))

    run("run", stop_at(stop))
    assert_same(found := run("run"), run("whole"))
    assert found["0.weight"].dtype == torch.float32


def test_thaw_without_any_autocast_is_refused():
    class Casting(Regression):
        def train_step(self, batch):
            return self.model[1](self.model[0](batch[0].bfloat16()).float()).mean()

    model = nn.Sequential(nn.Linear(4, 4).bfloat16().requires_grad_(False), nn.Linear(4, 1))
    thaw = hook(on_epoch_start=lambda t: t.model.requires_grad_(True))
    with pytest.raises(ConfigError, match="Set precision to bf16"):
        make(Casting, model, callbacks=[thaw]).fit()


def test_trial_leaves_the_dtypes_as_they_were():
    (trainer := tuner(torch.bfloat16)).benchmark(2, 0)
    assert_same(weights(trainer.model), weights(tuner(torch.bfloat16).model))


def on_ranks(strategy):
    options = strategy_options(strategy) | {"precision": "bf16", "frozen": True}
    options["optimizer"] = {"lr": 2e-5, "fused": False}  # Only one of the two could be fused.
    narrow, wide = (
        tuner(d, run_dir=f"{strategy}{d}", **options) for d in (torch.bfloat16, torch.float32)
    )
    return distance(fitted(narrow), fitted(wide))


@pytest.mark.slow
def test_so_it_does_on_ranks(tmp_path):
    found = run_cases(2, {s: (on_ranks, s) for s in STRATEGIES}, tmp_path)
    assert found == dict.fromkeys(STRATEGIES, [0, 0])  # noqa: RUF024
