"""The outputs and targets that metric functions wait for, and how batches of them are joined."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compute.widening import is_narrow
from treadle.system import trees

#: A measurement that has fewer batches than this cuts each into so many parts.
PARTS = 8


class UnjoinableError(Exception):
    """No one batch could hold them all."""


class Held(NamedTuple):
    output: Any
    target: Any
    #: None if the loader does not tell.
    samples: int | None
    #: The label that stands for padding.
    ignored: int
    #: Its place among the batches of all ranks.
    number: int

    @property
    def rows(self) -> int:
        return self.samples or 1

    def row_bytes(self) -> int:
        tensors = [x for x in trees.leaves((self.output, self.target)) if isinstance(x, Tensor)]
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

    def counts(self) -> list[float]:
        """Its labels, those after each row's first, and its samples. Empty if it has no label."""
        if not are_classes(self.target):
            return [float(self.rows)] * 3
        counted = self.target != self.ignored
        later = counted[:, 1:] if counted.ndim == 2 else counted
        labels = float(counted.sum())
        return [labels, float(later.sum()), float(self.rows)] if labels else []

    def parts(self) -> list["Held"]:
        """It is its own only part, unless both sides are tensors with a row for each sample."""
        pair = self.output, self.target
        if not all(isinstance(x, Tensor) and x.shape[:1] == (self.samples,) for x in pair):
            return [self]
        chunks = zip(self.output.chunk(PARTS), self.target.chunk(PARTS), strict=True)
        return [self._replace(output=x, target=y, samples=len(y)) for x, y in chunks]


def are_classes(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def join(held: Sequence[Held], roughly: bool = False) -> Held:
    """As one batch. For a measurement, `roughly` also joins what has no row for each sample."""
    if len(held) == 1:
        return held[0]
    held, counts = _padded(held) or held, [one.samples for one in held]
    output = _join([one.output for one in held], counts, roughly)
    target = _join([one.target for one in held], counts, roughly)
    return held[0]._replace(output=output, target=target, samples=sum(one.rows for one in held))


def _join(parts: list[Any], counts: list[int | None], roughly: bool) -> Any:
    first = parts[0]
    if len({type(part) for part in parts}) > 1:
        raise UnjoinableError
    if isinstance(first, Tensor) and len({(x.ndim, x.shape[1:]) for x in parts}) == 1:
        if first.ndim:
            return torch.cat(parts)
        if roughly:
            rows = [count or 1 for count in counts]
            return sum(part * n for part, n in zip(parts, rows, strict=True)) / sum(rows)
    if type(first) in (list, tuple) and _hold_samples(parts, counts, roughly):
        return type(first)(entry for part in parts for entry in part)
    if (children := trees.children_of(first)) is not None:
        others = [trees.children_of(part) or {} for part in parts]
        if all(theirs.keys() == children.keys() for theirs in others):
            columns = {key: [theirs[key] for theirs in others] for key in children}
            return trees.rebuild(first, {k: _join(x, counts, roughly) for k, x in columns.items()})
    elif first is None or (roughly and not isinstance(first, Tensor)):
        return first
    raise UnjoinableError


def _hold_samples(parts: list[Any], counts: list[int | None], roughly: bool) -> bool:
    """Whether these sequences have an entry for each sample, and not one for each head."""
    if [len(part) for part in parts] != counts:
        return False
    columns = zip(*parts, strict=True) if len(set(counts)) == 1 else ()
    lengths = ({x.shape[:1] for x in trees.leaves(one) if isinstance(x, Tensor)} for one in columns)
    if not any(found == {torch.Size([len(parts[0])])} for found in lengths):
        return True
    if type(parts[0]) is list and not roughly:  # As for `predict`, a tuple stands for heads.
        raise UnjoinableError
    return False


def _padded(held: Sequence[Held]) -> list[Held] | None:
    """To the widest of them. None unless their labels are padded already, and the outputs alike."""
    if not all(isinstance(one.output, Tensor) and are_classes(one.target) for one in held):
        return None
    gaps = [_gaps([one.output for one in held]), _gaps([one.target for one in held])]
    if not (all(gaps) and any(map(any, gaps[1]))):
        return None
    if any([*filter(None, a)] != [*filter(None, b)] for a, b in zip(*gaps, strict=True)):
        return None
    if not any((one.target == one.ignored).any() for one in held):
        return None
    return [
        one._replace(output=_pad(one.output, own, 0), target=_pad(one.target, labels, one.ignored))
        for one, own, labels in zip(held, *gaps, strict=True)
    ]


def _gaps(tensors: list[Tensor]) -> list[list[int]]:
    """For each tensor, how far it is from the largest along each axis after the first."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        return []
    largest = list(map(max, zip(*(tensor.shape[1:] for tensor in tensors), strict=True)))
    return [[most - n for most, n in zip(largest, x.shape[1:], strict=True)] for x in tensors]


def _pad(tensor: Tensor, gaps: list[int], value: int) -> Tensor:
    return F.pad(tensor, [n for gap in reversed(gaps) for n in (0, gap)], value=value)


def made_alike(held: Sequence[Held]) -> list[Held]:
    """Batches that can be joined, for a measurement. Unless they can be padded, they are cut."""
    if _padded(held):
        return list(held)
    leaves = [
        [x for x in trees.leaves((one.output, one.target)) if isinstance(x, Tensor)] for one in held
    ]
    if len(set(map(len, leaves))) > 1:
        return list(held)
    cut: dict[int, Tensor] = {}
    for column in zip(*leaves, strict=True):
        smallest = [slice(min(sizes)) for sizes in zip(*(x.shape[1:] for x in column), strict=True)]
        cut |= {id(x): x[(..., *smallest)] for x in column}
    return [one.map(lambda x: cut[id(x)]) for one in held]
