"""Reads and sets the parameter groups of one optimiser, or of several that share a loss."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.errors import ConfigError
from treadle.system.trees import map_leaves, map_tensors

#: One dict for each parameter group.
Settings = list[dict[str, Any]]
#: These settings say how torch computes a step on this machine, so a checkpoint has no say in them.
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
    """A value as text, for comparing.

    A tensor's own text would name its device, and a checkpoint's tensors are on the CPU.
    """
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
    """The schedulers in a scheduler's attributes, as in a warm-up that wraps another."""
    lists = {n: x if isinstance(x, list | tuple) else [x] for n, x in vars(scheduler).items()}
    return {
        name: list(held) for name, held in lists.items() if held and all(map(_is_scheduler, held))
    }


def _is_scheduler(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("optimizer", "step", "state_dict"))


def nested_schedulers(scheduler: Any) -> list[Any]:
    held = _held_schedulers(scheduler).values() if hasattr(scheduler, "__dict__") else ()
    return [scheduler, *(x for inner in held for part in inner for x in nested_schedulers(part))]


def scheduler_state(scheduler: Any) -> Any:
    """A scheduler's state, with that of any scheduler that it holds.

    `state_dict` leaves those out, or gives them as objects.
    """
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
        for inner, inner_state in zip(held, state.get(_HELD + name, ()), strict=False):
            load_scheduler(inner, inner_state)


class MultiOptimizer(Optimizer):
    """Several optimisers that share one loss.

    Its groups are its members' own, so a schedule or a scheduler reaches them all.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        # The base class would make groups and a state of its own.
        self.members, self.defaults = list(members), members[0].defaults
        if not all("betas" in member.defaults for member in members):
            # A cycling scheduler picks one key for all groups, by the defaults.
            cycles = all({"betas", "momentum"} & member.defaults.keys() for member in members)
            rest = {key: x for key, x in self.defaults.items() if key != "betas"}
            self.defaults = {"momentum": 0} | rest if cycles else rest
        params = [id(p) for group in self.param_groups for p in group["params"]]
        if len(set(params)) < len(params):
            raise ConfigError("optimisers on one loss share a parameter. Give each its own.")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {
            param: moments for member in self.members for param, moments in member.state.items()
        }

    def __getitem__(self, index: int) -> Any:
        return self.members[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.members)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.members[-1].add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        """Give the state as if of one optimiser, whose parameters are numbered through."""
        joined: dict[str, Any] = {"state": {}, "param_groups": [], "members": []}
        for member, start in zip(self.members, self._starts(), strict=False):
            member_state = dict(member.state_dict())
            joined["state"] |= {
                start + index: state for index, state in member_state.pop("state").items()
            }
            for group in member_state.pop("param_groups"):
                joined["param_groups"].append(
                    group | {"params": [start + i for i in group["params"]]}
                )
            joined["members"].append(member_state)
        return joined

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for member, rest in zip(self.members, state_dict["members"], strict=True):
            member_groups = list(itertools.islice(groups, len(member.param_groups)))
            numbers = [number for group in member_groups for number in group["params"]]
            state = {n: state_dict["state"][n] for n in numbers if n in state_dict["state"]}
            member.load_state_dict(rest | {"state": state, "param_groups": member_groups})

    def _starts(self) -> Iterator[int]:
        sizes = (sum(len(group["params"]) for group in m.param_groups) for m in self.members)
        return itertools.accumulate(sizes, initial=0)


def as_one(given: Any) -> Any:
    """A list of optimisers as one, which is the same one each time. Anything else as it is."""
    if not (isinstance(given, list | tuple) and given):
        return given
    if not all(hasattr(member, "param_groups") for member in given):
        raise ConfigError(f"a list of optimisers must hold instances, but is {given!r:.80}.")
    if len(given) == 1:
        return given[0]
    known = vars(given[0]).get("_treadle_multi")
    if known is None or list(map(id, known)) != list(map(id, given)):
        known = given[0]._treadle_multi = MultiOptimizer(given)
    return known


def members_of(optimizer: Any) -> list[Any]:
    return optimizer.members if isinstance(optimizer, MultiOptimizer) else [optimizer]


def kind_of(optimizer: Any) -> str:
    return " + ".join(type(member).__name__ for member in members_of(optimizer))
