"""Where torch's fused optimiser kernels can be used."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from treadle.distributed.collectives import as_real
from treadle.optim.fusing import Adam, AdamW, is_dense
from treadle.optim.multi import members_of
from treadle.optim.settings import parameters_of
from treadle.system import backends
from treadle.system.torch_private import is_sharded

_FUSED = (optim.Adam, optim.AdamW, optim.SGD)


def can_fuse(cls: Any, model: nn.Module, params: Sequence[Tensor]) -> bool:
    """Whether `cls` can be given `fused=True`."""
    if cls is optim.SGD and any(map(is_sharded, params)):  # DTensor has no such kernel.
        return False
    if cls is optim.Adagrad:
        has_kernel = all(param.is_cpu for param in params)
    else:
        has_kernel = cls in _FUSED and all(_has_kernel(cls, param.device) for param in params)
    suited = all(param.is_floating_point() and _suits_kernels(param) for param in params)
    return has_kernel and suited and not has_sparse_gradients(model)


def can_skip_on_device(optimizer: optim.Optimizer) -> bool:
    """Whether its step does nothing if `found_inf` is set."""
    if len(members := members_of(optimizer)) > 1:
        return all(map(can_skip_on_device, members))
    cls, params = type(optimizer), parameters_of(optimizer)
    return (
        cls in _FUSED
        and all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)
        and all(not is_sharded(param) and _can_skip(cls, param.device) for param in params)
    )


@functools.cache
def _has_kernel(cls: Any, device: torch.device) -> bool:
    if not backends.is_accelerator(device):
        return device.type == "cpu"
    return backends.works(lambda: _stepped(cls, device, found_inf=None) < 1)


@functools.cache
def _can_skip(cls: Any, device: torch.device) -> bool:
    return backends.works(lambda: _stepped(cls, device, torch.ones((), device=device)) == 1)


def _stepped(cls: Any, device: torch.device, found_inf: Tensor | None) -> float:
    """What a fused step makes of a weight of 1. Torch takes every plug-in to have the kernels."""
    weight = torch.ones(1, dtype=torch.float32, device=device)
    weight.grad = torch.ones_like(weight)
    optimizer = cls([weight], lr=0.1, fused=True)
    optimizer.found_inf = optimizer.grad_scale = found_inf
    optimizer.step()
    return float(weight)


def for_complex(cls: Any, params: Sequence[Tensor]) -> Any:
    """`cls`, or a subclass that is faster. Torch steps complex CPU tensors one by one."""
    suited = any(map(torch.is_complex, params)) and all(
        p.is_cpu and not p.is_conj() and _suits_kernels(as_real(p.detach())) for p in params
    )
    return {optim.Adam: Adam, optim.AdamW: AdamW}.get(cls, cls) if suited else cls


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in model.modules())


def _suits_kernels(param: Tensor) -> bool:
    # Sharded CPU tensors and 16-bit ones have no dependable fused kernels.
    return is_dense(param) and not (
        param.is_cpu and (is_sharded(param) or param.element_size() < 4)
    )
