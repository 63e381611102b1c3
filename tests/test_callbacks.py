import os
import sys

import optuna
import pytest

from tests.distributed.ranks import run_cases
from tests.support import checkpoints, loader, make, rows
from treadle import ConfigError
from treadle.callbacks import OptunaPruning


def pruned_run():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1e-9, n_warmup_steps=1))
    trial = study.ask() if os.environ.get("RANK", "0") == "0" else None
    trainer = make(valid=loader(), callbacks=[OptunaPruning(trial)], run_dir="run", max_epochs=9)
    with pytest.raises(optuna.TrialPruned):
        trainer.fit()
    return trainer.state.epoch, study.trials and study.trials[0].intermediate_values


def test_pruned_run_is_reported_and_closed():
    epoch, reported = pruned_run()
    assert epoch == 2 and list(reported.values()) == [row["valid/loss"] for row in rows("run")]
    assert checkpoints("run")[-1] == 10


@pytest.mark.slow
def test_all_ranks_are_pruned(tmp_path):
    assert [epoch for epoch, _ in run_cases(2, {0: (pruned_run,)}, tmp_path)[0]] == [2, 2]


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ConfigError, match=r"treadle\[optuna\]"):
        OptunaPruning(None)
