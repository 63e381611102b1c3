"""Writes checkpoint files whole or not at all, and checks them before they are believed."""

import errno
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from treadle.checkpoint.storage import Location, retry
from treadle.errors import CheckpointError

T = TypeVar("T")
FORMAT = 4
CHECKPOINTS = "checkpoints"
INDEX = "index.json"
RESCUES = f"rescue-{'[0-9]' * 8}.pt"
BEFORE_SKIPS = f"before-skip-{'[0-9]' * 8}.pt"
HISTORY = "history.jsonl"
#: Begins the key of each of the trainer's saved attributes.
ATTRIBUTE = "self."
SHARDS_SUFFIX = ".shards"
SURVIVOR_SUFFIX = ".survivor"


class DamagedError(CheckpointError):
    """A file is not what was written. An older one may still be."""


def name_for(step: int, revision: int = 1) -> str:
    """A step has more than one checkpoint only if a hook has changed a best one's weights."""
    return f"step-{step:08d}.pt" if revision == 1 else f"step-{step:08d}.{revision}.pt"


def rescue_name(step: int) -> str:
    return f"rescue-{step:08d}.pt"


def place_of(name: str) -> tuple[int, int] | None:
    """A checkpoint's step and revision."""
    match = re.fullmatch(r"step-(\d{8,})(?:\.(\d+))?\.pt", name)
    return (int(match[1]), int(match[2] or 1)) if match else None


def step_of(name: str) -> int | None:
    return place[0] if (place := place_of(name)) else None


def folder_of(path: Location) -> Location:
    """The checkpoints' folder, given that or the run's."""
    return path / CHECKPOINTS if (path / CHECKPOINTS).kind() == "folder" else path


def newest_first(folder: Location) -> list[Location]:
    paths = [folder / name for name in folder.list() if step_of(name) is not None]
    return sorted(paths, key=lambda path: place_of(path.name) or (0, 0), reverse=True)


def shards_of(checkpoint: Location) -> list[Location]:
    """A checkpoint's folder of shards, and any that earlier saves of the same step have left."""
    return list(
        checkpoint.parent.matching(f"{checkpoint.name.removesuffix('.pt')}-*{SHARDS_SUFFIX}")
    )


def remove(checkpoint: Location) -> None:
    for part in [checkpoint, *shards_of(checkpoint)]:
        part.delete()


def tidy(folder: Location, index: dict[str, Any], obsolete: Iterable[str]) -> None:
    """Write the index and delete obsolete checkpoints, once a new checkpoint is safely stored."""
    if read_index(folder) != index:
        (folder / INDEX).write_bytes(json.dumps(index, indent=1).encode())
    for name in obsolete:
        remove(folder / name)


def write_checkpoint(path: Location, payload: dict[str, Any]) -> None:
    import torch

    checked = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)  # Without checksums, every file would look damaged.
    try:
        path.put(lambda file: torch.save(payload, file))
    finally:
        torch.serialization.set_crc32_options(checked)


def _verify(path: Path) -> None:
    """torch.load ignores the archive's checksums, and would load a flipped bit silently."""
    with zipfile.ZipFile(path) as archive:
        if (bad := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {bad} is wrong")
        # Torch skips a member that is flagged as a folder, and leaves its tensor uninitialised.
        if any(member.external_attr & 0x10 for member in archive.infolist()):
            raise ValueError("a member's attributes are wrong")


def reading(path: Location, read: Callable[[], T]) -> T:
    """A failure of the file system says nothing about the file, and often passes."""
    lasting = FileNotFoundError, PermissionError, IsADirectoryError
    try:
        return retry(read, (0.5, 2.0), lambda error: not isinstance(error, lasting))
    except lasting as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}.") from None
    except OSError as error:
        raise CheckpointError(
            f"cannot read {path} just now: {error.strerror or error}. Nothing was changed. Check "
            "its file system or store, and try again."
        ) from error


def weights_only(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


def read_file(
    path: Location, verify: bool | None = True, load: Callable[[Path], Any] = weights_only
) -> Any:
    """Read any file of `torch.save`, without unpickling.

    If `verify` is None, only an archive is verified.
    """

    from treadle.checkpoint.plain_values import with_numpy_values  # This imports torch.

    def read() -> Any:
        with path.get() as local:
            return _load(local, path, zipfile.is_zipfile(local) if verify is None else verify, load)

    content = reading(path, read)
    return with_numpy_values(content) if is_checkpoint(content) else content


def _load(local: Path, path: Location, verify: bool, load: Callable[[Path], Any]) -> Any:
    try:
        if verify:
            _verify(local)
        return load(local)
    except MemoryError:
        raise
    except Exception as error:
        # A damaged archive can ask for a place before the file's start, which is EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        if "DefaultCPUAllocator" in str(error):
            raise
        if "eights only" in str(error):
            raise DamagedError(
                f"{path} holds Python objects, which are never unpickled, or is damaged. If you "
                "trust it, read it yourself with torch.load(..., weights_only=False), and give "
                "the weights to the model's load_state_dict."
            ) from error
        reason = str(error).partition("\n")[0]
        raise DamagedError(f"{path} is damaged or is not a checkpoint ({reason}).") from error


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and type(content.get("format")) is int and "model" in content


def check_format(content: Any, path: Location) -> dict[str, Any]:
    """Returns it in the present format."""
    if not is_checkpoint(content):
        raise DamagedError(f"{path} is not a Treadle checkpoint. For plain weights, use init_from.")
    if content["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {content['format']}, but this version of Treadle reads up to "
            f"format {FORMAT}. Upgrade Treadle."
        )
    if content["format"] < FORMAT:
        from treadle.checkpoint.migrations import migrate

        content = migrate(content)
    checkpoint: dict[str, Any] = content
    return checkpoint


def read_checkpoint(
    path: Location, verify: bool = True, load: Callable[[Path], Any] = weights_only
) -> dict[str, Any]:
    checkpoint = check_format(read_file(path, verify, load), path)
    return check_shards(checkpoint, path) if verify else checkpoint


def check_shards(checkpoint: dict[str, Any], path: Location) -> dict[str, Any]:
    if checkpoint.get("shards"):
        from treadle.distributed import shards

        folder = path.parent / checkpoint["shards"]["folder"]
        if problem := reading(folder, lambda: shards.verify(folder, checkpoint)):
            raise DamagedError(f"{path} is damaged ({problem}).")
    return checkpoint


def read_index(folder: Location) -> dict[str, Any] | None:
    """The index, or None if it is lost or unusable."""
    try:
        index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
        names = [*index["newest"], *(e["name"] for top in index["best"].values() for e in top)]
        usable = "monitor" in index and all(step_of(name) is not None for name in names)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return index if usable else None


class _Inert(dict[Any, Any]):
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _Reader(pickle.Unpickler):
    """Nothing that the file names is imported or run."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, storage: Any) -> None:
        return None


def summary_as_stored(path: Location) -> dict[str, Any] | None:
    """Read a checkpoint's plain values in the format that it has, without torch.

    Returns None if the file is damaged. Its tensors are not checked.
    """
    with reading(path, path.open) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                content = _Reader(archive.open(name)).load()
        except Exception:
            return None
    return content if is_checkpoint(content) else None


def read_summary(path: Location) -> dict[str, Any] | None:
    """Read a checkpoint's plain values in the present format.

    The first two formats need torch, since their migration computes with tensors.
    """
    if (content := summary_as_stored(path)) is None:
        return None
    is_early = content["format"] < 3
    return read_checkpoint(path) if is_early else check_format(content, path)
