"""The outputs and targets that metric functions wait for, and how batches of them are joined."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compute.widening import is_narrow
from treadle.system import trees

#: What a function may be a mean over.
BASES = ("labels", "labels after each row's first", "samples")
#: A measurement cuts a batch into so many parts.
_PARTS = 8


class UnjoinableError(Exception):
    """No one batch could hold them all. Its message says why."""


class Held(NamedTuple):
    output: Any
    target: Any
    #: None if the loader does not tell.
    samples: int | None
    #: The label that stands for padding.
    ignored: int
    #: Its place among the batches of all ranks.
    number: int
    #: Those of its loader's whole batch.
    indices: Sequence[Any] | None

    @property
    def rows(self) -> int:
        return self.samples or 1

    def row_bytes(self) -> int:
        tensors = _tensors((self.output, self.target))
        return sum(x.numel() * x.element_size() for x in tensors) // self.rows

    def map(self, function: Callable[[Tensor], Tensor]) -> "Held":
        output, target = trees.map_tensors(function, (self.output, self.target))
        return self._replace(output=output, target=target)

    def widened(self) -> "Held":
        return self.map(lambda x: x.detach().float() if is_narrow(x) else x.detach())

    def copy(self) -> "Held":
        """A model or a loader may use the same memory for its next batch."""
        return self.map(torch.clone)

    def to(self, device: torch.device) -> "Held":
        return self.map(lambda x: x.to(device))

    def counts(self) -> dict[str, float]:
        """For each of the `BASES`. It is empty if all the labels are padding."""
        if not isinstance(self.target, Tensor):
            return dict.fromkeys(BASES, float(self.rows))
        counted = (
            self.target != self.ignored if self.target.is_signed() else torch.ones_like(self.target)
        )
        later = counted[:, 1:] if counted.ndim == 2 else counted
        counts = [float(counted.sum()), float(later.sum()), float(self.rows)]
        return dict(zip(BASES, counts, strict=True)) if counts[0] else {}

    def parts(self) -> list["Held"]:
        """It is its own only part, unless both sides are tensors with a row for each sample."""
        pair = self.output, self.target
        if not all(isinstance(x, Tensor) and x.shape[:1] == (self.samples,) for x in pair):
            return [self]
        chunks = zip(self.output.chunk(_PARTS), self.target.chunk(_PARTS), strict=True)
        return [self._replace(output=x, target=y, samples=len(y)) for x, y in chunks]


def join(held: Sequence[Held]) -> Held:
    """As one batch would have them."""
    if len(held) == 1:
        return held[0]
    held = _padded(held) or held
    output, target = (_join([one[side] for one in held], held) for side in (0, 1))
    return held[0]._replace(output=output, target=target, samples=sum(one.rows for one in held))


def _join(parts: list[Any], held: Sequence[Held]) -> Any:
    """`parts` has one entry of the output or of the target, from each of the `held` batches."""
    first = parts[0]
    if len({type(part) for part in parts}) > 1:
        raise UnjoinableError("they differ in their types")
    if isinstance(first, Tensor):
        return _join_tensors(parts, held)
    if type(first) in (list, tuple) and _hold_samples(parts, held):
        return type(first)(entry for part in parts for entry in part)
    if (children := trees.children_of(first)) is None:
        if first is None or (isinstance(first, int | float | str) and len(set(parts)) == 1):
            return first
        raise UnjoinableError(f"they hold a {type(first).__name__}")
    others = [trees.children_of(part) or {} for part in parts]
    if any(theirs.keys() != children.keys() for theirs in others):
        raise UnjoinableError("they differ in their entries")
    return trees.rebuild(first, {key: _join([x[key] for x in others], held) for key in children})


def _join_tensors(parts: list[Tensor], held: Sequence[Held]) -> Tensor:
    pairs = list(zip(parts, held, strict=True))
    if len({part.ndim for part in parts}) > 1:
        raise UnjoinableError("they differ in shape")
    if not parts[0].ndim:  # Such as an auxiliary loss.
        return torch.stack([x * one.rows for x, one in pairs]).sum() / sum(x.rows for x in held)
    axes = [n for n in range(parts[0].ndim) if all(x.shape[n] == one.samples for x, one in pairs)]
    # The rows may also be a graph's nodes or packed tokens, each with its target.
    if all(x.shape[:1] == getattr(one.target, "shape", ())[:1] for x, one in pairs):
        axes.append(0)
    for axis in axes:
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) == 1:
            return torch.cat(parts, axis)
    if all(torch.equal(part, parts[0]) for part in parts):  # Such as a parameter of the model.
        return parts[0]
    raise UnjoinableError("they differ in shape" if axes else "a tensor has no axis of samples")


def _hold_samples(parts: list[Any], held: Sequence[Held]) -> bool:
    """Whether these lists or tuples have an entry for each sample, and not one for each head."""
    entries = [entry for part in parts for entry in part]
    kinds = {(type(entry), getattr(entry, "ndim", None)) for entry in entries}
    if len(kinds) > 1 or any(len(x) != one.samples for x, one in zip(parts, held, strict=True)):
        return False
    # Heads have a row for each sample. They look like samples if there are as many of each.
    sizes = {len(part) for part in parts}
    if len(sizes) > 1 or {getattr(x, "shape", ())[:1] for x in entries} != {(*sizes,)}:
        return True
    if type(parts[0]) is list:  # As for `predict`, a tuple stands for heads.
        raise UnjoinableError("a list in them could have an entry for each sample or for each head")
    return False


def _padded(held: Sequence[Held]) -> list[Held] | None:
    """To the widest of them. None unless their labels are padded already, and the outputs alike."""
    if not all(isinstance(one.target, Tensor) and one.target.is_signed() for one in held):
        return None
    wanted = _gaps([one.target for one in held])
    if not (any(map(any, wanted)) and any((one.target == one.ignored).any() for one in held)):
        return None
    padded = {}
    for column in zip(*(_tensors(one.output) for one in held), strict=False):
        for tensor, own, labels in zip(column, _gaps(list(column)), wanted, strict=False):
            if any(own) and [*filter(None, own)] != [*filter(None, labels)]:
                return None
            padded[id(tensor)] = _pad(tensor, own, 0) if any(own) else tensor
    return [
        one._replace(
            output=trees.map_tensors(lambda x: padded.get(id(x), x), one.output),
            target=_pad(one.target, gaps, one.ignored),
        )
        for one, gaps in zip(held, wanted, strict=True)
    ]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)]


def _gaps(tensors: list[Tensor]) -> list[list[int]]:
    """For each tensor, how far it is from the largest along each axis after the first."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        return []
    largest = list(map(max, zip(*(tensor.shape[1:] for tensor in tensors), strict=True)))
    return [[most - n for most, n in zip(largest, x.shape[1:], strict=True)] for x in tensors]


