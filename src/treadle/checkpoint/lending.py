"""Gives a trainer a checkpoint's plain attributes, for as long as that checkpoint is scored.

Containers are refilled and not replaced, since a forward hook or a loss may hold them too. The
trainer then gets its own values back, but it keeps whatever the scoring has written.
"""

import operator
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor

from treadle.checkpoint.plain_values import (
    blank_like,
    checksum,
    decode,
    hold,
    is_plain_kind,
    outline,
    writes,
)
from treadle.checkpoint.user_state import UserState
from treadle.checkpoint.variables import EXTRA, TRAINER, Place
from treadle.system.rollback import refill
from treadle.system.snapshot import Snapshot
from treadle.task import Task

_ABSENT = object()


class Left(NamedTuple):
    """An attribute that a run has changed."""

    #: Its outline as the run left it, which tells whether the user has edited it since.
    outline: list[Any]
    #: What it held before the run changed it, as `PlainAttributes.first_values` has that.
    first: tuple[Any, ...]


def left_by_run(user: UserState) -> dict[Place, Left]:
    variables = user.variables
    values = variables.values() if variables.first_values else {}
    saved = variables.changed | user.epoch_attributes.usable_without_hook(values)
    return {
        place: Left(outline(values[place]), variables.first_values[place])
        for place in saved & values.keys() & variables.first_values.keys()
        if is_plain_kind(values[place])
    }


def lend_values(
    task: Task, user: UserState, saved: Mapping[str, Any], undo: Snapshot | None
) -> None:
    """Give the attributes and `state.extra` a checkpoint's values.

    They last until `undo` is restored, or for good if there is none.
    """
    owners, values = user.variables.owners(), _values_to_lend(task, user, saved)
    extra = user.extra.placed(saved.get("extra", {}), saved.get("loop.extra_on_device", []))
    if undo is None:
        user.variables.assign(values)
        task.state.extra.update(extra)
        return
    decoded = {(EXTRA, key): value for key, value in extra.items()}
    for (path, name), encoded in values.items():
        if path in owners:
            blank = blank_like(owners[path].attributes.get(name))
            decoded[path, name] = decode(encoded, blank, task.device)
    by_steps = user.variables.by_steps.union(saved.get("loop.variables", {}).get("by_steps", ()))
    for (path, name), value in decoded.items():
        attributes = owners[path].attributes
        if (path, name) in by_steps:  # Training goes on from its own state, whatever is written.
            hold(attributes.get(name), undo.entry(attributes, name), at_any_size=False)
        _lend_entries(attributes, {name: value}, [name], undo)


def _values_to_lend(task: Task, user: UserState, saved: Mapping[str, Any]) -> dict[Place, Any]:
    if (variables := saved.get("loop.variables")) is None:
        return {}
    # The trainer has this once its fit has ended. Until then, the run is asked.
    left = task._treadle.left_by_run or left_by_run(user)
    live = user.variables.values() if left else {}
    # An attribute that the run changed only after this checkpoint had its first value then.
    later = left.keys() - variables.get("first", {}).keys()
    values = {place: left[place].first[0] for place in later if left[place].first}
    by_epochs = user.epoch_attributes.values_to_lend(saved.get("loop.epoch_attributes", {}))
    edited = {place for place, x in left.items() if outline(live.get(place)) != x.outline}
    values = {place: x for place, x in (values | by_epochs).items() if place not in edited}
    # What steps and ending hooks have saved belongs with the weights, whatever has happened since.
    values |= variables.get("values", {})
    # A step may read a temperature that a callback anneals. Its other attributes are its records.
    annealed = {*by_epochs, *variables.get("by_steps", ())}
    return {
        place: x
        for place, x in values.items()
        if place[0].startswith(TRAINER)
        or (place[0].startswith("callbacks.") and place in annealed and type(x) is float)
    }


def _lend_entries(
    mapping: MutableMapping[Any, Any], values: Mapping[Any, Any], keys: list[Any], undo: Snapshot
) -> None:
    """Give these keys of a mapping the entries that `values` has, or none where it has none."""
    own = {key: mapping[key] for key in keys if key in mapping}
    lent = {key: _lent(own.get(key), values[key], undo) for key in keys if key in values}
    marks = {key: _mark(value) for key, value in lent.items() if value is not own.get(key, _ABSENT)}

    def take_back() -> None:
        is_cleared = any(key not in mapping for key in lent)
        for key in () if is_cleared else own.keys() - lent.keys():
            mapping.setdefault(key, own[key])
        for key, mark in marks.items():
            if key in mapping and mapping[key] is lent[key] and _mark(lent[key]) == mark:
                if key in own:
                    mapping[key] = own[key]
                else:
                    del mapping[key]

    undo.on_restore(take_back)
    for key in own.keys() - lent.keys():
        del mapping[key]
    for key, value in lent.items():
        mapping[key] = value


def _lent(own: Any, value: Any, undo: Snapshot) -> Any:
    """What takes the place of `own`: itself with other contents if it is a container."""
    if type(own) is not type(value) or not isinstance(own, dict | list | deque | set):
        return value
    if isinstance(own, dict):
        undo.on_restore(_put_in_order, own, list(own))
        _lend_entries(own, value, [*{**own, **value}], undo)
    else:
        undo.on_restore(_take_back_items, own, list(own), lent := list(value), checksum(lent))
        refill(own, lent)
    return own


def _put_in_order(mapping: dict[Any, Any], first: list[Any]) -> None:
    refill(mapping, {key: mapping[key] for key in (*first, *mapping) if key in mapping})


def _take_back_items(container: Any, own: list[Any], lent: list[Any], as_lent: int | None) -> None:
    """One that has only been added to, as a list of scores is, keeps those additions too."""
    now = list(container)
    if isinstance(container, set):
        if container.issuperset(lent):
            refill(container, own + list(container.difference(lent)))
    elif all(map(operator.is_, now, lent)) and checksum(now[: len(lent)]) == as_lent:
        refill(container, own + now[len(lent) :])


def _mark(value: Any) -> Any:
    """Changes when a value is written to in place, even if a tensor gets the same numbers."""
    return checksum(value), isinstance(value, Tensor) and writes(value)
