"""State that saving or loading would change, unless it is looked after."""

import pytest
import torch
from torch import nn

from tests.support import Regression, assert_identical, final_state, hook, loader, make, mlp, newest
from treadle.weights.state_dicts import load_into


def assert_resumes_exactly(build):
    def run(run_dir, steps):
        build(run_dir=run_dir, max_steps=steps, seed=0).fit()
        return final_state(run_dir)

    run("run", 6)
    assert_identical(resumed := run("run", 12), run("whole", 12))
    return resumed


def test_rate_that_is_a_tensor_keeps_its_cuts():
    def halve(trainer):
        trainer.optimizer.param_groups[0]["lr"] *= 0.5

    def build(**config):
        optimizer = torch.optim.Adam((model := mlp()).parameters(), lr=torch.tensor(0.5**4))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
        options = {"given": {"scheduler": plateau}, "validate_every": "2 steps"}
        return make(
            model=model, valid=loader(), callbacks=[hook(on_epoch_start=halve)], **options | config
        )

    saved = assert_resumes_exactly(build)["optimizers"]["train"]
    assert saved["optimizer"]["param_groups"][0]["lr"] == 0.5 ** (4 + 5 + 3)
    assert saved["initial"][0]["lr"] == 0.5**4


def test_rate_stays_the_tensor_that_groups_share_and_the_user_holds():
    def build(**config):
        model, rate = mlp(), torch.tensor(0.05)
        optimizer = torch.optim.Adam([{"params": [p]} for p in model.parameters()], lr=rate)
        decay = hook(on_step_end=lambda _: rate.mul_(0.9))
        return make(model=model, callbacks=[decay], given={"optimizer": optimizer}, **config)

    assert_resumes_exactly(build)


class WideMomentum(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            wide = self.state[param].setdefault("wide", torch.zeros(param.shape))
            param.data.sub_(wide.lerp_(param.grad.float(), 0.1), alpha=0.1)


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [("NAdam", torch.float64), (WideMomentum, torch.bfloat16)]
)
def test_optimiser_state_keeps_its_own_dtype(optimizer, dtype):
    def build(**config):
        data = loader(dtype=dtype)
        return make(model=mlp(dtype=dtype), train=data, optimizer={"class": optimizer}, **config)

    assert_resumes_exactly(build)


def test_optimiser_state_follows_a_converted_model():
    make(run_dir="run", max_steps=2).fit()
    narrow = {"model": mlp(dtype=torch.float32), "train": loader(dtype=torch.float32)}
    make(run_dir="run", resume="run", max_steps=4, **narrow).fit()
    moments = newest("run")["optimizers"]["train"]["optimizer"]["state"][0]
    assert moments["exp_avg"].dtype == torch.float32


def test_empty_bytes_come_back():
    (trainer := make(run_dir="run")).state.extra["rest"] = {b"": [b"", b"a"]}
    trainer.fit()
    assert newest("run")["extra"] == {"rest": {b"": [b"", b"a"]}}


@pytest.mark.parametrize("unfilled", [None, torch.empty(0)])
@pytest.mark.parametrize("when", ["on_fit_start", "on_step_end"])
def test_average_of_a_model_whose_buffer_is_filled_later(unfilled, when):
    def build(**config):
        (model := mlp()).register_buffer("centre", unfilled if unfilled is None else torch.empty(0))
        fill = hook(**{when: lambda t: setattr(t.model, "centre", torch.ones(3))})
        return make(model=model, valid=loader(), callbacks=[fill], ema=True, **config)

    assert assert_resumes_exactly(build)["model"]["centre"].tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_buffer_that_was_none_is_loaded_onto_the_device():
    def holder(value):
        (module := nn.Sequential(mlp())).register_buffer("centre", value)
        return module

    def build(value, **config):
        trainer = make(model=holder(value), run_dir="run", **config)
        trainer.bare = nn.Module()
        trainer.bare.register_buffer("centre", value)
        return trainer

    build(torch.ones(3)).fit()
    (resumed := build(None, device="meta")).fit()
    load_into(loaded := holder(None).to("meta"), newest("run")["model"], "run")
    assert resumed.model.centre.is_meta and resumed.bare.centre.is_meta and loaded.centre.is_meta


class Weighted(Regression):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gains = {"fit": nn.Parameter(torch.ones((), dtype=torch.float64))}

    def build_optimizer(self):
        return torch.optim.Adam([*self.model.parameters(), *self.gains.values()])

    def train_step(self, batch):
        return super().train_step(batch) * self.gains["fit"]


def test_parameter_in_a_dict_is_saved():
    saved = assert_resumes_exactly(lambda **config: make(Weighted, **config))
    assert saved["self.gains.fit"]["0"] < 1


def test_schedules_fill_settings_that_are_tensors():
    def build(**config):
        rate, betas = torch.tensor(0.5), (torch.tensor(0.8), torch.tensor(0.9))
        optimizer = torch.optim.Adam((model := mlp()).parameters(), rate, betas)

        def check(trainer):
            group = optimizer.param_groups[0]
            assert group["lr"] is rate and group["betas"][0] is betas[0]
            assert rate == pytest.approx(0.5 * min(trainer.state.step / 4, 1))
            assert betas[0] == pytest.approx(0.8 * min(trainer.state.step / 4, 1))

        rising = {"warmup": "4 steps", "decay": "constant"}
        config |= {"given": {"optimizer": optimizer}, "schedules": {"lr": rising, "beta1": rising}}
        return make(model=model, callbacks=[hook(on_step_end=check)], **config)

    assert_resumes_exactly(build)
