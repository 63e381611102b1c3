"""Hands values to every logger. A logger's failure never ends a run."""

import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from treadle.config import TrainConfig
from treadle.reporting import images
from treadle.reporting.jsonl import JsonlLogger

log = logging.getLogger(__name__)


def make_loggers(config: TrainConfig) -> list[Any]:
    made: list[Any] = []
    for choice in config.loggers:
        if choice == "tensorboard":
            from treadle.reporting.tensorboard import TensorBoardLogger  # Slow to import.

            choice = TensorBoardLogger()
        elif choice == "wandb":
            from treadle.reporting.wandb import WandbLogger

            choice = WandbLogger(config.wandb)
        made.append(JsonlLogger() if choice == "jsonl" else choice)
    return made


def file_name(name: str) -> str:
    """A name as one harmless file name. Different names give different ones."""
    safe = re.sub(r"[^\w-]", "_", name.replace("/", "-"))[:80]
    if re.fullmatch(r"[a-z0-9_/]{1,80}", name):
        return safe
    return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class Loggers:
    """Until `start`, and on other ranks than 0, everything is dropped."""

    def __init__(self) -> None:
        self._loggers: list[Any] = []
        self._run_dir: Path | None = None
        self._failed: set[tuple[str, str]] = set()

    def start(
        self, loggers: list[Any], run_dir: Path, config: Mapping[str, Any], step: int
    ) -> None:
        """Loggers drop what they hold from `step` on."""
        self._run_dir = run_dir
        self._loggers = [one for one in loggers if self._try(one, "start", run_dir, config, step)]

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._send("log_scalars", step, values)

    def images(
        self,
        step: int,
        name: str,
        batch: Any,
        columns: int | None,
        value_range: tuple[float, float] | None,
    ) -> None:
        if self._run_dir is not None:
            pixels = images.grid(batch, columns, value_range)
            png = images.png(pixels)
            self._try(self, "_save_png", step, name, png)
            self._send("_log_png", step, name, png, pixels.shape)  # So it is encoded only once.
            self._send("log_image", step, name, pixels)

    def _save_png(self, step: int, name: str, png: bytes) -> None:
        assert self._run_dir is not None
        (folder := self._run_dir / "images").mkdir(exist_ok=True)
        (folder / f"{file_name(name)}-{step:08d}.png").write_bytes(png)

    def histogram(self, step: int, name: str, values: Any) -> None:
        if self._loggers:
            flat = torch.as_tensor(values).detach().cpu().flatten()
            flat = (flat.abs() if flat.is_complex() else flat).double()
            if len(finite := flat[flat.isfinite()]):
                self._send("log_histogram", step, name, finite.numpy())

    def text(self, step: int, name: str, text: str) -> None:
        self._send("log_text", step, name, text)

    def close(self) -> None:
        self._send("close")
        self._loggers, self._run_dir = [], None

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
                log.warning("%s.%s failed, and training goes on: %r", *place, error)
            return False
        return True
