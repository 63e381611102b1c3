"""Batches: copying, counting, weighing and slicing them."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import ConfigError, listing
from treadle.system.trees import children_of, leaves, map_leaves

#: What a batch's loss is a mean over; or that for each of its terms.
Weight = float | dict[str, float]
_PLAIN = str, bytes, int, float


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
    """From `batch_weight`: a count that gives way to what the loss itself turns out to be over."""


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def possible_counts(node: Any, is_batch: bool = False) -> list[int] | None:
    """The numbers of samples that it could have, the likeliest first. None if any would do.

    A list may have fields with a row for each sample, or an entry for each sample.
    """
    if _has_rows(node):  # A leading 1 may be something that the samples share, such as a grid.
        return None if len(node) == 1 else [len(node)]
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
        if type(first) is type(second) is Tensor and (head := first.shape[:1]) == second.shape[:1]:
            return head[0] if head else None
    if (rows := _rows_of_all(batch)) > 1:
        return rows
    if found := possible_counts(batch, is_batch=not is_column(batch)):
        return found[0]
    found_leaves = list(leaves(batch, is_column))
    sizes = {len(x) for x in found_leaves if _has_rows(x)}
    sizes = sizes or {len(x) for x in found_leaves if is_column(x)}
    sizes = sizes - {1} or sizes
    return sizes.pop() if len(sizes) == 1 else None


def _rows_of_all(node: Any) -> int:
    """For the usual batch, which has only tensors of one length. Otherwise 0."""
    pending, shapes = [node], set()
    for one in pending:
        if (kind := type(one)) is Tensor and not one.is_nested:
            shapes.add(one.shape[0] if one.ndim else 0)
        elif kind is dict or kind is list or kind is tuple:
            pending += one.values() if kind is dict else one
        else:
            return 0
    return shapes.pop() if len(shapes) == 1 else 0


def survivors(batch: Any, drawn: int) -> int:
    """Of the samples that a loader has `drawn`, since its `collate_fn` may drop some."""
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
    """From what `batch_weight` has returned. One that is 0 for every term is plain 0."""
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


def split(
    batch: Any, most: int, samples: int | None = None, is_own: bool = False, first: int = 0
) -> list[Any]:
    """Slices of at most `most` of its `samples`, from the `first` on, or None if there are none.

    It `is_own` if a `collate_fn` of the user's has made it.
    """
    size = samples or sample_count(batch)
    if size is not None and size <= most and not first:
        return [batch]

    def is_listed(node: Any) -> bool:
        return is_column(node) or _lists_samples(node, size or 0, node is batch, is_own)

    found = list(leaves(batch, is_listed))
    lengths = {len(leaf) for leaf in found if _has_rows(leaf)} - {1}
    cuts = [leaf for leaf in found if _has_samples(leaf, size)]
    is_opaque = any(moves_itself(leaf) and not _has_samples(leaf, size) for leaf in found)
    if size is None or lengths - {size} or not cuts or is_opaque:
        of = f", of {size} samples" if size else ""
        raise ConfigError(
            f"micro_batch cannot slice {describe(batch)}{of}: each tensor needs a row for each "
            "sample. Define split_batch(self, batch, size), or use a smaller batch_size with "
            "accumulate."
        )

    def part(start: int) -> Any:
        def cut(leaf: Any) -> Any:
            if not any(leaf is one for one in cuts):
                return leaf
            own = leaf[start : start + most]
            return type(leaf).from_data_list(own) if hasattr(leaf, "num_graphs") else own

        return map_leaves(cut, batch, is_listed)

    return [part(start) for start in range(first, size, most)] or [None]


def _has_samples(leaf: Any, size: int | None) -> bool:
    if hasattr(type(leaf), "from_data_list"):  # A batch of PyG's.
        return bool(leaf.num_graphs == size)
    return (type(leaf) in (list, tuple) or _has_rows(leaf)) and len(leaf) == size


def _lengths(node: Any) -> set[int]:
    found = list(leaves(node, is_column))
    lengths = {len(x) for x in found if _has_rows(x)} or {len(x) for x in found if is_column(x)}
    return lengths - {1} or lengths


def _lists_samples(node: Any, size: int, is_batch: bool, is_own: bool) -> bool:
    """Whether a list has an entry for each sample, and not fields with a row for each."""
    if type(node) not in (list, tuple) or len(node) != size or (is_batch and not is_own):
        return False
    like_fields = [size in _lengths(entry) for entry in node]
    if is_batch and all(type(x) in (list, tuple) and len(x) == size for x in node):
        return type(node) is list and type(node[0]) is tuple and len(set(map(type, node[0]))) > 1
    if any(map(_has_rows, leaves(node))):
        may_be_shared = not is_own and _lengths(node) == {1}
        if not (may_be_shared or (is_own and all(like_fields))):
            return not any(like_fields) or (is_own and not is_batch)
        kinds = {(getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in node}
        if len(kinds) > 1 or (is_batch and size == 2):  # Such as inputs and targets.
            return False
    elif not any(like_fields):
        return True
    elif any(x is not None and not like for x, like in zip(node, like_fields, strict=True)):
        return len({type(x) for x in node if x is not None}) == 1
    elif all(type(entry) is tuple and isinstance(entry[0], str) for entry in node):
        return False  # The default collation turns lists of strings round like this.
    raise ConfigError(
        f"micro_batch cannot tell whether a list of {size} in a batch of {size} has an entry for "
        f"each sample: {node!r:.80}. Define split_batch(self, batch, size), or use a smaller "
        "batch_size with accumulate."
    )
