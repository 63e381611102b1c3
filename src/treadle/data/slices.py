"""Cuts a batch into slices of its samples, and weighs each slice."""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from treadle.data import batches
from treadle.data.batches import LoadedBatch, has_rows, is_column
from treadle.data.by_length import Pieces, refuse_pieces
from treadle.errors import ConfigError
from treadle.system.trees import leaves, map_leaves

#: What earlier batches have shown of each list in them: one batch may leave it open, as when both
#: of its two images have two boxes. A list's place among the lists is a key if it has an entry for
#: each sample. Its place and its length are a key if it had that length in a batch of another.
Layout = dict[Any, bool]
_ADVICE = "Define split_batch(self, batch, size), or use a smaller batch_size with accumulate."


def even_slices(samples: int, most: int) -> list[slice]:
    """Cut into as few slices as hold at most `most` samples each.

    Their sizes differ by one at most.
    """
    count = -(-samples // most)
    ends = [-(-index * samples // count) for index in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def split_evenly(batch: Any, most: int, samples: int | None, layout: Layout | None) -> list[Any]:
    """`layout` is None for torch's default collation, whose lists hold fields."""
    if samples is not None and samples <= most:
        return [batch]
    return [take_rows(batch, rows, samples, layout) for rows in even_slices(samples or 1, most)]


def take_rows(batch: Any, rows: slice, samples: int | None, layout: Layout | None) -> Any:
    """Take some of a batch's samples. A tensor with one row is shared by all samples."""
    refuse_pieces(batch, "A resume at another batch_size, within a pass of a stream,")
    places, was_cut = itertools.count(), list[bool]()

    def cut(node: Any) -> Any:
        if type(node) in (list, tuple):
            is_listed = _lists_samples(node, samples, node is batch, layout, next(places))
            was_cut.extend([True] * is_listed)
            return node[rows] if is_listed else type(node)(map(walk, node))
        if hasattr(type(node), "from_data_list"):  # A batch of PyG's.
            was_cut.append(node.num_graphs == samples)
            return type(node).from_data_list(node[rows])
        if has_rows(node) and len(node) != 1:
            was_cut.append(len(node) == samples)
            return node[rows]
        was_cut.extend([False] * batches.moves_itself(node))
        return node

    def walk(node: Any) -> Any:
        return map_leaves(cut, node, lambda inner: type(inner) in (list, tuple))

    part = walk(batch)
    if not (was_cut and all(was_cut)):
        of = f", of {samples} samples" if samples else ""
        raise ConfigError(
            f"micro_batch cannot slice {batches.describe(batch)}{of}: each tensor needs a row for "
            f"each sample. {_ADVICE}"
        )
    return part


def _lists_samples(
    node: Any, samples: int | None, is_batch: bool, layout: Layout | None, place: int
) -> bool:
    """Whether a list has an entry for each sample, and not fields with a row for each."""
    if layout is None:
        return len(node) == samples and is_column(node)
    if len(node) != samples or (place, len(node)) in layout:
        return layout.setdefault((place, len(node)), False)
    if is_column(node):
        return True
    entries = [entry for entry in node if entry is not None]
    kinds = {(type(x), getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in entries}
    has_row_each = [
        samples in lengths or (is_batch and lengths == {1}) for lengths in map(_lengths, entries)
    ]
    if len(kinds) > 1 and (is_batch or all(has_row_each)):
        return False  # Samples would be of one kind.
    if not any(has_row_each) or (len(set(map(type, entries))) == 1 and not all(has_row_each)):
        layout[place] = True  # Fields would have a row for each sample.
    elif place not in layout:
        if is_batch and (type(node) is tuple or (samples == 2 and has_rows(node[0]))):
            return False  # These are the inputs and the targets.
        if not is_batch and all(isinstance(entry, dict) for entry in entries):
            return True  # These are records, such as a detector's boxes.
        raise ConfigError(
            f"micro_batch cannot tell whether a list of {samples} in a batch of {samples} has an "
            f"entry for each sample: {node!r:.80}. {_ADVICE}"
        )
    return layout[place]


def _lengths(node: Any) -> set[int]:
    """The lengths of the arrays in a node, and the node's own length if it is a list."""
    of_list = {len(node)} if type(node) in (list, tuple) else set()
    return of_list | {len(x) for x in leaves(node, is_column) if has_rows(x) or is_column(x)}


class Slice(NamedTuple):
    batch: Any
    #: This is None if neither the loader nor the batch tells.
    samples: int | None
    loaded: LoadedBatch
    #: In training, this is the batch's turn in the step, and which slice of that batch it is.
    place: tuple[int, int]
    #: The places of its samples in the loader's batch, if `ByLength` has put them in another order.
    rows: list[int] | None = None


#: The one that a trainer's method is being asked about, since that gets only its batch.
_asked: ContextVar[tuple[Slice, Layout] | None] = ContextVar("piece", default=None)


def known_layout(batch: Any) -> tuple[int | None, Layout | None]:
    """A batch's samples and the layout of its lists, as far as its loader has told them."""
    piece, layout = _asked.get() or (None, {})
    if piece is None or piece.batch is not batch:
        return batches.sample_count(batch), {}
    return piece.samples, None if piece.loaded.has_default_collate else layout


def default_split(batch: Any, size: int) -> list[Any]:
    return split_evenly(batch, size, *known_layout(batch))


def whole_piece(loaded: LoadedBatch, turn: int = 0) -> Slice:
    samples = batches.sample_count(loaded.batch) if loaded.samples is None else loaded.samples
    return Slice(loaded.batch, samples, loaded, (turn, 0))


def _pieces_of(piece: Slice) -> list[Slice]:
    """Take a batch of `ByLength` apart.

    The pieces' indices follow their order, and can sort them back.

    Samples that have no index are numbered by their batch and their place in it.
    """
    pieces, loaded = piece.batch, piece.loaded
    keys = loaded.indices
    if not (keys and len(keys) == piece.samples and hasattr(keys[0], "__index__")):
        keys = [(loaded.number << 32) + row for row in range(pieces.sample_count())]
    pairs = [pair for pair in zip(pieces.batches, pieces.rows, strict=True) if pair[0] is not None]
    loaded = loaded._replace(indices=[keys[row] for _, rows in pairs for row in rows])
    return [
        Slice(batch, batches.survivors(batch, len(rows)), loaded, piece.place, rows)
        for batch, rows in pairs
    ]


@dataclass(frozen=True)
class Slicer:
    #: This is None for the default, which counts the samples.
    batch_weight: Callable[[Any], Any] | None
    split_batch: Callable[[Any, int], Any]
    #: Whether `batch_weight` is the user's own, and so weighs whatever a step logs.
    is_users: bool
    #: Whether `split_batch` is Treadle's own. The user's is taken to fill each slice but the last.
    cuts_evenly: bool = True
    layout: Layout = field(default_factory=dict)

    def slices(self, piece: Slice, size: int | None) -> list[Slice]:
        """Cut a batch into slices of at most `size` samples.

        A batch that the loader has given as None has none.
        """
        samples = piece.samples
        if type(piece.batch) is Pieces:
            parts = [inner for part in _pieces_of(piece) for inner in self.slices(part, size)]
            return [part._replace(place=(piece.place[0], n)) for n, part in enumerate(parts)]
        if size is None or (samples is not None and samples <= size):
            return [] if piece.loaded.samples == 0 else [piece]
        parts = list(self._ask(piece, self.split_batch, size))
        counts = list(map(batches.sample_count, parts))
        if samples and self.cuts_evenly:
            counts = [rows.stop - rows.start for rows in even_slices(samples, size)]
        elif samples and sum(filter(None, counts)) != samples and len(parts) == -(-samples // size):
            counts = [min(size, samples - start) for start in range(0, samples, size)]
        left = iter(piece.rows or ())
        rows = [[*itertools.islice(left, count or 0)] or None for count in counts]
        return [
            Slice(part, count, piece.loaded, (piece.place[0], index), part_rows)
            for index, (part, count, part_rows) in enumerate(zip(parts, counts, rows, strict=True))
        ]

    def can_slice(self, piece: Slice) -> bool:
        try:
            return len(self.slices(piece, max(1, ((piece.samples or 2) + 1) // 2))) > 1
        except ConfigError:
            return False

    def weigh(self, piece: Slice) -> tuple[batches.Weight, bool]:
        """A slice's weight, and whether that gives way to a count that is found in the loss.

        A batch that does not tell its samples weighs 1, until it has to be weighed against another.
        """
        if self.batch_weight is None:
            return 1.0 if piece.samples is None else float(piece.samples), True
        given = self._ask(piece, self.batch_weight)
        return batches.checked_weight(given), type(given) is batches.Guess

    def _ask(self, piece: Slice, method: Callable[..., Any], *arguments: Any) -> Any:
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
