"""TensorBoard event files, written without a background thread so that a kill loses nothing."""

import io
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from treadle.config.schema import to_yaml
from treadle.loggers.jsonl import AppendOnly


def _record(step: int, **content: Any) -> bytes:
    event = Event(wall_time=time.time(), step=step, **content)
    RecordWriter(framed := io.BytesIO()).write(event.SerializeToString())
    return framed.getvalue()


class TensorBoardLogger:
    def __init__(self, discards: bool = True) -> None:
        self._discards = discards

    def start(self, run_dir: Path, config: Mapping[str, Any], step: int) -> None:
        # Readers go by name, so a new file must sort last even within the same second.
        names = (path.name for path in run_dir.glob("events.out.tfevents.*"))
        stamps = [int(m[1]) for name in names if (m := re.search(r"tfevents\.(\d+)", name))]
        stamp = max([int(time.time()), *(earlier + 1 for earlier in stamps)])
        header = _record(0, file_version="brain.Event:2")
        self._file = AppendOnly(run_dir / f"events.out.tfevents.{stamp}.treadle", header=header)
        # Readers take the first START as the run's own. A later one discards from its step on.
        if self._discards:
            self._write(step, session_log=SessionLog(status=SessionLog.START))
            self.log_text(step, "config", f"```yaml\n{to_yaml(config)}```")

    def _write(self, step: int, **content: Any) -> None:
        self._file.append(_record(step, **content))

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    def log_image(self, step: int, name: str, pixels: np.ndarray[Any, Any]) -> None:
        self._write(step, summary=summary.image(name, pixels, dataformats="HWC"))

    def log_histogram(self, step: int, name: str, values: np.ndarray[Any, Any]) -> None:
        self._write(step, summary=summary.histogram(name, values, bins=64))

    def log_text(self, step: int, name: str, text: str) -> None:
        self._write(step, summary=summary.text(name, text))

    def close(self) -> None:
        self._file.close()
