"""Files on a disk or in an object store, behind one small interface."""

import abc
import contextlib
import errno
import fnmatch
import logging
import os
import platform
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from treadle.errors import CheckpointError, ConfigError, import_extra
from treadle.secrets import masked

log = logging.getLogger(__name__)
T = TypeVar("T")
Writer = Callable[[IO[bytes]], object]
STAGING_SUFFIX = ".staged"
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# These stores show a file only once it is whole, and have no folders. Making a folder there would
# make a bucket.
_OBJECT_STORES = {*_EXTRAS, "az", "abfs", "abfss", "oss"}
LOCK_NAME = ".lock"


def retry(
    action: Callable[[], T], pauses: Iterable[float], may_pass: Callable[[OSError], bool]
) -> T:
    """Call `action`, and try again after each of the `pauses`, in seconds.

    The last error is raised as it is.
    """
    remaining = iter(pauses)
    while True:
        try:
            return action()
        except OSError as error:
            if not may_pass(error) or (pause := next(remaining, None)) is None:
                raise
        time.sleep(pause)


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
        """Delete the file, or the folder with all that it holds. It need not exist."""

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
        """The path or URL as users can open it.

        `str` gives one for messages, without a password.
        """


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
        self.open().close()  # A file that cannot be opened must not be taken for a damaged one.
        return contextlib.nullcontext(self.path)

    def put(self, write: Writer) -> None:
        # The staged file lies beside the target, because a rename is atomic only within one file
        # system.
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
    """The name under which a file is written before it is renamed.

    Each node has its own, since the survivors of a lost rank may write one file at once.
    """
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


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]+(://|::)", value) is not None


def locate(value: str | os.PathLike[str]) -> Location:
    if isinstance(value, str) and value and not is_url(value) and Path(value).exists():
        return Local(Path(value))  # The command line then starts without the config's modules.
    from treadle.config.options import FilePath
    from treadle.config.schema import convert

    text = convert(FilePath, value, "the path")
    return Remote(text) if is_url(text) else Local(Path(text))


class Remote(Location):
    """A location that fsspec reaches.

    It uses only fsspec's calls for a single file, since `mv` and `rm` expand patterns.
    """

    def __init__(self, url: str, connection: tuple[Any, str] | None = None) -> None:
        self._url = url.rstrip("/")
        self._fs, path = connection or _connect(self._url)
        self._path = path.rstrip("/")
        self._has_folders = self._url.partition("://")[0] not in _OBJECT_STORES

    def __str__(self) -> str:
        return str(masked(self._url))

    def for_users(self) -> str:
        return self._url

    def is_same(self, other: Location) -> bool:
        return self.for_users() == other.for_users()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._url,)

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self._url}/{name}", (self._fs, f"{self._path}/{name}"))

    @property
    def parent(self) -> "Remote":
        return Remote(self._url.rpartition("/")[0], (self._fs, self._path.rpartition("/")[0]))

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2]

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self._fs, method)(*arguments, **options)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                errno.ENOENT, f"it does not exist ({masked(str(error))})"
            ) from error
        except Exception as error:
            raise OSError(errno.EIO, masked(f"{type(error).__name__}: {error}")) from error

    def kind(self) -> Literal["file", "folder"] | None:
        """Unlike fsspec's own `exists`, this does not take a failure for an absence."""
        with contextlib.suppress(FileNotFoundError):
            return "folder" if self._call("info", self._path)["type"] == "directory" else "file"
        return None

    def list(self) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError):
            entries = self._call("ls", self._path, detail=True)
            named = ((entry["name"].rstrip("/"), entry["size"]) for entry in entries)
            return {path.rpartition("/")[2]: size for path, size in named if path != self._path}
        return {}

    def open(self) -> IO[bytes]:
        return self._call("open", self._path, "rb")  # type: ignore[no-any-return]

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file", self._path))

    def read_range(self, start: int, end: int) -> bytes:
        """`open` reads far ahead."""
        return bytes(self._call("cat_file", self._path, start=start, end=end))

    @contextlib.contextmanager
    def get(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            self.download(copy := Path(folder, self.name))
            yield copy

    def download(self, target: Path) -> None:
        self._call("get_file", self._path, str(target))

    def put(self, write: Writer) -> None:
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            with (local := Path(folder, self.name)).open("wb") as file:
                write(file)
            self.upload(local)

    def write_bytes(self, data: bytes) -> None:
        with self._whole_or_absent() as path:
            self._call("pipe_file", path, data)

    def upload(self, source: Path) -> None:
        with self._whole_or_absent() as path:
            # By default s3fs holds ten parts of 50 MB. An upload may have 10,000.
            part = max(2**23, source.stat().st_size // 9000)
            is_s3 = _EXTRAS.get(self._url.partition("://")[0]) == "s3fs"
            options = {"chunksize": part, "max_concurrency": 4} if is_s3 else {}
            self._call("put_file", str(source), path, **options)

    @contextlib.contextmanager
    def _whole_or_absent(self) -> Iterator[str]:
        if not self._has_folders:
            yield self._path
            return
        self._call("makedirs", self.parent._path, exist_ok=True)
        staged = self.parent / staged_name(self.name)
        yield staged._path
        staged._rename(self)

    def _rename(self, target: "Remote") -> None:
        import fsspec

        # A file system's own `mv` is a true rename.
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._call("mv", self._path, target._path)
        else:
            self._call("cp_file", self._path, target._path)
            self._call("rm_file", self._path)

    def move_into(self, folder: Location) -> None:
        assert isinstance(folder, Remote)
        if self._has_folders:
            self._call("makedirs", folder._path, exist_ok=True)
        if self.kind() == "file":
            return self._rename(folder / self.name)
        for name in self.list():
            (self / name).move_into(folder / self.name)
        self.delete()

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.kind() == "file":
                return self._call("rm_file", self._path)  # type: ignore[no-any-return]
            for name in self.list():
                (self / name).delete()
            if self._has_folders:
                self._call("rmdir", self._path)


def _connect(url: str) -> tuple[Any, str]:
    import fsspec  # Slow to import.

    if package := _EXTRAS.get(protocol := url.partition("://")[0]):
        import_extra(package, package)
    # Another machine writes there too, so no listing may be remembered.
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        fs, path = fsspec.core.url_to_fs(url, **options if protocol in _OBJECT_STORES else {})
    except (ImportError, ValueError) as error:
        raise ConfigError(f"cannot open {url}: {error}") from error
    return fs, path


class FolderLock:
    def __init__(self, folder: Path) -> None:
        import filelock  # Slow to import.

        self._folder, self._busy = folder, filelock.Timeout
        # The fallback is a marker file, which a killed job would leave behind.
        self._lock = filelock.FileLock(folder / LOCK_NAME, blocking=False, fallback_to_soft=False)

    def take(self) -> None:
        """Lock the folder. This may be called again, if the folder has been deleted."""
        self.release()
        (self._folder / LOCK_NAME).touch()  # A read-only folder is an error, unlike a missing lock.
        self._file = (self._folder / LOCK_NAME).stat()
        try:
            self._lock.acquire()
        except self._busy:
            raise CheckpointError(
                f"another job is already using {self._folder}. Wait for it, stop it, or use "
                "another run_dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            log.warning("%s cannot be locked (%s): run only one job in it.", self._folder, error)

    def is_anothers(self) -> bool:
        """Whether the folder has been moved, and another job has made one of its name."""
        try:
            return self._lock.is_locked and not os.path.samestat(
                self._file, (self._folder / LOCK_NAME).stat()
            )
        except OSError:
            return False

    def release(self) -> None:
        self._lock.release()
