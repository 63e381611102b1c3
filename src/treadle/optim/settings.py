"""An optimiser's settings and a scheduler's state: reading, comparing and setting them."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.system.trees import map_leaves, map_tensors

#: One dict for each parameter group.
Settings = list[dict[str, Any]]
#: These say how torch computes a step on this machine, so a checkpoint has no say in them.
MECHANICS = ("param_names", "fused", "foreach", "capturable", "differentiable")
_HELD = "held scheduler "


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


def as_text(value: Any) -> str:
    """For comparing. A tensor's own text names its device, and a checkpoint's are on the CPU."""
    return repr(map_tensors(Tensor.tolist, value))


def assign(group: dict[str, Any], key: str, value: Any) -> None:
    """A setting that is a tensor is filled: a CUDA graph or compiled code may hold that tensor."""
    group[key] = _filled(group.get(key), value)


def _filled(old: Any, new: Any) -> Any:
    if isinstance(old, Tensor) and new is not None:
        return old.copy_(new) if isinstance(new, Tensor) else old.fill_(new)
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_filled, old, new))
    return new.clone() if isinstance(new, Tensor) else new


def _held_schedulers(scheduler: Any) -> dict[str, list[Any]]:
    """Those in its attributes, as in a warm-up that wraps another."""
    lists = {n: x if isinstance(x, list | tuple) else [x] for n, x in vars(scheduler).items()}
    return {
        name: list(held) for name, held in lists.items() if held and all(map(_is_scheduler, held))
    }


def _is_scheduler(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("optimizer", "step", "state_dict"))


def nested_schedulers(scheduler: Any) -> list[Any]:
    held = _held_schedulers(scheduler).values() if hasattr(scheduler, "__dict__") else ()
    return [scheduler, *(x for inner in held for one in inner for x in nested_schedulers(one))]


def scheduler_state(scheduler: Any) -> Any:
    """With that of any scheduler it holds, which `state_dict` leaves out or gives as an object."""
    if not hasattr(scheduler, "state_dict"):
        return None
    state = scheduler.state_dict()
    for name, held in _held_schedulers(scheduler).items() if isinstance(state, dict) else ():
        if name not in state or state[name] is getattr(scheduler, name):
            state = {key: value for key, value in state.items() if key != name}
            state[_HELD + name] = list(map(scheduler_state, held))
    return plain(state)


def load_scheduler(scheduler: Any, state: Any) -> None:
    if not isinstance(state, dict):
        return scheduler.load_state_dict(state)  # type: ignore[no-any-return]
    scheduler.load_state_dict(
        plain({k: v for k, v in state.items() if not str(k).startswith(_HELD)})
    )
    for name, held in _held_schedulers(scheduler).items():
        for one, own in zip(held, state.get(_HELD + name, ()), strict=False):
            load_scheduler(one, own)
