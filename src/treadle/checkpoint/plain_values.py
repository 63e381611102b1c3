"""Saving and restoring a program's plain values, such as counters, arrays and generators."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.system.snapshot import is_writable

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LISTS = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}
CONTAINERS = {*_LISTS.values(), *_DICTS.values()}
_MOST_DEPTH = 16
#: Pickle writes bytes slowly, so a larger NumPy array is stored as a tensor of its bytes.
_PICKLED_BYTES = 2**16


class NotPlainError(Exception):
    """It holds an object that could only be pickled."""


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
                return live  # It may be a buffer, or lie in `state.extra` too.
            is_optimised = live._base is None and live.is_leaf and live.requires_grad
            if (in_place or is_optimised) and is_writable(live):
                live.detach().copy_(tensor)
                return live
        return tensor.requires_grad_(requires_grad)
    if kind in ("ndarray", "number"):
        raw = content.numpy() if type(content) is Tensor else content
        array = np.frombuffer(raw, detail[0]).reshape(detail[1])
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
    own = live if type(live) is cls else cls(getattr(np.random, state["bit_generator"])())
    own.set_state(state) if kind == "legacy" else setattr(own.bit_generator, "state", state)
    return own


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
    own: Any = live if fits else deque(maxlen=detail) if cls is deque else cls()
    own.clear()
    own.extend(items) if cls in (list, deque) else own.update(items)
    return own


def _entry(mapping: dict[Any, Any], key: Any) -> Any:
    """A defaultdict makes a missing one, so that an inner defaultdict gets its factory too."""
    makes = key not in mapping and getattr(mapping, "default_factory", None)
    return makes() if makes else mapping.get(key)


def is_array(value: Any) -> bool:
    if type(value) is Tensor:
        odd = value.is_meta or value.is_nested or value.is_quantized
        return value.layout == torch.strided and not odd
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in "biufcUS"


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
