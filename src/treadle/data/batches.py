"""Batches: copying, counting, weighing and slicing them."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import ConfigError, listing
from treadle.system.trees import leaves, map_leaves

#: What a batch's loss is a mean over; or that for each of its terms.
Weight = float | dict[str, float]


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
    plain = str | bytes | int | float
    return type(node) in (list, tuple) and bool(node) and all(isinstance(x, plain) for x in node)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def _lengths(batch: Any) -> set[int]:
    found = list(leaves(batch, is_column))
    arrays = {len(x) for x in found if _has_rows(x)}
    lengths = arrays or {len(x) for x in found if is_column(x)}
    # A leading 1 beside other lengths is something that the samples share, such as a grid.
    return lengths - {1} or lengths


def sample_count(batch: Any) -> int | None:
    """How many samples a batch has, if its tensors agree on that."""
    if type(batch) in (list, tuple) and len(batch) == 2:
        first, second = batch
        if type(first) is type(second) is Tensor and (head := first.shape[:1]) == second.shape[:1]:
            return head[0] if head else None
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    lengths = _lengths(batch)
    return lengths.pop() if len(lengths) == 1 else None


def checked_weight(given: Any) -> Weight:
    """From what `batch_weight` has returned. One that is 0 for every term is plain 0."""
    if type(given) is int and given >= 0:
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


def sliceable_size(batch: Any) -> int | None:
    """The samples in a batch, if `split` can take it apart."""
    opaque = hasattr(batch, "num_graphs") or any(map(moves_itself, leaves(batch)))
    return None if opaque else sample_count(batch)


def split(batch: Any, most: int | None) -> list[Any]:
    """Slices of at most `most` samples, if there is such a limit."""
    if most is None:
        return [batch]
    if (size := sliceable_size(batch)) is None:
        raise ConfigError(
            f"micro_batch cannot slice {describe(batch)}: it needs tensors that share their first "
            "dimension. Use a smaller batch_size with accumulate."
        )
    if size <= most:
        return [batch]

    def is_listed(node: Any) -> bool:
        return is_column(node) or (node is not batch and _lists_samples(node, size))

    def part(start: int) -> Any:
        def cut(leaf: Any) -> Any:
            rows = type(leaf) in (list, tuple) or _has_rows(leaf)
            return leaf[start : start + most] if rows and len(leaf) == size else leaf

        return map_leaves(cut, batch, is_listed)

    return [part(start) for start in range(0, size, most)]


def _lists_samples(node: Any, size: int) -> bool:
    """Whether a list has an entry for each sample, and not fields with a row for each."""
    if type(node) not in (list, tuple) or len(node) != size:
        return False
    like_fields = [size in _lengths(entry) for entry in node]
    if any(map(_has_rows, leaves(node))):
        if any(like_fields):
            return False
    elif not any(like_fields):
        return True
    elif any(x is not None and not like for x, like in zip(node, like_fields, strict=True)):
        return len({type(x) for x in node if x is not None}) == 1
    elif all(type(entry) is tuple and isinstance(entry[0], str) for entry in node):
        return False  # The default collation turns lists of strings round like this.
    raise ConfigError(
        f"micro_batch cannot tell whether a list of {size} in a batch of {size} has an entry for "
        f"each sample: {node!r:.80}. Collate it into a tensor, or use a smaller batch_size with "
        "accumulate."
    )
