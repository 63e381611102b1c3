"""When things are due in a run, and when it ends."""

import math
from collections.abc import Collection
from typing import Any

from treadle.config import Interval, TrainConfig
from treadle.config.length import limits
from treadle.config.options import SetConfig
from treadle.state import COUNTER_OF_UNIT, State


class Cadence:
    """Something that recurs. It is due until it is done, so an interruption cannot lose it."""

    def __init__(self, every: str, state: State, at_start: bool = False) -> None:
        self._interval, self._state = Interval.parse(every), state
        self._at_start = at_start
        self._counters = State().counters()
        #: The last step at which it was done, on schedule or not.
        self.last_step = -1
        self._aim()

    def _aim(self) -> None:
        amount, unit = self._interval.amount, self._interval.unit
        self._counter, self._next = "step", math.inf
        if unit != "never":
            self._counter = COUNTER_OF_UNIT[unit]
            self._next = (self._counters[self._counter] // amount + 1) * amount

    def threshold(self) -> tuple[str, float]:
        """The counter of the state that makes it due, and at what value."""
        return self._counter, self._next

    def _reached(self) -> bool:
        return bool(getattr(self._state, self._counter) >= self._next)

    def due(self) -> bool:
        return self._reached() or (self._at_start and self._state.step == 0 and self.last_step < 0)

    def outstanding(self, closing: bool) -> bool:
        """Whether it is due, or owed because the run ends at a step that has not had it."""
        return self.due() or (closing and self.last_step != self._state.step)

    def done(self) -> None:
        self.last_step = self._state.step
        if self._reached():
            self._counters = self._state.counters()
            self._aim()

    def state_dict(self) -> dict[str, Any]:
        return {"counters": self._counters, "last_step": self.last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counters, self.last_step = state["counters"], state["last_step"]
        self._aim()


class Agenda:
    def __init__(self, config: TrainConfig, state: State, sets: Collection[str]) -> None:
        self._state, self._limits, self._profile = state, limits(config), config.profile
        self.logging = Cadence(config.log_every, state)
        self.saving = Cadence(config.save_every, state)
        self.epoch_end = Cadence("1 epoch", state)
        drawn = config.pictures.train_every or ("never" if sets else config.validate_every)
        self.drawing, self.draws = Cadence(drawn, state), drawn != "never"
        own = {name: config.validation.get(name, SetConfig()) for name in sets}
        self.validating = {
            name: Cadence(options.every or config.validate_every, state, options.at_start)
            for name, options in own.items()
        }
        #: By their keys in a checkpoint.
        self.cadences = {
            "cadence.log": self.logging,
            "cadence.save": self.saving,
            "cadence.epoch": self.epoch_end,
            "cadence.pictures": self.drawing,
            **{f"cadence.set.{name}": cadence for name, cadence in self.validating.items()},
        }
        self._quiet_until = [0.0] * 4

    def limit_reached(self) -> str | None:
        return next((name for name, unit, n in self._limits if self._state.count(unit) >= n), None)

    def is_quiet(self) -> bool:
        """Whether all counters are still short of what `look_ahead` found."""
        state, (steps, epochs, samples, seconds) = self._state, self._quiet_until
        return (
            state.step < steps
            and state.epoch < epochs
            and state.samples < samples
            and state.seconds < seconds
        )

    def look_ahead(self, first_step: int) -> None:
        """Note the value of each counter at which something is next due."""
        thresholds = [cadence.threshold() for cadence in self.cadences.values()]
        thresholds += [(COUNTER_OF_UNIT[unit], amount) for _, unit, amount in self._limits]
        edges = [first_step, *((self._profile.start, self._profile.stop) if self._profile else ())]
        thresholds += [("step", edge) for edge in edges if edge > self._state.step]
        self._quiet_until = [
            min((amount for counter, amount in thresholds if counter == wanted), default=math.inf)
            for wanted in ("step", "epoch", "samples", "seconds")
        ]
