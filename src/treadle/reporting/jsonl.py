"""metrics.jsonl: one JSON object for each logged step."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.reporting.append_only import AppendOnly

NAME = "metrics.jsonl"


def rows_in(content: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole row, with the offset of its end. A kill may have torn the last one."""
    offset = 0
    for line in content.splitlines(keepends=True):
        offset += len(line)
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
            yield offset, row


class JsonlLogger:
    def start(self, run_dir: Path, config: Mapping[str, Any], step: int) -> None:
        self._last: dict[str, Any] = {}
        self._last_length = end = 0
        path = run_dir / NAME
        for offset, row in rows_in(path.read_bytes() if path.exists() else b""):
            if row["step"] >= step:
                break
            self._last, self._last_length, end = row, offset - end, offset
        self._file = AppendOnly(path, end)

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        row = {"step": step} | {k: v if math.isfinite(v) else None for k, v in values.items()}
        replacing = 0
        if self._last.get("step") == step:
            row, replacing = self._last | row, self._last_length
        line = (json.dumps(row) + "\n").encode()
        self._last, self._last_length = row, len(line)
        self._file.append(line, replacing)

    def close(self) -> None:
        self._file.close()
