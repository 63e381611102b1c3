"""The memory that a graph adds its gradients to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.system import torch_private


class Gradients:
    """One tensor for each parameter, for all of a phase's graphs.

    It is a parameter's `.grad` only once a pass of this update has reached it. So a parameter
    without a gradient has None, as in an eager run.
    """

    def __init__(self) -> None:
        self._kept: dict[Tensor, Tensor] = {}

    def of(self, params: Sequence[Tensor]) -> list[Tensor]:
        for param in params:
            kept = self._kept.get(param)
            if kept is None or (kept.dtype, kept.stride()) != (param.dtype, param.stride()):
                self._kept[param] = torch.zeros_like(param)
        return [self._kept[param] for param in params]

    def release(self, params: Sequence[Tensor]) -> None:
        """For code that may keep a `.grad`, trusting that the next step makes a new one."""
        for param in params:
            if param.grad is not None and param.grad is self._kept.get(param):
                param.grad = param.grad.clone()


def attach(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Have each parameter's gradient so far in the memory that is paired with it."""
    blank = []
    for param, kept in pairs:
        grad = param.grad
        if grad is None:
            blank.append(kept)
        elif grad is not kept:
            kept.copy_(grad)
        param.grad = kept
    torch_private.each("zero_", blank)
