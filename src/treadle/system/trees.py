"""Nested lists, tuples, mappings and dataclasses: walking them, with their types intact."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

#: Asking for their children would take most of the time of a walk.
_USUAL_LEAVES = {Tensor, int, float, bool, str, type(None)}


def children_of(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, Tensor | PackedSequence):
        return None
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
    return None


def rebuild(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        values = children.values()
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(children)  # type: ignore[call-arg]
    rebuilt = shallow_copy(node)
    for key, value in children.items():
        if isinstance(node, Mapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # Frozen dataclasses too.
    return rebuilt


def shallow_copy(node: Any) -> Any:
    """A copy that can be changed, also where the object keeps its fields in an inner dict."""
    duplicate = copy.copy(node)
    inner = getattr(duplicate, "__dict__", {})
    for name, value in inner.items():
        if type(value) is dict and value is vars(node).get(name):
            inner[name] = dict(value)
    return duplicate


def map_leaves(
    function: Callable[[Any], Any], node: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A new tree with `function` applied to each leaf. The old one is not changed."""
    kind = type(node)
    if kind is Tensor or (is_leaf and is_leaf(node)):
        return function(node)
    if kind is list or kind is tuple:
        return kind([map_leaves(function, child, is_leaf) for child in node])
    if kind is dict:
        return {key: map_leaves(function, child, is_leaf) for key, child in node.items()}
    if (children := children_of(node)) is None:
        return function(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, Mapping):
        added = getattr(node, "__dict__", {}).items()  # `__post_init__` may have added attributes.
        children |= {k: v for k, v in added if isinstance(v, Tensor | list | tuple | dict)}
    return rebuild(node, {k: map_leaves(function, v, is_leaf) for k, v in children.items()})


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, node)


def leaves(node: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    if is_leaf and is_leaf(node):
        yield node
    elif (kind := type(node)) is list or kind is tuple or kind is dict:
        for child in list(node.values()) if kind is dict else node:
            yield from (child,) if type(child) in _USUAL_LEAVES else leaves(child, is_leaf)
    elif (children := children_of(node)) is None:
        yield node
    else:
        for child in children.values():
            yield from leaves(child, is_leaf)


def refill(live: dict[str, Any], saved: dict[str, Any]) -> None:
    """Make `live` equal to `saved`, in its own containers and tensors where it can."""
    _refilled(live, saved, set())


def _refilled(live: Any, saved: Any, used: set[int]) -> Any:
    if type(live) is not type(saved) or id(live) in used:
        return saved
    used.add(id(live))
    if isinstance(live, dict):
        entries = {key: _refilled(live.get(key), value, used) for key, value in saved.items()}
        live.clear()
        live.update(entries)
    elif isinstance(live, list):
        pairs = zip(itertools.chain(live, itertools.repeat(None)), saved, strict=False)
        live[:] = [_refilled(item, value, used) for item, value in pairs]
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, Tensor) and _form(live) == _form(saved) and live.is_contiguous():
        live.detach().copy_(saved)
    elif isinstance(live, np.ndarray) and _form(live) == _form(saved) and live.flags.writeable:
        np.copyto(live, saved)
    else:
        return saved
    return live


def _form(array: Any) -> tuple[Any, ...]:
    place = (array.device, array.layout) if isinstance(array, Tensor) else ()
    return array.shape, array.dtype, *place
