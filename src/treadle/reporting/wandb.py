"""Weights & Biases, as a logger."""

import html
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import ending_of, import_extra
from treadle.reporting.images import Pixels


class WandbLogger:
    """It uses the user's active run, if there is one, and leaves that open.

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
            # Its own step may never go back, but ours does after a kill.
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
