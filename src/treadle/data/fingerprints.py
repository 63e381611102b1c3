"""Cheap signs of what the data are, to tell when a resumed run or another rank has others."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from treadle.data import batches
from treadle.data.order import length_of, nested_datasets
from treadle.data.readers import Loaded, Reader
from treadle.distributed.world import World
from treadle.system import trees

log = logging.getLogger(__name__)
_MOST_ELEMENTS = 2**16
_ENTRIES_LOOKED_AT = 16


def digest(batch: Any) -> int:
    value = 0
    for leaf in trees.leaves(batch):
        value = zlib.crc32(_some_bytes(leaf), value)
    return value


def _some_bytes(leaf: Any) -> bytes:
    if (
        type(leaf) is Tensor
        and leaf.layout == torch.strided
        and not (leaf.is_meta or leaf.is_nested)
    ):
        flat = leaf.detach().resolve_conj().reshape(-1)
        some = flat[:: 1 + len(flat) // _MOST_ELEMENTS].cpu()
        return some.new_empty(len(some)).copy_(some).view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return np.ravel(leaf)[:: 1 + leaf.size // _MOST_ELEMENTS].tobytes()
    if isinstance(leaf, str | PurePath):  # The same files may lie in another folder.
        return PurePath(leaf).name.encode(errors="replace")
    return repr(leaf).encode() if isinstance(leaf, int | float | bytes) else b""


def signature(reader: Reader) -> int:
    """Of the dataset's length, its subsets and a few of the entries that it holds in memory.

    No sample is loaded: that could open a file before the workers fork, or move a generator.
    """
    loader = reader.loader
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    found: list[Any] = [repr([part for part in reader.selection() or () if part is not None])]
    for part in nested_datasets(dataset):
        size = length_of(part) or 0
        found += [size, getattr(part, "__dict__", {}).get("_fingerprint")]  # Hugging Face's.
        for column in _columns(part, size):
            found += [column[n] for n in range(0, size, 1 + size // _ENTRIES_LOOKED_AT)]
    return digest(found)


def _columns(dataset: Any, size: int) -> Iterator[Any]:
    """Whatever it holds in memory with an entry for each sample."""
    held = [value for name, value in getattr(dataset, "__dict__", {}).items() if name[0] != "_"]
    for value in [dataset, *held]:
        if type(value) in (list, tuple, Tensor, np.ndarray) and length_of(value) == size:
            yield value
        elif type(value) in (tuple, dict):
            inner = value.values() if type(value) is dict else value
            yield from (x for x in inner if type(x) is Tensor and x.shape[:1] == (size,))


class Fingerprints:
    """Of the batch at a checkpoint's position, and of the first batch of its latest pass."""

    def __init__(self, world: World) -> None:
        self._world = world
        #: Each with the batch's size, since another size gives another digest of the same data.
        self._next: list[int] | None = None
        self._first: list[int] | None = None
        self._first_pass = 0
        self._warned = False

    def note_first(self, first: Loaded | None, pass_number: int) -> None:
        self._first, self._first_pass = _of(first), pass_number

    def differs(self, loaded: Loaded | None, reader: Reader, position: int) -> bool:
        """Whether the first batch after a resume is not the one that was about to come."""
        expected, self._next = self._next, None
        return position > 0 and self._is_other(expected, loaded, reader)

    def _is_other(self, expected: list[int] | None, loaded: Loaded | None, reader: Reader) -> bool:
        if expected is None or (reader.shared and not self._world.is_main):
            return False
        found = _of(loaded)
        return found is None or (found[0] == expected[0] and found[1] != expected[1])

    def check_finished(self, reader: Reader) -> None:
        """A run that has finished loads nothing, so this loads one batch to compare."""
        is_other = False
        if reader.can_repeat and self._first is not None:
            with contextlib.closing(reader):
                first = next(reader.batches(self._first_pass), None)
            is_other = self._is_other(self._first, first, reader)
        if self._world.max([is_other])[0]:
            self.warn()

    def warn(self, consequence: str = "So this is no exact continuation of that run") -> None:
        if self._world.is_main and not self._warned:
            log.warning(
                "Since the checkpoint, the data differ. %s. For another split or fold, name "
                "another run_dir; and set up a dataset from state.epoch, in on_epoch_start.",
                consequence,
            )
        self._warned = True

    def state_dict(self, waiting: Sequence[Loaded]) -> dict[str, Any]:
        following = _of(waiting[0]) if waiting else self._next
        return {"next": following, "first": self._first, "first_pass": self._first_pass}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next, self._first = state.get("next"), state.get("first")
        self._first_pass = state.get("first_pass", 0)


def _of(loaded: Loaded | None) -> list[int] | None:
    if loaded is None:
        return None
    return [loaded.samples or batches.sample_count(loaded.batch) or 0, digest(loaded.batch)]
