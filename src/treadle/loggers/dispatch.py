"""Hands values to every logger. A logger's failure never ends a run."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from treadle.config import TrainConfig
from treadle.config.options import MlflowConfig
from treadle.loggers import images
from treadle.loggers.jsonl import JsonlLogger
from treadle.secrets import masked
from treadle.state import State

log = logging.getLogger(__name__)


def make_loggers(config: TrainConfig, only_adds: bool = False) -> list[Any]:
    """Make the config's loggers. With `only_adds`, they drop nothing that the run has logged."""
    made: list[Any] = []
    for choice in config.loggers:
        if choice == "tensorboard":
            from treadle.loggers.tensorboard import TensorBoardLogger  # Slow to import.

            choice = TensorBoardLogger(discards=not only_adds)
        elif choice == "wandb":
            from treadle.loggers.trackers import WandbLogger

            choice = WandbLogger(config.wandb)
        elif choice == "mlflow":
            from treadle.loggers.trackers import make_mlflow_logger

            choice = make_mlflow_logger(config.mlflow or MlflowConfig())
        made.append(JsonlLogger() if choice == "jsonl" else choice)
    return made


def file_name(name: str) -> str:
    """A name as one harmless file name. Different names give different ones."""
    safe = re.sub(r"[^\w-]", "_", name.replace("/", "-"))[:80]
    if re.fullmatch(r"[a-z0-9_/]{1,80}", name):
        return safe
    return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class Loggers:
    """Hands values to every logger.

    Before `start`, and on other ranks than 0, everything is dropped.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._loggers: list[Any] = []
        self._waiting: list[Any] = []
        self._run_dir: Path | None = None
        self.has_lost_folder: Callable[[], bool] = lambda: False
        self._failed: set[tuple[str, str]] = set()

    def start(
        self, loggers: list[Any], run_dir: Path, config: Mapping[str, Any], step: int
    ) -> None:
        """Loggers drop what they hold from `step` on."""
        self._run_dir = run_dir
        self._start = run_dir, config, step
        self._loggers = [logger for logger in loggers if self._try(logger, "start", *self._start)]
        self._waiting = [
            logger for logger in loggers if not any(logger is x for x in self._loggers)
        ]
        self._missed: list[tuple[int, Mapping[str, float]]] = []

    def _start_again(self) -> None:
        """Try again to start the loggers that failed to.

        A logger that now starts gets the rows that it has missed.
        """
        for logger in [
            logger for logger in self._waiting if self._try(logger, "start", *self._start)
        ]:
            self._waiting = [other for other in self._waiting if other is not logger]
            self._loggers.append(logger)
            for row in self._missed:
                self._try(logger, "log_scalars", *row)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._send("log_scalars", step, values)
        if self._waiting:
            self._missed.append((step, dict(values)))
            if len(self._missed).bit_count() == 1:  # Ever more seldom, as a try may take long.
                self._start_again()

    def images(
        self, name: str, batch: Any, columns: int | None, value_range: tuple[float, float] | None
    ) -> None:
        if self._run_dir is not None:
            pixels = images.grid(batch, columns, value_range)
            path = self._run_dir / "images" / f"{file_name(name)}-{self._step():08d}.png"
            self._try(self, "_save", pixels, path)
            self._send("log_image", self._step(), name, pixels)

    def _save(self, pixels: Any, path: Path) -> None:
        if self.has_lost_folder():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(images.png(pixels))

    def histogram(self, name: str, values: Any) -> None:
        if self._loggers:
            flat = torch.as_tensor(values).detach().cpu().flatten()
            flat = (flat.abs() if flat.is_complex() else flat).double()
            if len(finite := flat[flat.isfinite()]):
                self._send("log_histogram", self._step(), name, finite.numpy())

    def text(self, name: str, text: str) -> None:
        self._send("log_text", self._step(), name, text)

    def _step(self) -> int:
        """What happens within a step belongs to the row that follows it."""
        return self._state.step + (self._state.phase is not None)

    def close(self) -> None:
        self._start_again()
        self._send("close")
        self._loggers, self._waiting, self._run_dir = [], [], None

    def _send(self, method: str, *arguments: Any) -> None:
        for logger in self._loggers:
            self._try(logger, method, *arguments)

    def _try(self, logger: Any, method: str, *arguments: Any) -> bool:
        try:
            if hasattr(logger, method):
                getattr(logger, method)(*arguments)
        except Exception as error:
            if (place := (type(logger).__name__, method)) not in self._failed:
                self._failed.add(place)
                log.warning("%s.%s failed, and training goes on: %s", *place, masked(repr(error)))
            return False
        return True
