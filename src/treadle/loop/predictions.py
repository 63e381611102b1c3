"""Keeps the outputs of `predict_step`, and joins them along the samples in dataset order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.data import batches
from treadle.data.pieces import Piece
from treadle.data.readers import Loaded
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system import trees


class _Place(NamedTuple):
    """The rank and the position in the output whose arrays share a block of memory."""

    rank: int
    leaf: int
    dtype: Any


class _Kept:
    """An array, whose bytes follow those that the batch before had in its place."""

    def __init__(self, place: _Place, start: int, end: int, shape: tuple[int, ...]) -> None:
        self.place, self.start, self.end, self.shape = place, start, end, shape


class Predictions:
    """Each array of the output grows in one block, so that joining needs no second copy."""

    def __init__(self, world: World, is_listed: bool) -> None:
        """If the loader's order `is_listed` by the user, it is kept."""
        self._world, self._is_listed = world, is_listed
        #: By the batch's number: its dataset indices, and each slice's output and samples.
        self._batches: dict[int, tuple[Sequence[Any], list[tuple[Any, int | None]]]] = {}
        self._blocks: dict[_Place, bytearray] = defaultdict(bytearray)
        self._on_device: list[tuple[Loaded, Any, int | None]] = []
        self._first: list[Any] = []

    def add(self, piece: Piece, output: Any) -> None:
        self._on_device.append((piece.loaded, output, piece.samples))
        if type(output) is Tensor:
            is_on_cpu = output.is_cpu
        else:
            found = trees.leaves(output, batches.is_column)
            is_on_cpu = all([leaf.is_cpu for leaf in found if isinstance(leaf, Tensor)])
        if is_on_cpu:
            self.fetch()

    def fetch(self) -> None:
        """Copy what has been added to the CPU."""
        while self._on_device:
            loaded, output, samples = self._on_device.pop(0)
            kept = self._keep(output)
            self._first = self._first or [kept]
            _check_alike(self._first[0], kept, loaded.number)
            _, outputs = self._batches.setdefault(loaded.number, (_compact(loaded.indices), []))
            outputs.append((kept, samples))

    def _keep(self, output: Any) -> Any:
        leaves = itertools.count()

        def keep(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                leaf = leaf if leaf.is_cpu and not leaf.requires_grad else leaf.detach().cpu()
                leaf = leaf.float() if leaf.dtype is torch.bfloat16 else leaf  # NumPy has no such.
            elif batches.is_column(leaf):
                return leaf[:]
            if (data := _bytes_of(leaf)) is None:
                return batches.clone(leaf)
            block = self._blocks[place := _Place(self._world.rank, next(leaves), leaf.dtype)]
            block += data.data
            return _Kept(place, len(block) - data.nbytes, len(block), tuple(leaf.shape))

        return trees.map_leaves(keep, output, batches.is_column)

    def join(self) -> Any:
        self._world.jointly(self.fetch)
        everyones: dict[int, Any] = {}
        for theirs, blocks in self._world.gather((self._batches, self._blocks)):
            everyones |= theirs
            self._blocks |= blocks
        keys, outputs, self._sizes = [], [], []
        for number in sorted(everyones):
            keys.append(everyones[number][0])
            for output, samples in everyones[number][1]:
                outputs.append(output)
                self._sizes.append(samples)
                if self._world.size > 1:
                    _check_alike(outputs[0], output, number)
        self._order = [] if self._is_listed else _order_of(keys)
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
        """Those whose other dimensions differ become a list with an array for each sample."""
        first, last = parts[0], parts[-1]
        if len({part.shape[1:] for part in parts}) > 1:
            opened = map(self._opened, parts)
            return [row for x in opened for row in (x if x.ndim else x[None])]
        if all(isinstance(part, _Kept) for part in parts) and all(
            (a.place, a.end) == (b.place, b.start) for a, b in itertools.pairwise(parts)
        ):
            shape = sum(math.prod(part.shape[:1]) for part in parts), *first.shape[1:]
            return self._opened(_Kept(first.place, first.start, last.end, shape))
        arrays = [self._opened(part) for part in parts]
        if isinstance(arrays[0], Tensor):
            return torch.cat([torch.atleast_1d(array) for array in arrays])
        return np.concatenate([np.atleast_1d(array) for array in arrays])

    def _opened(self, output: Any) -> Any:
        def view(leaf: Any) -> Any:
            if not isinstance(leaf, _Kept):
                return leaf
            data, dtype = (
                memoryview(self._blocks[leaf.place])[leaf.start : leaf.end],
                leaf.place.dtype,
            )
            library: Any = torch if isinstance(dtype, torch.dtype) else np
            return library.frombuffer(data, dtype=dtype).reshape(leaf.shape)

        return trees.map_leaves(view, output, batches.is_column)

    def _in_order(self, rows: Any) -> Any:
        if self._order and len(rows) == len(self._order):
            return [rows[i] for i in self._order] if isinstance(rows, list) else rows[self._order]
        if self._order:
            raise ConfigError(
                "the loader shuffles or has ByLength, and an output without one row for each "
                "sample cannot be put back in dataset order. Predict from a loader with neither."
            )
        return rows


def _compact(indices: list[Any] | None) -> Sequence[Any]:
    """Those of a loader that does not shuffle take no memory."""
    if not indices or type(indices[0]) is not int:
        return indices or range(0)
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
    """None for what is not plain memory."""
    if type(leaf) is np.ndarray and leaf.nbytes and not leaf.dtype.hasobject:
        return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    is_plain = type(leaf) is Tensor and leaf.layout == torch.strided
    if not is_plain or leaf.is_quantized or leaf.is_nested or not leaf.numel():
        return None
    if leaf.dtype is torch.float32 and leaf.is_contiguous() and not leaf.is_neg():
        return leaf.numpy()
    flat = leaf.resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _kind(node: Any) -> str:
    if isinstance(node, _Kept):
        return "a tensor" if isinstance(node.place.dtype, torch.dtype) else "an array"
    if isinstance(node, Tensor | np.ndarray):
        return "a tensor" if isinstance(node, Tensor) else "an array"
    if type(node) is list or batches.is_column(node):
        return "a list"
    if (children := trees.children_of(node)) is None:
        return "None" if node is None else "a value"
    return f"entries {listing(sorted(map(str, children)), 100)}"


def _rows(output: Any) -> set[int]:
    """The lengths of the arrays and columns within a list."""
    found = [leaf for entry in output for leaf in trees.leaves(entry, batches.is_column)]
    shapes = [(len(x),) if batches.is_column(x) else getattr(x, "shape", ()) for x in found]
    return {shape[0] for shape in shapes if shape}


def _check_alike(first: Any, later: Any, number: int, path: str = "output") -> None:
    if type(first) is type(later) is _Kept and first.place.dtype is later.place.dtype:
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
