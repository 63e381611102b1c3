"""Small values of a program's own, such as counters and generators: copying and comparing them."""

import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.system import torch_private

#: A larger value is taken for data or for an activation.
MOST_BYTES = 256 * 1024
SCALARS = (type(None), bool, int, float, complex, str, bytes)
_LISTS = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}
_MOST_ITEMS = MOST_BYTES // 8


class NotPlainError(Exception):
    """It is too large, or holds an object that could only be pickled."""


def encode(value: Any) -> Any:
    """A copy that `torch.load(weights_only=True)` can read. All but scalars become tuples."""
    room = MOST_BYTES

    def visit(node: Any, depth: int) -> Any:
        nonlocal room
        kind = type(node)
        room -= len(node) if kind in (str, bytes) else 8
        room -= node.nbytes if _is_array(node) else 0
        if room < 0 or depth > 8:
            raise NotPlainError
        if kind in SCALARS:
            return node
        if kind is Tensor and _is_array(node):
            return (
                "tensor",
                node.detach().to("cpu", copy=True),
                (node.is_cpu, node.requires_grad and node.is_leaf),
            )
        if _is_array(node):
            return (
                kind.__name__ if kind is np.ndarray else "number",
                node.tobytes(),
                (node.dtype.str, node.shape),
            )
        if kind in _LISTS.values():
            return kind.__name__, [visit(x, depth + 1) for x in node], getattr(node, "maxlen", None)
        if kind in _DICTS.values():
            return kind.__name__, [visit(pair, depth + 1) for pair in node.items()], None
        if kind is torch.Generator:
            return "torch", node.get_state(), node.device.type == "cpu"
        if kind is random.Random:
            return "random", node.getstate(), None
        if kind is np.random.Generator:
            return "numpy", visit(node.bit_generator.state, depth + 1), None
        if kind is np.random.RandomState:
            return "legacy", visit(node.get_state(legacy=False), depth + 1), None
        raise NotPlainError

    return visit(value, 0)


def decode(saved: Any, live: Any, device: torch.device) -> Any:
    """Containers, arrays and generators are refilled where `live` fits, as others may hold them."""
    if type(saved) is not tuple:
        return saved
    kind, content, detail = saved
    if kind in _LISTS or kind in _DICTS:
        return _container(kind, content, detail, live, device)
    if kind == "tensor":
        on_cpu, requires_grad = detail
        tensor = content.to("cpu" if on_cpu else device, copy=True)
        if (
            type(live) is Tensor
            and _is_array(live)
            and _form(live) == _form(tensor)
            and torch.equal(live, tensor)
        ):
            return live  # It may be a buffer, or lie in `state.extra` too.
        # A view may be of the data, or of a weight.
        owns_memory = type(live) is Tensor and live._base is None and not live.is_inference()
        if owns_memory and live.is_leaf and _form(live) == _form(tensor) and live.requires_grad:
            live.detach().copy_(tensor)  # An optimiser may hold it.
            return live
        return tensor.requires_grad_(requires_grad)
    if kind in ("ndarray", "number"):
        array = np.frombuffer(content, detail[0]).reshape(detail[1]).copy()
        return array if kind == "ndarray" else array[()]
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
            key: decode(pair[1][1], live.get(key) if fits else None, device)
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


def signature(value: Any, depth: int = 0) -> object:
    """Changes when the value does. For an object, only when another takes its place."""
    kind = type(value)
    if kind in SCALARS:
        return kind, value if value == value else None  # NaN equals nothing.
    if _is_array(value) and value.nbytes <= MOST_BYTES:
        if kind is Tensor:
            flat = value.detach().resolve_conj().cpu().contiguous().reshape(-1)
            value = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, Tensor):
        return torch_private.version(value) or id(value)
    if kind in (*_LISTS.values(), *_DICTS.values()):
        if len(value) > _MOST_ITEMS or depth > 8:
            return id(value), len(value)
        items = value.items() if isinstance(value, dict) else value
        return tuple([signature(item, depth + 1) for item in items])
    if kind in (torch.Generator, random.Random, np.random.Generator, np.random.RandomState):
        return signature(encode(value)[1], depth + 1)
    return id(value)


def _is_array(value: Any) -> bool:
    if type(value) is Tensor:
        odd = value.is_meta or value.is_nested or value.is_quantized
        return value.layout == torch.strided and not odd
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in "biufcUS"


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
