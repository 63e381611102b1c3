"""A batch or a slice of one, with its samples and its weight."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from treadle.data import batches
from treadle.data.readers import Loaded
from treadle.errors import ConfigError


class Piece(NamedTuple):
    batch: Any
    #: None if neither the loader nor the batch tells.
    samples: int | None
    loaded: Loaded
    #: In training, its batch's turn in the step, and which slice of that it is.
    place: tuple[int, int]


#: The one that a trainer's method is being asked about, since that gets only its batch.
_asked: ContextVar[Piece | None] = ContextVar("piece", default=None)


def samples_in(batch: Any) -> int | None:
    piece = _asked.get()
    return piece.samples if piece and piece.batch is batch else batches.sample_count(batch)


def split(batch: Any, size: int) -> list[Any]:
    piece = _asked.get()
    is_own = bool(piece and piece.batch is batch and piece.loaded.has_own_collate)
    return batches.split(batch, size, samples_in(batch), is_own)


def whole(loaded: Loaded, turn: int = 0) -> Piece:
    samples = batches.sample_count(loaded.batch) if loaded.samples is None else loaded.samples
    return Piece(loaded.batch, samples, loaded, (turn, 0))


class Slicer(NamedTuple):
    #: None for the default, which gives the samples.
    batch_weight: Callable[[Any], Any] | None
    split_batch: Callable[[Any, int], Any]
    #: Whether `batch_weight` is the user's own, and so weighs whatever a step logs.
    is_users: bool

    def slices(self, piece: Piece, size: int | None) -> list[Piece]:
        """None at all for a batch that the loader has given as None."""
        samples = piece.samples
        if size is None or (samples is not None and samples <= size):
            return [] if piece.loaded.samples == 0 else [piece]
        found = list(_ask(piece, self.split_batch, size))
        sizes = [min(size, samples - start) for start in range(0, samples, size)] if samples else []
        counts = sizes if len(sizes) == len(found) else map(batches.sample_count, found)
        return [
            Piece(one, count, piece.loaded, (piece.place[0], index))
            for index, (one, count) in enumerate(zip(found, counts, strict=True))
        ]

    def can_slice(self, piece: Piece) -> bool:
        try:
            return len(self.slices(piece, max(1, ((piece.samples or 2) + 1) // 2))) > 1
        except ConfigError:
            return False

    def is_uncounted(self, piece: Piece) -> bool:
        """It then weighs 1, which does until it has to be weighed against another."""
        return piece.samples is None and self.batch_weight is None

    def weigh(self, piece: Piece) -> tuple[batches.Weight, bool]:
        """Its weight, and whether that is only a guess."""
        if self.batch_weight is None:
            return 1.0 if piece.samples is None else float(piece.samples), True
        given = _ask(piece, self.batch_weight)
        return batches.checked_weight(given), type(given) is batches.Guess


def _ask(piece: Piece, method: Callable[..., Any], *arguments: Any) -> Any:
    token = _asked.set(piece)
    try:
        return method(piece.batch, *arguments)
    finally:
        _asked.reset(token)


def refuse_to_count(described: str) -> int:
    raise ConfigError(
        f"cannot tell how many samples are in {described}. Define "
        "batch_weight(self, batch) to return what the loss is a mean over."
    )
