"""The bar, the plot, `show`, a log that is edited, and trackers as their users set them up."""

import re
import shutil
import socket
import time
from pathlib import Path

import optuna
import pytest
from matplotlib.figure import Figure

from tests.support import hook, loader, make, rows, succeed
from treadle.callbacks import OptunaPruning
from treadle.cli import main


def test_bar_shows_the_running_epoch_and_validation_and_redraws_in_a_long_step(capsys):
    def linger(trainer):
        if trainer.state.step == 7:
            capsys.readouterr()
            time.sleep(1.3)
            drawn.append(capsys.readouterr().err)

    drawn = []
    make(valid=loader(), progress="bar", callbacks=[hook(on_step_end=linger)]).fit()
    assert re.findall(r"epoch \d", drawn[0])[-1] == "epoch 1"
    assert re.search(r"validating valid \d/5", capsys.readouterr().err)


def test_plot_leads_with_the_monitor_and_names_what_it_leaves_out(monkeypatch, capsys):
    def add(trainer, metrics):
        metrics |= {f"valid/m{n}": n for n in range(30)}

    make(
        valid=loader(),
        callbacks=[hook(on_valid_end=add)],
        run_dir="run",
        monitor="valid/m9",
        mode="max",
    ).fit()
    panels = []
    monkeypatch.setattr(Figure, "savefig", lambda self, path: panels.extend(self.axes))
    assert main(["plot", "run"]) == 0
    labels = [{line.get_label() for line in axes.lines} for axes in panels]
    assert labels[:2] == [{"valid/m9"}, {"train/loss", "valid/loss"}]
    assert "Left out: valid/m2" in capsys.readouterr().out


def test_show_needs_neither_torch_nor_the_weights(capsys):
    make(run_dir="run").fit()
    assert "torch" not in succeed("-X", "importtime", "-m", "treadle", "show", "run").stderr
    shutil.copytree("run", "logs", ignore=shutil.ignore_patterns("*.pt"))
    assert main(["show", "logs"]) == 0
    assert re.search(r"(?s)checkpoints are missing.*train/loss", capsys.readouterr().out)


@pytest.mark.parametrize("keeps_backup", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
def test_log_that_an_editor_saves_late_loses_no_row(keeps_backup, is_edited):
    path, opened = Path("run/metrics.jsonl"), []

    def edit(trainer):
        if trainer.state.step == 4:
            opened.append(path.read_text().replace(": ", ":" if is_edited else ": ", 1))
        if trainer.state.step == 7:
            path.rename("backup") if keeps_backup else path.unlink()
            path.write_text(opened[0])

    make(run_dir="run", log_every="1 step", callbacks=[hook(on_step_end=edit)]).fit()
    assert [row["step"] for row in rows("run")] == list(range(1, 11))


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACKING_URI"):  # So that they are put back.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{Path('runs.db').absolute().as_posix()}")
    yield mlflow
    mlflow.set_tracking_uri(None)


def test_mlflow_honours_the_chosen_experiment_and_run_and_a_pruned_trial_finishes(mlflow):
    chosen = mlflow.set_experiment("chosen").experiment_id
    with mlflow.start_run() as run:
        make(loggers=["mlflow"]).fit()
        found = mlflow.get_run(run.info.run_id)
        assert found.info.status == "RUNNING" and "train/loss" in found.data.metrics
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=-1.0)).ask()
    with pytest.raises(optuna.TrialPruned):
        make(valid=loader(), loggers=["mlflow"], callbacks=[OptunaPruning(trial)]).fit()
    runs = mlflow.MlflowClient().search_runs([chosen])
    assert [one.info.status for one in runs] == ["FINISHED"] * 2
    assert not list(Path().rglob("rescue-*"))


def test_mlflow_server_that_never_answers_holds_nothing_up(mlflow, monkeypatch, caplog):
    monkeypatch.setattr("treadle.loggers.trackers.PATIENCE_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        section = {"tracking_uri": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        assert make(loggers=["mlflow"], mlflow=section, log_every="1 step").fit().steps == 10
    assert "gets no answer" in caplog.text


WANDB = """
import contextlib, wandb
from tests.support import hook, make
codes, finish = [], wandb.Run.finish
wandb.Run.finish = lambda self, code=None, **more: codes.append(code) or finish(self, code, **more)
with contextlib.suppress(ZeroDivisionError):
    make(loggers=["wandb"], callbacks=[hook(on_step_end=lambda trainer: 1 / 0)]).fit()
run = wandb.init()
make(loggers=["wandb"]).fit()
assert codes == [1] and wandb.run is run and run.config["treadle"]["max_epochs"] == 2
run.log({"afterwards": 1})
"""


@pytest.mark.slow
def test_wandb_is_told_of_a_crash_and_a_users_run_stays_open(monkeypatch, tmp_path):
    for name in ("", "CACHE_", "CONFIG_", "DATA_"):
        monkeypatch.setenv(f"WANDB_{name}DIR", str(tmp_path))
    assert succeed("-c", WANDB).returncode == 0
