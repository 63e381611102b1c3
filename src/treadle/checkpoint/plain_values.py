"""Saves, compares and restores plain values, such as counters, arrays and generators."""

import enum
import functools
import inspect
import io
import math
import pickle
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.system import torch_private
from treadle.system.rollback import refill
from treadle.system.snapshot import Snapshot, is_writable
from treadle.system.tensors import bytes_of, is_dense

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LISTS = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}
CONTAINERS = {*_LISTS.values(), *_DICTS.values()}
_MOST_DEPTH = 16
_NUMPY = "__numpy__"
#: Pickle writes bytes slowly, so a larger NumPy array is stored as a tensor of its bytes.
_PICKLED_BYTES = 2**16
#: An outline looks into so many values, and at the identities of so many entries of a container.
_OUTLINED_VALUES, _OUTLINED_ENTRIES = 256, 2**15
#: A private container of so many entries may be a cache whose entries are replaced.
_PRIVATE_ENTRIES = 16
#: Torch does not count a write through `.data`, so this many of a tensor's numbers are compared.
_COMPARED_NUMBERS = 2**16
#: An outline has only this many numbers of any larger array.
_OUTLINED_NUMBERS = 2**10
#: `hold` copies at most this many bytes of a value that is not known to change.
_HELD_BYTES = 2**20
_HELD_VALUES = 4096


class NotPlainError(Exception):
    """A value holds an object that could only be saved by pickling."""


def is_plain_kind(value: Any) -> bool:
    """Whether it could be saved, going by its type and not by what it holds."""
    kind = type(value)
    return kind in SCALARS or kind in CONTAINERS or kind in GENERATORS or is_array(value)


def encode(value: Any, depth: int = 0) -> Any:
    """A copy that `torch.load(weights_only=True)` can read. All but scalars become tuples."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if depth > _MOST_DEPTH or not is_plain_kind(value):
        raise NotPlainError
    if kind is Tensor:
        flags = value.is_cpu, value.requires_grad and value.is_leaf
        return "tensor", value.detach().to("cpu", copy=True), flags
    if is_array(value):
        content = value.tobytes()
        if len(content) > _PICKLED_BYTES:
            content = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return (
            "ndarray" if kind is np.ndarray else "number",
            content,
            (value.dtype.str, value.shape),
        )
    if kind is torch.Generator:
        return "torch", value.get_state(), value.device.type == "cpu"
    if kind is random.Random:
        return "random", value.getstate(), None
    if kind is np.random.Generator:
        return "numpy", encode(value.bit_generator.state), None
    if kind is np.random.RandomState:
        return "legacy", encode(value.get_state(legacy=False)), None
    entries = [encode(x, depth + 1) for x in (value.items() if isinstance(value, dict) else value)]
    return kind.__name__, entries, getattr(value, "maxlen", None)


def stand_in_for(array: np.ndarray[Any, Any] | np.generic) -> tuple[Any, ...]:
    """What a checkpoint has in place of a NumPy value. That of a number can be a dict's key."""
    return _NUMPY, *encode(array)


def with_numpy_values(node: Any) -> Any:
    """Replace each stand-in within what was read from a checkpoint. Dicts are changed in place."""
    kind: Any = type(node)
    if kind is tuple and len(node) == 4 and type(node[0]) is str and node[0] == _NUMPY:
        return decode(node[1:], None, torch.device("cpu"))
    if isinstance(node, dict):
        keys, values = with_numpy_values(list(node)), with_numpy_values(list(node.values()))
        node.clear()
        node.update(dict(zip(keys, values, strict=True)))
    elif kind in CONTAINERS:
        return kind([with_numpy_values(x) if type(x) in CONTAINERS else x for x in node])
    return node


def size_of(encoded: Any) -> int:
    """About how many bytes it takes in a checkpoint."""
    content = encoded[1] if type(encoded) is tuple else encoded
    if type(content) is list:
        return sum(map(size_of, content))
    return len(content) if type(content) in (str, bytes) else getattr(content, "nbytes", 8)


def decode(saved: Any, live: Any, device: torch.device, in_place: bool = False) -> Any:
    """Containers and generators are refilled where `live` fits, as others may hold them.

    An array is refilled only `in_place`, since it may be a view of the data or of a weight.
    """
    if type(saved) is not tuple:
        return saved
    kind, content, detail = saved
    if kind in _LISTS or kind in _DICTS:
        return _container(kind, content, detail, live, device)
    if kind == "tensor":
        on_cpu, requires_grad = detail
        tensor = content.to("cpu" if on_cpu else device, copy=True)
        if type(live) is Tensor and is_array(live) and _form(live) == _form(tensor):
            if torch.equal(live, tensor):
                return live  # The live tensor may also be a buffer, or lie in `state.extra`.
            is_optimised = live._base is None and live.is_leaf and live.requires_grad
            if (in_place or is_optimised) and is_writable(live):
                live.detach().copy_(tensor)
                return live
        return tensor.requires_grad_(requires_grad)
    if kind in ("ndarray", "number"):
        raw = content.numpy() if type(content) is Tensor else content
        array: Any = np.ndarray(detail[1], detail[0], raw)
        fits = type(live) is np.ndarray and (live.shape, live.dtype) == (array.shape, array.dtype)
        if in_place and fits and live.flags.writeable:
            np.copyto(live, array)
            return live
        return array.copy() if kind == "ndarray" else array.copy()[()]
    if kind == "torch":
        usual = torch.Generator("cpu" if detail else device)
        return (live if type(live) is torch.Generator else usual).set_state(content)
    if kind == "random":
        (generator := live if type(live) is random.Random else random.Random()).setstate(content)
        return generator
    state = decode(content, None, device)
    cls: Any = np.random.Generator if kind == "numpy" else np.random.RandomState
    numpy_generator = (
        live if type(live) is cls else cls(getattr(np.random, state["bit_generator"])())
    )
    numpy_generator.set_state(state) if kind == "legacy" else setattr(
        numpy_generator.bit_generator, "state", state
    )
    return numpy_generator


