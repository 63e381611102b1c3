"""Keeps the outputs of `predict_step`, and joins them along the samples in dataset order."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data import batches
from treadle.data.batches import is_column
from treadle.data.slices import Slice
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system import trees
from treadle.system.tensors import bytes_of, is_dense

#: The rank, the position in the output and the dtype whose arrays share a block of memory.
Block = tuple[int, int, Any]


class _Kept:
    """An array, whose bytes follow those that the batch before has put into the same block."""

    def __init__(self, block: Block, start: int, end: int, shape: tuple[int, ...]) -> None:
        self.block, self.start, self.end, self.shape = block, start, end, shape


class Predictions:
    """Collects a pass's outputs.

    Each array of the output grows in one block, so that joining needs no second copy.
    """

    def __init__(self, world: World, is_listed: bool) -> None:
        """If the loader's order `is_listed` by the user, it is kept."""
        self._world, self._is_listed = world, is_listed
        #: For each slice of a batch: the batch's number and indices, the output and the samples.
        self._parts: list[tuple[int, Sequence[Any], Any, int | None]] = []
        self._blocks: dict[Block, bytearray] = defaultdict(bytearray)
        #: The outputs that have yet to be copied to the CPU.
        self.on_device: list[tuple[Slice, Any]] = []

    def add(self, piece: Slice, output: Any) -> None:
        arrays = [output] if type(output) is Tensor else trees.leaves(output, is_column)
        for array in arrays:
            if isinstance(array, Tensor) and not array.is_cpu:
                return self.on_device.append((piece, output))
        self._store(piece, output)

    def fetch(self) -> None:
        """Copy what has been added to the CPU."""
        while self.on_device:
            self._store(*self.on_device.pop(0))

    def _store(self, piece: Slice, output: Any) -> None:
        parts, loaded, self._leaf = self._parts, piece.loaded, 0
        is_tensor = type(output) is Tensor
        kept = self._keep(output) if is_tensor else trees.map_leaves(self._keep, output, is_column)
        if parts:
            _check_alike(parts[0][2], kept, loaded.number)
        indices = _compact(loaded.indices) if loaded.indices else range(0)
        parts.append((loaded.number, indices, kept, piece.samples))

    def _keep(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf if leaf.is_cpu and not leaf.requires_grad else leaf.detach().cpu()
            leaf = (
                leaf.float() if leaf.dtype is torch.bfloat16 else leaf
            )  # NumPy has no such dtype.
        elif is_column(leaf):
            return leaf[:]
        if (data := _bytes_of(leaf)) is None:
            return batches.clone(leaf)
        self._leaf += 1
        block = self._blocks[key := (self._world.rank, self._leaf, leaf.dtype)]
        start = len(block)
        block += data.data
        return _Kept(key, start, len(block), leaf.shape)

    def join(self) -> Any:
        self._world.jointly(self.fetch)
        parts = []
        for theirs, blocks in self._world.gather((self._parts, self._blocks)):
            parts += theirs
            self._blocks |= blocks
        parts.sort(key=operator.itemgetter(0))
        for number, _, output, _ in parts if self._world.size > 1 else ():
            _check_alike(parts[0][2], output, number)
        numbers, indices, outputs, self._sizes = zip(*parts, strict=True)
        by_batch = dict(zip(numbers, indices, strict=True))
        self._order = [] if self._is_listed else _order_of(list(by_batch.values()))
        return self._join(outputs)

    def _join(self, parts: Sequence[Any]) -> Any:
        first, kind = parts[0], _kind(parts[0])
        if first is None:
            return None
        if kind in ("a tensor", "an array"):
            return self._in_order(self._join_arrays(parts))
        if kind == "a value":
            return self._in_order([self._opened(part) for part in parts])
        if kind == "a list" and not self._are_heads(parts):
            return self._in_order([row for part in parts for row in self._opened(part)])
        columns = [trees.children_of(part) or {} for part in parts]
        return trees.rebuild(first, {k: self._join([c[k] for c in columns]) for k in columns[0]})

    def _are_heads(self, lists: Sequence[Any]) -> bool:
        """Whether they have a fixed number of outputs, and not an entry for each sample."""
        pairs = list(zip(lists, self._sizes, strict=True))
        if len(set(map(len, lists))) > 1 or not all(size in _rows(x) for x, size in pairs):
            return False
        if set(self._sizes) == {len(lists[0])} != {1}:
            raise ConfigError(
                f"predict cannot tell whether a list of {len(lists[0])} has an entry for each "
                "sample or for each head. Have predict_step return heads as a tuple or a dict, "
                "and samples as a tensor."
            )
        return set(self._sizes) != {len(lists[0])}

    def _join_arrays(self, parts: Sequence[Any]) -> Any:
        """Arrays whose other dimensions differ become a list with an array for each sample."""
        first, last, shapes = parts[0], parts[-1], Counter([part.shape for part in parts])
        if len({shape[1:] for shape in shapes}) > 1:
            opened = map(self._opened, parts)
            return [row for x in opened for row in (x if x.ndim else x[None])]
        if set(map(type, parts)) == {_Kept} and all(
            [a.end == b.start and a.block == b.block for a, b in itertools.pairwise(parts)]
        ):
            rows = sum(math.prod(shape[:1]) * count for shape, count in shapes.items())
            return self._opened(_Kept(first.block, first.start, last.end, (rows, *first.shape[1:])))
        arrays = [self._opened(part) for part in parts]
        if isinstance(arrays[0], Tensor):
            return torch.cat([torch.atleast_1d(array) for array in arrays])
        return np.concatenate([np.atleast_1d(array) for array in arrays])

    def _opened(self, output: Any) -> Any:
        def view(leaf: Any) -> Any:
            if not isinstance(leaf, _Kept):
                return leaf
            data, dtype = memoryview(self._blocks[leaf.block])[leaf.start : leaf.end], leaf.block[2]
            library: Any = torch if isinstance(dtype, torch.dtype) else np
            return library.frombuffer(data, dtype=dtype).reshape(leaf.shape)

        return view(output) if type(output) is _Kept else trees.map_leaves(view, output, is_column)

    def _in_order(self, rows: Any) -> Any:
        if self._order and len(rows) == len(self._order):
            return [rows[i] for i in self._order] if isinstance(rows, list) else rows[self._order]
        if self._order:
            raise ConfigError(
                "the loader shuffles or has ByLength, and an output without one row for each "
                "sample cannot be put back in dataset order. Predict from a loader with neither."
            )
        return rows


def _compact(indices: list[Any]) -> Sequence[Any]:
    """The indices of a loader that does not shuffle become a range, which takes no memory."""
    if type(indices[0]) is not int:
        return indices
    run = range(indices[0], indices[0] + len(indices))
    return run if indices == list(run) else indices


def _order_of(parts: list[Sequence[Any]]) -> list[int]:
    """What sorts the samples by their indices. Empty if they are sorted, or are not numbered."""
    runs = [part for part in parts if type(part) is range and part]
    if all([type(part) is range for part in parts]) and all(
        [a[-1] <= b[0] for a, b in itertools.pairwise(runs)]
    ):
        return []
    keys = list(itertools.chain.from_iterable(parts))
    is_numbered = all(hasattr(key, "__index__") for key in keys)
    order = sorted(range(len(keys)), key=keys.__getitem__) if is_numbered else []
    return order if order != sorted(order) else []


def _bytes_of(leaf: Any) -> Any:
    """A leaf's memory as an array, or None if the leaf is not plain memory."""
    if type(leaf) is Tensor and leaf.dtype is torch.float32:
        try:
            array = np.ascontiguousarray(leaf.numpy())
            return array if array.size else None
        except (RuntimeError, TypeError):  # NumPy refuses any unusual layout.
            pass
    if type(leaf) is np.ndarray and leaf.nbytes and not leaf.dtype.hasobject:
        return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    return bytes_of(leaf) if type(leaf) is Tensor and is_dense(leaf) and leaf.numel() else None


def _kind(node: Any) -> str:
    if isinstance(node, _Kept):
        return "a tensor" if isinstance(node.block[2], torch.dtype) else "an array"
    if isinstance(node, Tensor | np.ndarray):
        return "a tensor" if isinstance(node, Tensor) else "an array"
    if type(node) is list or is_column(node):
        return "a list"
    if (children := trees.children_of(node)) is None:
        return "None" if node is None else "a value"
    return f"entries {listing(sorted(map(str, children)), 100)}"


def _rows(output: Any) -> set[int]:
    """The lengths of the arrays and columns within a list."""
    leaves = [leaf for entry in output for leaf in trees.leaves(entry, is_column)]
    shapes = [(len(x),) if is_column(x) else getattr(x, "shape", ()) for x in leaves]
    return {shape[0] for shape in shapes if shape}


def _check_alike(first: Any, later: Any, number: int, path: str = "output") -> None:
    if type(first) is type(later) is _Kept and first.block[2] is later.block[2]:
        return
    kind = _kind(first)
    if kind == "a value" or (kind == "a list" and isinstance(later, list | tuple)):
        return
    if kind != _kind(later):
        raise ConfigError(
            f"predict cannot join batch {number}: its {path} has {_kind(later)}, where the first "
            f"batch's has {kind}. Return the same structure for every batch."
        )
    theirs = trees.children_of(later) or {}
    for key, child in (trees.children_of(first) or {}).items():
        _check_alike(child, theirs[key], number, f"{path}[{key!r}]")
