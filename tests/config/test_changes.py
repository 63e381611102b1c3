"""A hook's change to the config is part of the run."""

import dataclasses
from pathlib import Path

import pytest
import torch

from tests.support import (
    Regression,
    assert_identical,
    distance,
    final_state,
    hook,
    make,
    mlp,
    newest,
    stop_at,
)
from treadle import ConfigError, DivergedError, TrainConfig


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


def test_clipping_that_a_hook_turns_on_holds_from_then_on():
    options = {"run_dir": "run", "optimizer": {"class": "SGD", "lr": 1}}
    clip = hook(on_epoch_end=lambda trainer: setattr(trainer.config, "grad_clip", 1e-6))
    (first := make(callbacks=[clip], max_steps=5, **options)).fit()
    (second := make(max_steps=8, **options)).fit()
    assert distance(first.model, mlp()) > 0.1 and 0 < distance(first.model, second.model) < 3e-6


def test_hook_may_lower_the_number_of_bad_steps():
    lower = hook(on_fit_start=lambda trainer: setattr(trainer.config, "max_bad_steps", 2))
    with pytest.raises(DivergedError, match="2 updates in a row"):
        make(
            train=[(torch.full((2, 4), torch.nan).double(), torch.ones(2, 1).double())] * 5,
            callbacks=[lower],
        ).fit()


@pytest.mark.parametrize("when", ["on_fit_start", "on_epoch_start", "on_step_end", "on_epoch_end"])
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("max_steps", lambda config: setattr(config, "max_steps", 3)),
        ("optimizer.lr", lambda config: config.optimizer.update(lr=0.5)),
        ("ema.buffers", lambda config: setattr(config.ema, "buffers", "average")),
    ],
)
def test_edit_that_could_have_no_effect_is_refused(when, name, edit):
    with pytest.raises(ConfigError, match=f"config.{name} was changed during the run"):
        make(callbacks=[hook(**{when: lambda trainer: edit(trainer.config)})], ema=True).fit()


def test_run_goes_on_once_the_refused_edit_is_taken_out():
    def edit(trainer):
        trainer.config.log_every, trainer.config.optimizer["nesterov"] = "1 step", True

    with pytest.raises(ConfigError, match="was changed during the run"):
        make(callbacks=[hook(on_step_end=edit)], run_dir="run", save_every="1 step").fit()
    assert newest("run")["step"] == 1 and make(run_dir="run").fit().steps == 10


def test_only_changes_that_bear_on_the_result_are_reported(caplog):
    make(run_dir="run", max_steps=2).fit()
    make(run_dir="run", max_steps=4, log_every="1 step", top_k=3).fit()
    assert "Changed since the checkpoint: max_steps: 2 -> 4." in caplog.text


def test_passwords_and_tokens_reach_the_program_and_not_the_run_folder():
    extra = {"hub_token": "s3cret", "pad_token": "<pad>", "db": "sql://me:s3cret@host/x?sig=s3cret"}
    for steps in (2, 4):
        (trainer := make(run_dir="run", max_steps=steps, extra=extra)).fit()
    assert trainer.config.extra == extra
    assert not [path for path in Path("run").rglob("*.*") if b"s3cret" in path.read_bytes()]
    recorded = {"hub_token": "***", "pad_token": "<pad>", "db": "sql://me:***@host/x?sig=***"}
    assert newest("run")["config"]["extra"] == recorded


def test_trial_leaves_the_config_as_it_was():
    (trainer := ramping("run")).benchmark(steps=1, warmup=0)
    assert trainer.config == ramping("run").config


def test_starting_hook_edits_again_if_the_checkpoint_has_no_record_of_edits():
    double = hook(on_fit_start=lambda trainer: setattr(trainer.config, "accumulate", 2))
    path = make(callbacks=[double], run_dir="run", max_steps=1).fit().last_checkpoint
    torch.save({k: v for k, v in newest("run").items() if k != "config_edits"}, path)  # As in 0.1.
    resumed = make(callbacks=[double], run_dir="run", max_steps=2)
    assert resumed.fit().metrics["train/samples"] == 16
