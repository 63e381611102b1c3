"""Remembers a state and puts it back. A `Part` is a piece of state that can also be saved."""

import copy
import functools
import random
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.system import backends
from treadle.system.torch_private import local
from treadle.system.trees import leaves


class Snapshot(AbstractContextManager["Snapshot"]):
    """Each method remembers something. `restore`, or leaving a `with` block, puts all of it back.

        with Snapshot().generators(device).values(model.parameters()):
            ...

    A snapshot that is `on_host` takes no memory on the device.
    """

    def __init__(self, on_host: bool = False) -> None:
        self._on_host = on_host
        self._undo: list[Callable[[], object]] = []

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def restore(self) -> None:
        """Put everything back, in reverse order. This may be called again and again."""
        for undo in reversed(self._undo):
            undo()

    def on_restore(self, function: Callable[..., object], *arguments: Any) -> "Snapshot":
        self._undo.append(functools.partial(function, *arguments))
        return self

    def attributes(self, places: Iterable[tuple[Any, str]]) -> "Snapshot":
        """Remember which object each `(owner, name)` holds."""
        held = [(owner, name, getattr(owner, name)) for owner, name in places]
        return self.on_restore(_set_attributes, held)

    def entries(self, mapping: MutableMapping[Any, Any]) -> "Snapshot":
        """Remember which object each key holds."""
        return self.on_restore(_set_entries, mapping, dict(mapping))

    def entry(self, mapping: MutableMapping[Any, Any], key: Any) -> "Snapshot":
        """Remember which object one key holds, or that it is absent."""
        if key in mapping:
            return self.on_restore(mapping.__setitem__, key, mapping[key])
        return self.on_restore(mapping.pop, key, None)

    def values(self, tensors: Iterable[Tensor]) -> "Snapshot":
        """The numbers in tensors. They go back in place, so views and compiled code see them."""
        live = [local(tensor) for tensor in tensors]
        to_host = self._on_host and not any(tensor.is_meta for tensor in live)
        copies = [t.detach().to("cpu" if to_host else t.device, copy=True) for t in live]
        return self.on_restore(set_values, live, copies)

    def tensors(self, places: Collection[tuple[Any, str]]) -> "Snapshot":
        """Attributes that hold a tensor or None: both the object and its numbers."""
        held = [getattr(owner, name) for owner, name in places]
        return self.attributes(places).values(tensor for tensor in held if tensor is not None)

    def state(self, stateful: Any) -> "Snapshot":
        """Anything with `state_dict` and `load_state_dict`. It gets its own tensors back."""
        state = stateful.state_dict()
        tensors = {id(leaf): leaf for leaf in leaves(state) if is_writable(leaf)}
        held = copy.deepcopy(state, dict(tensors))
        self.on_restore(lambda: stateful.load_state_dict(copy.deepcopy(held, dict(tensors))))
        return self.values(tensors.values())

    def generators(self, device: torch.device) -> "Snapshot":
        """The global random generators of Python, NumPy and torch."""
        self.on_restore(random.setstate, random.getstate())
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # NumPy reads a list ten times as fast as an array.
            state["state"]["key"] = state["state"]["key"].tolist()
        self.on_restore(np.random.set_state, state)
        self.on_restore(torch.set_rng_state, torch.get_rng_state())
        if (on_device := backends.generator_state(device)) is not None:
            self.on_restore(backends.call, device, "set_rng_state", on_device, device)
        return self


def is_writable(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested:
        return False
    if torch.nn.parameter.is_lazy(leaf):
        return False
    is_expanded = any(n > 1 and not step for n, step in zip(leaf.shape, leaf.stride(), strict=True))
    return not (is_expanded or leaf.is_inference())


def _set_attributes(held: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in held:
        if getattr(owner, name) is not value:
            setattr(owner, name, value)


def _set_entries(mapping: MutableMapping[Any, Any], entries: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(entries)


@torch.no_grad()
def set_values(tensors: list[Tensor], copies: list[Tensor]) -> None:
    for tensor, saved in zip(tensors, copies, strict=True):
        if tensor.shape == saved.shape:
            tensor.copy_(saved)
        else:
            tensor.data = saved.to(tensor.device, copy=True)


class Part(Protocol):
    """A piece of a run's state. It restores itself, and may keep the state that it is given.

    One whose state may differ between ranks sets `differs_by_rank`. One that can be put back in
    place, though its keys have changed, has a `snapshot` method.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class Parts:
    """Parts by name, which are loaded in their order. It is a part itself."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = dict(parts)

    def __or__(self, other: "Parts") -> "Parts":
        return Parts(self._parts | other._parts)

    def names(self) -> set[str]:
        return set(self._parts)

    def only(self, names: Collection[str]) -> "Parts":
        return Parts({name: part for name, part in self._parts.items() if name in names})

    def differing_by_rank(self) -> list[str]:
        return [name for name, part in self._parts.items() if getattr(part, "differs_by_rank", 0)]

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A part that `state` does not name stays as it is."""
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])

    def snapshot(self) -> Snapshot:
        """Take a snapshot of all parts, as in `with parts.snapshot(): trial()`.

        Tensors wait in host memory.
        """
        snapshot = Snapshot(on_host=True)
        for part in reversed(self._parts.values()):
            if hasattr(part, "snapshot"):
                snapshot.on_restore(part.snapshot().restore)
            else:
                snapshot.state(part)
        return snapshot


@dataclass(frozen=True)
class Field:
    """Makes a part of one attribute of an object."""

    owner: Any
    name: str
    differs_by_rank: bool = False

    def state_dict(self) -> Any:
        return getattr(self.owner, self.name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self.owner, self.name, state)
