"""Stored runs keep opening. No fixture is ever made again.

`SETS` come from tests/stored.py. Each other fixture was made by its builder here, with 7 steps.
The run `ema` of release 0.3.0 is that of release 0.2.0, taken on to step 8.
"""

import copy
import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests import stored
from tests.distributed.ranks import needs_fsdp, run_cases, strategy_options
from tests.stored import X, Y, filled
from tests.support import QUIET, assert_identical, distance, hook, make, newest, rows, signal_at
from treadle.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
SETS = ["release-0.2.0", "format-3", "format-4", "release-0.3.0", "release-0.4.0"]


def plain(**config):
    data = DataLoader(TensorDataset(X, Y), 4)
    config |= {"ema": {"decay": 0.5}, "patience": 9, "log_every": "4 steps"}
    config["scheduler"] = {"class": "StepLR", "step_size": 3}
    config["optimizer"] = {"class": "SGD", "lr": 0.1, "momentum": 0.9}
    count = hook(
        on_step_end=lambda t: t.state.extra.update(count=t.state.extra.get("count", 0) + 1)
    )
    model = filled(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    return make(model=model, train=data, valid=data, callbacks=[count], **config)


def operator(**config):
    data = DataLoader(TensorDataset(X[:, None], 2 + X[:, None].roll(1, -1)), 4)
    config |= QUIET | {"normalize": ["x", "y"], "pictures": {"batches": []}, "top_k": 0}
    return treadle.OperatorTrainer(filled(nn.Conv1d(1, 1, 3, padding=1)), data, data, config)


def gan(**config):
    config |= QUIET | {"latent_dim": 2, "path_length": 1, "ema": {"decay": 0.5}}
    return treadle.GANTrainer(
        filled(nn.Linear(2, 4)), filled(nn.Linear(4, 1)), DataLoader(X, 4), config=config
    )


def sharded(**config):
    """Stored by two ranks under fsdp. One process takes the same samples in each step."""
    model = filled(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))
    options = strategy_options("fsdp") if config["max_steps"] == 7 else {"accumulate": 2}
    data = DataLoader(TensorDataset(X, Y), 2)
    return make(model=model, train=data, ema={"decay": 0.5}, **config | options)


def continued(fixture, build):
    """The trainer after continuing to step 12, and what it held when it began."""
    shutil.copytree(FIXTURES / fixture, "old")
    assert newest("old")["format"] == int(fixture.split("-")[1]) and main(["show", "old"]) == 0
    trainer, began = build(run_dir="old", max_steps=12, seed=0), {}
    treadle.load_config("old/config.yaml", config_class=trainer.config_class)
    treadle.load_weights(build(max_steps=1).model, "old", "last", ema=bool(trainer.config.ema))

    def note(trainer):
        began.update(step=trainer.state.step, model=copy.deepcopy(trainer.model.state_dict()))
        if isinstance(trainer, treadle.GANTrainer):
            began["self.path_length"] = trainer.path_length.state_dict()

    trainer.callbacks.append(hook(on_fit_start=note))
    assert trainer.fit().steps == 12 and began["step"] == 7
    return trainer, began


@pytest.mark.parametrize(
    ("fixture", "build"),
    [
        ("format-1", plain),
        ("format-1-operator", operator),
        pytest.param("format-1-sharded", sharded, marks=needs_fsdp),
        ("format-2", plain),
        pytest.param("format-2-sharded", sharded, marks=needs_fsdp),
    ],
)
def test_stored_run_ends_like_an_unbroken_one(fixture, build, caplog):
    trainer, began = continued(fixture, build)
    warned = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warned) == 1 and "max_steps: 7 -> 12" in warned[0] and "optimiser" not in warned[0]
    unbroken = build(run_dir="new", max_steps=12, seed=0)
    if unbroken.config.ema:
        unbroken.config.ema.warmup = False  # The default that the run was stored under.
    unbroken.fit()
    assert distance(trainer.model, unbroken.model) < 1e-9 < distance(began["model"], trainer.model)
    if trainer.config.ema:
        assert distance(newest("old")["ema"], newest("new")["ema"]) < 1e-9
    assert trainer.state.extra == unbroken.state.extra


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_stored_history_stays_whole_without_the_log(fixture):
    shutil.copytree(FIXTURES / fixture, "old", ignore=shutil.ignore_patterns("metrics.jsonl"))
    for steps in (10, 12):
        history = plain(run_dir="old", max_steps=steps, seed=0).fit().history
    assert [row["step"] for row in history] == [4, 5, 7, 8, 10, 12] and newest("old")["format"] == 4


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_stored_logs_and_their_half_filled_averages_continue(fixture):
    continued(fixture, plain)
    plain(run_dir="new", max_steps=12, seed=0).fit()
    assert [row["step"] for row in rows("old")] == [4, 5, 7, 8, 10, 12]
    assert rows("old")[3] == pytest.approx(rows("new")[2], abs=1e-9)


def test_stored_gan_continues_with_both_optimisers_and_its_path_length():
    old = newest(FIXTURES / "format-1-gan")
    _, began = continued("format-1-gan", gan)
    assert old["self.path_length"]["mean"] > 0
    assert_identical(began, {key: old[key] for key in began})
    for saved in newest("old")["optimizers"].values():
        assert saved["optimizer"]["state"][0]["step"] == 12


