"""Collates a batch in pieces of similar length, so that little of it is padding."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treadle.config.quantities import parse_count
from treadle.errors import ConfigError, suggest
from treadle.system import trees

#: One more piece costs about as much time as this share of `max_tokens` does in padding.
_COST_OF_A_PIECE = 1 / 32


class Extremes:
    """A batch's longest and shortest samples, before collation. The check of a split uses them."""

    def __init__(self, samples: list[Any], lengths: list[int]) -> None:
        # Copies, since a worker would send all the memory that a view lies in.
        self.samples, self.lengths = trees.map_tensors(Tensor.clone, samples), lengths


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
        lengths = list(map(self._length_of, samples))
        order = sorted(range(len(samples)), key=lambda row: -lengths[row])
        ends = [order[0], order[-1]][: len(order)]
        extremes = Extremes([samples[row] for row in ends], [lengths[row] for row in ends])
        cuts = best_cuts([lengths[row] for row in order], self.max_tokens)
        rows = [order[start:end] for start, end in itertools.pairwise(cuts)]
        batches = [self.collate_fn([samples[row] for row in own]) for own in rows]
        return Pieces(batches, rows, extremes)

    def _length_of(self, sample: Any) -> int:
        length = self.length
        if length is len and _has_fields(sample):
            key = repr(next(iter(sample))) if isinstance(sample, Mapping) else 0
            raise ConfigError(
                f"ByLength's length would count the fields of a {type(sample).__name__}. Name the "
                f"entry to measure, as in length={key}, or give a function of a sample."
            )
        try:
            found = operator.index(length(sample) if callable(length) else len(sample[length]))
        except (TypeError, LookupError) as error:
            is_absent = isinstance(sample, Mapping) and isinstance(length, str)
            advice = suggest(length, sample) if is_absent and length not in sample else ""
            raise ConfigError(
                f"ByLength's length, {getattr(length, '__name__', length)!r}, gives no whole "
                f"number for a sample ({type(error).__name__}: {error}). {advice}".strip()
            ) from error
        if found < 0:
            raise ConfigError(f"ByLength's length cannot be negative, but gave {found}.")
        return found


def _has_fields(sample: Any) -> bool:
    is_pair = isinstance(sample, tuple) and any(
        isinstance(x, Sized) and getattr(x, "ndim", 1) and not isinstance(x, str) for x in sample
    )
    return is_pair or isinstance(sample, Mapping)


def best_cuts(lengths: list[int], max_tokens: int) -> list[int]:
    """Where each piece begins, and where the last ends. The lengths are sorted, longest first.

    It finds the least sum of the pieces' padded sizes and fixed costs, working back from the end.
    """
    count, fixed = len(lengths), max_tokens * _COST_OF_A_PIECE
    cost, end_of, rows = np.zeros(count + 1), [count] * count, np.arange(1, count + 1)
    for start in reversed(range(count)):
        most = min(max(1, max_tokens // max(1, lengths[start])), count - start)
        costs = rows[:most] * lengths[start] + cost[start + 1 : start + most + 1]
        size = most - int(costs[::-1].argmin())  # Of equal ones, the largest.
        cost[start], end_of[start] = costs[size - 1] + fixed, start + size
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(end_of[cuts[-1]])
    return cuts


def parts_of(batch: Any) -> list[Any]:
    """The batches that a step is given for one of a loader's."""
    return batch.batches if type(batch) is Pieces else [batch]


def sorted_back(rows: Tensor, places: Sequence[Any]) -> Tensor:
    """In the order of their samples' `places`. Each sample may have several rows."""
    if not places or len(rows) % len(places):
        raise ConfigError(
            f"embed gave {len(rows)} rows for {len(places)} samples, so they cannot be put back in "
            "the order that ByLength has changed. Give each sample as many rows."
        )
    order = sorted(range(len(places)), key=places.__getitem__)
    return rows.reshape(len(places), -1, *rows.shape[1:])[order].flatten(0, 1)


def refuse_pieces(batch: Any, user: str) -> None:
    if type(batch) is Pieces:
        raise ConfigError(
            f"{user} needs whole batches. Give its loader a collate_fn without ByLength."
        )
