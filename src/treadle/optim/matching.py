"""Fits a saved optimiser's state to the live parameters. Torch itself goes by position alone."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from treadle.errors import CheckpointError, listing
from treadle.optim.stepping import needs_closure

_AFRESH = "Use a new run_dir with init_from to keep only the weights."
# Activation checkpointing may be turned on within a run, and leaves the model's keys alone.
_WRAPPER = "_checkpoint_wrapped_module."


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def group_names(optimizer: Optimizer, known: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each group's parameters. One that is in no module goes by place and shape."""
    names = {id(param): name.replace(_WRAPPER, "") for name, param in known.items()}
    return [
        [names.get(id(p)) or f"#{n} {tuple(p.shape)}" for n, p in enumerate(group["params"])]
        for group in optimizer.param_groups
    ]


def align(saved: dict[str, Any], optimizer: Optimizer, names: list[list[str]]) -> None:
    if saved["class"] != (kind := type(optimizer).__name__):
        raise CheckpointError(
            f"'optimizer.class' cannot change from {saved['class']} to {kind}. {_AFRESH}"
        )
    if saved["names"] == names:
        return
    pairs = itertools.zip_longest(saved["names"], names, fillvalue=())
    if moved := {name for before, now in pairs for name in set(before) ^ set(now)}:
        raise CheckpointError(
            "the optimiser's parameters and groups ('optimizer.groups') cannot change in a run, "
            f"but did for {listing(sorted(moved))}. {_AFRESH}"
        )
    if needs_closure(optimizer):  # Its history is of all parameters, joined in their order.
        raise CheckpointError(f"the order of {kind}'s parameters cannot change. {_AFRESH}")
    place = {name: index for index, name in enumerate(itertools.chain(*names))}
    before, state = list(itertools.chain(*saved["names"])), saved["optimizer"]["state"]
    saved["optimizer"]["state"] = {place[before[index]]: value for index, value in state.items()}


def dtypes(optimizer: Optimizer) -> list[str]:
    return sorted({str(p.dtype) for p in parameters_of(optimizer)})


def undo_casts(saved: Mapping[str, Any], optimizer: Optimizer) -> None:
    """Loading gives all state its parameter's dtype, which would round fp32 moments to bf16."""
    if saved["dtypes"] != dtypes(optimizer):
        return  # The model has been converted, and its state must follow.
    params = parameters_of(optimizer)
    for index, entries in saved["optimizer"]["state"].items():
        live = optimizer.state.get(params[index], {}) if isinstance(index, int) else {}
        for key, now in live.items():
            before = entries.get(key) if key != "step" else None
            if isinstance(before, Tensor) and isinstance(now, Tensor) and before.dtype != now.dtype:
                live[key] = before.to(now.device)
