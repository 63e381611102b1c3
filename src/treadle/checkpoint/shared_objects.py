"""Keeps a resume from filling an object that the run had left behind.

A resume fills containers and arrays where they are, so that all who hold them see the saved values.
That is wrong after `self.stage = STAGES[0]` and then `self.stage = STAGES[1]`, as it would change
the first constant. It is right after `self.rows = sampler.rows = new`. The difference can be
measured: only in the first case does the earlier object live on.
"""

import copy
import enum
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treadle.checkpoint.plain_values import CONTAINERS, checksum, is_array, is_optimised
from treadle.system.rollback import refill

#: An owner's name and its attribute's, followed by the keys that lead into the attribute's value.
Path = tuple[Any, ...]
#: The attributes of each owner, by the owner's name.
Roots = dict[str, Any]
#: At most this many entries within an attribute are followed, and copies are at most this deep.
_MOST_ENTRIES, _MOST_DEPTH = 256, 16
_FILLED = {*CONTAINERS, Tensor, np.ndarray}


class Assigner(enum.IntEnum):
    """The code that can assign to a path, in the order in which a resume runs it again."""

    INIT = 0
    ON_FIT_START = 1
    ON_EPOCH_START = 2
    #: A step or any other hook, which no resume repeats.
    OTHER = 3


class Move(NamedTuple):
    """What a checkpoint says of a path that has moved on from an object which others still hold."""

    assigner: int
    #: The checksum of the path's saved value, or None if nothing is saved there.
    checksum: int | None
    #: Another path that holds the same object.
    alias: Path | None


class SharedObjects:
    """Finds such paths, from one look at the attributes to the next."""

    def __init__(self) -> None:
        #: Each such path, with the last code that has moved it on.
        self.moved: dict[Path, int] = {}
        #: The paths that held each container or array at the last look, by its address.
        self._paths: dict[int, set[Path]] = {}
        self._memories: dict[int, weakref.ref[Any]] = {}
        #: A list or a dict takes no weak reference. Only one that others share is held here, so
        #: that a buffer which the run drops is freed at once.
        self._containers: dict[int, Any] = {}

    def look(self, values: Mapping[Any, Any], places: Iterable[Path], assigner: Assigner) -> None:
        """Note which of the places have moved on, and follow what they hold now."""
        nodes, paths = _survey(values, places)
        now = {path: address for address in reversed(paths) for path in paths[address]}
        for address, earlier in self._paths.items():
            left = [path for path in earlier - paths.get(address, set()) if path[:2] in values]
            # One object cannot be filled for two paths that have gone separate ways, either.
            if left and (self._lives_on(address) or len(set(map(now.get, left))) > 1):
                self.moved |= {p: int(assigner) for p in left if len(p) == 2 or p in now}
            # An outer container is dropped first, since it would keep the inner ones alive.
            self._containers.pop(address, None)
        self._paths, self._memories = paths, {}
        for address, held_at in paths.items():
            if type(nodes[address]) not in CONTAINERS:
                self._memories[address] = weakref.ref(_memory(nodes[address]))
            # Its owner or its container holds it, and so does `values` if it is an attribute.
            elif _other_references(nodes, address) > 1 + any(len(p) == 2 for p in held_at):
                self._containers[address] = nodes[address]

    def _lives_on(self, address: int) -> bool:
        if address in self._memories:
            return self._memories[address]() is not None
        return address in self._containers and _other_references(self._containers, address) > 0

    def start_from(self, moved: Mapping[Path, int]) -> None:
        """Forget the objects, as after a load. The next look follows those that it finds."""
        self.moved, self._paths, self._containers = dict(moved), {}, {}

    def moves(self, roots: Roots, saved: Collection[Path]) -> dict[Path, tuple[Any, ...]]:
        """Each `Move`, as a plain tuple. `saved` has the places that the checkpoint holds."""
        nodes = {path: _get(roots, path) if path[:2] in saved else None for path in self.moved}
        aliases = {id(node): path for path, node in nodes.items() if type(node) in _FILLED}
        for held_at in self._paths.values() if aliases else ():
            # A path that has held the object all along is the better one to go back to.
            aliases |= {id(_get(roots, p)): p for p in sorted(held_at - nodes.keys(), key=str)}
        return {
            path: (self.moved[path], None if x is None else checksum(x), aliases.get(id(x)))
            for path, x in nodes.items()
        }


