"""Which of the trainer's attributes a graph is keyed by."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import Tensor

from treadle.system import torch_private
from treadle.system.rollback import Rollback
from treadle.system.snapshot import Snapshot
from treadle.update.recording.operators import CannotRecordError, Withheld, cause_of
from treadle.update.recording.recording import Recording, Shown
from treadle.update.recording.surroundings import Surroundings

#: A replay would not repeat what they do.
_ACTIONS = ("stop", "save", "log_images", "log_histogram", "log_text")
_SKIPPED = ("__", "_treadle", "train_loader", "valid_loader", "world")
_STATE = "self.state."
#: No step tells one of these from another by `is`.
_DATA = (int, float, str, list, tuple, dict, Tensor, np.ndarray)


class Attributes:
    """All count, but for those that keep changing and that the step can be recorded without."""

    def __init__(self, owner: Any, plugins: list[Any]) -> None:
        self._owner = owner
        self._classes = [x for x in type(owner).__mro__ if not x.__module__.startswith("treadle.")]
        self._deciding = [plugin for plugin in plugins if plugin.branches(owner)]
        #: Treadle's own that keep changing. Their types are fixed, so no step tests those.
        self._own = {"self.optimizer", "self.scheduler", "self.callbacks"}
        self._own |= {_STATE + name for name in vars(owner.state) if name != "phase"}
        #: The user's that were seen to change; and all that the step has turned out to use.
        self.changing, self.needed = set[str](), set[str]()

    def flags(self) -> tuple[Any, ...]:
        """Each setting of these has graphs of its own, so they may switch to and fro."""
        own = [(name, x) for name, x in vars(self._owner).items() if type(x) is bool]
        return *own, *[plugin.branches(self._owner) for plugin in self._deciding]

    def _look(self, withheld: Collection[str]) -> dict[str, Any]:
        spaces = [*map(vars, self._classes[-2::-1]), vars(self._owner)]
        found = {f"self.{k}": x for s in spaces for k, x in s.items() if not k.startswith(_SKIPPED)}
        found |= {_STATE + name: x for name, x in vars(found.pop("self.state")).items()}
        for name in withheld:
            if _can_be_withheld(value := found.get(name)):
                found[name] = type(value) if isinstance(value, _DATA) else id(value)
        return found | {"a hook for all modules": torch_private.GLOBAL_HOOKS}

    def surroundings(self, withheld: Collection[str] = ()) -> Surroundings:
        ignored = self._owner, self._owner.scheduled, self._owner._treadle, *self._deciding
        return Surroundings(functools.partial(self._look, withheld), ignored)

    def record(
        self, make: Callable[[Shown], Recording], values: Collection[str], whole: Surroundings
    ) -> tuple[Recording | str, set[str]]:
        """A recording or why there is none, and what it was made without."""
        while True:
            optional = {*self._own, *self.changing, *whole.large, *values} - self.needed
            users, withheld = optional - self._own - whole.unseen.keys(), optional | {*whole.unseen}
            try:
                made = self.record_without(withheld, make, whole.unseen)
                # A test of a value's type is no use of it, but shows in what the step then does.
                real = self.record_without(withheld - users, make) if users else made
                if made.operators == real.operators:
                    return made, withheld
                self.needed |= users
            except Exception as error:  # If it is the step's own, an eager pass raises it again.
                if not optional & self.needed:
                    return cause_of(error), withheld

    def record_without(
        self, withheld: set[str], make: Callable[[Shown], Recording], unseen: Any = ()
    ) -> Recording:
        """It leaves all attributes as they were."""
        withheld, causes = withheld | {f"self.{name}" for name in _ACTIONS}, []

        def refuse(name: str) -> None:
            self.needed.add(name)
            used = f"{unseen[name]}, whose state cannot be seen" if name in unseen else name
            causes.append(f"it uses {used}")  # The step may catch the error.
            raise CannotRecordError(causes[0])

        def shown(name: str, value: Any) -> Any:
            is_withheld = name in withheld and _can_be_withheld(value)
            return Withheld(functools.partial(refuse, name)) if is_withheld else value

        owner, own = self._owner, vars(self._owner)
        with Snapshot().on_restore(Rollback([owner]).restore):
            names = [name for name in dir(owner) if f"self.{name}" in withheld]
            own |= {name: shown(f"self.{name}", getattr(owner, name)) for name in names}
            counters = {name: shown(_STATE + name, x) for name, x in vars(owner.state).items()}
            own["state"] = dataclasses.replace(owner.state, **counters)
            before, made = self.surroundings(), make(shown)
            causes += [f"it changes {path}" for _, path in before.changes()]
        if causes:
            raise CannotRecordError(causes[0])
        return made


def _can_be_withheld(value: Any) -> bool:
    """Nothing can stand in for the others in a test with `is`."""
    return value is not None and type(value) is not bool
