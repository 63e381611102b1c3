"""Takes back what a trial of the user's step has written to the user's objects."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import local

#: A longer container is taken for data, and its items are not searched.
_MOST_ITEMS = 1000
#: Attributes whose names begin like this are Treadle's or torch's.
_NOT_SEARCHED = ("_treadle", "__", "scheduled")


class Rollback:
    """Covers the attributes of the `owners`, and the modules, containers and helpers among them.

    A tensor is copied only if `before_write` is told of it, so a large model costs no memory.
    """

    def __init__(self, owners: Iterable[Any], at_last: Callable[[], None] = lambda: None) -> None:
        self._objects, self._tensors = Snapshot().on_restore(at_last), Snapshot(on_host=True)
        self._memories: set[int] = set()
        pending, seen = [(vars(owner), False) for owner in owners], set[int]()
        for value, is_in_helper in pending:
            if id(value) in seen:
                continue
            seen.add(id(value))
            is_helper = type(getattr(value, "__dict__", None)) is dict and not is_in_helper
            if isinstance(value, Tensor):
                self._memories.add(_memory(local(value)))
            elif (items := self._remember(value)) is not None:
                pending += [(item, is_in_helper) for item in items if len(items) <= _MOST_ITEMS]
            elif is_helper or isinstance(value, nn.Module):
                pending.append((vars(value), not isinstance(value, nn.Module)))

    def _remember(self, value: Any) -> Any:
        """Returns the items to search, if it is a container."""
        if isinstance(value, dict):
            self._objects.on_restore(_refill, value, dict(value))
            return [item for key, item in value.items() if not str(key).startswith(_NOT_SEARCHED)]
        if isinstance(value, list | deque | set):
            self._objects.on_restore(_refill, value, list(value))
        elif type(value) is np.ndarray and value.flags.writeable:
            self._objects.on_restore(np.copyto, value, value.copy())
        elif type(value) in (torch.Generator, np.random.RandomState):
            self._objects.on_restore(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self._objects.on_restore(value.setstate, value.getstate())
        elif type(value) is np.random.Generator:
            self._objects.attributes([(value.bit_generator, "state")])
        return value if isinstance(value, list | deque | tuple) else None

    def before_write(self, values: Iterable[Any]) -> None:
        plain = (value for value in values if type(value) in (Tensor, nn.Parameter))
        self._tensors.values(tensor for tensor in plain if _memory(tensor) in self._memories)

    def restore_tensors(self) -> None:
        tensors, self._tensors = self._tensors, Snapshot(on_host=True)
        tensors.restore()
        self._tensors = Snapshot(on_host=True)  # It may have been told of those writes too.

    def restore(self) -> None:
        self.restore_tensors()
        self._objects.restore()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def _refill(container: Any, saved: Any) -> None:
    """An unchanged one is not touched, since another thread may be reading it."""
    now, before = (x.values() if isinstance(x, dict) else x for x in (container, saved))
    if list(map(id, now)) != list(map(id, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)
