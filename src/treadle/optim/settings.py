"""An optimiser's settings, such as its learning rate: reading, comparing and setting them."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.data.batches import map_leaves

#: One dict for each parameter group.
Settings = list[dict[str, Any]]
#: These say how torch computes a step on this machine, so a checkpoint has no say in them.
MECHANICS = ("param_names", "fused", "foreach", "capturable", "differentiable")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def settings_of(optimizer: Optimizer) -> Settings:
    return [
        plain({key: value for key, value in group.items() if key not in ("params", *MECHANICS)})
        for group in optimizer.param_groups
    ]


def plain(tree: Any) -> Any:
    """A copy without NumPy scalars, which schedulers written with np.cos leave behind."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return leaf.item() if isinstance(leaf, np.generic) else copy.copy(leaf)

    return map_leaves(copied, tree)


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a.cpu(), b.cpu())
    return not isinstance(a, Tensor) and bool(a == b)


def assign(group: dict[str, Any], key: str, value: Any) -> None:
    """A setting that is a tensor is filled: a CUDA graph or compiled code may hold that tensor."""
    group[key] = _filled(group.get(key), value)


def _filled(old: Any, new: Any) -> Any:
    if isinstance(old, Tensor) and new is not None:
        return old.copy_(new) if isinstance(new, Tensor) else old.fill_(new)
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_filled, old, new))
    return new.clone() if isinstance(new, Tensor) else new
