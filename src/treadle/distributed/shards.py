"""Sharded tensors of a checkpoint, in a torch.distributed.checkpoint folder beside its file."""

import dataclasses
import functools
import io
import pickle
import shutil
import warnings
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.tensor import Replicate

from treadle.distributed.collectives import PLACEHOLDER
from treadle.distributed.stand_ins import Stored, realised
from treadle.distributed.world import World
from treadle.errors import CheckpointError, TreadleError
from treadle.system.torch_private import is_sharded
from treadle.system.trees import map_leaves

_groups: dict[World, Any] = {}


class ShardWriter:
    """Copies the shards and starts to write them. The methods are for a background thread."""

    def __init__(self, tensors: Mapping[str, Tensor], folder: Path, world: World) -> None:
        if world not in _groups:
            # A background save on the training group would interleave with its collectives.
            _groups[world] = dist.new_group(backend="gloo")
        self._folder, self._world, self._group = folder, world, _groups[world]
        writer = dcp.FileSystemWriter(folder, sync_files=True)
        self._future: Any = dcp.async_save(
            dict(tensors), storage_writer=writer, process_group=self._group
        )

    def finish(self) -> dict[str, Any]:
        """Wait, and describe what all ranks have written."""
        try:
            self._future.result()
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        sums = self.on_every_rank(
            lambda: {file.name: _crc(file.open("rb")) for file in self.own_files()}
        )
        return {"folder": self._folder.name, "crc32": dict(ChainMap(*sums))}

    def own_files(self) -> list[Path]:
        index = [self._folder / ".metadata"] if self._world.is_main else []
        return [*self._folder.glob(f"__{self._world.rank}_*"), *index]

    def on_every_rank(self, action: Callable[[], Any]) -> list[Any]:
        """Run an action on every rank, and gather the results.

        If it fails on one rank, it fails on all.
        """
        outcomes: list[Any] = [None] * self._world.size
        try:
            result = action()
        except (TreadleError, OSError) as error:
            result = error
        dist.all_gather_object(outcomes, result, group=self._group)
        for outcome in [result, *outcomes]:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


def _crc(opened: IO[bytes]) -> int:
    value = 0
    with opened as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


def verify(folder: Any, checkpoint: Mapping[str, Any]) -> str | None:
    """What is wrong with the shards, if anything. `folder` is a `Location`."""
    for name, expected in checkpoint["shards"]["crc32"].items():
        if not (folder / name).kind() or _crc((folder / name).open()) != expected:
            return f"{folder.name}/{name} is missing or has a wrong checksum"
    return None


class _MetadataUnpickler(pickle.Unpickler):
    """The folder's index is a pickle. Only the plain records that it is made of may load."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return lambda *parts: "/".join(parts)
        allowed = (
            module == "torch.distributed.checkpoint.metadata"
            or (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
            or (module, name) in (("torch.serialization", "_get_layout"), ("torch", "Size"))
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
        )
        cls = super().find_class(module, name) if allowed and "." not in name else None
        if cls is None or not (module == "torch" or getattr(cls, "__module__", "") == module):
            raise CheckpointError(
                f"{module}.{name} has no place in a checkpoint, so it is not loaded."
            )
        return cls


class _Files(FileSystem):
    def __init__(self, folder: Any) -> None:
        self._folder = folder
        #: Where in its file the item is that is being read.
        self.place: Any = None

    def create_stream(self, path: Any, mode: str) -> Any:
        file, place = self._folder / Path(path).name, self.place
        if place is None or not hasattr(file, "read_range"):
            return file.open()
        return _Part(file.read_range(place.offset, place.offset + place.length), place.offset)


class _Part(io.BytesIO):
    """Stands for a file, of which it has the bytes from `start` on."""

    def __init__(self, data: bytes, start: int) -> None:
        super().__init__(data)
        self._start = start

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek(max(0, offset - self._start * (not whence)), whence) + self._start

    def tell(self) -> int:
        return super().tell() + self._start


class _Reader(FileSystemReader):
    """Opens files through the folder's own methods. From a store, it fetches only what it needs."""

    def __init__(self, folder: Any) -> None:
        super().__init__(folder.name)
        self.fs: Any = _Files(folder)
        with self.fs.create_stream(".metadata", "rb") as file:
            self._index = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index

    def read_data(self, plan: Any, planner: Any) -> Any:
        done = super().read_data(dataclasses.replace(plan, items=[]), planner)
        for item in plan.items:
            self.fs.place = self.storage_data[item.storage_index]
            done = super().read_data(dataclasses.replace(plan, items=[item]), planner)
        return done


def deferred(checkpoint: dict[str, Any], path: Any) -> Any:
    """Replace each placeholder with a `Stored`, so that its tensor is read when its layout is
    known.
    """
    reader = _Reader(path.parent / checkpoint["shards"]["folder"])
    known = reader.read_metadata().state_dict_metadata

    def read(name: str, like: Any) -> Tensor:
        target = _empty(known[name].size, known[name].properties.dtype, like)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads for itself.
            dcp.load({name: target}, storage_reader=reader, no_dist=True)
        return target

    def is_placeholder(node: Any) -> bool:
        return isinstance(node, dict) and PLACEHOLDER in node

    def stand_in(node: Any) -> Any:
        if not is_placeholder(node):
            return node
        return Stored(known[node[PLACEHOLDER]].size, functools.partial(read, node[PLACEHOLDER]))

    return map_leaves(stand_in, checkpoint, is_placeholder)


def _empty(shape: torch.Size, dtype: torch.dtype, like: Any) -> Tensor:
    """Sharded as `like` is, along the dimensions in which the two agree."""
    if not is_sharded(like):
        return torch.empty(shape, dtype=dtype, device="cpu")

    def agrees(dim: int | None) -> bool:
        return dim is not None and shape[dim : dim + 1] == like.shape[dim : dim + 1]

    placements = [p if agrees(getattr(p, "dim", None)) else Replicate() for p in like.placements]
    empty: Tensor = dist.tensor.empty(
        shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )
    return empty


def read_beside(tree: Any, params: Iterable[Tensor]) -> Any:
    """Read what belongs to no parameter in particular, as one of its shape is laid out."""
    by_shape = {param.shape: param for param in params}
    return _map_stored(
        lambda x: x.read(by_shape.get(x.shape)) if isinstance(x, Stored) else x, tree
    )


def laid_out(saved: dict[str, Any], params: Sequence[Tensor]) -> Any:
    """An optimiser's saved state, with each parameter's laid out like that parameter."""
    for states in [saved["optimizer"]["state"], *saved["wrapped"].values()]:
        for index in states.keys() & range(len(params)):
            states[index] = _map_stored(
                functools.partial(realised, like=params[index]), states[index]
            )
    return read_beside(saved, params)


def _map_stored(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_leaves(function, tree, lambda node: isinstance(node, Stored))
