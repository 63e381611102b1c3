"""Takes back what a trial has written, and copies a tensor only when it is about to be written."""

import queue
import random
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.system import torch_private, trees
from treadle.system.snapshot import Snapshot

#: NumPy tells of no writes, so its arrays must be copied beforehand. They get this many bytes.
_ARRAY_BYTES = 2**28
#: This many values, the nearest ones, are put back after each call. The rest wait for the last
#: call.
_NEAREST = 10_000
#: These attributes are data or Treadle's, as are those whose names begin like `INTERNAL`.
_NOT_SEARCHED = {"scheduled", "train_loader", "valid_loader"}
INTERNAL = ("_treadle", "__")
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
#: An object that holds one of these deals with a thread, a file or a stream, which cannot go back.
HANDLES = (Iterator, queue.SimpleQueue, *_LOCKS)
_LEFT_ALONE = (*HANDLES, ModuleType, type, DataLoader, Dataset)


class CopyOnWrite(torch_private.DispatchMode):
    """Keeps the values of tensors without copying them beforehand, so a large model costs nothing.

    While it is entered, whatever part of them torch is about to write to is copied first.
    """

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = Snapshot(on_host=True)
        #: Each tensor with the memory that it has now, since code may assign its `.data`.
        self._tensors = [(tensor, tensor.data) for tensor in tensors]
        self._memories = {memory_of(torch_private.local(x)) for _, x in self._tensors} - {None}
        #: The regions of those memories that have been copied, which need no second copy.
        self._copied: set[tuple[Any, ...]] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch would not compile a part of the model that the user has compiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        writes = torch_private.arguments_of(operator)
        given = dict(zip(writes, arguments, strict=False)) | (options or {})
        written = trees.leaves([value for name, value in given.items() if writes.get(name)])
        for tensor in written:
            if memory_of(tensor) in self._memories:
                self._copy(tensor.detach())
        return operator(*arguments, **(options or {}))

    def _copy(self, view: Tensor) -> None:
        # An expanded axis repeats one element, and torch would refuse to copy back into that.
        strides = view.stride()
        shape = [n if stride else min(n, 1) for n, stride in zip(view.shape, strides, strict=True)]
        region = (view.data_ptr(), view.dtype, *shape, *strides)
        if region not in self._copied:
            self._copied.add(region)
            self._values.values([view.as_strided(shape, strides)])

    def restore_tensors(self) -> None:
        values, self._values = self._values, Snapshot(on_host=True)
        values.restore()
        # Restoring was itself noted as writes.
        self._values, self._copied = Snapshot(on_host=True), set()
        for tensor, data in self._tensors:
            if memory_of(tensor) not in (None, memory_of(data)):
                tensor.data = data


class Rollback(CopyOnWrite):
    """Covers the attributes of the `owners`, and the modules, containers and helpers among them.

    Run the trial within `with rollback:`, so that its writes to tensors are seen.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self._objects, self._at_the_end = Snapshot(), Snapshot()
        self._array_bytes, self._seen, self._reached = 0, set[int](), list[Tensor]()
        pending = [vars(owner) for owner in owners]
        for value in pending:
            if type(value) not in (int, float, str) and id(value) not in self._seen:
                self._seen.add(id(value))
                pending += self._remember(value)
        super().__init__(self._reached)

    def _undo(self) -> Snapshot:
        return self._objects if len(self._seen) <= _NEAREST else self._at_the_end

    def _remember(self, value: Any) -> Any:
        """Note how to put a value back, and return the values within it."""
        if isinstance(value, dict):
            self._undo().on_restore(refill, value, dict(value))
            return [x for key, x in value.items() if _is_searched(key)]
        if isinstance(value, list | deque | set):
            self._undo().on_restore(refill, value, list(value))
        elif isinstance(value, Tensor):
            self._reached += [] if nn.parameter.is_lazy(value) else [value]
        elif type(value) is np.ndarray:
            if value.flags.writeable and self._array_bytes + value.nbytes <= _ARRAY_BYTES:
                self._array_bytes += value.nbytes
                self._undo().on_restore(np.copyto, value, value.copy())
        elif type(value) in (torch.Generator, np.random.RandomState):
            self._at_the_end.on_restore(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self._at_the_end.on_restore(value.setstate, value.getstate())
        elif type(value) is np.random.Generator:
            self._at_the_end.attributes([(value.bit_generator, "state")])
        elif not isinstance(value, (tuple, *_LEFT_ALONE)):
            return self._remember_attributes(value)
        return value if isinstance(value, list | deque | tuple) else ()

    def _remember_attributes(self, value: Any) -> list[Any]:
        held, space = slots_of(value), getattr(value, "__dict__", {})
        has_handle = any(isinstance(x, HANDLES) for x in (*held.values(), *space.values()))
        if has_handle and not isinstance(value, nn.Module):
            return []
        self._undo().attributes((value, name) for name in held)
        return [space, *held.values()]

    def restore_for_next_call(self) -> None:
        """The user's own generators go on, so that their noise shows as noise."""
        self.restore_tensors()
        self._objects.restore()

    def restore(self) -> None:
        self.restore_for_next_call()
        self._at_the_end.restore()


def _is_searched(key: Any) -> bool:
    return type(key) is not str or not (key in _NOT_SEARCHED or key.startswith(INTERNAL))


def slots_of(value: Any) -> dict[str, Any]:
    names = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    return {
        name: getattr(value, name) for name in names if name[:2] != "__" and hasattr(value, name)
    }


def refill(container: Any, saved: Any) -> None:
    """An unchanged one is not touched, since another thread may be reading it."""
    now, before = (x.values() if isinstance(x, dict) else x for x in (container, saved))
    has_other_keys = isinstance(container, dict) and list(container) != list(saved)
    if has_other_keys or list(map(id, now)) != list(map(id, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def memory_of(tensor: Any) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None
