"""Keeps the values of tensors that are unlikely to change, without copying them beforehand."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.system import torch_private, trees
from treadle.system.snapshot import Snapshot


class CopyOnWrite(torch_private.DispatchMode):
    """While it is entered, each tensor is copied just before torch first writes to it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = Snapshot(on_host=True)
        #: Each tensor with the memory that it has now, since code may assign its `.data`.
        self._tensors = [(tensor, tensor.data) for tensor in tensors]
        self._unwritten: dict[int | None, list[Tensor]] = {}
        for _, data in self._tensors:
            self._unwritten.setdefault(memory_of(data), []).append(data)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch would not compile a part of the model that the user has compiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        for tensor in written_by(operator, arguments, options or {}):
            self._values.values(self._unwritten.pop(memory_of(tensor), ()))
        return operator(*arguments, **(options or {}))

    def restore(self) -> None:
        self._unwritten = {}
        self._values.restore()
        give_memory_back(self._tensors)


def give_memory_back(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Undo assignments to `.data`. Each pair is a tensor and the `.data` that it had."""
    for tensor, data in pairs:
        if memory_of(tensor) not in (None, memory_of(data)):
            tensor.data = data


def written_by(operator: Any, arguments: Any, options: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call of one of torch's operators is about to write to."""
    writes = torch_private.arguments_of(operator)
    given = dict(zip(writes, arguments, strict=False)) | options
    return trees.leaves([value for name, value in given.items() if writes.get(name)])


def memory_of(tensor: Any) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None
