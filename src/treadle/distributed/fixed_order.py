"""A `Reducer` whose sums have the same bits on any number of ranks.

Floating-point addition depends on its order. So a step's batches are the leaves of one binary tree,
and are added along that, whichever rank holds them. Each rank has neighbouring leaves, and adds up
its whole subtrees as they come. It then finishes the tree for one slice of the gradient.
"""

import math
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor

from treadle.distributed.collectives import as_real
from treadle.distributed.reducers import Losses, Reducer, Tally, Totals, gather_gradients
from treadle.distributed.world import World, block_of, waiting
from treadle.system import devices

#: The leaves that a node of the tree adds up: the first, and the one after the last.
Node = tuple[int, int]


def subtrees(leaves: range, node: Node) -> Iterator[Node]:
    """The largest nodes under `node` that have only these leaves."""
    low, high = node
    if leaves.start <= low and high <= leaves.stop:
        yield node
    elif max(low, leaves.start) < min(high, leaves.stop):
        for half in _halves(node):
            yield from subtrees(leaves, half)


def _halves(node: Node) -> tuple[Node, Node]:
    middle = sum(node) // 2
    return (node[0], middle), (middle, node[1])


def _add_up(known: dict[Node, Tensor], node: Node) -> Tensor | None:
    """Add up the known gradients under a node, and remove them from `known`.

    A short step lacks some leaves.
    """
    if node in known or node[1] - node[0] == 1:
        return known.pop(node, None)
    first, second = (_add_up(known, half) for half in _halves(node))
    return second if first is None else first if second is None else first.add_(second)


class FixedOrder(Reducer):
    """`take` must follow the last backward of each batch."""

    name = "fixed order"
    is_ordered = True

    def __init__(self, world: World, batches: int) -> None:
        super().__init__(world)
        self._root = 0, batches
        self._blocks = [block_of(rank, world.size, batches) for rank in range(world.size)]

    def begin(self, phase: str, params: list[Tensor]) -> None:
        self._params, kinds = params, dict[object, list[Tensor]]()
        for param in params:
            kinds.setdefault((param.dtype, param.device), []).append(param)
        self._groups = list(kinds.values())
        self.forget()

    def forget(self) -> None:
        self._known: list[dict[Node, Tensor]] = [{} for _ in self._groups]
        self._used = [False] * len(self._params)

    def take(self, turn: int) -> None:
        """The parameters' gradients are those of this batch alone."""
        pairs = zip(self._used, self._params, strict=True)
        self._used = [was_used or param.grad is not None for was_used, param in pairs]
        done = range(self._blocks[self.world.rank].start, turn + 1)
        for group, known in zip(self._groups, self._known, strict=True):
            known[turn, turn + 1] = gather_gradients(group)
            for node in subtrees(done, self._root):
                if (total := _add_up(known, node)) is not None:
                    known[node] = total
        for param in self._params:
            param.grad = None

    def finish(self, params: list[Tensor], losses: Losses, scale: float, tally: Tally) -> Totals:
        if not losses:  # The passes may have been given up.
            self.forget()
        read = devices.read([number for pair in losses for number in pair])
        everyones = self.world.gather((read, {k: float(x) for k, x in tally.items()}, self._used))
        for group, known in zip(self._groups, self._known, strict=True):
            gather_gradients(group, self._join(group, known))
        for place, param in enumerate(params):
            if not any([used[place] for _, _, used in everyones]):
                param.grad = None  # Otherwise weight decay and momentum would move the parameter.
        numbers = [number for theirs, _, _ in everyones for number in theirs]
        pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
        sums = {name: math.fsum([theirs[name] for _, theirs, _ in everyones]) for name in tally}
        weight, loss = sum([count for _, count in pairs]), sum([x * count for x, count in pairs])
        return Totals.of(sums, weight, loss, self.norm(params), scale, sums["is_sum"])

    def _join(self, group: list[Tensor], known: dict[Node, Tensor]) -> Tensor:
        """The root of the tree, as one flat tensor."""
        world, length = self.world, sum(param.numel() for param in group)
        if world.size == 1:
            total = _add_up(known, self._root)
            return group[0].new_zeros(length) if total is None else total.add_(0)
        nodes = [list(subtrees(block, self._root)) for block in self._blocks]
        own_nodes, width = nodes[world.rank], -(-length // world.size)
        rows = group[0].new_zeros(len(own_nodes), world.size * width)
        for row, node in zip(rows, own_nodes, strict=True):
            if (total := _add_up(known, node)) is not None:
                row[:length] = total
        sent = (
            rows.view(len(own_nodes), world.size, width).transpose(0, 1).contiguous().flatten(0, 1)
        )
        slices = sent.new_empty(sum(map(len, nodes)), width)
        whole = sent.new_empty(world.size, width)
        with waiting:
            counts = list(map(len, nodes)), [len(own_nodes)] * world.size
            dist.all_to_all_single(as_real(slices), as_real(sent), *counts)
            everyones = dict(
                zip([node for theirs in nodes for node in theirs], slices, strict=True)
            )
            total = _add_up(everyones, self._root)
            assert total is not None
            # Adding 0 turns -0 into 0, as a leaf that is lacking does on some numbers of ranks.
            dist.all_gather(list(as_real(whole)), as_real(total.add_(0)))
        return whole.flatten()[:length]
