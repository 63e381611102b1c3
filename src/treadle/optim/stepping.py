"""Calling an optimiser's `step`."""

import contextlib
import inspect
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from treadle.optim import fusing

_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(len).__code__


def take_step(optimizer: Any) -> None:
    """`optimizer.step()`. For a small model, torch's Python around the update costs more than
    the update, so where nobody has hooked or replaced the step, that Python is passed by."""
    method = optimizer.step
    if (
        getattr(method, "__code__", None) is not _WRAPPER_CODE
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
    ):
        method()
    elif not _step_fused_adam(optimizer):
        method.__wrapped__(method.__self__)


def _step_fused_adam(optimizer: Any) -> bool:
    """The kernel call that torch would make, for one settled group on the CPU. False otherwise."""
    group, *others = optimizer.param_groups
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or others or not group["fused"]:
        return False
    params = [param for param in group["params"] if param.grad is not None]
    states = [optimizer.state.get(param) for param in params]
    kinds = {(type(param), param.is_cpu, param.dtype) for param in params}
    if kinds != {(torch.nn.Parameter, True, torch.float32)} or not all(states):
        return False
    moments = [[state[name] for state in states] for name in fusing.moment_names(group)]
    columns = params, [param.grad for param in params], *moments
    fusing.run_adam(optimizer, group, columns, [state["step"] for state in states])
    return True


def needs_closure(optimizer: Any) -> bool:
    with contextlib.suppress(KeyError):
        closure = inspect.signature(type(optimizer).step).parameters["closure"]
        return closure.default is closure.empty
    return False
