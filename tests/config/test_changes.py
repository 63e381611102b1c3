"""A hook's change to the config is part of the run."""

import dataclasses

import pytest
import torch

from tests.support import Regression, assert_identical, final_state, hook, make, newest, stop_at
from treadle import TrainConfig


@dataclasses.dataclass
class GainConfig(TrainConfig):
    gains: tuple[float, ...] = (1.0,)


class Ramping(Regression):
    config_class = GainConfig

    def on_epoch_start(self):
        self.config.extra["gain"] *= 0.5  # A resume repeats this hook.

    def on_step_end(self):
        if self.state.step == 2:
            self.config.accumulate = 2
            self.config.ema.decay = 0.1
            self.config.gains = (2.0, 3.0)
            self.config.extra["late"] = self.config.extra.pop("early")

    def train_step(self, batch):
        assert isinstance(self.config.gains, tuple)
        return super().train_step(batch) * self.config.extra["gain"] * sum(self.config.gains)


def ramping(run_dir, *callbacks, extra=None, **config):
    config |= {"optimizer": "SGD", "ema": {"decay": 0.9}, "max_steps": 8, "seed": 0}
    extra = {"gain": 8.0, "early": 1} | (extra or {})
    return make(Ramping, callbacks=callbacks, run_dir=run_dir, extra=extra, **config)


@pytest.mark.parametrize("step", [1, 2, 4, 5])
def test_edits_survive_a_resume_and_happen_once(step):
    ramping("run", stop_at(step)).fit()
    (resumed := ramping("run")).fit()
    (unbroken := ramping("whole")).fit()
    assert_identical(final_state("run"), final_state("whole"))
    assert resumed.config.extra == unbroken.config.extra == {"gain": 1.0, "late": 1}
    assert resumed.state.samples == 48


def test_new_value_at_launch_wins_over_an_edit_and_leaves_the_other_edits():
    ramping("run", stop_at(3)).fit()
    resumed = ramping("run", stop_at(4), accumulate=3, extra={"note": "mine"})
    resumed.fit()
    assert resumed.config.accumulate == 3
    assert resumed.config.extra == {"gain": 4.0, "late": 1, "note": "mine"}


def test_object_that_a_repeated_hook_puts_into_the_config_stays_an_object():
    def run(steps):
        keep = hook(on_fit_start=lambda trainer: trainer.config.extra.update(function=abs))
        (trainer := make(callbacks=[keep], run_dir="run", max_steps=steps)).fit()
        return trainer.config.extra["function"]

    assert run(2) is run(4) is abs


def test_edit_that_has_no_effect_is_pointed_out_and_has_none_after_a_resume(caplog):
    clip = hook(on_step_end=lambda trainer: setattr(trainer.config, "grad_clip", 1e-3))
    for steps in (3, 6):
        make(callbacks=[clip], run_dir="run", max_steps=steps, seed=0).fit()
    assert "config.grad_clip is read when a run starts" in caplog.text
    make(run_dir="plain", max_steps=6, seed=0).fit()
    assert_identical(newest("run")["model"], newest("plain")["model"])


def test_trial_leaves_the_config_as_it_was():
    (trainer := ramping("run")).benchmark(steps=1, warmup=0)
    assert trainer.config == ramping("run").config


def test_starting_hook_edits_again_if_the_checkpoint_has_no_record_of_edits():
    double = hook(on_fit_start=lambda trainer: setattr(trainer.config, "accumulate", 2))
    path = make(callbacks=[double], run_dir="run", max_steps=1).fit().last_checkpoint
    torch.save({k: v for k, v in newest("run").items() if k != "config_edits"}, path)  # As in 0.1.
    resumed = make(callbacks=[double], run_dir="run", max_steps=2)
    assert resumed.fit().metrics["train/samples"] == 16
