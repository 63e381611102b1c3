"""A batch or a slice of one, with its samples and its weight."""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from treadle.data import batches, slicing
from treadle.data.batches import Loaded
from treadle.data.by_length import Pieces
from treadle.data.slicing import Layout
from treadle.errors import ConfigError


class Piece(NamedTuple):
    batch: Any
    #: None if neither the loader nor the batch tells.
    samples: int | None
    loaded: Loaded
    #: In training, its batch's turn in the step, and which slice of that it is.
    place: tuple[int, int]
    #: The places of its samples in the loader's batch, if `ByLength` has put them in another order.
    rows: list[int] | None = None


#: The one that a trainer's method is being asked about, since that gets only its batch.
_asked: ContextVar[tuple[Piece, Layout] | None] = ContextVar("piece", default=None)


def known_of(batch: Any) -> tuple[int | None, Layout | None]:
    """A batch's samples and the layout of its lists, as far as its loader has told them."""
    piece, layout = _asked.get() or (None, {})
    if piece is None or piece.batch is not batch:
        return batches.sample_count(batch), {}
    return piece.samples, None if piece.loaded.has_default_collate else layout


def split(batch: Any, size: int) -> list[Any]:
    return slicing.split(batch, size, *known_of(batch))


def whole(loaded: Loaded, turn: int = 0) -> Piece:
    samples = batches.sample_count(loaded.batch) if loaded.samples is None else loaded.samples
    return Piece(loaded.batch, samples, loaded, (turn, 0))


def _pieces_of(piece: Piece) -> list[Piece]:
    """Of a batch of `ByLength`. Their indices follow their order, and sort them back.

    Samples that have no index are numbered by their batch and their place in it.
    """
    pieces, loaded = piece.batch, piece.loaded
    keys = loaded.indices
    if not (keys and len(keys) == piece.samples and hasattr(keys[0], "__index__")):
        keys = [(loaded.number << 32) + row for row in range(pieces.sample_count())]
    pairs = [pair for pair in zip(pieces.batches, pieces.rows, strict=True) if pair[0] is not None]
    loaded = loaded._replace(indices=[keys[row] for _, rows in pairs for row in rows])
    return [
        Piece(batch, batches.survivors(batch, len(rows)), loaded, piece.place, rows)
        for batch, rows in pairs
    ]


@dataclass(frozen=True)
class Slicer:
    #: None for the default, which gives the samples.
    batch_weight: Callable[[Any], Any] | None
    split_batch: Callable[[Any, int], Any]
    #: Whether `batch_weight` is the user's own, and so weighs whatever a step logs.
    is_users: bool
    #: Whether `split_batch` is Treadle's own. The user's is taken to fill each slice but the last.
    cuts_evenly: bool = True
    layout: Layout = field(default_factory=dict)

    def slices(self, piece: Piece, size: int | None) -> list[Piece]:
        """None at all for a batch that the loader has given as None."""
        samples = piece.samples
        if type(piece.batch) is Pieces:
            found = [one for part in _pieces_of(piece) for one in self.slices(part, size)]
            return [one._replace(place=(piece.place[0], n)) for n, one in enumerate(found)]
        if size is None or (samples is not None and samples <= size):
            return [] if piece.loaded.samples == 0 else [piece]
        found = list(self._ask(piece, self.split_batch, size))
        counts = list(map(batches.sample_count, found))
        if samples and self.cuts_evenly:
            counts = [rows.stop - rows.start for rows in slicing.even_slices(samples, size)]
        elif samples and sum(filter(None, counts)) != samples and len(found) == -(-samples // size):
            counts = [min(size, samples - start) for start in range(0, samples, size)]
        left = iter(piece.rows or ())
        rows = [[*itertools.islice(left, count or 0)] or None for count in counts]
        return [
            Piece(one, count, piece.loaded, (piece.place[0], index), own)
            for index, (one, count, own) in enumerate(zip(found, counts, rows, strict=True))
        ]

    def can_slice(self, piece: Piece) -> bool:
        try:
            return len(self.slices(piece, max(1, ((piece.samples or 2) + 1) // 2))) > 1
        except ConfigError:
            return False

    def weigh(self, piece: Piece) -> tuple[batches.Weight, bool]:
        """Its weight, and whether that gives way to a count that is found in the loss.

        A batch that does not tell its samples weighs 1, until it has to be weighed against another.
        """
        if self.batch_weight is None:
            return 1.0 if piece.samples is None else float(piece.samples), True
        given = self._ask(piece, self.batch_weight)
        return batches.checked_weight(given), type(given) is batches.Guess

    def _ask(self, piece: Piece, method: Callable[..., Any], *arguments: Any) -> Any:
        token = _asked.set((piece, self.layout))
        try:
            return method(piece.batch, *arguments)
        finally:
            _asked.reset(token)


def refuse_to_count(described: str) -> NoReturn:
    raise ConfigError(
        f"cannot tell how many samples are in {described}. Define "
        "batch_weight(self, batch) to return what the loss is a mean over."
    )
