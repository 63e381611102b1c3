"""Validations before `monitor_from` count for neither the best checkpoint nor patience."""

import pytest

from tests.support import hook, loader, make, signal_at
from treadle import ConfigError

SCORES = [0, 9, 9, 5, 3, 4, 4, 1]


def scripted(*callbacks, **config):
    give = hook(on_valid_end=lambda t, metrics: metrics.update(loss=SCORES[t.state.epoch - 1]))
    config = {"max_epochs": 8, "monitor": "loss", "patience": 2, "run_dir": "run"} | config
    return make(valid=loader(), callbacks=[give, *callbacks], **config)


@pytest.mark.parametrize(
    ("start", "best", "steps"), [(None, 0, 15), ("4 epochs", 3, 35), ("16 steps", 3, 35)]
)
def test_earlier_validations_do_not_count(start, best, steps):
    result = scripted(monitor_from=start).fit()
    assert (result.best_metric, result.steps, result.stop_reason) == (best, steps, "patience")


def test_resume_changes_nothing():
    with pytest.raises(SystemExit):
        scripted(signal_at(12), monitor_from="4 epochs").fit()
    assert scripted(monitor_from="4 epochs").fit().best_checkpoint.name == "step-00000025.pt"


@pytest.mark.parametrize("keep_last", [0, 1])
def test_run_that_ends_sooner_has_its_last_weights_to_test(keep_last):
    trainer = scripted(monitor_from="4 epochs", max_epochs=2, keep_last=keep_last)
    result = trainer.fit()
    assert result.best_checkpoint is result.best_metric is None
    assert trainer.test(loader())["test/loss"] == 9
    trainer.callbacks.clear()
    assert trainer.test(loader())["test/loss"] == result.metrics["valid/loss"]


def test_bare_number_is_refused():
    with pytest.raises(ConfigError, match=r"monitor_from.*unit"):
        scripted(monitor_from=5)
