"""Saves the plain attributes that only `on_epoch_start` changes.

A resume repeats that hook, so that it sets up again what no checkpoint holds. The hook must find
its own attributes as `__init__` left them, or it might take that work for done. So they are saved
apart from the others, and are restored only after the hook.
"""

import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from treadle.checkpoint.plain_values import (
    CONTAINERS,
    SCALARS,
    NotPlainError,
    encode,
    is_plain_kind,
    outline,
)
from treadle.checkpoint.variables import TRAINER, Place, PlainAttributes, is_public, name_of
from treadle.errors import listing
from treadle.system import trees
from treadle.system.snapshot import Snapshot
from treadle.task import Task

log = logging.getLogger(__name__)


class Write(NamedTuple):
    """How the hook has changed an attribute."""

    #: Whether it has assigned another object, as opposed to filling the one that was there.
    is_rebound: bool
    #: Whether it was only assigned, in the first epoch. A repeated hook's value is then kept.
    is_set_up: bool
    #: The same owner's handles that changed in the same call. `PlainAttributes` defines the word.
    handles: list[Place]


class EpochAttributes:
    """A part of a checkpoint. Its values are only held when it is loaded, and restored later."""

    differs_by_rank = True

    def __init__(self, variables: PlainAttributes, task: Task) -> None:
        self._variables, self._task = variables, task
        self._writes: dict[Place, Write] = {}
        #: A checkpoint's values, until they are restored.
        self.awaiting: dict[Place, Any] = {}
        self._was_loaded = False
        #: What this job's repeated call has changed.
        self._rewritten: set[Place] = set()
        #: Where the hook keeps torch's hooks; and those places whose hooks had been removed again.
        self._registered, self._removed = set[Place](), set[Place]()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Note what the `on_epoch_start` within this block changes."""
        before = self._variables.values()
        yield
        changed, owners = self._variables.forget_changes(), self._variables.owners()
        values = self._variables.values(owners)
        plain = {place for place in changed if is_public(place) and is_plain_kind(values[place])}
        handles = sorted(changed - plain, key=str)
        self._registered |= {place for place in changed if _torch_hooks(values[place])}
        self.awaiting, self._removed = {}, set()
        for place in plain:
            value, earlier = values[place], self._writes.pop(place, None)
            is_rebound = value is not before.get(place) or bool(earlier and earlier.is_rebound)
            is_first = is_rebound and not self._task.state.epoch
            if not _is_time(value):
                self._writes[place] = Write(
                    is_rebound=is_rebound,
                    is_set_up=is_first and not _may_be_from_weights(value),
                    handles=[p for p in handles if owners[p[0]].group == owners[place[0]].group],
                )
        self._note_what_is_left(values)

    def _note_what_is_left(self, values: Mapping[Place, Any]) -> None:
        left = self._task._treadle.left_by_epoch_start
        left.update({p: outline(values[p]) for p in self._writes.keys() & values.keys()})

    def state_dict(self) -> dict[str, Any]:
        values = self._variables.values() if self._writes or self._registered else {}
        by_others, saved = self._variables.changed, dict(self.awaiting)
        for place in sorted(self._writes.keys() & values.keys() - by_others - {*saved}, key=str):
            with contextlib.suppress(NotPlainError):
                saved[place] = encode(values[place])
        self._variables.name_large(saved)
        gone = {p for p in self._registered if not any(map(_is_live, _torch_hooks(values.get(p))))}
        return {
            "values": saved,
            "writes": {place: tuple(self._writes[place]) for place in saved},
            "removed": sorted(self._removed | gone, key=str),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.awaiting, self._removed = dict(state["values"]), set(state["removed"])
        self._writes = {place: Write(*write) for place, write in state["writes"].items()}
        self._was_loaded = True

    def snapshot(self) -> Snapshot:
        """There is nothing to take back, since `PlainAttributes` covers the values themselves."""
        return Snapshot()

    # On resume

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Note what the repeated hook within this block changes."""
        self._variables.forget_changes()
        yield
        self._rewritten, values = self._variables.forget_changes(), self._variables.values()
        self._registered = {place for place in self._rewritten if _torch_hooks(values[place])}
        for place in self._registered & self._removed:  # The run's on_epoch_end had removed them.
            for handle in _torch_hooks(values[place]):
                handle.remove()

    def restore_after_hook(self) -> None:
        """Restore each value, unless the hook's own is better, or its handle has not come back."""
        owners, restored = self._variables.owners(), []
        values = self._variables.values(owners)
        for place, saved in self.awaiting.items():
            write, live = self._writes[place], values.get(place)
            is_same = type(live) is type(saved) in SCALARS and live == saved
            if is_same or place[0] not in owners or (write.is_set_up and place in self._rewritten):
                continue
            missing = [handle for handle in write.handles if handle not in self._rewritten]
            if missing and _may_describe_handle(place, saved):
                self._variables.name_lost(owners[place[0]].group, missing[0], [place])
                continue
            restored.append(place)
            if place in self._rewritten and type(saved) in SCALARS:
                self._name_derived(place, live, values)
        self._name_new_decisions(values)
        if self.awaiting:
            self._restore(restored)
        self.awaiting = {}

    def restore_without_hook(self) -> None:
        """Give a finished run the values that its last validation had.

        A flag, a name or a whole number may say that some stage is set up, and a later fit of this
        trainer would believe it. So those go on waiting for the hook.
        """
        if self.awaiting:
            safe = _usable_without_hook(self.awaiting, self._writes)
            self._restore([p for p, saved in safe.items() if type(saved) not in (bool, int, str)])

    def _restore(self, places: list[Place]) -> None:
        owners, saved = self._variables.owners(), {p: self.awaiting.pop(p) for p in places}
        for path, name in places:
            # The object that is there now may be another attribute's too, and is not filled.
            if path in owners and self._writes[path, name].is_rebound:
                owners[path].attributes[name] = _blank_like(owners[path].attributes.get(name))
        self._variables.assign(saved, in_place=saved)
        self._variables.forget_changes()
        self._note_what_is_left(self._variables.values(owners))

    def _name_new_decisions(self, values: Mapping[Place, Any]) -> None:
        """The hook may decide by what steps write, and it has now seen later values of that."""
        known = self._writes.keys() | self._variables.changed
        new = [p for p in self._rewritten - known if is_public(p) and not _is_time(values.get(p))]
        new = [place for place in new if type(values.get(place, ())) in SCALARS]
        if new and self._was_loaded and self._variables.is_news("decisions"):
            log.warning(
                "The resume has repeated on_epoch_start, which changed %s. The run's own calls "
                "had not. If the hook decides by what steps write, move that to on_epoch_end, "
                "which is not repeated.",
                listing(sorted(map(name_of, new))),
            )

    def _name_derived(self, place: Place, live: Any, values: Mapping[Place, Any]) -> None:
        rebuilt = self._rewritten.intersection(self._writes[place].handles)
        rebuilt = {handle for handle in rebuilt if type(values[handle]) not in CONTAINERS}
        if rebuilt and self._variables.is_news((place, "derived")):
            log.warning(
                "The resume has repeated on_epoch_start, which gave %s the value %r. That is now "
                "as it was saved. But if the hook has built %s from it, the rest of this epoch "
                "differs from an unbroken run. To avoid that, compute the value from state.epoch.",
                name_of(place),
                live,
                listing(sorted(map(name_of, rebuilt))),
            )

    def values_to_lend(self, state: Mapping[str, Any]) -> dict[Place, Any]:
        """A checkpoint's values for scoring its weights, except where the user has set another."""
        writes = {place: Write(*write) for place, write in state.get("writes", {}).items()}
        safe = _usable_without_hook(state.get("values", {}), writes)
        left = self._task._treadle.left_by_epoch_start
        values = self._variables.values() if safe and left else {}
        return {p: x for p, x in safe.items() if p not in left or left[p] == outline(values.get(p))}


