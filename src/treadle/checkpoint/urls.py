"""Files in an object store, or anything else that fsspec reaches, with the methods of a `Path`."""

import contextlib
import errno
import fnmatch
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from treadle.errors import ConfigError, import_extra

_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# These show a file only once it is whole, and have no folders. To make one would make a bucket.
_OBJECT_STORES = {*_EXTRAS, "az", "abfs", "abfss", "oss"}


class Url:
    """Whatever its file system raises becomes an `OSError`."""

    def __init__(self, text: str, connection: tuple[Any, str] | None = None) -> None:
        self._text = text.rstrip("/")
        self._fs, path = connection or _connect(self._text)
        self._path = path.rstrip("/")
        self._is_object = self._text.partition("://")[0] in _OBJECT_STORES
        self.name = self._text.rpartition("/")[2]
        self.stem = PurePosixPath(self.name).stem

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self._text,)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self._text}/{name}", (self._fs, f"{self._path}/{name}"))

    @property
    def parent(self) -> "Url":
        return Url(self._text.rpartition("/")[0], (self._fs, self._path.rpartition("/")[0]))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self._fs, method)(*arguments, **options)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, f"it does not exist ({error})") from error
        except Exception as error:
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error

    def _kind(self) -> str | None:
        """Unlike fsspec's own `exists`, this does not take a failure for an absence."""
        with contextlib.suppress(FileNotFoundError):
            return str(self._call("info", self._path)["type"])
        return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def glob(self, pattern: str) -> list["Url"]:
        """Among its own entries."""
        try:
            paths = self._call("ls", self._path, detail=False)
        except FileNotFoundError:
            return []
        names = [path.rstrip("/").rpartition("/")[2] for path in paths]
        return [self / name for name in names if fnmatch.fnmatchcase(name, pattern)]

    def sizes(self) -> dict[str, int]:
        """Of its own entries, by name."""
        entries = self._call("ls", self._path, detail=True)
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}

    def open(self, mode: str) -> Any:
        return self._call("open", self._path, mode)

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file", self._path))

    def get(self, target: Path) -> None:
        self._call("get_file", self._path, str(target))

    def write_bytes(self, data: bytes) -> None:
        with self._whole_or_absent() as path:
            self._call("pipe_file", path, data)

    def put(self, source: Path) -> None:
        with self._whole_or_absent() as path:
            self._call("put_file", str(source), path)

    @contextlib.contextmanager
    def _whole_or_absent(self) -> Iterator[str]:
        if self._is_object:
            yield self._path
            return
        self.parent.mkdir()
        yield (staged := self.with_name(f".{self.name}.staged")._path)
        self._call("mv", staged, self._path)

    def mkdir(self) -> None:
        if not self._is_object:
            self._call("makedirs", self._path, exist_ok=True)

    def rename(self, target: "Url") -> None:
        self._call("mv", self._path, target._path, recursive=self.is_dir())

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self._path)

    def remove_tree(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm", self._path, recursive=True)


Location = Path | Url


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]+(://|::)", value) is not None


def locate(value: "str | os.PathLike[str] | Url") -> Location:
    if isinstance(value, Url):
        return value
    return Url(str(value)) if is_url(value) else Path(value).expanduser()


def same(a: Location, b: Location) -> bool:
    first, second = (str(x.resolve() if isinstance(x, Path) else x) for x in (a, b))
    return first == second


def for_users(location: Location) -> Path | str:
    return location if isinstance(location, Path) else str(location)


@contextlib.contextmanager
def on_disk(location: Location) -> Iterator[Path]:
    """The file itself, or a copy that lasts for the block."""
    if isinstance(location, Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        location.get(copy := Path(folder, location.name))
        yield copy


def _connect(text: str) -> tuple[Any, str]:
    import fsspec

    if package := _EXTRAS.get(protocol := text.partition("://")[0]):
        import_extra(package, package)
    # Another machine writes there too, so no listing may be remembered.
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        fs, path = fsspec.core.url_to_fs(text, **options if protocol in _OBJECT_STORES else {})
    except (ImportError, ValueError) as error:
        raise ConfigError(f"cannot open {text}: {error}") from error
    return fs, path
