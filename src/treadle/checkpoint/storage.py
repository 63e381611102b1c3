"""Where checkpoints lie: one small interface, on literal names, and its form for a disk."""

import abc
import contextlib
import errno
import fnmatch
import os
import platform
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from treadle.system.retrying import retry

Writer = Callable[[IO[bytes]], object]
STAGING_SUFFIX = ".staged"


class Location(abc.ABC):
    """A file or a folder. No name is ever taken for a pattern, and any failure is an `OSError`."""

    @abc.abstractmethod
    def kind(self) -> Literal["file", "folder"] | None: ...

    @abc.abstractmethod
    def list(self) -> dict[str, int]:
        """The names in a folder, with their sizes. One that does not exist has none."""

    @abc.abstractmethod
    def open(self) -> IO[bytes]: ...

    @abc.abstractmethod
    def get(self) -> AbstractContextManager[Path]:
        """The file on a disk: itself, or a copy that lasts for the block."""

    @abc.abstractmethod
    def put(self, write: Writer) -> None:
        """Afterwards the file is whole and durable, or as it was."""

    @abc.abstractmethod
    def move_into(self, folder: "Location") -> None: ...

    @abc.abstractmethod
    def delete(self) -> None:
        """With all that it holds, if it exists."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location": ...

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    def matching(self, pattern: str) -> Iterator["Location"]:
        return (self / name for name in self.list() if fnmatch.fnmatchcase(name, pattern))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        self.put(lambda file: file.write(data))

    @abc.abstractmethod
    def is_same(self, other: "Location") -> bool: ...

    @abc.abstractmethod
    def for_users(self) -> Path | str:
        """As they can open it. Its `str` is for messages, and has no password."""


@dataclass(frozen=True)
class Local(Location):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Local":
        return Local(self.path / name)

    @property
    def parent(self) -> "Local":
        return Local(self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name

    def kind(self) -> Literal["file", "folder"] | None:
        return "folder" if self.path.is_dir() else "file" if self.path.exists() else None

    def list(self) -> dict[str, int]:
        sizes = {}
        for entry in self.path.iterdir() if self.path.is_dir() else ():
            with contextlib.suppress(FileNotFoundError):  # The writer has just deleted it.
                sizes[entry.name] = entry.lstat().st_size
        return sizes

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def get(self) -> AbstractContextManager[Path]:
        self.open().close()  # So that a file which cannot be read is not taken for a damaged one.
        return contextlib.nullcontext(self.path)

    def put(self, write: Writer) -> None:
        # Beside the target, because a rename is atomic only within one file system.
        staged = self.path.with_name(staged_name(self.name))
        try:
            with staged.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            patiently(lambda: staged.replace(self.path))
        except BaseException as error:
            with contextlib.suppress(OSError):
                staged.unlink()
            if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
                raise error.__context__ from None  # torch.save hides the system's reason.
            raise
        _sync_folder(self.path.parent)

    def move_into(self, folder: Location) -> None:
        Path(str(folder)).mkdir(exist_ok=True)
        self.path.rename(str(folder / self.name))

    def delete(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            patiently(lambda: self.path.unlink(missing_ok=True))

    def is_same(self, other: Location) -> bool:
        return isinstance(other, Local) and self.path.resolve() == other.path.resolve()

    def for_users(self) -> Path:
        return self.path


def staged_name(name: str) -> str:
    """Each node's own, since the survivors of a lost rank may write one file at once."""
    return f".{name}.{zlib.crc32(platform.node().encode()):08x}{STAGING_SUFFIX}"


def patiently(action: Callable[[], object]) -> None:
    """Windows refuses to replace or delete a file while another program is reading it."""
    pauses = (0.05, 0.2, 1.0, 4.0) if sys.platform == "win32" else ()
    retry(action, pauses, lambda error: isinstance(error, PermissionError))


def _sync_folder(folder: Path) -> None:
    """Make a rename durable. Windows and some file systems cannot sync a folder."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
