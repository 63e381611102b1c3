"""A log file that survives a full disk, and being deleted."""

import os
from pathlib import Path

_MOST_UNWRITTEN = 64 << 20


class AppendOnly:
    """It never keeps half a record. What could not be written is tried again with the next.

    The file is cut to `length` first. A new one begins with `header`.
    """

    def __init__(self, path: Path, length: int = 0, header: bytes = b"") -> None:
        self._path, self._header = path, header
        self._file = path.open("ab", buffering=0)
        self._file.truncate(length)
        self._length, self._unwritten = length, b"" if length else header

    def append(self, record: bytes, replacing: int = 0) -> None:
        """`replacing` is a number of bytes to take off the end first."""
        pending = min(replacing, len(self._unwritten))
        self._length = max(0, self._length - (replacing - pending))
        self._unwritten = self._unwritten[: len(self._unwritten) - pending]
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += record
        if not os.fstat(self._file.fileno()).st_nlink:
            self._open_again()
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

    def _open_again(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file, deleted = self._path.open("ab", buffering=0), self._file
        deleted.close()
        self._length, self._unwritten = 0, self._header + self._unwritten

    def close(self) -> None:
        with self._file:
            if self._unwritten:
                self.append(b"")
