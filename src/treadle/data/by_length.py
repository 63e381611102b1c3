"""Collates a batch in pieces of similar length, so that little of it is padding."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treadle.config.quantities import parse_count
from treadle.errors import ConfigError, listing, suggest
from treadle.system import trees

#: One more piece costs about as much time as this share of `max_tokens` does in padding. On a
#: CPU, anything from 1/16 to 1/256 is within 4% of the best.
_COST_OF_A_PIECE = 1 / 32


class Extremes:
    """A batch's longest, middle and shortest samples before collation, for the check of a split."""

    def __init__(self, samples: list[Any]) -> None:
        # The samples are copied, since a worker would send all the memory that a view lies in.
        self.samples = trees.map_tensors(Tensor.clone, samples)


class Pieces(NamedTuple):
    """What `ByLength` makes of one batch."""

    #: The collated pieces, from the longest samples to the shortest.
    batches: list[Any]
    #: For each piece, the places that its samples have in the batch.
    rows: list[list[int]]
    extremes: Extremes

    def sample_count(self) -> int:
        return sum(map(len, self.rows))


class ByLength:
    """A `collate_fn` that sorts a batch's samples by length, and collates them in pieces.

    The trainer runs the pieces as micro-batches. The batch keeps its samples, so the update stays
    the same, while most of the padding goes.

    Args:
        collate_fn: Your own collation. It pads each piece.
        max_tokens: The most that a piece's rows times its longest length may be. A longer sample
            runs alone.
        length: A function that gives a sample's length, or the key of the entry to measure.
    """

    def __init__(
        self,
        collate_fn: Callable[[list[Any]], Any],
        max_tokens: int | str,
        length: Callable[[Any], int] | str | int = len,
    ) -> None:
        if not callable(collate_fn):
            raise ConfigError(f"ByLength's collate_fn must be a function, not {collate_fn!r:.60}.")
        if not (callable(length) or type(length) in (str, int)):
            raise ConfigError(
                "ByLength's length must be a function of a sample, or the key of the entry to "
                f"measure, not {length!r:.60}."
            )
        try:
            self.max_tokens = parse_count(max_tokens)
        except ValueError:
            self.max_tokens = 0
        if self.max_tokens < 1:
            raise ConfigError(
                f"ByLength's max_tokens must be a whole number above 0, not {max_tokens!r:.60}."
            )
        self.collate_fn, self.length = collate_fn, length

    def __call__(self, samples: Sequence[Any]) -> Pieces:
        lengths = [measure(sample, self.length) for sample in samples]
        order = sorted(range(len(samples)), key=lambda row: -lengths[row])
        ends = [*dict.fromkeys([order[0], order[len(order) // 2], order[-1]])]
        extremes = Extremes([samples[row] for row in ends])
        cuts = best_cuts([lengths[row] for row in order], self.max_tokens)
        rows = [order[start:end] for start, end in itertools.pairwise(cuts)]
        batches = [self.collate_fn([samples[row] for row in piece_rows]) for piece_rows in rows]
        return Pieces(batches, rows, extremes)


def measure(sample: Any, length: Any) -> int:
    """A sample's length, by the argument that `ByLength` was given."""
    if length is len and _has_fields(sample):
        key = repr(next(iter(sample))) if isinstance(sample, Mapping) else 0
        raise ConfigError(
            f"ByLength's length would count the fields of a {type(sample).__name__}. Name the "
            f"entry to measure, as in length={key}, or give a function of a sample."
        )
    try:
        count = operator.index(length(sample) if callable(length) else len(sample[length]))
    except (TypeError, LookupError) as error:
        is_absent = isinstance(sample, Mapping) and isinstance(length, str)
        advice = suggest(length, sample) if is_absent and length not in sample else ""
        raise ConfigError(
            f"ByLength's length, {getattr(length, '__name__', length)!r}, gives no whole "
            f"number for a sample ({type(error).__name__}: {error}). {advice}".strip()
        ) from error
    if count < 0:
        raise ConfigError(f"ByLength's length cannot be negative, but gave {count}.")
    return count


def _has_fields(sample: Any) -> bool:
    """Whether a sample has fields, as a dict or a pair of a text and its label has.

    A sequence of tokens has none.
    """
    if not isinstance(sample, tuple | list):
        return isinstance(sample, Mapping)
    if isinstance(sample, list) and len(set(map(type, sample[:1] + sample[-1:]))) < 2:
        return False
    return any(isinstance(entry, Sized) and getattr(entry, "ndim", 1) for entry in sample)


def best_cuts(lengths: list[int], max_tokens: int) -> list[int]:
    """Where each piece begins, and where the last ends. The lengths are sorted, longest first.

    It finds the least sum of the pieces' padded sizes and fixed costs, working back from the end.
    """
    count, fixed = len(lengths), max_tokens * _COST_OF_A_PIECE
    cost, end_of, rows = np.zeros(count + 1), [count] * count, np.arange(1, count + 1)
    for start in reversed(range(count)):
        most = min(max(1, max_tokens // max(1, lengths[start])), count - start)
        costs = rows[:most] * lengths[start] + cost[start + 1 : start + most + 1]
        size = most - int(costs[::-1].argmin())  # Of equally good pieces, take the largest.
        cost[start], end_of[start] = costs[size - 1] + fixed, start + size
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(end_of[cuts[-1]])
    return cuts


def parts_of(batch: Any) -> list[Any]:
    """The batches that a step is given for one of a loader's."""
    return batch.batches if type(batch) is Pieces else [batch]


def sorted_back(columns: Sequence[Tensor], places: Sequence[Any]) -> list[Tensor]:
    """Embeddings, in the order of their samples' `places`.

    A sample may have several rows in one of several tensors, as its hard negatives do.
    """
    count, order = len(places), sorted(range(len(places)), key=places.__getitem__)
    if any(len(x) % count for x in columns) or [len(x) > count for x in columns] == [True]:
        raise ConfigError(
            f"embed gave {listing(str(len(x)) for x in columns)} rows for the {count} samples that "
            "ByLength has sorted, so they cannot be sorted back. Return a tensor for each view, "
            "with a row for each sample, and drop no samples in the collation."
        )
    return [x.reshape(count, -1, *x.shape[1:])[order].flatten(0, 1) for x in columns]


def refuse_pieces(batch: Any, user: str) -> None:
    if type(batch) is Pieces:
        raise ConfigError(
            f"{user} needs whole batches. Give its loader a collate_fn without ByLength."
        )
