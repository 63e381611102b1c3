"""Fused kernels pair elements by their place in memory, and on the CPU they do not check."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.optim.fusing import is_dense
from treadle.optim.matching import parameters_of
from treadle.optim.stepping import take_step


class Layouts:
    """Keeps a fused optimiser right when the user's code assigns `.data` or `.grad`.

    A factor from a QR or an SVD, for one, is stored column by column.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._params = optimizer, parameters_of(optimizer)
        self._settle()

    def step(self) -> None:
        if self._optimizer._optimizer_step_pre_hooks:  # They may assign too, so ours runs last.
            with self._optimizer.register_step_pre_hook(self.match):
                take_step(self._optimizer)
        else:
            self.match()
            take_step(self._optimizer)

    def match(self, *_: Any) -> None:
        for param, strides in zip(self._params, self._strides, strict=True):
            grad = param.grad
            if param.stride() != strides or (grad is not None and grad.stride() != strides):
                self._settle()
                return

    def _settle(self) -> None:
        for param in self._params:
            if not is_dense(param):
                param.data = param.data.contiguous()
        match(self._optimizer)
        self._strides = [param.stride() for param in self._params]


def match(optimizer: Optimizer) -> None:
    """Lay gradients and moments out like their parameters."""
    for param in parameters_of(optimizer):
        if _differs(param, param.grad):
            param.grad = _like(param, param.grad)
        state = optimizer.state.get(param, {})
        state.update({key: _like(param, x) for key, x in state.items() if _differs(param, x)})


def _differs(param: Tensor, value: Any) -> bool:
    alike = isinstance(value, Tensor) and value.shape == param.shape and not value.is_sparse
    return alike and value.stride() != param.stride()


def _like(param: Tensor, value: Any) -> Tensor:
    return torch.empty_like(param, dtype=value.dtype).copy_(value)
