"""Which of the trainer's attributes a graph is keyed by."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.update.recording.operators import CannotRecordError, Withheld
from treadle.update.recording.recording import Recording, Shown
from treadle.update.recording.surroundings import Surroundings

#: A replay would not repeat what they do.
_ACTIONS = ("stop", "save", "log_images", "log_histogram", "log_text")
_SKIPPED = ("__", "_treadle", "train_loader", "valid_loader", "world")
_STATE = "self.state."


class Attributes:
    """All count, but for those that keep changing and that the step can be recorded without."""

    def __init__(self, owner: Any, plugins: list[Any]) -> None:
        self._owner = owner
        self._classes = [x for x in type(owner).__mro__ if not x.__module__.startswith("treadle.")]
        self._deciding = [plugin for plugin in plugins if plugin.branches(owner)]
        self._usual = {"self.optimizer", "self.scheduler", "self.callbacks"}
        self._usual |= {_STATE + name for name in vars(owner.state) if name != "phase"}
        #: Those to try doing without; and those of them that the step has turned out to need.
        self.changing, self.needed = set(self._usual), set[str]()

    def flags(self) -> tuple[Any, ...]:
        """Each setting of these has graphs of its own, so they may switch to and fro."""
        own = [(name, x) for name, x in vars(self._owner).items() if type(x) is bool]
        return *own, *[plugin.branches(self._owner) for plugin in self._deciding]

    def _look(self, withheld: Collection[str]) -> dict[str, Any]:
        spaces = [*map(vars, self._classes[-2::-1]), vars(self._owner)]
        found = {f"self.{k}": x for s in spaces for k, x in s.items() if not k.startswith(_SKIPPED)}
        found |= {_STATE + name: x for name, x in vars(found.pop("self.state")).items()}
        found |= {k: type(found[k]) for k in withheld if _can_be_withheld(found.get(k))}
        return found | {"a hook for all modules": torch_private.GLOBAL_HOOKS}

    def surroundings(self, withheld: Collection[str] = ()) -> Surroundings:
        ignored = self._owner, self._owner.scheduled, self._owner._treadle, *self._deciding
        return Surroundings(functools.partial(self._look, withheld), ignored)

    def record(
        self, make: Callable[[Shown], Recording], values: Collection[str], whole: Surroundings
    ) -> tuple[Recording | Exception, set[str]]:
        """A recording or why there is none, and what it was made without."""
        while True:
            optional = {*self.changing, *whole.large, *values} - self.needed - whole.unseen.keys()
            withheld = optional | whole.unseen.keys()
            try:
                made = self.record_without(withheld, make, whole.unseen)
                # A test of a value's type is no use of it, but shows in what the step then does.
                if not optional - self._usual or (
                    made.operators == self.record_without(withheld - optional, make).operators
                ):
                    return made, withheld
                self.needed |= optional - self._usual
            except Exception as error:
                if isinstance(error, TypeError):  # Compiled code may refuse one without using it.
                    self.needed |= optional - self._usual
                if not optional & self.needed:
                    return error, withheld

    def record_without(
        self, withheld: set[str], make: Callable[[Shown], Recording], unseen: Any = ()
    ) -> Recording:
        def refuse(name: str) -> None:
            self.needed.add(name)
            hidden = f"{unseen[name]}, whose state cannot be seen" if name in unseen else name
            raise CannotRecordError(f"it uses {hidden}")

        def shown(name: str, value: Any) -> Any:
            is_withheld = name in withheld and _can_be_withheld(value)
            return Withheld(functools.partial(refuse, name)) if is_withheld else value

        own, state = vars(self._owner), self._owner.state
        withheld = withheld | {f"self.{name}" for name in _ACTIONS}
        with Snapshot().entries(own):
            names = [name for name in dir(self._owner) if f"self.{name}" in withheld]
            own |= {name: shown(f"self.{name}", getattr(self._owner, name)) for name in names}
            own["state"] = dataclasses.replace(
                state, **{name: shown(_STATE + name, x) for name, x in vars(state).items()}
            )
            return make(shown)


def _can_be_withheld(value: Any) -> bool:
    """Nothing can stand in for the others in a test with `is`."""
    return value is not None and type(value) is not bool
