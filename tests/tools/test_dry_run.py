"""A dry run meets what a long one would, and leaves no trace."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import (
    Regression,
    assert_identical,
    distance,
    final_state,
    hook,
    loader,
    make,
    mlp,
)
from tests.trainers.test_gan import gan
from treadle import CheckpointError, ConfigError
from treadle.engine import hooks


class Counting(Regression):
    calls = 0

    def on_step_end(self):
        self.calls += 1
        self.state.extra["seen"] = self.calls


def job(run_dir, *callbacks, **options):
    model = mlp(noisy=True)
    model.register_parameter("spare", nn.Parameter(torch.zeros(3, dtype=torch.float64)))
    given = {"optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}
    options = {"scheduler": "CosineAnnealingLR", "ema": True, "run_dir": run_dir} | options
    return make(Counting, model, loader(shuffle=True), loader(400), callbacks, given, **options)


def test_it_runs_every_hook_and_reports(capsys):
    called = set()
    noting = hook(**{n: lambda *_, name=n: called.add(name) for n in hooks.NAMES})
    report = job("run", noting).dry_run()
    assert called == set(hooks.NAMES) and report.no_gradient == ["model.spare"]
    assert ("model.0", "Linear", (4, 8), 40) in report.layers
    assert report.projected_seconds > 0 and report.peak_memory_mb > 0
    assert "valid/loss" in report.metrics and str(report) in capsys.readouterr().out


def test_it_leaves_no_trace():
    (trainer := job("run")).dry_run()
    assert not list(Path().iterdir()) and trainer.calls == trainer.state.step == 0
    trainer.fit(), job("whole").fit()
    assert_identical(final_state("run"), final_state("whole"))


def test_it_meets_faults_of_an_epochs_end_a_save_and_a_reload():
    class Unloadable:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if state is not None and self.has_saved:
                raise KeyError("version")

        has_saved = False

        def on_checkpoint(self, trainer, path):
            type(self).has_saved = True

    with pytest.raises(ZeroDivisionError):
        job("run", hook(on_epoch_end=lambda t: 1 / 0)).dry_run()
    with pytest.raises(CheckpointError):
        job("run", hook(on_epoch_end=lambda t: t.state.extra.update(file=Path()))).dry_run()
    with pytest.raises(KeyError):
        job("run", Unloadable()).dry_run()


def test_gan_has_gradients_in_both_networks():
    assert gan().dry_run().no_gradient == []


def on_ranks(strategy):
    trainers = [job(f"{strategy}{n}", **strategy_options(strategy)) for n in range(2)]
    report = trainers[0].dry_run()
    for trainer in trainers:
        trainer.fit()
    return report.no_gradient, distance(*(whole(trainer.model) for trainer in trainers))


@pytest.mark.slow
def test_on_ranks(tmp_path):
    for outcomes in run_cases(2, {s: (on_ranks, s) for s in STRATEGIES}, tmp_path).values():
        assert outcomes == [(["model.spare"], 0)] * 2


def test_it_tells_of_a_loss_that_a_job_on_ranks_would_be_refused_for(capsys):
    summing = type("Summing", (Regression,), {"train_step": lambda t, b: t.model(b[0]).sum()})
    assert job("run").dry_run().split_exact
    assert make(summing).dry_run().split_exact is False
    assert "return treadle.Sum(loss)" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="accumulate=2 changes"):
        make(summing, accumulate=2).dry_run()
