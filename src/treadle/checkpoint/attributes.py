"""Finds the modules and the stateful objects among a trainer's attributes and callbacks."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor, nn

#: These attributes are data, or are Treadle's own and hold no state of the user's.
_NOT_SEARCHED = {"train_loader", "valid_loader", "callbacks", "state", "scheduled", "config"}
_NOT_SEARCHED |= {"device", "world", "_treadle", "_treadle_session"}
_DATA = {type(None), bool, int, float, str, bytes, Tensor, np.ndarray}
#: A longer container is taken for data, and the containers inside it are not searched.
_MOST_NESTED = 1000
#: A longer private container is taken for a cache, unless its first entry is or holds a member.
_MOST_PRIVATE = 100


def _members(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The modules and stateful objects among the attributes and in their containers."""
    for name, value in attributes.items():
        if name not in _NOT_SEARCHED and type(value) not in _DATA:
            yield from _search(name, value, ())


def _search(path: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Parameter):
        # In a module, a lone parameter is moved, shared and saved like any other.
        yield path, nn.ParameterList([value])
    elif is_stateful(value):
        yield path, value
    elif id(value) not in parents:
        for key, item in _entries_to_search(path, value, parents := (*parents, id(value))):
            yield from _search(f"{path}.{key}", item, parents)


def _entries_to_search(
    path: str, value: Any, parents: tuple[int, ...]
) -> Iterable[tuple[Any, Any]]:
    keys: Iterable[Any]
    items: Collection[Any]
    if isinstance(value, dict | MappingProxyType):
        keys, items = value.keys(), value.values()
    elif isinstance(value, list | tuple | deque):
        keys, items = range(len(value)), value
    elif isinstance(value, Mapping | Sequence) and hasattr(value, "__dict__"):
        # Such a container may load its items on demand, so only what it holds in memory is
        # searched.
        keys, items = vars(value).keys(), vars(value).values()
    else:
        return ()
    may_be_cache = path[0] == "_" and len(items) > _MOST_PRIVATE
    if may_be_cache and not any(_search(path, next(iter(items)), parents)):
        return ()
    kinds = set(map(type, items)) - _DATA
    if len(items) > _MOST_NESTED:
        kinds = {kind for kind in kinds if kind is nn.Parameter or hasattr(kind, "state_dict")}
    return [x for x in zip(keys, items, strict=True) if type(x[1]) in kinds] if kinds else ()


def is_stateful(value: Any) -> bool:
    # A container whose keys are also attributes answers to any name, or raises.
    owner = type(value) if isinstance(value, Mapping) else value
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(value, type)


def find_modules(attributes: Mapping[str, Any], callbacks: Iterable[Any]) -> dict[str, nn.Module]:
    members = [*_members(attributes), *named_callbacks(callbacks)]
    return {name: value for name, value in members if isinstance(value, nn.Module)}


def find_unsaved_objects(attributes: Mapping[str, Any], callbacks: Iterable[Any]) -> dict[str, Any]:
    """The stateful objects in private attributes and within callbacks, other than modules."""
    private = _members({name: x for name, x in attributes.items() if name[0] == "_"})
    members = [*private, *within_callbacks(callbacks)]
    return {name: value for name, value in members if not isinstance(value, nn.Module)}


def within_callbacks(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return _members({name: getattr(x, "__dict__", None) for name, x in named_callbacks(callbacks)})


def named_callbacks(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Name each callback by its class, so that adding or removing one does not hand its state to
    another.
    """
    counts: dict[str, int] = {}
    for callback in callbacks:
        kind = type(callback).__name__
        counts[kind] = counts.get(kind, -1) + 1
        yield f"callbacks.{kind}.{counts[kind]}", callback


def find_stateful(
    attributes: Mapping[str, Any],
    callbacks: Iterable[Any],
    saved_elsewhere: Iterable[Any],
    optimised: Iterable[Tensor],
) -> dict[str, Any]:
    """A private attribute counts only if it has an `optimised` parameter, or copies the model."""
    trained = set(map(id, optimised))
    seen = set(map(id, saved_elsewhere))
    stateful = {}
    for name, value in [*_members(attributes), *named_callbacks(callbacks)]:
        params = value.parameters() if isinstance(value, nn.Module) else ()
        wanted = name[0] != "_" or any(id(p) in trained for p in params)
        wanted |= isinstance(value, nn.Module) and hasattr(value, "_treadle_saved")
        if is_stateful(value) and wanted and id(value) not in seen:
            seen.add(id(value))
            stateful[name] = value
    return stateful
