"""A checkpoint's plain values, without its tensors and without torch, which is slow to import."""

import pickle
import zipfile
from collections import OrderedDict
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.storage import Location


class _Inert(dict[Any, Any]):
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _Reader(pickle.Unpickler):
    """Nothing that the file names is imported or run."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, storage: Any) -> None:
        return None


def as_stored(path: Location) -> dict[str, Any] | None:
    """In the format that it has. None if it is damaged. Its tensors are not checked."""
    with files.reading(path, path.open) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                content = _Reader(archive.open(name)).load()
        except Exception:
            return None
    return content if files.is_checkpoint(content) else None


def read(path: Location) -> dict[str, Any] | None:
    """In the present format. The migration from the first two computes with tensors."""
    if (content := as_stored(path)) is None:
        return None
    is_early = content["format"] < 3
    return files.read_checkpoint(path) if is_early else files.check_format(content, path)
