"""Telling cheaply that a plain value has changed, and putting its contents back."""

import enum
import functools
import inspect
import io
import math
import pickle
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint.plain_values import (
    CONTAINERS,
    GENERATORS,
    SCALARS,
    decode,
    encode,
    is_array,
)
from treadle.system import torch_private
from treadle.system.rollback import refill
from treadle.system.snapshot import Snapshot, is_writable

#: An outline looks into so many values, and at the identities of so many entries of a container.
_OUTLINED_VALUES, _OUTLINED_ENTRIES = 256, 2**15
#: A private container of so many entries may be a cache whose entries are replaced.
_PRIVATE_ENTRIES = 16
#: So many of a tensor's numbers are compared, since torch does not count a write through `.data`.
_COMPARED_NUMBERS = 2**16
#: Of a larger array than that, an outline has only so many.
_OUTLINED_NUMBERS = 2**10
#: Of a value that is not known to change, `hold` copies at most so many bytes.
_HELD_BYTES = 2**20
_HELD_VALUES = 4096


def outline(value: Any) -> list[Any]:
    """Changes when the value does, and takes little time at any size.

    It can miss a write deep within a large container or array, which `checksum` finds.
    """
    found: list[Any] = []
    pending = [value]
    for node in pending:
        kind = type(node)
        if kind in SCALARS:
            found.append((kind, node if node == node else None))  # NaN equals nothing.
        elif kind not in CONTAINERS:
            found.append(_summary(node, _OUTLINED_NUMBERS))
        elif len(pending) + len(node) <= _OUTLINED_VALUES:
            found.append(len(node))
            pending += [*node, *node.values()] if isinstance(node, dict) else node
        else:
            entries = node.values() if isinstance(node, dict) else node
            is_short = len(node) <= _OUTLINED_ENTRIES
            found.append((len(node), hash(tuple(map(id, entries))) if is_short else id(node)))
            found.append(id(node[-1]) if kind is deque and node else None)
    return found


def private_outline(value: Any, depth: int = 2) -> list[Any]:
    """Changes when an object takes another's place, or a container grows. No number is read."""
    if type(value) in SCALARS:
        return [value is None]
    if type(value) not in CONTAINERS:
        return [id(value), value.shape if type(value) is Tensor and not value.is_nested else None]
    is_short = depth and len(value) <= _PRIVATE_ENTRIES
    entries = (value.values() if isinstance(value, dict) else value) if is_short else ()
    return [id(value), len(value), *(private_outline(entry, depth - 1) for entry in entries)]


def _summary(value: Any, most_numbers: int) -> Any:
    if type(value) in SCALARS:
        return value
    if type(value) in GENERATORS:
        return checksum(encode(value)[1])
    if not is_array(value):
        # The attributes of a helper object are followed by themselves, as are parameters.
        is_choice = isinstance(value, enum.Enum | functools.partial) or inspect.isroutine(value)
        return id(value) if is_choice else type(value)
    count = math.prod(value.shape)
    # An odd step does not stay in the same few columns.
    step = (count // most_numbers + 1) | 1 if count > _COMPARED_NUMBERS else 1
    if type(value) is not Tensor:
        return value.shape, zlib.crc32(np.asarray(value).flat[::step].tobytes())
    if step > 1 and not value.is_contiguous():
        return value.shape, writes(value)
    some = value.detach().reshape(-1)[::step].resolve_conj().cpu()
    numbers = some.new_empty(len(some)).copy_(some).view(torch.uint8).numpy()
    return value.shape, zlib.crc32(numbers.data), step > 1 and writes(value)


def writes(tensor: Tensor) -> int:
    """How many writes to it torch has counted."""
    return (torch_private.version(tensor) or (0, 0))[1]


class _Checksum(pickle.Pickler):
    """Pickle walks Python's own containers many times faster than Python code could."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Which objects are shared makes no difference.

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if type(value) in CONTAINERS:
            return list, (list(value.items() if isinstance(value, dict) else value),)
        if is_array(value) and not isinstance(value, Tensor):
            return list, ([zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)],)
        return list, ([repr(_summary(value, _COMPARED_NUMBERS))],)


def checksum(value: Any) -> int | None:
    """Of all that a value holds, but for some numbers of a large tensor.

    A container that holds itself has none.
    """
    try:
        _Checksum(file := io.BytesIO()).dump(value)
    except (ValueError, RecursionError):
        return None
    return zlib.crc32(file.getbuffer())


def hold(value: Any, undo: Snapshot, at_any_size: bool) -> None:
    """Have `undo` put back the contents of a value, in the objects that hold them now."""
    room, pending = math.inf if at_any_size else _HELD_BYTES, [value]
    for node in pending:
        kind = type(node)
        if kind in CONTAINERS and (room := room - 8 * len(node)) >= 0:
            if kind is not tuple:
                undo.on_restore(refill, node, dict(node) if isinstance(node, dict) else list(node))
            if len(pending) + len(node) <= _HELD_VALUES:
                pending += node.values() if isinstance(node, dict) else node
        elif kind in GENERATORS:
            undo.on_restore(decode, encode(node), node, torch.device("cpu"))
        elif kind in (Tensor, np.ndarray) and is_array(node) and (room := room - node.nbytes) >= 0:
            if kind is Tensor and is_writable(node):
                undo.on_restore(_put_back, node, node.detach().to("cpu", copy=True))
            elif kind is np.ndarray and node.flags.writeable:
                undo.on_restore(np.copyto, node, node.copy())


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    """One that has not changed is not written to, since its memory may be a file's."""
    if tensor.shape != saved.shape:
        tensor.data = saved.to(tensor.device, copy=True)
    elif not torch.equal(tensor.detach().cpu(), saved):
        tensor.data.copy_(saved)
