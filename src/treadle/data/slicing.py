"""Cutting a batch into slices of its samples."""

import itertools
from typing import Any

from treadle.data import batches
from treadle.data.batches import has_rows, is_column
from treadle.data.by_length import refuse_pieces
from treadle.errors import ConfigError
from treadle.system.trees import leaves, map_leaves

#: What earlier batches have shown of each list in them: one batch may leave it open, as when both
#: of its two images have two boxes. A list's place among the lists is a key if it has an entry for
#: each sample. Its place and its length are a key if it had that length in a batch of another.
Layout = dict[Any, bool]
_ADVICE = "Define split_batch(self, batch, size), or use a smaller batch_size with accumulate."


def even_slices(samples: int, most: int) -> list[slice]:
    """As few slices as hold at most `most` samples each. Their sizes differ by one at most."""
    count = -(-samples // most)
    ends = [-(-index * samples // count) for index in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def split(batch: Any, most: int, samples: int | None, layout: Layout | None) -> list[Any]:
    """`layout` is None for torch's default collation, whose lists hold fields."""
    if samples is not None and samples <= most:
        return [batch]
    return [take(batch, rows, samples, layout) for rows in even_slices(samples or 1, most)]


def take(batch: Any, rows: slice, samples: int | None, layout: Layout | None) -> Any:
    """Some of a batch's samples. A tensor with one row is shared by all of them."""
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
    has_row_each = [samples in own or (is_batch and own == {1}) for own in map(_lengths, entries)]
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
    """Its own length if it is a list, and those of the arrays in it."""
    own = {len(node)} if type(node) in (list, tuple) else set()
    return own | {len(x) for x in leaves(node, is_column) if has_rows(x) or is_column(x)}
