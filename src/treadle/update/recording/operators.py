"""The operators that a recording queues, by which two recordings are compared."""

from typing import Any

import torch
from torch import Tensor

from treadle.system import torch_private
from treadle.system.trees import leaves

_PLAIN = (int, float, complex, str, torch.dtype, torch.memory_format, type(None))


class CannotRecordError(Exception):
    """Its text is the cause."""


class Operators(torch_private.DispatchMode):
    """Lists them with their constants, and refuses those that a replay would get wrong."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.listed: list[tuple[Any, ...]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled code would run uncompiled.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        given = list(leaves((arguments, options or {})))
        name, tensors = str(operator), [x for x in given if isinstance(x, Tensor)]
        if name.startswith(("c10d", "_c10d")):
            raise CannotRecordError("it talks to other ranks")
        if any(isinstance(x, torch.Generator) for x in given):
            raise CannotRecordError("it draws from a random generator of its own")
        if "_local_scalar_dense" in name and not tensors:  # A Python number that autograd kept.
            return given[0]
        if "_local_scalar_dense" in name and not tensors[0].is_cpu:
            raise CannotRecordError("it waits for a value from the device")
        if name.startswith(("aten._to_copy", "aten.copy_")):
            devices = [x.device for x in tensors] + [x for x in given if type(x) is torch.device]
            if len({device.type for device in devices}) > 1:
                raise CannotRecordError("it copies between the host and the device")
        result = operator(*arguments, **options or {})
        self.listed.append((name, *map(_described, given)))
        return result


def _described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, _PLAIN) else None
    is_constant = value.is_cpu and not value.ndim and not value.requires_grad
    return repr(value.item()) if is_constant else tuple(value.shape)