def unshare(roots: Roots, moves: Mapping[Path, tuple[Any, ...]], after: Assigner) -> None:
    """Before a fill, give a copy to each path that has moved on from what `after` left there.

    An object that has the saved value already stays, as in a second `fit`.
    """
    for path in sorted(moves, key=len):
        move = Move(*moves[path])
        if move.assigner > after and move.checksum not in (None, checksum(_get(roots, path))):
            give_copy(roots, path)


def give_copy(roots: Roots, path: Path) -> None:
    if type(node := _get(roots, path)) in _FILLED:
        _put(roots, path, _copied(node))


def rejoin(roots: Roots, moves: Mapping[Path, tuple[Any, ...]]) -> None:
    """After a fill, let each moved path hold the very object that its alias holds."""
    for path in sorted(moves, key=len):
        if (alias := Move(*moves[path]).alias) and alias != path:
            own, other = _get(roots, path), _get(roots, alias)
            if type(own) is type(other) in _FILLED and checksum(own) == checksum(other):
                _put(roots, path, other)


def _survey(
    values: Mapping[Any, Any], places: Iterable[Path]
) -> tuple[dict[int, Any], dict[int, set[Path]]]:
    """Each container and array by its address, outer ones first; and the paths that hold it."""
    nodes, paths = {}, dict[int, set[Path]]()
    for place in places:
        for path, node in _nodes(place, values[place]) if type(values[place]) in _FILLED else ():
            nodes[address := _address(node)] = node
            paths.setdefault(address, set()).add(path)
    return nodes, paths


def _nodes(place: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """What a resume may fill within a value. A tuple's entries go by the tuple's own path."""
    pending = [(place, value, True)]
    for path, node, has_own_path in pending:
        if type(node) not in CONTAINERS:
            yield from [(path, node)] if is_array(node) else ()
            continue
        inner = []
        if len(pending) + len(node) <= _MOST_ENTRIES:
            entries = node.items() if isinstance(node, dict) else enumerate(node)
            inner = [(key, entry) for key, entry in entries if type(entry) in _FILLED]
        if inner or type(node) is not tuple:
            yield path, node
        for key, entry in inner:
            has_path = has_own_path and type(node) not in (tuple, set) and type(key) in (str, int)
            pending.append(((*path, key) if has_path else path, entry, has_path))


def _address(node: Any) -> int:
    """A view is made anew each time, so an array goes by where its numbers lie."""
    if type(node) is np.ndarray:
        return int(node.__array_interface__["data"][0])
    return node.data_ptr() if type(node) is Tensor else id(node)


def _memory(array: Any) -> Any:
    """The object that lives as long as any view of the array does."""
    if isinstance(array, Tensor):
        return array.untyped_storage()
    return _memory(array.base) if isinstance(array.base, Tensor | np.ndarray) else array


def _other_references(objects: dict[int, Any], key: int) -> int:
    """How many references there are to an entry, besides the dict's own."""
    control: dict[int, Any] = {key: []}
    return sys.getrefcount(objects[key]) - sys.getrefcount(control[key])


def _get(roots: Roots, path: Path) -> Any:
    """What a path leads to, or None."""
    node: Any = roots
    for key in path:
        if isinstance(node, Mapping):
            node = node.get(key)
        else:
            is_there = type(node) in CONTAINERS - {set} and key in range(len(node))
            node = node[key] if is_there else None
    return node


def _put(roots: Roots, path: Path, value: Any) -> None:
    """An edited program may have a tuple where the saved run had a list, and that stays."""
    if not isinstance(holder := _get(roots, path[:-1]), tuple):
        holder[path[-1]] = value


def _copied(value: Any, depth: int = 0) -> Any:
    """A copy keeps what no checkpoint can hold, such as a defaultdict's factory."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is Tensor and not is_optimised(value):
        return value.detach().clone()
    if kind not in CONTAINERS or depth > _MOST_DEPTH:
        return value
    is_dict = isinstance(value, dict)
    entries = [_copied(x, depth + 1) for x in (value.values() if is_dict else value)]
    if kind is tuple:
        return tuple(entries)
    refill(own := copy.copy(value), dict(zip(value, entries, strict=True)) if is_dict else entries)
    return own
