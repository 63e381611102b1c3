"""A `Reducer` that keeps SparseAdam's gradients sparse, as it moves only the rows that have one."""

from collections.abc import Iterable

import torch
from torch import Tensor

from treadle.distributed.collectives import gather_rows
from treadle.distributed.reducers import AllReduce
from treadle.distributed.world import World


class SparseAllReduce(AllReduce):
    def __init__(
        self, world: World, wire: torch.dtype | None, optimizers: Iterable[object]
    ) -> None:
        super().__init__(world, wire)
        self._optimizers = [one for one in optimizers if isinstance(one, torch.optim.SparseAdam)]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        groups = [group for one in self._optimizers for group in one.param_groups]
        chosen = {param for group in groups for param in group["params"]}
        sparse = [param for param in params if param in chosen]
        own = [_rows(param) for param in sparse]
        counts = self.world.gather([len(indices) for indices, _ in own])
        for param, parts, lengths in zip(sparse, own, zip(*counts, strict=True), strict=True):
            if any(lengths):
                indices, values = (torch.cat(gather_rows(part, lengths)) for part in parts)
                param.grad = torch.sparse_coo_tensor(
                    indices[None], values, param.shape, check_invariants=False
                ).coalesce()
        return super().all_reduce([param for param in params if param not in chosen], packed)


def _rows(param: Tensor) -> tuple[Tensor, Tensor]:
    if param.grad is None:
        return param.new_empty(0, dtype=torch.long), param.new_empty(0, *param.shape[1:])
    grad = param.grad.coalesce() if param.grad.is_sparse else param.grad.to_sparse(1)
    return grad.indices()[0], grad.values()
