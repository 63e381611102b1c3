"""The Python state around a step, which a replay neither reads nor writes."""

import functools
import gc
import logging
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.compute.calling import Signatures
from treadle.system import torch_private
from treadle.system.rollback import HANDLES, slots_of
from treadle.update.recording.operators import Withheld

#: One of the trainer's attributes, and the path to something within it.
Place = tuple[str, str]
_SCALARS = {int, float, str, bool, type(None)}
_NOT_ENTERED = (type, types.ModuleType, logging.Logger, DataLoader, Dataset, Signatures, Withheld)
_PICKLED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS: Any = (dict, list, set, deque, tuple, nn.Module)
_MANY_ITEMS, _ABSENT = 4096, object()


class Surroundings:
    """Remembers all that the attributes from `look` lead to, apart from what the device holds."""

    def __init__(self, look: Callable[[], dict[str, Any]], ignored: Iterable[Any]) -> None:
        self._look, self._attributes = look, look()
        #: Each with its entries as they were. Only containers give a view that is quick to compare.
        self._containers: list[tuple[Any, dict[Any, Any], Place]] = []
        self._others: list[tuple[Any, dict[Any, Any], Place]] = []
        self.tensors, self._places = list[Tensor](), list[Place]()
        #: The attributes that are slow to compare; and those with state that cannot be seen.
        self.large, self.unseen = set[str](), dict[str, str]()
        seen = {id(one): one for one in ignored}
        for name, root in self._attributes.items():
            for value, path in (pending := [(root, name)]):
                if type(value) not in _SCALARS and id(value) not in seen:
                    seen[id(value)], inner = value, self._enter(value, name, path)
                    pending += [(x, _member(path, key)) for key, x in inner.items()]
        views = [_values(one) for one, _, _ in self._containers]
        self._views, self._empty = [x for x in views if x], [x for x in views if not x]
        self._items, self._lengths = [*chain(*self._views)], [*map(len, self._views)]
        self._addresses = torch_private.addresses(self.tensors)

    def _enter(self, value: Any, name: str, path: str) -> dict[Any, Any]:
        """Remember a value, and return those within it."""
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
            own = getattr(value, "__dict__", {})
            self.large |= {name} if isinstance(value, np.ndarray) else set()
            if not any(isinstance(x, HANDLES) for x in (value, *own.values())):
                return inner | {(): own}
            self.unseen[name] = path
        return {}

    def changes(self) -> list[Place]:
        """This comes before every replay, so finding none takes little more than passes in C."""
        found = [(name, name) for name in _changed(self._look(), self._attributes)]
        if (addresses := torch_private.addresses(self.tensors)) != self._addresses:
            found += compress(self._places, map(operator.ne, addresses, self._addresses))
        now, is_alike = [*chain(*self._views)], [*map(len, self._views)] == self._lengths
        is_alike = is_alike and not any(chain(self._empty, map(operator.is_not, now, self._items)))
        for one, before, (name, path) in self._others + ([] if is_alike else self._containers):
            found += [(name, _member(path, key)) for key in _changed(_entries(one), before)]
        self._items = self._items if found else now
        return found


def _values(one: Any) -> Any:
    one = vars(one) if isinstance(one, nn.Module) else one
    return dict.values(one) if isinstance(one, dict) else one


def _entries(one: Any) -> dict[Any, Any]:
    if isinstance(one, nn.Module):
        return torch_private.read_by_forward(one)
    if isinstance(one, _CONTAINERS):
        return dict(dict.items(one) if isinstance(one, dict) else enumerate(one))
    if isinstance(one, types.CellType):  # A variable of a closure, which may be empty.
        return dict(zip([None], gc.get_referents(one), strict=False))
    if isinstance(one, Tensor):
        return {None: hash(torch_private.version(one))}
    one = one.get_state().numpy() if isinstance(one, torch.Generator) else one
    return {None: hash(pickle.dumps(one))} if isinstance(one, _PICKLED) else slots_of(one)


def _changed(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    pairs = [(key, now.get(key, _ABSENT), before.get(key, _ABSENT)) for key in before | now]
    return [k for k, a, b in pairs if not (a is b or (type(a) is type(b) in _SCALARS and a == b))]


def _member(path: str, key: Any) -> str:
    is_shown = isinstance(key, str | int) and key not in ("_modules", "_parameters", "_buffers")
    return f"{path}.{key}" if is_shown else path
