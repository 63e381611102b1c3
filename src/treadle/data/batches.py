"""Copies, counts, weighs, joins and compares batches."""

import copy
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.data.by_length import Pieces
from treadle.errors import ConfigError, listing
from treadle.system import trees
from treadle.system.tensors import bytes_of, is_dense
from treadle.system.trees import children_of, leaves, map_leaves, rebuild

#: What a batch's loss is a mean over; or that for each of its terms.
Weight = float | dict[str, float]
_PLAIN = str, bytes, int, float
_MOST_ELEMENTS = 2**16


class LoadedBatch(NamedTuple):
    batch: Any
    #: How far it advances the position: its indices, or 1 where those are unknown.
    length: int
    #: The number of samples, if the sampler tells. It is 0 if the loader has given None, which is
    #: skipped.
    samples: int | None
    #: The batch's place among those of all ranks, counted from where the pass was entered.
    number: int
    indices: list[Any] | None
    #: Whether torch's default collation made it, so that its lists hold fields and not samples.
    has_default_collate: bool = False


def moves_itself(node: Any) -> bool:
    return not isinstance(node, Tensor) and callable(getattr(node, "to", None))


def clone(batch: Any) -> Any:
    """A copy that a step may edit in place."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or moves_itself(leaf) else leaf

    return map_leaves(own, batch)


def is_column(node: Any) -> bool:
    """A list with one plain value for each sample, as collating makes of strings."""
    if type(node) not in (list, tuple) or not (node and isinstance(node[0], _PLAIN)):
        return False
    return all([issubclass(kind, _PLAIN) for kind in set(map(type, node))])


class Guess(int):
    """A count from `batch_weight` that gives way to any count that the loss itself brings."""


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def possible_counts(node: Any, is_batch: bool = False) -> list[int] | None:
    """The numbers of samples that it could have, the likeliest first. None if any would do.

    A list may have fields with a row for each sample, or an entry for each sample.
    """
    if has_rows(node):  # A leading 1 may be something that the samples share, such as a grid.
        return None if len(node) == 1 else [len(node)]
    if type(node) is Pieces:
        return [node.sample_count()]
    if isinstance(graphs := getattr(node, "num_graphs", None), int):
        return [graphs]
    children = [] if is_column(node) else list((children_of(node) or {}).values())
    known = [counts for counts in map(possible_counts, children) if counts is not None]
    as_fields = [n for n in known[0] if all(n in other for other in known)] if known else None
    kinds = (
        {type(child) for child in node if child is not None} if type(node) in (list, tuple) else ()
    )
    if is_batch or len(kinds) != 1 or (len(node) == 1 and not as_fields):
        return as_fields
    return [*(as_fields or ()), len(node)]


def sample_count(batch: Any) -> int | None:
    """How many samples a batch has, if its parts agree on that."""
    if type(batch) in (list, tuple) and len(batch) == 2:
        first, second = batch
        has_rows_each = type(first) is type(second) is Tensor and first.ndim and second.ndim
        if has_rows_each and (rows := first.size(0)) == second.size(0):
            return int(rows)
    if (rows := rows_of_all(batch)) > 1:
        return rows
    if counts := possible_counts(batch, is_batch=not is_column(batch)):
        return counts[0]
    found_leaves = list(leaves(batch, is_column))
    sizes = {len(x) for x in found_leaves if has_rows(x)}
    sizes = sizes or {len(x) for x in found_leaves if is_column(x)}
    sizes = sizes - {1} or sizes
    return sizes.pop() if len(sizes) == 1 else None


def rows_of_all(node: Any) -> int:
    """The samples of the usual batch, which has only tensors of one length. Any other gives 0."""
    pending, shapes = [node], []
    for part in pending:
        if (kind := type(part)) is Tensor and not part.is_nested:
            shapes.append(part.shape)
        elif kind is dict or kind is list or kind is tuple:
            pending += part.values() if kind is dict else part
        else:
            return 0
    rows = {shape[0] if shape else 0 for shape in set(shapes)}
    return rows.pop() if len(rows) == 1 else 0


def survivors(batch: Any, drawn: int) -> int:
    """Count what is left of the samples that a loader has `drawn`, since its `collate_fn` may drop
    some.
    """
    if batch is None:
        return 0
    rows = sample_count(batch) or drawn
    if rows >= drawn or drawn in (possible_counts(batch) or ()):
        return drawn
    arrays = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim > 1]
    is_time_first = any(array.shape[1] == drawn and len(array) > 1 for array in arrays)
    is_packed = rows == 1 and arrays and not any(array.is_floating_point() for array in arrays)
    return drawn if is_time_first or is_packed else rows


def checked_weight(given: Any) -> Weight:
    """Check what `batch_weight` has returned.

    A dict in which every term has 0 becomes a plain 0.
    """
    if type(given) in (int, Guess) and given >= 0:
        return float(given)
    if not isinstance(given, Mapping):
        return _as_weight(given)
    weights = {str(name): _as_weight(weight) for name, weight in given.items()}
    return weights if any(weights.values()) else 0.0


def first_weight(weight: Weight) -> float:
    return next(iter(weight.values())) if isinstance(weight, dict) else weight


def _as_weight(given: Any) -> float:
    try:
        weight = float(given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(
            f"batch_weight must return one number, 0 or more, or a dict of them, not {given!r:.60}."
        )
    return weight


def describe(batch: Any) -> str:
    shapes = [tuple(leaf.shape) for leaf in leaves(batch) if isinstance(leaf, Tensor)]
    return f"a {type(batch).__name__}" + (f" with shapes {listing(shapes)}" if shapes else "")


def joined(batches: list[Any]) -> list[Any]:
    """Join batches whose tensors differ only in their rows. Any others are returned as they are."""

    def form(leaf: Any) -> Any:
        return (leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) and leaf.ndim else object()

    forms = [map_leaves(form, batch) for batch in batches]
    if len(batches) < 2 or any(other != forms[0] for other in forms):
        return batches
    return [_concatenated(batches)]


def _concatenated(nodes: list[Any]) -> Any:
    if (children := children_of(nodes[0])) is None:
        return torch.cat(nodes)
    return rebuild(
        nodes[0], {key: _concatenated([node[key] for node in nodes]) for key in children}
    )


def digest(batch: Any) -> int:
    value = 0
    for leaf in trees.leaves(batch):
        value = zlib.crc32(_some_bytes(leaf), value)
    return value


def _some_bytes(leaf: Any) -> bytes:
    if type(leaf) is Tensor and is_dense(leaf):
        return bytes_of(leaf, 1 + leaf.numel() // _MOST_ELEMENTS).tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return np.ravel(leaf)[:: 1 + leaf.size // _MOST_ELEMENTS].tobytes()
    if hasattr(leaf, "__array_interface__") and not isinstance(leaf, np.ndarray | np.generic):
        return _some_bytes(np.asarray(leaf))  # A picture of PIL's.
    is_plain = isinstance(leaf, int | float | bytes | str) and not is_path(leaf)
    return repr(leaf).encode(errors="replace") if is_plain else b""


def is_path(value: Any) -> bool:
    """The same files may lie in another folder for each job."""
    return isinstance(value, str) and bool(re.match(r"[/~\\]|\.\.?/|\w:[/\\]|\S+/\S+\.\w+$", value))
