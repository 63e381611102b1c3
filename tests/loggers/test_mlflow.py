from pathlib import Path

import pytest
import torch

from tests.support import hook, loader, make


def test_a_resumed_run_continues_the_same_mlflow_run(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    store = f"sqlite:///{Path('mlflow.db').absolute().as_posix()}"
    section = {"tracking_uri": store, "experiment": "digits", "tags": {"kind": "trial"}}
    config = {"loggers": ["mlflow"], "mlflow": section, "run_dir": "run", "log_every": "5 steps"}

    def report(trainer):
        trainer.log("recall@1", 0.5)
        trainer.log_images("samples", torch.rand(2, 1, 4, 4))
        trainer.log_text("note", "fine")

    def fit(epochs, **hooks):
        callbacks = [hook(on_epoch_end=report, **hooks)]
        return make(valid=loader(), callbacks=callbacks, max_epochs=epochs, **config).fit()

    fit(1)
    history = fit(2).history
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
    logged = client.get_metric_history(run.info.run_id, "valid/loss")
    assert [(m.step, m.value) for m in logged] == [(r["step"], r["valid/loss"]) for r in history]
    assert (run.info.status, run.data.metrics["train/recall_1"]) == ("FINISHED", 0.5)
    assert (run.data.params["optimizer.lr"], run.data.params["max_epochs"]) == ("0.001", "1")
    assert (run.data.tags["changed.max_epochs"], run.data.tags["kind"]) == ("2", "trial")
    assert len(client.list_artifacts(run.info.run_id, "images/samples")) == 2
    assert "failed" not in caplog.text

    with pytest.raises(ZeroDivisionError):
        fit(3, on_step_end=lambda trainer: 1 / 0)
    assert client.get_run(run.info.run_id).info.status == "FAILED"
