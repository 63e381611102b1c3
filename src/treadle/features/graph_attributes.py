"""Which of the trainer's attributes a CUDA graph depends on, and whether they have changed."""

import contextlib
import dataclasses
import functools
import gc
import logging
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.features.graph_recording import (
    CannotRecordError,
    Recording,
    Shown,
    Withheld,
    cause_of,
)
from treadle.model.signatures import Signatures
from treadle.system import torch_private
from treadle.system.rollback import HANDLES, INTERNAL, Rollback, slots_of
from treadle.system.snapshot import Snapshot
from treadle.system.tensors import bytes_of, is_dense

#: A replay would not repeat what they do.
_ACTIONS = ("stop", "save", "log_images", "log_histogram", "log_text")
_SKIPPED = {"train_loader", "valid_loader", "world"}
_GLOBAL_HOOKS = "a hook for all modules"
#: A step may reach these without asking the trainer, so no stand-in could tell of their use.
_ALWAYS_USED = ("self.model", "self.train_step", "self.backward", _GLOBAL_HOOKS)
_STATE = "self.state."
#: No step tells one of these from another by `is`.
_DATA = (int, float, str, list, tuple, dict, Tensor, np.ndarray)
#: One of the trainer's attributes, and the path to something within it.
Place = tuple[str, str]
_SCALARS = {int, float, str, bool, type(None)}
_NOT_ENTERED: Any = (type, types.ModuleType, logging.Logger, contextlib.ContextDecorator)
_NOT_ENTERED += (DataLoader, Dataset, Signatures, Withheld)
_PICKLED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS: Any = (dict, list, set, deque, tuple, nn.Module)
_MANY_ITEMS, _ABSENT = 4096, object()


class Surroundings:
    """Remembers all that the attributes from `look` lead to, apart from what the device holds."""

    def __init__(self, look: Callable[[], dict[str, Any]], ignored: Iterable[Any]) -> None:
        self._look, self._attributes = look, look()
        #: Each object comes with its entries as they were. Only containers give a view that is
        #: quick to compare.
        self._containers: list[tuple[Any, dict[Any, Any], Place]] = []
        self._others: list[tuple[Any, dict[Any, Any], Place]] = []
        self.tensors, self._places = list[Tensor](), list[Place]()
        #: The attributes that are slow to compare.
        self.large = set[str]()
        #: The attributes that lead to state which cannot be seen, each with the path to that.
        self.unseen: dict[str, str] = {}
        seen = {id(value): value for value in ignored}
        for name, root in self._attributes.items():
            for value, path in (pending := [(root, name)]):
                if type(value) not in _SCALARS and id(value) not in seen:
                    seen[id(value)], inner = value, self._enter(value, name, path)
                    pending += [(x, _member(path, key)) for key, x in inner.items()]
        views = [_values(container) for container, _, _ in self._containers]
        self._views, self._empty = [x for x in views if x], [x for x in views if not x]
        self._items, self._lengths = [*chain(*self._views)], [*map(len, self._views)]
        self._addresses = torch_private.addresses(self.tensors)

    def _enter(self, value: Any, name: str, path: str) -> dict[Any, Any]:
        """Remember a value, and return those within it.

        Only a key that is a string or a number becomes part of a value's path.
        """
        if isinstance(value, Tensor) and not value.is_cpu and value.layout is torch.strided:
            self.tensors.append(value)
            self._places.append((name, path))
        elif isinstance(value, _CONTAINERS):
            self._containers.append((value, inner := _entries(value), (name, path)))
            self.large |= {name} if len(inner) > _MANY_ITEMS else set()
            return inner
        elif isinstance(value, types.MethodType):
            return {None: value.__self__}
        elif isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, types.FunctionType):
            is_torchs = value.__globals__.get("__name__", "").startswith("torch.")
            return (
                {}
                if is_torchs
                else dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            )
        elif not (isinstance(value, _NOT_ENTERED) or type(value).__module__.startswith("torch._")):
            if inner := _entries(value):
                self._others.append((value, inner, (name, path)))
            attributes = getattr(value, "__dict__", {})
            self.large |= {name} if isinstance(value, np.ndarray) else set()
            if not any(isinstance(x, HANDLES) for x in (value, *attributes.values())):
                return inner | {(): attributes}
            self.unseen[name] = path
        return {}

    def changes(self) -> list[Place]:
        """List what has changed.

        This comes before every replay, so finding nothing takes little more than a few passes in C.
        """
        changed = [(name, name) for name in _changed(self._look(), self._attributes)]
        if (addresses := torch_private.addresses(self.tensors)) != self._addresses:
            changed += compress(self._places, map(operator.ne, addresses, self._addresses))
        now, is_alike = [*chain(*self._views)], [*map(len, self._views)] == self._lengths
        is_alike = is_alike and not any(chain(self._empty, map(operator.is_not, now, self._items)))
        for holder, before, (name, path) in self._others + ([] if is_alike else self._containers):
            changed += [(name, _member(path, key)) for key in _changed(_entries(holder), before)]
        self._items = self._items if changed else now
        return changed


