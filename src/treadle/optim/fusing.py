"""Torch's fused optimiser kernels: where they can be used, and their use on complex tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from treadle.distributed.collectives import as_real, is_sharded

_DEVICES = dict.fromkeys([optim.Adam, optim.AdamW, optim.SGD], ("cpu", "cuda", "mps"))
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def can_fuse(cls: Any, model: nn.Module, params: Sequence[Tensor]) -> bool:
    """Whether `cls` can be given `fused=True`."""
    supported = ("cpu",) if cls is optim.Adagrad else _DEVICES.get(cls, ())
    return not has_sparse_gradients(model) and all(
        p.device.type in supported and p.is_floating_point() and _suits_kernels(p) for p in params
    )


def for_complex(cls: Any, params: Sequence[Tensor]) -> Any:
    """`cls`, or a subclass that is faster. Torch steps complex CPU tensors one by one."""
    suited = any(map(torch.is_complex, params)) and all(
        p.is_cpu and not p.is_conj() and _suits_kernels(as_real(p.detach())) for p in params
    )
    return {optim.Adam: Adam, optim.AdamW: AdamW}.get(cls, cls) if suited else cls


def is_dense(param: Tensor) -> bool:
    """Whether its memory has no gaps, as a slice's may."""
    return (
        param.is_contiguous() or param.stride() == torch.empty_like(param, device="meta").stride()
    )


def is_fused(optimizer: optim.Optimizer) -> bool:
    return isinstance(optimizer, _OverRealViews) or any(
        group.get("fused") for group in optimizer.param_groups
    )


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in model.modules())


def _suits_kernels(param: Tensor) -> bool:
    # Sharded CPU tensors and 16-bit ones have no dependable fused kernels.
    return is_dense(param) and not (
        param.is_cpu and (is_sharded(param) or param.element_size() < 4)
    )


def start_momentum(optimizer: optim.Optimizer, *_: Any) -> None:
    """Fused SGD fails on a parameter whose first gradient comes late. Undampened, zero is exact."""
    for group in optimizer.param_groups:
        for param in group["params"] if group["momentum"] else ():
            if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def moment_names(group: Mapping[str, Any]) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def run_adam(
    optimizer: optim.Optimizer,
    group: Mapping[str, Any],
    columns: Sequence[Sequence[Any]],
    steps: list[Tensor],
) -> None:
    """`columns` are real CPU tensors: the parameters, their gradients, and each moment."""
    decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, optim.AdamW))
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    torch._foreach_add_(steps, _ONE, alpha=1.0)
    with torch.no_grad():
        kernel(
            *(columns if group["amsgrad"] else (*columns, [])),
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
            rows, steps, names = [], [], moment_names(group)
            for param in group["params"]:
                if param.grad is None:
                    continue
                if not (state := self.state[param]):
                    state["step"] = torch.zeros_like(_ONE)
                    state.update({name: torch.zeros_like(param) for name in names})
                row = param, param.grad.resolve_conj(), *(state[name] for name in names)
                rows.append([as_real(x.detach()) for x in row] if param.is_complex() else row)
                steps.append(state["step"])
            if rows:
                run_adam(self, group, list(zip(*rows, strict=True)), steps)
        return loss


# A checkpoint names its optimiser's class, so these keep torch's names.
class Adam(_OverRealViews, optim.Adam): ...


class AdamW(_OverRealViews, optim.AdamW): ...