def test_secret_in_an_old_checkpoint_is_neither_printed_nor_saved_again(caplog):
    shutil.copytree(FIXTURES / "format-2", "old")
    saved = newest("old")
    saved["config"]["extra"] = {"api_key": "s3cret"}
    torch.save(saved, "old/checkpoints/step-00000007.pt")
    plain(run_dir="old", max_steps=12, seed=0, extra={"api_key": "s3cret"}).fit()
    assert "s3cret" not in caplog.text + str(newest("old"))


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_old_checkpoint_that_was_made_smaller_gives_weights_and_refuses_a_resume(fixture):
    saved = newest(FIXTURES / fixture)
    torch.save({key: saved[key] for key in ("format", "model", "step", "config")}, "slim.pt")
    treadle.load_weights(model := plain(max_steps=1).model, "slim.pt")
    assert distance(model, saved["model"]) == 0
    with pytest.raises(treadle.CheckpointError, match=r"lacks .*optimizers.* init_from"):
        plain(resume="slim.pt", max_steps=9).fit()


def assert_ends_as_it_did(made_by, name, found):
    endings = json.loads((FIXTURES / made_by / "endings.json").read_text())
    assert found == pytest.approx(endings[name], rel=0, abs=1e-9)


@pytest.mark.parametrize(
    ("made_by", "name"),
    [(one, name) for one in SETS for name in stored.ALONE if (FIXTURES / one / name).exists()],
)
def test_interrupted_run_continues_as_it_did_in_its_own_version(made_by, name, caplog):
    shutil.copytree(FIXTURES / made_by / name, name)
    assert main(["show", name]) == main(["export", name, "out.pt", "--which", "last"]) == 0
    assert_ends_as_it_did(made_by, name, stored.ending(name))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("made_by", SETS[:3])
@pytest.mark.slow
def test_interrupted_runs_of_two_ranks_continue_as_they_did(made_by, tmp_path):
    shutil.copytree(FIXTURES / made_by, tmp_path, dirs_exist_ok=True)
    cases = {name: (stored.ending, name) for name in stored.ON_RANKS}
    for name, (first, _) in run_cases(2, cases, tmp_path).items():
        assert_ends_as_it_did(made_by, name, first)


@pytest.mark.parametrize("made_by", ["release-0.2.0", "release-0.3.0"])
def test_run_keeps_its_early_defaults_through_later_jobs(made_by):
    shutil.copytree(FIXTURES / made_by / "ema", "ema")
    with pytest.raises(SystemExit):
        trainer = stored.build("ema")
        trainer.callbacks.append(signal_at(11))
        trainer.fit()
    assert newest("ema")["format"] == 4
    assert_ends_as_it_did(made_by, "ema", stored.ending("ema"))


def test_early_defaults_hold_for_a_second_fit_and_for_no_other_run():
    def build(run_dir, **config):
        trainer = stored.build("ema", run_dir=run_dir, **config)
        # A warm-up shows under a high decay, and a schedule would follow the limit.
        trainer.config.ema.decay, trainer.config.schedules = 0.99, {}
        return trainer

    def average(trainer):
        return newest(trainer.fit().run_dir)["ema"]

    for name in ("twice", "once", "warmed"):
        shutil.copytree(FIXTURES / "release-0.2.0" / "ema", name)
    (trainer := build("twice", max_steps=10)).fit()
    trainer.config.max_steps = 11
    trainer.fit()
    (warming := build("warmed")).config.ema.warmup = True
    twice, once, warmed = map(average, [build("twice"), build("once"), warming])
    assert distance(twice, once) < 1e-9 < distance(once, warmed)

    trainer.config.run_dir = "other"
    trainer.fit()
    assert trainer.config.ema.warmup is None and newest("other")["identity"]["defaults"] == {}


def test_early_run_is_not_refused_for_what_was_idle_all_along():
    def build(run_dir):
        trainer = stored.build("plain", run_dir=run_dir)
        trainer.__class__ = type("WithTestStep", (type(trainer),), {"test_step": lambda *_: None})
        return trainer

    shutil.copytree(FIXTURES / "release-0.2.0" / "plain", "old")
    assert build("old").fit().steps == 14
    with pytest.raises(treadle.ConfigError, match="test_step would never be called"):
        build("new").fit()


def test_checkpoint_whose_entries_were_set_to_none_gives_its_weights():
    saved = newest(FIXTURES / "format-3" / "plain")
    torch.save(saved | dict.fromkeys(["optimizers", "guards", "loop", "ranks"]), "slim.pt")
    treadle.load_weights(model := stored.normed(), "slim.pt")
    assert distance(model, saved["model"]) == 0


def test_stored_run_that_goes_on_with_another_setting_ends_otherwise():
    shutil.copytree(FIXTURES / SETS[0] / "ema", "ema")
    with pytest.raises(AssertionError):
        assert_ends_as_it_did(SETS[0], "ema", stored.ending("ema", grad_clip=0.01))