class GraphAttributes:
    """Decides which of the trainer's attributes a graph is keyed by.

    All of them count, apart from those that keep changing and that the step can be recorded
    without.
    """

    def __init__(self, owner: Any, plugins: list[Any]) -> None:
        self._owner = owner
        classes = reversed(type(owner).__mro__[:-1])
        #: The user's classes, with a subclass after its bases so that its attributes win.
        self._classes = [x for x in classes if not x.__module__.startswith("treadle.")]
        self._deciding = [plugin for plugin in plugins if plugin.branches(owner)]
        #: Treadle's own that keep changing. Their types are fixed, so no step tests those.
        self._own = {"self.optimizer", "self.scheduler", "self.callbacks"}
        self._own |= {_STATE + name for name in vars(owner.state) if name != "phase"}
        #: The user's attributes that were seen to change.
        self.changing = set[str]()
        #: All that the step has turned out to use. A stand-in adds its name here when it is used.
        self.needed = set(_ALWAYS_USED)

    def flags(self) -> tuple[Any, ...]:
        """The trainer's flags.

        Each setting of them has graphs of its own, so they may switch to and fro.
        """
        flags = [(name, x) for name, x in vars(self._owner).items() if type(x) is bool]
        return *flags, *[plugin.branches(self._owner) for plugin in self._deciding]

    def _look(self, withheld: Collection[str]) -> dict[str, Any]:
        """The attributes by name. Of a withheld one, only what a stand-in cannot hide counts."""
        attributes = {
            f"self.{name}": value
            for space in (*map(vars, self._classes), vars(self._owner))
            for name, value in space.items()
            if name not in _SKIPPED and not name.startswith(INTERNAL)
        }
        attributes |= {_STATE + name: x for name, x in vars(attributes.pop("self.state")).items()}
        for name in withheld:
            if _can_be_withheld(value := attributes.get(name)):
                attributes[name] = type(value) if isinstance(value, _DATA) else id(value)
        return attributes | {_GLOBAL_HOOKS: torch_private.GLOBAL_HOOKS}

    def surroundings(self, withheld: Collection[str] = ()) -> Surroundings:
        ignored = self._owner, self._owner.scheduled, self._owner._treadle, *self._deciding
        return Surroundings(functools.partial(self._look, withheld), ignored)

    def record(
        self, make: Callable[[Shown], Recording], values: Collection[str], whole: Surroundings
    ) -> tuple[Recording | str, set[str]]:
        """A recording or why there is none, and the names that it was made without.

        `values` names the plain values in the batch. All that is costly to follow is withheld at
        first. Whatever the step then turns out to use is given back, and it is tried again.
        """
        unseen = self._unseen(whole)
        while True:
            optional = {*self._own, *self.changing, *whole.large, *values} - self.needed
            withheld = optional | {*unseen}
            if paths := [unseen[name] for name in _ALWAYS_USED if name in unseen]:
                return f"it uses {paths[0]}, whose state cannot be seen", withheld
            # A step may test the type of these. That is no use, but shows in what it then does.
            of_any_type = optional - self._own - {*unseen}
            try:
                first = self.record_without(withheld, make, unseen)
                second = self.record_without(withheld - of_any_type, make, unseen)
            except Exception as error:
                if optional & self.needed:
                    continue
                # If the error is the step's own, an eager pass raises it again.
                return cause_of(error), withheld
            if not (difference := first.difference(second)):
                second.find_outside(first)
                return second, withheld
            if not of_any_type:
                return f"it reads something that changes in each call: {difference}", withheld
            self.needed |= of_any_type

    def _unseen(self, whole: Surroundings) -> dict[str, str]:
        """A walk meets an object under one name only, so look again for its other names."""
        found: dict[str, str] = {}
        while whole.unseen.keys() - found.keys():
            found |= whole.unseen
            whole = self.surroundings(found)
        return found

    def record_without(
        self, withheld: set[str], make: Callable[[Shown], Recording], unseen: Any = ()
    ) -> Recording:
        """Record with a stand-in for each withheld attribute, and leave all attributes as they
        were.
        """
        withheld, causes = withheld | {f"self.{name}" for name in _ACTIONS}, []

        def refuse(name: str) -> None:
            self.needed.add(name)
            used = f"{unseen[name]}, whose state cannot be seen" if name in unseen else name
            causes.append(f"it uses {used}")  # The step may catch the error.
            raise CannotRecordError(causes[0])

        def shown(name: str, value: Any) -> Any:
            is_withheld = name in withheld and _can_be_withheld(value)
            return Withheld(functools.partial(refuse, name)) if is_withheld else value

        owner, attributes = self._owner, vars(self._owner)
        with Snapshot().on_restore(Rollback([owner]).restore):
            names = [name for name in dir(owner) if f"self.{name}" in withheld]
            attributes |= {name: shown(f"self.{name}", getattr(owner, name)) for name in names}
            counters = {name: shown(_STATE + name, x) for name, x in vars(owner.state).items()}
            attributes["state"] = dataclasses.replace(owner.state, **counters)
            before, made = self.surroundings(), make(shown)
            causes += [f"it changes {path}" for _, path in before.changes()]
        if causes:
            raise CannotRecordError(causes[0])
        return made


