from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.loop.test_resume import Busy, Remembering, Tally
from tests.support import Augmented, Regression, assert_identical, final_state, loader, make, mlp


def build(run_dir):
    model = mlp(noisy=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    given = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 0.1),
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
