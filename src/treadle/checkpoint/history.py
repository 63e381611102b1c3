"""The run's logged rows, in one file beside the checkpoints, so that these stay one size."""

import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.storage import Local, Location
from treadle.loggers import jsonl

log = logging.getLogger(__name__)
#: The history has these numbers where metrics.jsonl has null.
_NOT_FINITE = re.compile(rb'(?<=": )(NaN|-?Infinity)(?=[,}])')


class HistoryFile:
    """A checkpoint holds the rows that are not in the file yet, and how much of that is its own."""

    def __init__(self) -> None:
        #: The rows in memory that the file has too, and what it has as far as them.
        self._filed = 0
        self._earlier = {"bytes": 0, "crc32": 0}

    def entry(self, rows: list[str]) -> dict[str, Any]:
        return {"history": "\n".join(rows[self._filed :]), "earlier": self._earlier}

    def take(self, rows: list[str]) -> Callable[[Path], None]:
        """Count all rows as filed but the last, which may still grow. The result writes them."""
        start, count = self._earlier["bytes"], max(len(rows) - 1, self._filed)
        new = _lines(rows[self._filed : count])
        self._earlier = {
            "bytes": start + len(new),
            "crc32": zlib.crc32(new, self._earlier["crc32"]),
        }
        self._filed = count

        def write(folder: Path) -> None:
            path = folder / files.HISTORY
            if count and (not start or not path.exists() or path.stat().st_size < start):
                Local(path).write_bytes(_lines(rows[:count]))
            elif new:
                with path.open("r+b") as file:
                    file.truncate(start)
                    file.seek(start)
                    file.write(new)
                    file.flush()
                    os.fsync(file.fileno())

        return write

    def restore(self, earlier: list[str], saved: Mapping[str, Any], in_place: bool) -> None:
        """`in_place` says that the run goes on with the file which those rows are from."""
        self._filed = len(earlier) if in_place else 0
        self._earlier = saved["earlier"] if in_place else {"bytes": 0, "crc32": 0}


def earlier_rows(checkpoint: Location, saved: Mapping[str, Any]) -> list[str] | None:
    """Read the rows that came before a checkpoint's own. Returns None if they are lost."""
    size, path = saved["earlier"]["bytes"], checkpoint.parent / files.HISTORY
    if not size:
        return []
    data = files.reading(path, lambda: path.read_bytes()[:size] if path.kind() else b"")
    return data.decode().splitlines() if zlib.crc32(data) == saved["earlier"]["crc32"] else None


def logged_rows(run_dir: Location) -> list[dict[str, Any]]:
    """Read the rows of the run's metrics.jsonl. A run without that logger has none."""
    path = run_dir / jsonl.NAME
    return [row for _, row in jsonl.rows_in(path.read_bytes() if path.kind() else b"")]


def add_lost_rows(run_dir: Path, rows: list[str]) -> None:
    """Give metrics.jsonl whatever it lacks of these rows, and keep the lines that it has.

    A run goes on when a write to its log fails, and a power cut may take the log's end. So a
    checkpoint can have rows that the log has lost.
    """
    path = (run_dir / jsonl.NAME).resolve()
    content = path.read_bytes() if path.exists() else b""
    wanted = _NOT_FINITE.sub(b"null", _lines(rows))
    if content.startswith(wanted):
        return
    lost = {row["step"]: row for _, row in jsonl.rows_in(wanted)}
    lines, step = [], -1
    for line in content.splitlines(keepends=True):
        for _, row in jsonl.rows_in(line):
            step = row["step"]
            if lost.get(step, {}).keys() <= row.keys():
                lost.pop(step, None)
            else:  # The row has lost some values. It may also have others, such as those of `test`.
                lost[step], line = lost[step] | row, b""
        # A kill may tear the last line, and a power cut may leave zeros.
        if line.endswith(b"\n") and b"\0" not in line:
            lines.append((step, line))
    if lost:
        lines = [(step, _lines([json.dumps(row)])) for step, row in lost.items()] + lines
        path.touch()
        mode = path.stat().st_mode
        Local(path).write_bytes(b"".join(line for _, line in sorted(lines, key=lambda x: x[0])))
        path.chmod(mode)
        log.info("Rows that %s had lost were restored from the checkpoint: %d.", path, len(lost))


def _lines(rows: list[str]) -> bytes:
    return "".join(f"{row}\n" for row in rows).encode()
