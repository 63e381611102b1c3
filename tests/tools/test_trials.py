from pathlib import Path

import pytest
import torch
import torchmetrics
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from tests.checkpoint.test_resume import Busy, Remembering, Tally
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    final_state,
    hook,
    loader,
    make,
    mlp,
)
from treadle.testing import check_trainer


def build(run_dir):
    model = mlp(noisy=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    given = {
        "optimizer": optimizer,
        "scheduler": (torch.optim.lr_scheduler.LinearLR(optimizer, 0.1), "step"),
    }
    train = DataLoader(Augmented(), 4, sampler=Remembering())
    options = {
        "schedules": {"noise": {"peak": 1, "decay": "constant"}},
        "ema": True,
        "seed": 0,
        "run_dir": run_dir,
    }
    return make(Busy, model, train, callbacks=[Tally()], given=given, **options)


@pytest.mark.parametrize("trial", ["benchmark", "find_lr"])
def test_trials_leave_the_trainer_as_it_was(trial):
    trainer = build("tried")
    generator = torch.get_rng_state()
    getattr(trainer, trial)()
    assert not hasattr(trainer, "late") and torch.equal(generator, torch.get_rng_state())
    assert trainer.state.step == 0 and not list(Path().iterdir())
    trainer.fit()
    build("plain").fit()
    assert_identical(final_state("tried"), final_state("plain"))


def test_benchmark_gives_its_figures():
    figures = make(max_epochs=10).benchmark(steps=10)
    assert figures["samples_per_second"] == pytest.approx(4 * figures["steps_per_second"])
    assert figures["projected_seconds"] == pytest.approx(50 / figures["steps_per_second"])
    shares = [figures[f"{part}_share"] for part in ("data", "forward", "backward", "update")]
    assert min(shares) > 0 and sum(shares) <= 1 and figures["peak_memory_mb"] > 0


def test_suggested_rate_trains_well_and_is_plotted():
    options = {"train": loader(64, 64), "max_steps": 50}
    found = make(optimizer="SGD", schedules={"lr": {}}, **options).find_lr(plot="range.png")
    assert Path("range.png").stat().st_size and len(found.rates) < 100

    def loss(rate):
        return make(optimizer={"class": "SGD", "lr": rate}, **options).fit().metrics["train/loss"]

    assert loss(found.suggestion) < min(loss(found.suggestion / 100), loss(found.suggestion * 100))


def test_range_test_leaves_a_private_optimizer_as_it_was():
    optimizer = torch.optim.Adam((model := mlp()).parameters(), 1e-3)
    make(type("Own", (Regression,), {"build_optimizer": lambda self: optimizer}), model).find_lr()
    assert optimizer.param_groups[0]["lr"] == 1e-3 and not optimizer.state


@pytest.mark.parametrize("trial", ["benchmark", "find_lr"])
def test_trials_start_the_way_fit_does(trial):
    calls, sizes = [], set()

    def start_epoch(trainer):
        calls.append("epoch")
        trainer.train_loader = loader(20, 5)

    class Measuring(Regression):
        def train_step(self, batch):
            sizes.add(len(batch[0]))
            return super().train_step(batch)

    callback = hook(on_fit_start=lambda trainer: calls.append("fit"), on_epoch_start=start_epoch)
    getattr(trainer := make(Measuring, callbacks=[callback]), trial)()
    assert calls == ["fit", "epoch"] and sizes == {5} and trainer.train_loader.batch_size == 4


def test_range_test_fills_a_rate_that_is_a_tensor():
    rate, seen = torch.tensor(0.5), []
    optimizer = torch.optim.SGD((model := mlp()).parameters(), rate)
    note = hook(before_update=lambda trainer: seen.append(float(rate)))
    found = make(model=model, callbacks=[note], given={"optimizer": optimizer}).find_lr()
    assert seen == pytest.approx(found.rates) and optimizer.param_groups[0]["lr"] is rate == 0.5


def test_trial_between_two_fits_changes_neither():
    for name in ("tried", "plain"):
        (trainer := build(name)).fit()
        if name == "tried":
            trainer.benchmark(steps=2, warmup=0)
        trainer.config.max_epochs = 3
        trainer.fit()
    assert_identical(final_state("tried"), final_state("plain"))


class Counted(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def test_trial_puts_back_extra_state_counts_added_groups_and_a_pruned_layers_weights():
    class Growing(Regression):
        def on_fit_start(self):
            self.optimizer.add_param_group({"params": [self.model.bias]})
            prune.identity(self.model, "weight")

        def train_step(self, batch):
            self.mean.update(batch[0])
            self.state.extra["last"] = loss = super().train_step(batch)
            return loss

    model = Counted(4, 1).double()
    weight, before = model.weight, model.weight.detach().clone()
    optimizer = torch.optim.Adam([weight], 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    trainer = make(Growing, model, given={"optimizer": optimizer, "scheduler": (scheduler, "step")})
    trainer.mean = torchmetrics.MeanMetric()
    trainer.benchmark(steps=2)
    assert torch.equal(weight, before) and not (model.calls or trainer.mean.update_count)
    assert len(optimizer.param_groups) == len(scheduler.lr_lambdas) == 1
    assert not (optimizer.state or trainer.state.extra or scheduler.last_epoch)


def test_trials_call_the_hook_that_prepares_a_step():
    class Acting(Regression):
        def on_step_start(self):
            assert not open_steps
            open_steps.append(self.state.step)
            self.factor = 2.0
            self.optimizer.param_groups[0]["lr"] = 0.0

        def on_step_end(self):
            open_steps.clear()

        def train_step(self, batch):
            return self.factor * super().train_step(batch)

    open_steps, trainer = [], make(Acting)
    assert trainer.benchmark(2, 0)["steps_per_second"] > 0
    assert check_trainer(lambda: make(Acting))
    assert len(make(Acting).find_lr(1e-3, 1e4, 50).rates) < 50  # At a rate of 0 it would not turn.


@pytest.mark.parametrize("trial", ["dry_run", "benchmark", "find_lr"])
def test_trial_puts_back_a_private_scheduler(trial):
    class Stepping(Regression):
        def on_step_start(self):
            pass

        def on_step_end(self):
            self._scheduler.step()

    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    trainer = make(Stepping, model, given={"optimizer": optimizer})
    trainer._scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    getattr(trainer, trial)()
    assert trainer._scheduler.last_epoch == 0 and optimizer.param_groups[0]["lr"] == 0.1


def test_held_group_of_a_private_optimiser_stays_its_own():
    trainer = make()
    trainer._optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    (group,) = trainer._optimizer.param_groups
    trainer.dry_run()
    group["lr"] = 0.5
    assert trainer._optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("trial", ["dry_run", "benchmark", "find_lr"])
@pytest.mark.parametrize("is_callback", [False, True])
def test_trial_puts_back_what_an_unsaved_optimiser_trains(trial, is_callback):
    class Tuning:
        def on_fit_start(self, trainer):
            optimizer.add_param_group({"params": [late]})

        def on_step_start(self, trainer):
            pass

        def on_step_end(self, trainer):
            (early + late).sum().backward()
            optimizer.step()

    early, late = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.Adam([early], 0.1)
    trainer = make(callbacks=[tuning := Tuning()])
    (tuning if is_callback else trainer)._optimizer = optimizer
    getattr(trainer, trial)()
    assert (early.item(), early.grad, len(optimizer.param_groups)) == (0, None, 1)
    assert not optimizer.state
    trainer.fit()
    assert early.item() < 0


def test_trial_puts_back_a_callbacks_own_module():
    def on_step_end(trainer):
        callback.norm(torch.arange(4.0)[:, None])
        callback.norm.weight.data += 1

    callback = hook(on_step_end=on_step_end)
    callback.norm, callback.lazy = torch.nn.BatchNorm1d(1), torch.nn.LazyLinear(1)
    callback.optimizer = torch.optim.Adam(callback.lazy.parameters())
    make(callbacks=[callback]).dry_run()
    assert_identical(callback.norm.state_dict(), torch.nn.BatchNorm1d(1).state_dict())