def _usable_without_hook(
    saved: Mapping[Place, Any], writes: Mapping[Place, Write]
) -> dict[Place, Any]:
    return {
        p: x for p, x in saved.items() if not (writes[p].handles and _may_describe_handle(p, x))
    }


def _may_describe_handle(place: Place, saved: Any) -> bool:
    """Any value of a layer, a callback or a helper may say that its handle is there.

    The trainer holds many unrelated things, so of its values only a flag counts.
    """
    return place[0] != TRAINER or type(saved) is bool


def _may_be_from_weights(value: Any) -> bool:
    """A repeated hook sees later weights, so it could not compute such a value again."""
    return any(tensor.is_floating_point() for tensor in trees.tensors_in(value))


def _blank_like(value: Any) -> Any:
    """No checkpoint can hold a defaultdict's factory, so that comes from the live one."""
    return defaultdict(value.default_factory) if type(value) is defaultdict else None


def _torch_hooks(value: Any) -> list[RemovableHandle]:
    """What `register_forward_hook` and its like have returned, alone or in a container."""
    items = value.values() if isinstance(value, dict) else value
    items = items if type(value) in CONTAINERS else [value]
    return list(itertools.takewhile(lambda item: type(item) is RemovableHandle, items))


def _is_live(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


def _is_time(value: Any) -> bool:
    """Whether it is a time within a year of now, as a deadline is. No job can use another's."""
    return type(value) is float and abs(value - time.time()) < 365 * 86400
