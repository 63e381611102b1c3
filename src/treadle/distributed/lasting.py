"""Gradients that stay at their addresses, in flat buckets that ranks can sum as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

from torch import Tensor

from treadle.distributed.collectives import buckets
from treadle.distributed.reducers import gather_gradients
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot


class LastingGradients:
    """One tensor for each parameter, to which all of a phase's graphs add.

    It is a parameter's `.grad` only once a pass of the update has reached it. So a parameter
    without a gradient has None, as in an eager run.
    """

    def __init__(self) -> None:
        self._flats: list[Tensor] = []
        self._kept: dict[Tensor, Tensor] = {}
        #: Each parameter's shape, dtype and strides when it was given its tensor.
        self._forms: dict[Tensor, tuple[Any, ...]] = {}

    @contextlib.contextmanager
    def receiving(self, params: list[Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Gives a list, which afterwards pairs each parameter that was reached with its tensor."""
        reached: list[tuple[Tensor, Tensor]] = []
        with Snapshot().attributes((param, "grad") for param in params):
            for bucket in buckets([p for p in params if self._forms.get(p) != _form(p)]):
                self._flats.append(bucket[0].new_zeros(sum(param.numel() for param in bucket)))
                gather_gradients(bucket, self._flats[-1])
                # With `.data`, each counts its own writes.
                self._kept |= {param: cast(Tensor, param.grad).data for param in bucket}
                self._forms |= {param: _form(param) for param in bucket}
            versions = {param: torch_private.version(self._kept[param]) for param in params}
            for param in params:
                param.grad = self._kept[param]
            yield reached
        pairs = [(param, self._kept[param]) for param in params]
        reached += [(p, kept) for p, kept in pairs if torch_private.version(kept) != versions[p]]

    def prepare(self) -> None:
        """Have each tensor hold its parameter's gradient so far."""
        if all([param.grad is None for param in self._kept]):
            torch_private.each("zero_", self._flats)
            return
        for param, kept in self._kept.items():
            grad = param.grad
            if grad is not None and grad is not kept and _form(param) == self._forms[param]:
                param.grad = kept.copy_(grad)
        blank = [kept for param, kept in self._kept.items() if param.grad is None]
        torch_private.each("zero_", blank)

    def release(self) -> None:
        """For code that may keep a `.grad`, trusting that the next step makes a new one."""
        for param, kept in self._kept.items():
            if param.grad is kept:
                param.grad = kept.clone()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()
