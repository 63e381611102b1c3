"""Asking for checkpoints, hearing of them, and the folder's own affairs."""

import errno
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.distributed.ranks import run_cases
from tests.support import Regression, checkpoints, hook, make, signal_at, stop_at
from treadle import CheckpointError, ConfigError


def test_milestones_are_kept_for_good_across_a_resume():
    options = {"keep_every": "4 steps", "save_every": "1 step", "max_steps": 15, "run_dir": "run"}
    make(callbacks=[stop_at(8)], **options).fit()
    make(**options).fit()
    assert checkpoints("run") == [4, 8, 12, 15]


def asking():
    class Asking(Regression):
        def train_step(self, batch):
            if self.state.step in (1, 4) and self.world.rank == self.world.size - 1:
                self.save(keep=self.state.step == 1)
            return super().train_step(batch)

        def on_checkpoint(self, path):
            heard.append(torch.load(path)["step"])

    heard = []
    make(Asking, max_steps=8, run_dir="run").fit()
    return heard, checkpoints("run")


def test_step_asks_for_a_checkpoint_and_the_hook_hears_of_each():
    assert asking() == ([2, 5, 8], [2, 8])
    with pytest.raises(ConfigError, match="running fit"):
        make().save()


@pytest.mark.slow
def test_any_rank_may_ask_and_only_rank_0_hears(tmp_path):
    assert run_cases(2, {0: (asking,)}, tmp_path)[0] == [([2, 5, 8], [2, 8]), ([], [2, 8])]


def test_checkpoint_hook_is_called_whatever_its_argument_is_named_and_needs_one():
    heard = []
    named = type("Own", (Regression,), {"on_checkpoint": lambda self, file: heard.append(file)})
    assert [make(named).fit().last_checkpoint] == heard
    with pytest.raises(ConfigError, match=r"on_checkpoint\(self, path\)"):
        make(type("Own", (Regression,), {"on_checkpoint": lambda self: None}))


LOGGED = {"log_every": "1 step", "loggers": [], "run_dir": "run", "seed": 0}


def test_checkpoints_stay_one_size_and_history_is_whole_after_a_resume():
    options = LOGGED | {"keep_every": "100 steps", "max_steps": 400}
    with pytest.raises(SystemExit):
        make(callbacks=[signal_at(250)], **options).fit()
    assert [row["step"] for row in make(**options).fit().history] == list(range(1, 401))
    sizes = [path.stat().st_size for path in Path("run").glob("checkpoints/*.pt")]
    assert len(sizes) >= 4 and max(sizes) < 1.05 * min(sizes)
    for run_dir in ("branch", "run"):
        back = {"resume": "run/checkpoints/step-00000100.pt", "run_dir": run_dir}
        for steps in (103, 105):
            result = make(**options | back | {"max_steps": steps}).fit()
        assert [row["step"] for row in result.history] == list(range(1, 106))


@pytest.mark.parametrize(("loggers", "first"), [(["jsonl"], 1), ([], 6)])
def test_lost_history_comes_from_the_log_or_is_said_to_be_lost(loggers, first, caplog):
    make(**LOGGED | {"loggers": loggers, "max_steps": 6}).fit()
    Path("run/checkpoints/history.jsonl").write_text("junk")
    for steps in (8, 10):
        history = make(**LOGGED | {"loggers": loggers, "max_steps": steps}).fit().history
    assert [row["step"] for row in history] == list(range(first, 11))
    assert caplog.text.count("history begins there") == (not loggers)


def test_deleted_folder_is_made_again_and_locked():
    def purge(trainer):
        if trainer.state.step == 5:
            shutil.rmtree("run")
        if trainer.state.step == 9:
            with pytest.raises(CheckpointError, match="another job"):
                make(run_dir="run").fit()

    options = {"save_every": "6 steps", "log_every": "1 step", "run_dir": "run"}
    make(callbacks=[hook(on_step_end=purge)], **options).fit()
    assert len(make(**options).fit().history) == 10 and Path("run/metrics.jsonl").stat().st_size


def test_copying_the_folder_does_not_unlock_it():
    def backup(trainer):
        shutil.copytree("run", "backup")
        with pytest.raises(CheckpointError, match="another job"):
            make(run_dir="run").fit()

    assert make(callbacks=[hook(on_epoch_end=backup)], max_epochs=1, run_dir="run").fit().steps


def test_read_error_is_tried_again_and_never_taken_for_damage(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    make(max_steps=4, save_every="2 steps", keep_last=2, run_dir="run").fit()
    stale = OSError(errno.ESTALE, "Stale file handle")
    failing = mock.patch.object(zipfile.ZipFile, "testzip", side_effect=stale)
    with failing, pytest.raises(CheckpointError, match=r"Stale file handle.*try again"):
        make(run_dir="run").fit()
    starts = []
    with mock.patch.object(zipfile.ZipFile, "testzip", side_effect=[stale, None]):
        make(
            run_dir="run", callbacks=[hook(on_fit_start=lambda t: starts.append(t.state.step))]
        ).fit()
    assert starts == [4]


def test_another_programs_log_is_moved_aside():
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text(theirs := '{"step": 1, "theirs": 0.9}\n')
    make(run_dir="run").fit()
    assert Path("run/metrics.earlier-0.jsonl").read_text() == theirs


def test_branch_may_take_another_seed_and_a_second_rollback_is_explained(caplog):
    trunk = str(make(max_steps=4, seed=0, run_dir="trunk").fit().last_checkpoint)
    for _ in range(2):
        assert make(seed=1, resume=trunk, run_dir="branch").fit().steps == 10
    assert "seed: 0 -> 1" in caplog.text and f"has gone on from {trunk} already" in caplog.text