def _pad(tensor: Tensor, gaps: list[int], value: int) -> Tensor:
    return F.pad(tensor, [n for gap in reversed(gaps) for n in (0, gap)], value=value)


def _are_heads(entries: Sequence[Any]) -> bool:
    return all(getattr(x, "shape", ())[:1] == (len(entries),) for x in entries)


def in_order(batch: Held, order: list[int]) -> Held:
    """Its samples in another order. It stays as it is unless every entry has a row for each."""

    def has_rows(node: Any) -> bool:
        is_listed = type(node) in (list, tuple) and len(node) == len(order) and not _are_heads(node)
        return is_listed or getattr(node, "shape", ())[:1] == (len(order),)

    def take(node: Any) -> Any:
        if not has_rows(node):
            return node
        return node[order] if isinstance(node, Tensor) else type(node)(node[row] for row in order)

    pair = {"output": batch.output, "target": batch.target}
    if not order or any(
        getattr(x, "ndim", 0) and not has_rows(x) for x in trees.leaves(pair, has_rows)
    ):
        return batch
    return batch._replace(**trees.map_leaves(take, pair, has_rows))


def by_positions(batch: Held) -> Held:
    """With each token or pixel as a sample of its own. The classes stay on their axis."""
    output, target = batch.output, batch.target
    ones = [1] * (target.ndim - 1)
    if output.shape == target.shape:
        output = output.reshape(-1, *ones)
    elif output.shape[:-1] == target.shape:
        output = output.reshape(-1, *ones, output.shape[-1])
    elif output.shape[:1] + output.shape[2:] == target.shape:
        output = output.movedim(1, -1).reshape(-1, output.shape[1], *ones)
    else:
        raise UnjoinableError("the outputs and the targets have other positions")
    return batch._replace(output=output, target=target.reshape(-1, *ones), samples=len(output))


def made_alike(held: Sequence[Held]) -> list[Held]:
    """Batches that can be joined, for a measurement. Unless they can be padded, they are cut."""
    if padded := _padded(held):
        return padded
    cut: dict[int, Tensor] = {}
    for column in zip(*(_tensors((one.output, one.target)) for one in held), strict=False):
        if all(x.shape[:1] == (one.samples,) for x, one in zip(column, held, strict=True)):
            sizes = zip(*(x.shape[1:] for x in column), strict=True)
            smallest = [slice(min(along)) for along in sizes]
            cut |= {id(x): x[(..., *smallest)] for x in column}
    return [one.map(lambda x: cut.get(id(x), x)) for one in held]
