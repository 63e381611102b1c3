"""How long a run is, and when things recur in it."""

import math
from dataclasses import dataclass
from typing import Any

from treadle.config import Interval, TrainConfig
from treadle.errors import ConfigError
from treadle.state import COUNTER_OF_UNIT, State


def limits(config: TrainConfig) -> list[tuple[str, str, float]]:
    """The limits that are set: each one's option, unit and amount."""
    seconds = Interval.parse(config.max_time).amount if config.max_time else None
    given = [
        ("max_epochs", "epochs", config.max_epochs),
        ("max_steps", "steps", config.max_steps),
        ("max_samples", "samples", config.max_samples),
        ("max_time", "seconds", seconds),
    ]
    if not (chosen := [(name, unit, amount) for name, unit, amount in given if amount]):
        raise ConfigError(
            "the run has no limit. Set max_epochs, max_steps, max_samples or max_time."
        )
    return chosen


@dataclass
class RunLength:
    """Converts between units, as far as the loader's own figures allow."""

    config: TrainConfig
    #: Of one pass over the loader, and None where unknown.
    pass_steps: int | None
    pass_samples: int | None
    #: Samples in a full step, over all ranks.
    step_samples: int | None

    @property
    def epoch_steps(self) -> int | None:
        return self.config.steps_per_epoch or self.pass_steps

    def total(self, unit: str) -> int | None:
        """The run's length by the first limit that is known to be reached."""
        lengths = [self.convert(Interval(n, own), unit) for _, own, n in limits(self.config)]
        return min((length for length in lengths if length is not None), default=None)

    def convert(self, interval: Interval, unit: str) -> int | None:
        amount = interval.amount
        if interval.unit == unit or not amount:
            return round(amount)
        if interval.unit == "percent":
            total = self.total(unit)
            return None if total is None else round(total * amount / 100)
        if unit == "epochs":
            steps = self.convert(interval, "steps")
            return math.ceil(steps / self.epoch_steps) if steps and self.epoch_steps else None
        if unit == "steps" and interval.unit == "epochs" and self.epoch_steps:
            return round(amount * self.epoch_steps)
        if unit == "steps" and interval.unit == "samples" and self.step_samples:
            if not (self.pass_samples and self.pass_steps):
                return math.ceil(amount / self.step_samples)
            passes, rest = divmod(round(amount), self.pass_samples)
            return passes * self.pass_steps + math.ceil(rest / self.step_samples)
        return None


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
