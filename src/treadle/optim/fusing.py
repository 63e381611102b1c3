"""Torch's fused optimiser kernels: where they can be used, and what they need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from treadle.distributed.collectives import as_real
from treadle.errors import ConfigError
from treadle.optim.multi import members_of
from treadle.optim.settings import parameters_of
from treadle.system import torch_private

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


def is_dense(param: Tensor) -> bool:
    """Whether its memory has no gaps, as a slice's may."""
    return (
        param.is_contiguous() or param.stride() == torch.empty_like(param, device="meta").stride()
    )


def is_fused(optimizer: optim.Optimizer) -> bool:
    return any(isinstance(one, _OverRealViews) for one in members_of(optimizer)) or any(
        group.get("fused") for group in optimizer.param_groups
    )


def start_momentum(optimizer: optim.Optimizer) -> None:
    """Fused SGD fails on a parameter whose first gradient comes late. Undampened, zero is exact."""
    for group in optimizer.param_groups:
        if group["dampening"] or not (group["momentum"] and group["fused"]):
            continue
        for param in group["params"]:
            if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def match_layouts(optimizer: optim.Optimizer) -> list[tuple[Any, Any]]:
    """Fused kernels pair elements by their place in memory, and on the CPU they do not check.

    Returns the strides and the shape that each parameter now shares with its gradient and moments.
    """
    params = parameters_of(optimizer)
    for param in params:
        state = optimizer.state.get(param, {})
        if any(getattr(state.get(key), "shape", param.shape) != param.shape for key in _MOMENTS):
            raise ConfigError(
                f"a parameter now has shape {tuple(param.shape)}, but the optimiser's state for it "
                "has another. Resize that too, or drop it with self.optimizer.state.pop(parameter)."
            )
        if not is_dense(param):
            param.data = param.data.contiguous()
    lay_out_like_parameters(optimizer)
    return [(param.stride(), param.shape) for param in params]


def lay_out_like_parameters(optimizer: optim.Optimizer) -> None:
    for param in parameters_of(optimizer):
        param.grad = _like(param, param.grad)
        state = optimizer.state.get(param, {})
        state.update({key: _like(param, value) for key, value in state.items()})


def _like(param: Tensor, value: Any) -> Any:
    alike = isinstance(value, Tensor) and value.shape == param.shape and not value.is_sparse
    if alike and value.stride() != param.stride():
        return torch.empty_like(param, dtype=value.dtype).copy_(value)
    return value


def fused_adam(
    optimizer: optim.Optimizer,
    group: Mapping[str, Any],
    params: list[Tensor],
    grads: list[Tensor],
    states: Sequence[Mapping[str, Tensor]],
) -> None:
    """Run Adam's or AdamW's fused kernel on real CPU tensors."""
    is_decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, optim.AdamW))
    steps = [state["step"] for state in states]
    torch_private.foreach_add(steps, [_ONE] * len(steps))
    with torch.set_grad_enabled(False):
        torch_private.FUSED_ADAM_KERNELS[is_decoupled](
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


class _OverRealViews(optim.Optimizer):
    """Torch's Adam takes a complex number as two real ones, so the fused kernel can do its work.

    The state and the groups are those of torch's own class, which can load them.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            states = [self._real_state(param, group["amsgrad"]) for param in params]
            grads = [as_real(param.grad.resolve_conj()) for param in params]
            if params:
                fused_adam(self, group, [as_real(p.detach()) for p in params], grads, states)
        return loss

    def _real_state(self, param: Tensor, amsgrad: bool) -> dict[str, Tensor]:
        state = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if amsgrad else 2]:
                state[name] = torch.zeros_like(param)
        return {name: as_real(value) for name, value in state.items()}


# A checkpoint names its optimiser's class, so these keep torch's names.
class Adam(_OverRealViews, optim.Adam): ...


class AdamW(_OverRealViews, optim.AdamW): ...