def _container(kind: str, content: list[Any], detail: Any, live: Any, device: torch.device) -> Any:
    cls: Any = (_LISTS | _DICTS)[kind]
    fits = type(live) is cls
    if kind in _DICTS:
        keys = [decode(pair[1][0], None, device) for pair in content]
        items: Any = {
            key: decode(pair[1][1], _entry(live, key) if fits else None, device)
            for key, pair in zip(keys, content, strict=True)
        }
    else:
        held = list(live) if fits and cls is not set else []
        items = [
            decode(x, held[n] if n < len(held) else None, device) for n, x in enumerate(content)
        ]
    if cls is tuple:
        return tuple(items)
    container: Any = live if fits else deque(maxlen=detail) if cls is deque else cls()
    container.clear()
    container.extend(items) if cls in (list, deque) else container.update(items)
    return container


def _entry(mapping: dict[Any, Any], key: Any) -> Any:
    """A defaultdict makes a missing one, so that an inner defaultdict gets its factory too."""
    makes = key not in mapping and getattr(mapping, "default_factory", None)
    return makes() if makes else mapping.get(key)


def has_grown(value: Any, earlier: Any) -> bool:
    """Whether it is an earlier value with more entries, or holds a container that is."""
    if type(value) is not type(earlier):
        return False
    if isinstance(value, dict):
        common = value.keys() & earlier.keys()
        return value.keys() > earlier.keys() or any(has_grown(value[k], earlier[k]) for k in common)
    if type(value) in CONTAINERS and len(value) > len(earlier):
        return Counter(map(checksum, value)) >= Counter(map(checksum, earlier))
    if type(value) in CONTAINERS:
        return any(map(has_grown, value, earlier))
    if is_array(value) and value.ndim and earlier.ndim and len(value) > len(earlier):
        return checksum(value[: len(earlier)]) == checksum(earlier)
    return False


def is_array(value: Any) -> bool:
    if type(value) is Tensor:
        return is_dense(value)
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in "biufcUS"


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def outline(value: Any) -> list[Any]:
    """Changes when the value does, and takes little time at any size.

    It can miss a write deep within a large container or array, which `checksum` finds.
    """
    summaries: list[Any] = []
    pending = [value]
    for node in pending:
        kind = type(node)
        if kind in SCALARS:
            summaries.append((kind, node if node == node else None))  # NaN equals nothing.
        elif kind not in CONTAINERS:
            summaries.append(_summary(node, _OUTLINED_NUMBERS))
        elif len(pending) + len(node) <= _OUTLINED_VALUES:
            summaries.append(len(node))
            pending += [*node, *node.values()] if isinstance(node, dict) else node
        else:
            entries = node.values() if isinstance(node, dict) else node
            is_short = len(node) <= _OUTLINED_ENTRIES
            summaries.append((len(node), hash(tuple(map(id, entries))) if is_short else id(node)))
            summaries.append(id(node[-1]) if kind is deque and node else None)
    return summaries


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
    # Torch refuses `resize_` on a tensor whose own memory NumPy has seen.
    numbers = bytes_of(value.detach().clone() if step == 1 else value, step)
    return value.shape, zlib.crc32(numbers.data), step > 1 and writes(value)


def writes(tensor: Tensor) -> int:
    """How many writes to it torch has counted."""
    return (torch_private.version(tensor) or (0, 0))[1]


class _Checksum(pickle.Pickler):
    """Pickle walks Python's own containers many times faster than Python code could."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # This turns off pickle's memo, since sharing makes no difference here.

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if type(value) in CONTAINERS:
            return list, (list(value.items() if isinstance(value, dict) else value),)
        if is_array(value) and not isinstance(value, Tensor):
            return list, ([zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)],)
        return list, ([repr(_summary(value, _COMPARED_NUMBERS))],)


def checksum(value: Any) -> int | None:
    """A checksum of all that a value holds. Of a large tensor, only some numbers count.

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
    """Restore a tensor's values.

    An unchanged tensor is left alone, since its memory may be a file's.
    """
    if tensor.shape != saved.shape:
        tensor.data = saved.to(tensor.device, copy=True)
    elif not torch.equal(tensor.detach().cpu(), saved):
        tensor.data.copy_(saved)
