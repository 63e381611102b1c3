"""Calling an optimiser's `step`."""

import contextlib
import inspect
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(len).__code__
_KERNELS: dict[type, Any] = {
    torch.optim.Adam: torch._fused_adam_,
    torch.optim.AdamW: torch._fused_adamw_,
}
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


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
    kernel, (group, *others) = _KERNELS.get(type(optimizer)), optimizer.param_groups
    if kernel is None or others or not group["fused"] or group["amsgrad"]:
        return False
    decoupled = kernel is torch._fused_adamw_
    params = [param for param in group["params"] if param.grad is not None]
    states = [optimizer.state.get(param) for param in params]
    kinds = {(type(param), param.is_cpu, param.dtype) for param in params}
    if (
        kinds != {(torch.nn.Parameter, True, torch.float32)}
        or not all(states)
        or group.get("decoupled_weight_decay", decoupled) != decoupled
    ):
        return False
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, _ONE, alpha=1.0)
    with torch.no_grad():
        kernel(
            params,
            [param.grad for param in params],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
    return True


def needs_closure(optimizer: Any) -> bool:
    with contextlib.suppress(KeyError):
        closure = inspect.signature(type(optimizer).step).parameters["closure"]
        return closure.default is closure.empty
    return False
