"""Files in an object store, or anything else that fsspec reaches."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

from treadle.checkpoint.storage import Local, Location, Writer, staged_name
from treadle.errors import ConfigError, import_extra
from treadle.secrets import masked

_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# These show a file only once it is whole, and have no folders. To make one would make a bucket.
_OBJECT_STORES = {*_EXTRAS, "az", "abfs", "abfss", "oss"}


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]+(://|::)", value) is not None


def locate(value: str | os.PathLike[str]) -> Location:
    if isinstance(value, str) and value and not is_url(value) and Path(value).exists():
        return Local(Path(value))  # The command line then starts without the config's modules.
    from treadle.config.schema import convert
    from treadle.config.values import FilePath

    text = convert(FilePath, value, "the path")
    return Remote(text) if is_url(text) else Local(Path(text))


class Remote(Location):
    """It uses only fsspec's calls for one file, since `mv` and `rm` expand patterns."""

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

        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:  # Its own is a true rename.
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
