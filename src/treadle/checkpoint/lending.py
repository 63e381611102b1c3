"""Gives a trainer a checkpoint's plain attributes, for as long as that checkpoint is scored."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from treadle.checkpoint.plain_values import blank_like, checksum, decode, outline
from treadle.checkpoint.user_state import UserState
from treadle.checkpoint.variables import TRAINER, Place
from treadle.system.snapshot import Snapshot
from treadle.task import Task

_ABSENT = object()


def note_what_the_run_left(task: Task, user: UserState) -> None:
    """Note the attributes that a run has changed, so that a later call can tell a user's edits."""
    variables, left = user.variables, task._treadle.left_by_run
    values = variables.values() if variables.first_values else {}
    saved = variables.changed | user.epoch_attributes.usable_without_hook(values)
    left.clear()
    for place in saved & values.keys() & variables.first_values.keys():
        left[place] = outline(values[place]), variables.first_values[place]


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
    for (path, name), encoded in values.items():
        if path in owners:
            attributes = owners[path].attributes
            value = decode(encoded, blank_like(attributes.get(name)), task.device)
            _lend(attributes, name, value, undo)
    for key, value in extra.items():
        _lend(task.state.extra, key, value, undo)


def _values_to_lend(task: Task, user: UserState, saved: Mapping[str, Any]) -> dict[Place, Any]:
    if "loop.variables" not in saved:
        return {}
    left = task._treadle.left_by_run
    live = user.variables.values() if left else {}
    edited = {place for place, (as_left, _) in left.items() if outline(live.get(place)) != as_left}
    # An attribute that the run changed only after this checkpoint had its first value then.
    values = {place: first for place, (_, first) in left.items() if first is not None}
    values |= user.epoch_attributes.values_to_lend(saved.get("loop.epoch_attributes", {}))
    values = {p: x for p, x in values.items() if p not in edited}
    values |= saved["loop.variables"].get("values", {})
    # A step may read a callback's temperature. The callback's containers are its own records.
    return {
        (path, name): x
        for (path, name), x in values.items()
        if path.startswith(TRAINER) or (path.startswith("callbacks.") and type(x) is float)
    }


def _lend(attributes: MutableMapping[Any, Any], name: Any, value: Any, undo: Snapshot) -> None:
    loan, own = _Loan(value), attributes.get(name, _ABSENT)

    def take_back() -> None:
        attributes[name] = loan.settle(own, attributes.get(name, _ABSENT))
        if attributes[name] is _ABSENT:
            del attributes[name]

    undo.on_restore(take_back)
    attributes[name] = value


class _Loan:
    """A lent value as it was when it was lent. Steps and hooks may write to it after that."""

    def __init__(self, value: Any) -> None:
        self._value, self._checksum = value, checksum(value)
        self._length = len(value) if isinstance(value, list | deque) else 0
        self._entries = {k: _Loan(x) for k, x in value.items()} if isinstance(value, dict) else {}

    def settle(self, own: Any, now: Any) -> Any:
        """What the trainer is to keep, given its `own` value and the one that it holds `now`.

        That is its own, with whatever has been added to the lent one, as to a list of scores. A
        value that was written in any other way stays as it is now.
        """
        if now is not self._value:
            return now
        if checksum(now) == self._checksum:
            return own
        if type(own) is type(now) and isinstance(now, dict) and self._entries.keys() <= now.keys():
            for key, value in now.items():
                loan = self._entries.get(key)
                own[key] = loan.settle(own.get(key, value), value) if loan else value
            return own
        if type(own) is type(now) and isinstance(now, list | deque):
            entries = list(now)
            if checksum(type(now)(entries[: self._length])) == self._checksum:
                own.extend(entries[self._length :])
                return own
        return now
