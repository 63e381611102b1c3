"""Adam, AdamW and SGD as formulas that a compiler can fuse, over torch's own optimiser state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from treadle.distributed.collectives import as_real
from treadle.optim import fusing
from treadle.system import torch_private

_ADAMS = (optim.Adam, optim.AdamW, fusing.Adam, fusing.AdamW)
Group = Mapping[str, Any]


def obstacle(optimizer: Any) -> str | None:
    """Why these formulas cannot stand in for its `step`, if they cannot."""
    if type(optimizer) not in (*_ADAMS, optim.SGD):
        return f"the optimiser is {type(optimizer).__name__}, and not Adam, AdamW or SGD"
    if torch_private.has_step_hooks(optimizer) or not torch_private.has_usual_step(optimizer):
        return "the optimiser's step has hooks"
    if any([group.get("dampening") or group["differentiable"] for group in optimizer.param_groups]):
        return "the optimiser has dampening, or is differentiable"
    return None


def settings(group: Group) -> list[float]:
    """Those that a schedule may change. `apply` gets them as tensors."""
    if "betas" in group:
        return [group["lr"], group["weight_decay"], *group["betas"], group["eps"]]
    return [group["lr"], group["weight_decay"], group["momentum"], 0.0, 0.0]


def start_state(group: Group, param: Tensor, state: dict[str, Tensor]) -> None:
    """As torch's first step would find it."""
    if "betas" in group:
        on_device = group["fused"] or group["capturable"]
        state["step"] = torch.zeros(
            (), dtype=torch.float32, device=param.device if on_device else "cpu"
        )
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    else:
        names = ["momentum_buffer"] if group["momentum"] else []
    state.update({name: torch.zeros_like(param) for name in names})


def apply(
    group: Group,
    numbers: list[Tensor],
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    good: Tensor,
) -> None:
    """Update one parameter and its state in place, unless the gradient is bad."""
    weight, grad = wide(param), -grad if group["maximize"] else grad
    lr, decay, beta1, beta2, eps = numbers
    if group.get("decoupled_weight_decay"):
        weight = weight * (1 - lr * decay)
    else:  # A mask may hold -inf.
        grad = torch.where(decay == 0, grad, grad + decay * weight)
    new = {}
    if "betas" in group:
        step = state["step"].to(lr) + 1
        state["step"].add_(good.to(state["step"]))
        mean, square = wide(state["exp_avg"]), wide(state["exp_avg_sq"])
        new["exp_avg"] = mean = mean + (1 - beta1) * (grad - mean)
        new["exp_avg_sq"] = square = beta2 * square + (1 - beta2) * grad * grad
        if group["amsgrad"]:
            new["max_exp_avg_sq"] = square = torch.maximum(wide(state["max_exp_avg_sq"]), square)
        rate, spread = _corrections(lr, beta1, beta2, step)
        change = rate * mean / (square.sqrt() * spread + eps)
    elif state:
        moving = beta1 * wide(state["momentum_buffer"]) + grad
        new["momentum_buffer"] = torch.where(beta1 == 0, wide(state["momentum_buffer"]), moving)
        change = lr * (grad + beta1 * moving if group["nesterov"] else moving)
    else:
        change = lr * grad
    write(param, weight - change, good)
    for name, value in new.items():
        write(state[name], value, good)


def _corrections(lr: Tensor, beta1: Tensor, beta2: Tensor, step: Tensor) -> tuple[Tensor, ...]:
    """They go through one buffer, or the compiler would compute them again for every element."""
    is_first = torch.arange(2, device=lr.device) == 0
    both = torch.where(is_first, lr / (1 - beta1**step), (1 - beta2**step).rsqrt())
    return both.as_strided((2,), (1,)).unbind()


def wide(tensor: Tensor) -> Tensor:
    """Real, and of 32 bits or more."""
    real = as_real(tensor.resolve_conj())
    return real.float() if real.element_size() < 4 else real


def write(target: Tensor, value: Tensor, condition: Tensor) -> None:
    chosen = torch.where(condition, value, wide(target))
    target.copy_(torch.view_as_complex(chosen.contiguous()) if target.is_complex() else chosen)
