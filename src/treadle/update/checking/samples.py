"""A few samples of the training data, as one batch and as several."""

import contextlib
import copy
import functools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from treadle.data import batches, generators, pieces, slicing
from treadle.data.batches import Loaded
from treadle.data.by_length import Pieces, measure
from treadle.data.indexed import IndexedReader
from treadle.data.pieces import Piece, Slicer
from treadle.data.readers import Reader
from treadle.system import seeding, trees

log = logging.getLogger(__name__)
_MOST_SAMPLES = 9


class Trial(NamedTuple):
    together: Loaded
    apart: list[Loaded]

    def is_padded(self) -> bool:
        """False only if its batches hold just tensors, which differ in nothing but their rows."""
        whole, *parts = (list(trees.leaves(one.batch)) for one in (self.together, *self.apart))
        return not all(isinstance(leaf, Tensor) for leaf in whole) or any(
            [x.shape[1:] for x in part] != [x.shape[1:] for x in whole] for part in parts
        )


class Samples:
    """`size` is the most samples that the run gives one call of the step.

    Where the run `joins` several batches in a step, the parts are padded each by itself.
    """

    def __init__(self, slicer: Slicer, size: int, joins: bool, trials: int) -> None:
        self._slicer, self._joins = slicer, joins
        # A step may need several samples, or rows that come in pairs. So a part has one sample,
        # or an odd number, only if the run's own batches have.
        self._part = min(size, 2 + size % 2)
        parts = max(2, min(size, _MOST_SAMPLES) // self._part)
        #: The samples of each trial. The last is a larger one, for a doubtful case.
        self._counts = [parts * self._part] * trials + [min(4 * parts, 8) * self._part]

    def collated(self, reader: IndexedReader) -> Iterator[Trial]:
        """From all over the data, so that sorted data are judged too."""
        keys, collate = reader.order.some_indices(), reader.loader.collate_fn
        chosen = [_spread(keys, count, seed) for seed, count in enumerate(self._counts)]
        for indices, samples in zip(chosen, reader.load_samples(chosen), strict=True):
            generator = seeding.host_state()
            together, *apart = (
                reader.describe(collate(copy.deepcopy(samples[rows])), indices[rows], 0)
                for rows in [
                    slice(None),
                    *slicing.even_slices(len(indices), self._size(len(indices))),
                ]
            )
            # A collation that draws, as for masked tokens, has given the parts other data.
            draws = seeding.host_state() != generator or generators.find([collate])
            is_sliced = draws or not self._joins
            yield self._sliced(pieces.whole(together)) if is_sliced else Trial(together, apart)

    def extremes(self, window: Sequence[Loaded], reader: Reader) -> Iterator[Trial]:
        """The longest and the shortest of the samples that `ByLength` has sorted."""
        assert reader.by_length is not None
        collate = reader.by_length.collate_fn
        length_of = functools.partial(measure, length=reader.by_length.length)
        found = [
            x for one in window if type(one.batch) is Pieces for x in one.batch.extremes.samples
        ]
        if len(set(map(length_of, found))) == 1 and isinstance(reader, IndexedReader):
            found += reader.load_samples([_spread(reader.order.some_indices(), 16, 0)])[0]

        def collated(*samples: Any) -> Loaded:
            batch = collate(copy.deepcopy(list(samples)))
            return Loaded(batch, 1, batches.survivors(batch, len(samples)), 0, None)

        def is_kept(sample: Any) -> bool:
            with contextlib.suppress(Exception):  # A collation may drop it, and fail on nothing.
                return bool(collated(sample).samples)
            return False

        shortest, *_, longest = sorted(filter(is_kept, found), key=length_of)
        generator = seeding.host_state()
        together = collated(longest, shortest)
        if seeding.host_state() == generator and not generators.find([collate]):
            yield Trial(together, [collated(longest), collated(shortest)])
            return
        log.warning(
            "The collation draws random numbers, so whether padding changes the loss cannot be "
            "measured. Under ByLength it must not: mask it in the model and in the loss."
        )
        yield self._sliced(pieces.whole(together))

    def sliced(self, listed: Sequence[Any]) -> Iterator[Trial]:
        """From batches that are `Loaded`, or from those in the user's list."""
        for seed, count in enumerate(self._counts):
            chosen = _spread(listed, -(-count // self._part), seed)
            loaded = [x if type(x) is Loaded else Loaded(x, 1, None, 0, None) for x in chosen]
            whole = [pieces.whole(one) for one in loaded if one.batch is not None]
            parts = [self._slice(piece, self._part, seed) for piece in whole]
            first, *unjoined = batches.joined([part.batch for part in parts])
            rows = sum(part.samples or 0 for part in parts)
            if self._joins and parts[1:] and not unjoined and batches.rows_of_all(first) == rows:
                yield Trial(loaded[0]._replace(batch=first, samples=rows), _as_loaded(parts))
            else:
                yield self._sliced(self._slice(whole[seed % len(whole)], count, seed))

    def _size(self, samples: int) -> int:
        """Of each part, so that there are two or more."""
        return min(self._part, -(-samples // 2))

    def _slice(self, piece: Piece, size: int, seed: int) -> Piece:
        return random.Random(seed).choice(self._slicer.slices(piece, size))

    def _sliced(self, piece: Piece) -> Trial:
        parts = self._slicer.slices(piece, self._size(piece.samples or 2))
        return Trial(_as_loaded([piece])[0], _as_loaded(parts))


def _spread(items: Sequence[Any], most: int, seed: int) -> list[Any]:
    """Some of them, in their order."""
    places = random.Random(seed).sample(range(len(items)), min(most, len(items)))
    return [items[place] for place in sorted(places)]


def _as_loaded(parts: list[Piece]) -> list[Loaded]:
    return [part.loaded._replace(batch=part.batch, samples=part.samples) for part in parts]
