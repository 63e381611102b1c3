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

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from treadle.checkpoint.plain_values import (
    CONTAINERS,
    SCALARS,
    NotPlainError,
    encode,
    is_plain_kind,
)
from treadle.checkpoint.variables import EXTRA, TRAINER, Place, PlainAttributes, is_public, name_of
from treadle.errors import listing
from treadle.state import State
from treadle.system import trees
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)


class Write(NamedTuple):
    """How the hook has changed an attribute."""

    #: Whether it has assigned another object, as opposed to filling the one that was there.
    is_rebound: bool
    #: Whether it was only set up, in the first epoch. A repeated hook's value is then kept.
    is_set_up: bool
    #: The same owner's handles that changed in the same call. `PlainAttributes` defines the word.
    handles: list[Place]


class EpochAttributes:
    differs_by_rank = True

    def __init__(self, variables: PlainAttributes, state: State) -> None:
        self._variables, self._state = variables, state
        self._writes: dict[Place, Write] = {}
        #: A checkpoint's values, until they are restored.
        self._awaiting: dict[Place, Any] = {}
        #: The numbers, flags and texts as the latest call found them. The hook may decide by those.
        self._found: dict[Place, Any] = {}
        #: What this job's repeated call has changed.
        self._rewritten: set[Place] = set()
        #: Where the hook keeps torch's hooks; and those places whose hooks had been removed again.
        self._registered, self._removed = set[Place](), set[Place]()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Note what the `on_epoch_start` within this block changes."""
        before = self._note_found()
        yield
        changed, owners = self._variables.forget_changes(), self._variables.owners()
        values = self._variables.values(owners)
        plain = {place for place in changed if is_public(place) and is_plain_kind(values[place])}
        self._registered |= {place for place in changed if _torch_hooks(values[place])}
        self._awaiting, self._removed = {}, set()
        for place in plain:
            value, earlier = values[place], self._writes.pop(place, None)
            if _is_time(value):
                continue
            group = owners[place[0]].group
            self._writes[place] = Write(
                is_rebound=bool(earlier and earlier.is_rebound) or value is not before.get(place),
                is_set_up=not (self._state.epoch or _may_be_from_weights(value)),
                handles=sorted(
                    (p for p in changed - plain if owners[p[0]].group == group), key=str
                ),
            )

    def _note_found(self) -> dict[Place, Any]:
        values = self._variables.values()
        self._found = {place: x for place, x in values.items() if type(x) in SCALARS}
        return values

    def _found_of_steps(self) -> dict[Place, Any]:
        """Those that the hook has found in `state.extra`, or in what steps change."""
        changed = set(filter(is_public, self._variables.changed))
        places = [place for place in self._found if place[0] == EXTRA or place in changed]
        return {place: self._found[place] for place in sorted(places, key=str)}

    def state_dict(self) -> dict[str, Any]:
        values = self._variables.values() if self._writes or self._registered else {}
        by_others, saved = self._variables.changed, dict(self._awaiting)
        for place in sorted(self._writes.keys() & values.keys() - by_others - {*saved}, key=str):
            with contextlib.suppress(NotPlainError):
                saved[place] = encode(values[place])
        self._variables.name_large(saved)
        gone = {p for p in self._registered if not any(map(_is_live, _torch_hooks(values.get(p))))}
        return {
            "values": saved,
            "writes": {place: tuple(self._writes[place]) for place in saved},
            "found": self._found_of_steps(),
            "removed": sorted(self._removed | gone, key=str),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._awaiting, self._found = dict(state["values"]), dict(state["found"])
        self._writes = {place: Write(*write) for place, write in state["writes"].items()}
        self._removed = set(state["removed"])

    def snapshot(self) -> Snapshot:
        """There is nothing to take back, since `PlainAttributes` covers the values themselves."""
        return Snapshot()

    def needs_hook(self) -> bool:
        """Whether a saved value may say that something is set up, which only the hook can do."""
        return bool(self._awaiting)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Show the hook within this block the numbers that steps had left for its first call.

        The caller puts the checkpoint's numbers back.
        """
        variables = self._variables
        variables.assign(self._found_of_steps())
        variables.forget_changes()
        self._note_found()
        yield
        self._rewritten, values = variables.forget_changes(), variables.values()
        self._registered = {place for place in self._rewritten if _torch_hooks(values[place])}
        for place in self._registered & self._removed:  # The run's on_epoch_end had removed them.
            for handle in _torch_hooks(values[place]):
                handle.remove()

    def restore(self, was_repeated: bool) -> None:
        """Give the attributes their saved values, unless they may stand for a missing handle."""
        if not self._awaiting:
            return
        owners, values, restored = self._variables.owners(), self._variables.values(), {}
        for place, saved in list(self._awaiting.items()):
            write, live = self._writes[place], values.get(place)
            missing = [handle for handle in write.handles if handle not in self._rewritten]
            is_held_back = bool(missing) and _may_describe_handle(place, saved)
            # A later fit of this trainer would take a stage with that number or name for set up.
            is_held_back |= not was_repeated and type(saved) in (bool, int, str)
            if was_repeated or not is_held_back:  # Otherwise a later job may still need it.
                del self._awaiting[place]
            if place[0] not in owners or (write.is_set_up and place in self._rewritten):
                continue
            is_same = type(live) is type(saved) in SCALARS and live == saved
            if is_held_back:
                if was_repeated and not is_same:
                    self._variables.name_lost(owners[place[0]].group, missing[0], [place])
                continue
            if place in self._rewritten and type(saved) in SCALARS and not is_same:
                self._name_derived(place, live, values)
            if write.is_rebound:  # The object that is there now may be another attribute's too.
                owners[place[0]].attributes[place[1]] = _blank_like(live)
            restored[place] = saved
        self._variables.assign(restored, in_place=restored)
        self._variables.forget_changes()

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


def values_for_scoring(state: Mapping[str, Any]) -> dict[Place, Any]:
    """The values in a checkpoint's part that are safe to use without calling the hook."""
    return {
        place: saved
        for place, saved in state.get("values", {}).items()
        if not (Write(*state["writes"][place]).handles and _may_describe_handle(place, saved))
    }


def _may_describe_handle(place: Place, saved: Any) -> bool:
    """Whether a value may say that a handle is there, as a flag or a cache's length does."""
    return place[0] != TRAINER or type(saved) is bool


def _may_be_from_weights(value: Any) -> bool:
    """A repeated hook sees later weights, so it could not compute such a value again."""
    return any(isinstance(x, Tensor) and x.is_floating_point() for x in trees.leaves(value))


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
