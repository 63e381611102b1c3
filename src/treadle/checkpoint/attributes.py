"""The state that users attach to a trainer: its attributes and callbacks."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from treadle.checkpoint.weights import load_into, module_state
from treadle.compute.modules import Modules
from treadle.errors import listing

log = logging.getLogger(__name__)


def _members(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Attributes, and what is directly inside those that are lists or dicts."""
    for name, value in attributes.items():
        if name in ("train_loader", "valid_loader", "callbacks"):
            continue
        members = [(name, value)]
        if type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            members = [(f"{name}.{key}", item) for key, item in items]
        for path, item in members:
            # In a module, a lone parameter is moved, shared and saved like any other.
            yield path, nn.ParameterList([item]) if isinstance(item, nn.Parameter) else item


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
        stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if stateful and name[0] != "_" and id(value) not in seen and not isinstance(value, type):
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


@contextlib.contextmanager
def kept(stateful: Mapping[str, Any], modules: Modules) -> Iterator[None]:
    """Put back these objects' state afterwards, and the modules' tensors and flags."""
    known = set(map(id, modules.submodules.values()))
    states = {n: copy.deepcopy(state_of(v)) for n, v in stateful.items() if id(v) not in known}
    with modules.kept():
        try:
            yield
        finally:
            restore(stateful, states, "memory")
