"""Log files that survive a full disk. One is metrics.jsonl, with a row for each logged step."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

NAME = "metrics.jsonl"
_MOST_UNWRITTEN = 64 << 20


def rows_in(content: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Give each whole row, with the offset of its end. A kill may have torn the last row."""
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


class AppendOnly:
    """A log file that never keeps half a record.

    What could not be written is tried again with the next record.

    The file is cut to `length` first. A new one begins with `header`.
    """

    def __init__(self, path: Path, length: int = 0, header: bytes = b"") -> None:
        self._path = path
        self._open()
        self._file.truncate(length)
        self._length, self._unwritten = length, b"" if length else header

    def _open(self) -> None:
        self._file, self._folder = self._path.open("a+b", buffering=0), self._path.parent.stat()

    def append(self, record: bytes, replacing: int = 0) -> None:
        """`replacing` is a number of bytes to take off the end first."""
        if self._is_replaced(status := os.fstat(self._file.fileno())):
            self._open_again()
        else:
            self._length = status.st_size  # The file may have been edited in place.
        pending = min(replacing, len(self._unwritten))
        self._length = max(0, self._length - (replacing - pending))
        self._unwritten = self._unwritten[: len(self._unwritten) - pending]
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += record
        try:
            self._file.truncate(self._length)
            written = 0
            while written < len(self._unwritten):
                written += self._file.write(self._unwritten[written:])
        except OSError:
            self._file.truncate(self._length)
            raise
        self._length += written
        self._unwritten = b""

    def _is_replaced(self, status: os.stat_result) -> bool:
        """Whether the file has been deleted or replaced.

        A moved folder does not count, since its old name may be another job's by now.
        """
        try:
            if os.path.samestat(status, self._path.stat()):
                return False
            return not status.st_nlink or os.path.samestat(self._folder, self._path.parent.stat())
        except OSError:
            return not status.st_nlink

    def _open_again(self) -> None:
        """The new file gets what the old one has after their last line in common."""
        with self._file:
            self._file.seek(0)
            old = self._file.read()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._open()
        new = self._path.read_bytes()
        last = b"".join(new.splitlines()[-1:])
        rest = (
            old[len(new) :]
            if old.startswith(new)
            else old.rpartition(last + b"\n")[2] * (last in old)
        )
        gap = b"\n" * (not (old.startswith(new) or new.endswith(b"\n")))
        self._length, self._unwritten = len(new), gap + rest + self._unwritten

    def close(self) -> None:
        try:
            self.append(b"")
        finally:
            self._file.close()