def _can_be_withheld(value: Any) -> bool:
    """Nothing can stand in for the others in a test with `is`."""
    return value is not None and type(value) is not bool


def _values(container: Any) -> Any:
    container = vars(container) if isinstance(container, nn.Module) else container
    return dict.values(container) if isinstance(container, dict) else container


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, nn.Module):
        return torch_private.read_by_forward(holder)
    if isinstance(holder, _CONTAINERS):
        return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))
    if isinstance(holder, types.CellType):  # A variable of a closure, which may be empty.
        return dict(zip([None], gc.get_referents(holder), strict=False))
    if isinstance(holder, Tensor):
        # A write through `.data` or NumPy leaves the version as it is.
        is_small = is_dense(holder) and holder.numel() <= _MANY_ITEMS
        values = bytes_of(holder).tobytes() if is_small else None
        return {None: hash((torch_private.version(holder), values))}
    holder = holder.get_state().numpy() if isinstance(holder, torch.Generator) else holder
    return {None: hash(pickle.dumps(holder))} if isinstance(holder, _PICKLED) else slots_of(holder)


def _changed(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    pairs = [(key, now.get(key, _ABSENT), before.get(key, _ABSENT)) for key in before | now]
    return [k for k, a, b in pairs if not (a is b or (type(a) is type(b) in _SCALARS and a == b))]


def _member(path: str, key: Any) -> str:
    is_shown = isinstance(key, str | int) and key not in ("_modules", "_parameters", "_buffers")
    return f"{path}.{key}" if is_shown else path
