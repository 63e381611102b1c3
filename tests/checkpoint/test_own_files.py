"""Treadle deletes and overwrites only what it wrote, and its checkpoints are the truth."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import Regression, checkpoints, distance, hook, loader, make, mlp, rows
from treadle import CheckpointError, load_weights


class Failing(Regression):
    def train_step(self, batch):
        return super().train_step(batch) * (1 / (self.config.extra["at"] - self.state.step))


def fail_at(step):
    with pytest.raises(ZeroDivisionError):
        make(Failing, run_dir="run", extra={"at": step}, max_steps=20, save_every="99 steps").fit()
    return sorted(path.name for path in Path("run/checkpoints").glob("rescue*"))


def test_rescue_replaces_only_an_earlier_one_of_treadles():
    (first,) = fail_at(4)
    shutil.copy(f"run/checkpoints/{first}", "run/checkpoints/rescue-mine.pt")
    later, mine = fail_at(9)
    assert later > first and mine == "rescue-mine.pt"
    assert fail_at(2)[1:] == [later, mine]


def test_logs_outlive_the_checkpoints():
    make(run_dir="run").fit()
    logged = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    make(run_dir="run", max_steps=3).fit()
    assert logged in [path.read_text() for path in Path("run").rglob("metrics*.jsonl")]


def test_scoring_erases_no_row_that_is_later_than_the_checkpoint():
    options = {"valid": loader(), "run_dir": "run", "keep_last": 0, "mode": "max"}
    make(**options).fit()
    before = rows("run")
    make(**options).test(loader())
    assert checkpoints("run") == [5]
    assert rows("run") == [before[0], before[1] | {"test/loss": before[0]["valid/loss"]}]


def test_run_that_cannot_be_written_to_can_be_scored(caplog):
    best = make(valid=loader(), run_dir="run").fit().best_metric
    Path("run/.lock").unlink(missing_ok=True)
    Path("run/.lock").mkdir()  # Permissions would not stop a superuser.
    assert make(valid=loader(), run_dir="run").test(loader())["test/loss"] == best


@pytest.mark.parametrize("index", ["stale", "missing", "torn"])
def test_index_is_only_a_cache(index):
    path = Path("run/checkpoints/index.json")
    make(valid=loader(), run_dir="run", max_epochs=1, top_k=2).fit()
    stale = path.read_text()
    best = make(valid=loader(), run_dir="run", top_k=2).fit().best_checkpoint
    path.unlink() if index == "missing" else path.write_text(stale if index == "stale" else "{")
    load_weights(model := mlp(), "run")
    assert best.name not in stale and distance(model, torch.load(best)["model"]) == 0


def test_run_whose_folder_another_has_taken_saves_elsewhere():
    def replace(trainer):
        if trainer.state.step == 3:
            shutil.move("run", "run-old")
            make(run_dir="run", max_steps=2).fit()

    with pytest.raises(CheckpointError, match="another job has taken its name") as caught:
        make(run_dir="run", callbacks=[hook(on_step_end=replace)]).fit()
    assert checkpoints("run") == [2] and [row["step"] for row in rows("run")] == [2]
    assert make(run_dir="new", resume=str(caught.value).split()[-1]).fit().steps == 10


def test_rescue_that_resume_names_outlasts_the_next_one(caplog):
    def job(fails_at, resume):
        class Flaky(Regression):
            def train_step(self, batch):
                return super().train_step(batch) * (1 + 0 / (self.state.step - fails_at))

        return make(Flaky, run_dir="run", resume=resume, max_steps=10)

    named = "run/checkpoints/rescue-00000002.pt"
    for step, resume in ((2, True), (4, named)):
        with pytest.raises(ZeroDivisionError):
            job(step, resume).fit()
    assert job(-1, named).fit().steps == 10 and "saved position" not in caplog.text
