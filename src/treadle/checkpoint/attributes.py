"""The state that users attach to a trainer: its attributes, callbacks and `state.extra`."""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.state_dicts import load_into, module_state
from treadle.data.batches import leaves, map_tensors
from treadle.errors import listing
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)
_NOT_SEARCHED = ("train_loader", "valid_loader", "callbacks")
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


def state_of(value: Any) -> Any:
    return module_state(value) if isinstance(value, nn.Module) else value.state_dict()


def restore(stateful: Mapping[str, Any], saved: dict[str, Any], origin: str) -> None:
    for name, value in stateful.items():
        if name in saved and isinstance(value, nn.Module):
            load_into(value, saved[name], f"'{name}' in {origin}")
        elif name in saved:
            value.load_state_dict(copy.deepcopy(saved[name]))  # It may keep what it is given.


def report_mismatch(present: Iterable[str], were_saved: Iterable[str]) -> None:
    if new := set(present) - set(were_saved):
        log.warning("The checkpoint has no state for %s, which starts anew.", listing(sorted(new)))
    if gone := set(were_saved) - set(present):
        log.warning("The checkpoint's state for %s is no longer used.", listing(sorted(gone)))


def snapshot(stateful: Mapping[str, Any]) -> Snapshot:
    """Of the objects other than modules, which `Modules.snapshot` covers."""
    taken = Snapshot()
    for value in stateful.values():
        if not isinstance(value, nn.Module):
            taken.state(value)
    return taken


def extra_on_device(extra: dict[str, Any]) -> list[int]:
    """The places, among its tensors, of those that are not on the CPU."""
    tensors = (leaf for leaf in leaves(extra) if isinstance(leaf, Tensor))
    return [place for place, tensor in enumerate(tensors) if not tensor.is_cpu]


def placed_extra(extra: dict[str, Any], places: Collection[int], device: torch.device) -> Any:
    """A loaded `extra`, with each tensor where it was when saved."""
    numbers = itertools.count()
    return map_tensors(lambda t: t.to(device) if next(numbers) in places else t, extra)


def refill_extra(live: dict[str, Any], saved: dict[str, Any]) -> None:
    """Make `live` equal to `saved`, in its own containers and tensors, which users may hold."""
    _refilled(live, saved, set())


def _refilled(own: Any, saved: Any, used: set[int]) -> Any:
    if type(own) is not type(saved) or id(own) in used:
        return saved
    used.add(id(own))
    if isinstance(own, dict):
        entries = {key: _refilled(own.get(key), value, used) for key, value in saved.items()}
        own.clear()
        own.update(entries)
    elif isinstance(own, list):
        pairs = zip(itertools.chain(own, itertools.repeat(None)), saved, strict=False)
        own[:] = [_refilled(item, value, used) for item, value in pairs]
    elif isinstance(own, set):
        own.clear()
        own.update(saved)
    elif isinstance(own, Tensor) and _form(own) == _form(saved) and own.is_contiguous():
        own.detach().copy_(saved)
    else:
        return saved
    return own


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout
