"""What a trainer's step reads and writes in Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

from treadle.state import COUNTER_OF_UNIT
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.update.pieces import Owner
from treadle.update.recording.live import Trace
from treadle.update.recording.operators import CannotRecordError
from treadle.update.recording.surroundings import Probe, Surroundings, on_reads

_COUNTERS = (*COUNTER_OF_UNIT.values(), "epoch_step", "skipped_steps")
#: What they do is lost in a replay.
_ACTIONS = ("stop", "save", "log_images", "log_histogram", "log_text")
_NOT_FOR_STEPS = ("__", "_treadle", "train_loader", "valid_loader", "world")


def counters(owner: Owner) -> list[Any]:
    """The trainer's numbers that stay live."""
    state = vars(owner.state)
    return [*[state[name] for name in _COUNTERS], *dict.values(owner.scheduled)]


def make_live(owner: Owner, trace: Trace) -> Snapshot:
    """The trace's inputs must begin with the `counters`."""
    state, scheduled = vars(owner.state), owner.scheduled
    undo = Snapshot().entries(state).entries(scheduled)
    for place, name in enumerate(_COUNTERS):
        state[name] = trace.input(place, f"self.state.{name}")
    for place, name in enumerate(scheduled, len(_COUNTERS)):
        scheduled[name] = trace.input(place, f"self.scheduled['{name}']")
    return undo


class Scene:
    """The trainer's attributes that one pass has read, as they were before it.

    So a hook may keep a list of losses, at no cost to a step that never looks at it.
    """

    def __init__(self, owner: Owner, modules: dict[str, Any]) -> None:
        self._owner, self._own = owner, vars(owner)
        self._before = dict(self._own)
        self.read = Surroundings(owner, owner.state, owner.scheduled)
        self.read.watch(torch_private.global_hooks(), "a hook for all modules")
        for name in modules.keys() & self._own.keys():
            self._note(name)
        self._generators = Surroundings()
        self._generators.watch_global_generators()

    def _note(self, name: str) -> None:
        if name == "state":
            self.read.watch_entry(vars(self._before[name]), "extra", "self.state.extra")
        elif not name.startswith(_NOT_FOR_STEPS):
            self.read.watch_entry(self._own, name, f"self.{name}")
            self.read.watch(getattr(type(self._owner), name, None), f"self.{name}")

    @contextlib.contextmanager
    def watching(self, is_recording: bool, is_compiled: bool) -> Iterator[None]:
        """A compiled step reads without running any Python, so all counts as read."""

        def note(name: str) -> None:
            self._note(name)
            if is_recording and name in _ACTIONS:
                raise CannotRecordError(f"it calls self.{name}")
            if is_recording and self.read.iterators:
                raise CannotRecordError(f"it may draw from the iterator {self.read.iterators[0]}")

        if is_compiled:
            for name in self._before.keys() - {"optimizer", "scheduler", "callbacks"}:
                self._note(name)
        with contextlib.nullcontext() if is_compiled else on_reads(self._owner, note):
            yield

    def written(self) -> Probe | None:
        """Something that the pass has changed."""
        own, before = self._own, self._before
        for name in own.keys() | before.keys():
            if name not in own or name not in before or own[name] is not before[name]:
                return lambda: id(own.get(name)), None, f"self.{name}"  # noqa: B023
        return self._generators.change() or self.read.change()

    def take_back(self) -> None:
        self._generators.restore()
        self.read.restore()
        self._own.clear()
        self._own.update(self._before)
