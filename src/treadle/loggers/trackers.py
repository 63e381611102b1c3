"""Loggers for Weights & Biases and MLflow."""

import html
import logging
import os
import queue
import re
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle.config.options import MlflowConfig
from treadle.config.schema import leaves_of
from treadle.errors import ConfigError, ending_of, import_extra
from treadle.loggers.images import Pixels
from treadle.secrets import masked

log = logging.getLogger(__name__)
#: How long a run's end waits for the server's next answer.
PATIENCE_SECONDS = 5.0
_TRIES, _MOST_WAITING = 3, 100_000
_LONGEST_VALUE = 6000


class InBackground:
    """Calls are made in order. While `start` fails, the others wait for it."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._name = logger, type(logger).__name__
        self._calls: queue.Queue[tuple[str, tuple[Any, ...]]] = queue.Queue(_MOST_WAITING)
        self._answers, self._has_warned, self._given_up = 0, False, threading.Event()
        self._thread = threading.Thread(target=self._work, name="treadle-tracker", daemon=True)

    def __getattr__(self, method: str) -> Any:
        getattr(self._logger, method)
        return lambda *arguments: self._calls.put_nowait((method, arguments))

    def start(self, *arguments: Any) -> None:
        self._calls.put(("start", arguments))
        self._thread.start()

    def _work(self) -> None:
        method = ""
        while method != "close" and not self._given_up.is_set():
            (method, arguments), tries = self._calls.get(), 0
            while not self._try(method, arguments):
                tries += 1
                if (tries == _TRIES and method != "start") or self._given_up.wait(min(tries, 30)):
                    break

    def _try(self, method: str, arguments: tuple[Any, ...]) -> bool:
        try:
            getattr(self._logger, method)(*arguments)
        except Exception as error:
            if not (self._has_warned or self._given_up.is_set()):
                log.warning(
                    "%s.%s failed, and is tried again: %s", self._name, method, masked(repr(error))
                )
            self._has_warned = True
            return False
        self._answers += 1
        return True

    def close(self, *arguments: Any) -> None:
        self._calls.put_nowait(("close", arguments))
        answers = -1
        while self._thread.is_alive() and answers != self._answers:
            answers = self._answers
            self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._given_up.set()
            log.warning("%s gets no answer, so its server lacks the latest rows.", self._name)


class WandbLogger:
    """Logs to Weights & Biases.

    It uses the user's active run, if there is one, and leaves that open.

    Otherwise `options` go to `wandb.init`, and the run's id is kept in the run folder.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._options, self._run = options, self._wandb.run
        self._is_users, self._defined = self._run is not None, {"step"}

    def start(self, run_dir: Path, config: Mapping[str, Any], step: int) -> None:
        if self._is_users:  # Apart from the user's own keys, which a sweep has locked.
            self._run.config.update({"treadle": dict(config)}, allow_val_change=True)
            return
        id_file = run_dir / "wandb-id.txt"
        if not id_file.exists() or not id_file.read_text().strip():
            id_file.write_text(uuid.uuid4().hex[:16])
        defaults = {"id": id_file.read_text().strip(), "name": run_dir.name, "dir": str(run_dir)}
        self._run = self._wandb.init(**{**defaults, "resume": "allow", **self._options})
        self._run.config.update(dict(config), allow_val_change=True)

    def log_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        for name in values.keys() - self._defined:
            # The tracker's own step may never go back, but ours does after a kill.
            self._run.define_metric(name, step_metric="step")
        self._defined |= values.keys()
        self._run.log({"step": step, **values})

    def log_image(self, step: int, name: str, pixels: Pixels) -> None:
        self.log_scalars(step, {name: self._wandb.Image(pixels)})

    def log_histogram(self, step: int, name: str, values: np.ndarray[Any, Any]) -> None:
        self.log_scalars(step, {name: self._wandb.Histogram(values)})

    def log_text(self, step: int, name: str, text: str) -> None:
        self.log_scalars(step, {name: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def close(self) -> None:
        if not self._is_users:
            self._run.finish(
                {"finished": 0, "failed": 1, "killed": 255}[ending_of(sys.exc_info()[1])]
            )


def make_mlflow_logger(options: MlflowConfig) -> Any:
    logger = MlflowLogger(options)
    return _OnServer(logger) if logger.uri.startswith(("http", "databricks")) else logger


class _OnServer(InBackground):
    def close(self, *_: Any) -> None:
        super().close(ending_of(sys.exc_info()[1]))  # The thread cannot see it.


class MlflowLogger:
    """Logs to MLflow.

    It uses the user's active run, and leaves that open. The id of a run that it makes is kept in
    the folder.
    """

    def __init__(self, options: MlflowConfig) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        self._options = options
        self.uri: str = options.tracking_uri or self._mlflow.get_tracking_uri()
        is_theirs = self.uri == self._mlflow.get_tracking_uri()
        self._active = self._mlflow.active_run() if is_theirs else None
        self._chosen = self._active.info.run_id if self._active else os.environ.get("MLFLOW_RUN_ID")
        # `set_experiment` leaves its choice there too.
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID") if is_theirs else None
        try:
            self._client = self._mlflow.MlflowClient(self.uri)
        except Exception as error:
            raise ConfigError(
                f"MLflow cannot open {self.uri}: {error}. Install treadle[mlflow], or set "
                "mlflow.tracking_uri."
            ) from error

    def start(self, run_dir: Path, config: Mapping[str, Any], step: int) -> None:
        id_file = run_dir / "mlflow-id.txt"
        run = self._client.get_run(self._chosen) if self._chosen else self._earlier_run(id_file)
        run = run or self._new_run(run_dir.name)
        self._id = run.info.run_id
        id_file.write_text(self._id)
        self._client.update_run(self._id, status="RUNNING")

        leaves = leaves_of({name: value for name, value in config.items() if name != "mlflow"})
        values = {_name(".".join(path)): str(leaf)[:_LONGEST_VALUE] for path, leaf in leaves}
        # A parameter can never be changed, so a new value becomes a tag.
        known, entities = run.data.params, self._mlflow.entities
        changed = {f"changed.{k}": v for k, v in values.items() if known.get(k, v) != v}
        self._client.log_batch(
            self._id,
            params=[entities.Param(k, v) for k, v in values.items() if k not in known],
            tags=[entities.RunTag(k, str(v)) for k, v in (self._options.tags | changed).items()],
        )

    def _earlier_run(self, id_file: Path) -> Any:
        if not (id_file.exists() and (run_id := id_file.read_text().strip())):
            return None
        try:
            run = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self, name: str) -> Any:
        experiment = None if self._options.experiment else self._experiment_id
        if not experiment:
            wanted = self._options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
            known = self._client.get_experiment_by_name(wanted)
            experiment = known.experiment_id if known else self._client.create_experiment(wanted)
        return self._client.create_run(experiment, run_name=self._options.run_name or name)

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._client.log_batch(
            self._id, [metric(_name(k), v, now, step) for k, v in values.items()]
        )

    def log_image(self, step: int, name: str, pixels: Pixels) -> None:
        self._client.log_image(self._id, pixels, f"images/{_name(name)}/{step:08d}.png")

    def log_text(self, step: int, name: str, text: str) -> None:
        self._client.log_text(self._id, text, f"texts/{_name(name)}/{step:08d}.txt")

    def close(self, ending: str | None = None) -> None:
        if not self._active:
            self._client.set_terminated(self._id, (ending or ending_of(sys.exc_info()[1])).upper())


def _name(name: str) -> str:
    """Replace whatever MLflow refuses in a name."""
    return re.sub(r"[^\w./ -]|\.\.|^/|//|/$", "_", name)[:250]
