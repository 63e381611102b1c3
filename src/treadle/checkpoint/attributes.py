"""Finds the modules and the stateful objects among a trainer's attributes and callbacks."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import nn

from treadle.checkpoint.files import ATTRIBUTE
from treadle.errors import listing

log = logging.getLogger(__name__)
_NOT_SEARCHED = ("train_loader", "valid_loader", "callbacks", "state")
#: A longer container is taken for data, and the containers inside it are not searched.
_MOST_NESTED = 1000


def _members(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The modules and stateful objects among the attributes and in their containers."""
    for name, value in attributes.items():
        if name not in _NOT_SEARCHED:
            yield from _search(name, value, ())


def _search(path: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Parameter):
        # In a module, a lone parameter is moved, shared and saved like any other.
        yield path, nn.ParameterList([value])
    elif _is_stateful(value):
        yield path, value
    elif id(value) not in parents:
        items = _items(value)
        for key, item in items.items():
            if len(items) <= _MOST_NESTED or isinstance(item, nn.Parameter) or _is_stateful(item):
                yield from _search(f"{path}.{key}", item, (*parents, id(value)))


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict | MappingProxyType):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    # Other kinds may load their items on demand, so only what they hold in memory is searched.
    return getattr(value, "__dict__", {}) if isinstance(value, Mapping | Sequence) else {}


def _is_stateful(value: Any) -> bool:
    # A container whose keys are also attributes answers to any name, or raises.
    owner = type(value) if isinstance(value, Mapping) else value
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(value, type)


def find_modules(attributes: Mapping[str, Any], callbacks: Iterable[Any]) -> dict[str, nn.Module]:
    found = [*_members(attributes), *_named_callbacks(callbacks)]
    return {name: value for name, value in found if isinstance(value, nn.Module)}


def _named_callbacks(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """By class, so that adding or removing one does not hand its state to another."""
    counts: dict[str, int] = {}
    for callback in callbacks:
        kind = type(callback).__name__
        counts[kind] = counts.get(kind, -1) + 1
        yield f"callbacks.{kind}.{counts[kind]}", callback


def find_stateful(
    attributes: Mapping[str, Any], callbacks: Iterable[Any], saved_elsewhere: Iterable[Any]
) -> dict[str, Any]:
    seen = set(map(id, saved_elsewhere))
    found = {}
    for name, value in [*_members(attributes), *_named_callbacks(callbacks)]:
        if _is_stateful(value) and name[0] != "_" and id(value) not in seen:
            seen.add(id(value))
            found[name] = value
    return found


def report_mismatch(present: Iterable[str], were_saved: Iterable[str]) -> None:
    """Both are keys of a checkpoint."""
    present, were_saved = (
        {key.removeprefix(ATTRIBUTE) for key in x} for x in (present, were_saved)
    )
    if new := set(present) - set(were_saved):
        log.warning("The checkpoint has no state for %s, which starts anew.", listing(sorted(new)))
    if gone := set(were_saved) - set(present):
        log.warning("The checkpoint's state for %s is no longer used.", listing(sorted(gone)))
