"""What a step may not do while it is recorded, and the list by which recordings are compared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.system import torch_private
from treadle.system.tracebacks import users_line
from treadle.system.trees import leaves

_PLAIN = (int, float, complex, str, torch.dtype, torch.memory_format, type(None))


class CannotRecordError(Exception):
    """Its text is the cause."""


def cause_of(error: Exception) -> str:
    text = next(iter(str(error).splitlines()), "").rstrip(".")
    text = text if isinstance(error, CannotRecordError) else f'recording fails with "{text:.120}"'
    return f"{text} ({line})" if (line := users_line(error)) else text


class Withheld:
    """Takes the place of a value that a graph must not depend on. Any use of it fails."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        self._refuse = refuse


_USES = (
    "getattr call bool repr hash len iter next getitem setitem contains index float round neg abs"
)
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
for _name in f"{_USES} eq lt le gt ge {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(Withheld, f"__{_name}__", lambda self, *_, **__: self._refuse())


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
        self.listed.append((name, *map(described, given)))
        return operator(*arguments, **options or {})


def described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, _PLAIN) else None
    is_constant = value.is_cpu and not value.ndim and not value.requires_grad
    return repr(value.item()) if is_constant else tuple(value.shape)
