"""MLflow, as a logger."""

import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.config.options import MlflowConfig
from treadle.config.schema import leaves_of
from treadle.errors import ConfigError, ending_of, import_extra
from treadle.reporting.background import InBackground
from treadle.reporting.images import Pixels

_LONGEST_VALUE = 6000


def make_logger(options: MlflowConfig) -> Any:
    logger = MlflowLogger(options)
    return _OnServer(logger) if logger.uri.startswith(("http", "databricks")) else logger


class _OnServer(InBackground):
    def close(self, *_: Any) -> None:
        super().close(ending_of(sys.exc_info()[1]))  # The thread cannot see it.


class MlflowLogger:
    """It uses the user's active run, and leaves that open. Its own run's id is in the folder."""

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
            found = self._client.get_experiment_by_name(wanted)
            experiment = found.experiment_id if found else self._client.create_experiment(wanted)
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
    """Without what MLflow refuses in one."""
    return re.sub(r"[^\w./ -]|\.\.|^/|//|/$", "_", name)[:250]
