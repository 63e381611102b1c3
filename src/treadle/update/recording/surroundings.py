"""The Python state around a step, which a replay neither reads nor writes."""

import contextlib
import functools
import logging
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.system import torch_private
from treadle.system.snapshot import Snapshot

#: One look at a value: how to get it, what it was, and its name for the user.
Probe = tuple[Callable[[], Any], Any, str]
_SCALARS = (int, float, str, bool, type(None))
_UNWATCHED = (
    *_SCALARS,
    type,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
)
#: Of a longer container, only the length is watched.
_MOST_ITEMS = 4096
_MOST_BYTES = 2**20
_ABSENT = object()


class Surroundings:
    """Remembers all that can be reached from some objects, apart from what the device holds.

    Looking for a change takes a few passes in C, since it comes before every replay.
    """

    def __init__(self, *ignored: object) -> None:
        self._seen: dict[int, object] = {id(one): one for one in ignored}
        self._containers: list[tuple[Any, list[Any] | dict[Any, Any], str]] = []
        self._views: list[Any] = []
        self._items: list[Any] = []
        self._tensors: list[tuple[Tensor, str]] = []
        self._addresses: list[tuple[Any, ...]] = []
        self._probes: list[Probe] = []
        self._undo = Snapshot()
        #: The names of any iterators, whose position cannot be seen.
        self.iterators: list[str] = []

    def watch_entry(self, owner: dict[str, Any], key: str, name: str) -> None:
        def look() -> Any:
            value = owner.get(key, _ABSENT)
            return (value if type(value) in _SCALARS else id(value),)  # In a tuple, NaN is NaN.

        self._probe(look, name)
        self.watch(owner.get(key), name)

    def watch_global_generators(self) -> None:
        for generator, name in (
            (random, "Python's"),
            (np.random, "NumPy's"),
            (torch.default_generator, "the CPU's"),
        ):
            self._watch_generator(generator, f"{name} random generator")

    def watch(self, value: Any, name: str) -> None:
        pending = [(value, name)]
        for one, path in pending:
            if not isinstance(one, _UNWATCHED) and id(one) not in self._seen:
                self._seen[id(one)] = one
                pending += self._enter(one, path)

    def _enter(self, value: Any, name: str) -> list[tuple[Any, str]]:
        if isinstance(value, Tensor) and not value.is_cpu:
            self._tensors.append((value, name))
            self._addresses.append(torch_private.address(value))
        elif isinstance(value, Tensor):
            self._probe(functools.partial(torch_private.version, value), name)
            if value.nbytes <= _MOST_BYTES and value.is_contiguous():
                self._undo.values([value])
        elif isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
            self._probe(value.tobytes, name)
            if value.flags.writeable:
                self._undo.on_restore(np.copyto, value, value.copy())
        elif isinstance(value, random.Random | np.random.RandomState | torch.Generator):
            self._watch_generator(value, name)
        elif isinstance(value, np.random.Generator):
            self._watch_generator(value.bit_generator, name)
        elif isinstance(value, Iterator):
            self.iterators.append(name)
        elif isinstance(value, types.MethodType):
            return [(value.__self__, name)]
        elif isinstance(value, functools.partial):
            return [(inner, name) for inner in (value.func, value.args, value.keywords)]
        elif isinstance(value, dict | list | set | deque | tuple):
            return self._watch_container(value, name)
        elif type(value).__module__.startswith("torch._"):  # The compiler's own books.
            pass
        elif type(own := getattr(value, "__dict__", None)) is dict:
            unread = torch_private.unread_by_forward(value) if isinstance(value, nn.Module) else ()
            if not any(isinstance(own.get(key), Tensor) for key in unread):
                inner = self._watch_container(own, name)
                return [pair for key, pair in zip(own, inner, strict=False) if key not in unread]
            for key in own.keys() - unread:
                self.watch_entry(own, key, f"{name}.{key}")
        return []

    def _watch_container(self, container: Any, name: str) -> list[tuple[Any, str]]:
        if len(container) > _MOST_ITEMS:
            self._probe(container.__len__, name)
            return []
        is_dict = isinstance(container, dict)
        view = container.values() if is_dict else container
        if not isinstance(container, tuple):
            self._containers.append((container, (dict if is_dict else list)(container), name))
            self._views += [view, (None,)]  # A mark between, or an item could move over unseen.
            self._items += [*view, None]
        if is_dict:
            return [(item, _member(name, key)) for key, item in container.items()]
        return [(item, f"{name}[{place}]") for place, item in enumerate(container)]

    def _probe(self, look: Callable[[], Any], name: str) -> None:
        self._probes.append((look, look(), name))

    def _watch_generator(self, generator: Any, name: str) -> None:
        if isinstance(generator, np.random.BitGenerator):
            get = functools.partial(getattr, generator, "state")
            put = functools.partial(setattr, generator, "state")
        elif hasattr(generator, "getstate"):
            get, put = generator.getstate, generator.setstate
        else:
            get, put = generator.get_state, generator.set_state
        self._probe(lambda: _comparable(get()), name)
        self._undo.on_restore(put, get())

    def change(self) -> Probe | None:
        """The first that is found."""
        for probe in self._probes:
            if probe[0]() != probe[1]:
                return probe
        for (tensor, name), address in zip(self._tensors, self._addresses, strict=True):
            if torch_private.address(tensor) != address:
                return functools.partial(torch_private.address, tensor), address, name
        now = list(chain.from_iterable(self._views))
        if len(now) == len(self._items) and all(map(operator.is_, now, self._items)):
            return None
        for container, before, name in self._containers:
            if (key := _changed_key(container, before)) is not _ABSENT:
                return functools.partial(_item, container, key), None, _member(name, key)
        self._items = now  # Numbers were replaced by equal ones.
        return None

    def restore(self) -> None:
        self._undo.restore()
        for container, before, _ in self._containers:
            if _changed_key(container, before) is not _ABSENT:
                container.clear()
                (getattr(container, "extend", None) or container.update)(before)


def _member(name: str, key: Any) -> str:
    is_hidden = key is None or key in ("_modules", "_parameters", "_buffers")
    return name if is_hidden else f"{name}.{key}"


def _item(container: Any, key: Any) -> Any:
    return id(container.get(key)) if isinstance(container, dict) else list(map(id, container))


def _changed_key(container: Any, before: Any) -> Any:
    """None for a container that has no keys."""
    if not isinstance(container, dict):
        is_same = len(container) == len(before) and all(map(_is_same, container, before))
        return _ABSENT if is_same else None
    for key in container.keys() | before.keys():
        if not _is_same(dict.get(container, key, _ABSENT), before.get(key, _ABSENT)):
            return key
    return _ABSENT


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in _SCALARS and first == second)


def _comparable(state: Any) -> Any:
    if isinstance(state, Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict):
        return _comparable(tuple(state.values()))
    is_mixed = isinstance(state, tuple) and len(state) < 9
    return tuple(map(_comparable, state)) if is_mixed else state


@contextlib.contextmanager
def on_reads(owner: object, action: Callable[[str], None]) -> Iterator[None]:
    """Call `action` with the name of each attribute, just before it is first read."""
    cls: Any = type(owner)
    inherited, own, names = cls.__getattribute__, vars(cls).get("__getattribute__"), set()

    def read(self: object, name: str) -> Any:
        if self is owner and name not in names:
            names.add(name)
            action(name)
        return inherited(self, name)

    cls.__getattribute__ = read
    try:
        yield
    finally:
        del cls.__getattribute__
        if own:
            cls.__getattribute__ = own
