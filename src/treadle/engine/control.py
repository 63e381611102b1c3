"""What is due after a step and when the run ends, decided alike on every rank."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.config import Interval, TrainConfig
from treadle.config.length import RunLength, limits
from treadle.config.options import SetConfig
from treadle.distributed.reducers import Tally
from treadle.distributed.world import World, sum_by_name, unless_lost
from treadle.evaluation.monitor import Monitor
from treadle.state import COUNTER_OF_UNIT, Requests, State
from treadle.system.signals import WATCHED, Signals

log = logging.getLogger(__name__)
#: A rank's flags, by the signal that it has had.
_SIGNAL_FLAGS = {
    had: {"signalled": had != 0, **{name: had == number for name, number in WATCHED.items()}}
    for had in (0, *WATCHED.values())
}
_ON_CTRL_C = "Saving and stopping after this step. Press Ctrl-C again to abandon the step."
_TRIGGERS = ("log", "save", "keep", "epoch_end", "copy_back", "pictures")


class Trigger:
    """Something that recurs. It is due until it is done, so an interruption cannot lose it."""

    def __init__(self, every: str, state: State, at_start: bool = False) -> None:
        self._interval, self._state, self._at_start = Interval.parse(every), state, at_start
        self.never = self._interval.unit == "never"
        self.counter = COUNTER_OF_UNIT.get(self._interval.unit, "step")
        self.is_timed = self.counter == "seconds"
        #: The last step at which it was done, on schedule or not.
        self.last_step = -1
        self._count_from(State().state_dict())

    def _count_from(self, counters: dict[str, float]) -> None:
        every = self._interval.amount
        self._counters = counters
        count = counters.get(self.counter, 0)
        if self.never or self.is_timed:  # Work that outlasts it must not be due again.
            self.next = math.inf if self.never else count + every
        else:
            self.next = (count // every + 1) * every

    def due(self) -> bool:
        if self._at_start and self._state.step == 0 and self.last_step < 0:
            return True
        return bool(getattr(self._state, self.counter) >= self.next)

    def may_follow_step(self, epoch_steps: int | None) -> bool:
        """Whether it could be due once the step that is running has been counted."""
        state = self._state
        if self.counter == "epoch":
            return state.epoch + 1 >= self.next and state.epoch_step + 1 >= (epoch_steps or 0)
        count = getattr(state, self.counter)
        usual = count / state.step if state.step else math.inf
        return bool(count + (1 if self.counter == "step" else 2 * usual) >= self.next)

    def done(self) -> None:
        self.last_step = self._state.step
        if getattr(self._state, self.counter) >= self.next:
            self._count_from(self._state.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"counters": self._counters, "last_step": self.last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_step = state["last_step"]
        self._count_from(state["counters"])


class Control:
    """The counters, the triggers, the limits and the reasons to stop.

    No rank acts on what it alone knows, such as a signal or its clock. It puts that into `flags`,
    which are all-reduced with the gradients, and every rank then `accept`s the same sums.
    """

    def __init__(self, config: TrainConfig, state: State, world: World, monitor: Monitor) -> None:
        self._config, self._state, self._world = config, state, world
        self.monitor = monitor
        self._limits = [(name, COUNTER_OF_UNIT[unit], n) for name, unit, n in limits(config)]

        self.log = Trigger(config.log_every, state)
        self.save = Trigger(config.save_every, state)
        self.keep = Trigger(config.keep_every, state)
        self.epoch_end = Trigger("1 epoch", state)
        self.copy_back = Trigger(config.ema.copy_back_every if config.ema else "never", state)
        usual = "never" if monitor.sets else config.validate_every
        self.pictures = Trigger(config.pictures.train_every or usual, state)
        self.validation: dict[str, Trigger] = {}
        for name in monitor.sets:
            options = config.validation.get(name, SetConfig())
            self.validation[name] = Trigger(
                options.every or config.validate_every, state, options.at_start
            )
        self.triggers = {
            **{name: getattr(self, name) for name in _TRIGGERS},
            **{f"set.{name}": trigger for name, trigger in self.validation.items()},
        }
        # The EMA is copied back within a step.
        self.between_steps = [
            t for t in self.triggers.values() if t is not self.copy_back and not t.never
        ]

        #: The counters when the latest epoch began, under which a resume repeats its hook.
        self.epoch_start: dict[str, float] = {}
        #: The steps that this call of `fit` has taken.
        self.steps_taken = 0
        self.steps_without_loss = 0

        # What this rank knows.
        self.signals = Signals(world.size > 1, _ON_CTRL_C if world.is_main else "")
        self.requests = Requests()
        self.own_save_failed = False
        self._timed_until = time.monotonic()
        # What all ranks know.
        self.signal = 0
        self.stop_requested = self.save_failed = False
        self.save_requested = self.keep_requested = False

    # Agreeing with the other ranks

    def flags(self) -> Tally:
        return {
            "elapsed": time.monotonic() - self._timed_until if self._world.is_main else 0.0,
            **vars(self.requests),
            "save_failed": self.own_save_failed,
            **_SIGNAL_FLAGS[self.signals.received],
        }

    def accept(self, sums: Tally) -> None:
        self._state.seconds += sums["elapsed"]
        self._timed_until += sums["elapsed"]
        self.stop_requested, self.save_failed = bool(sums["stop"]), bool(sums["save_failed"])
        self.save_requested, self.keep_requested = bool(sums["save"]), bool(sums["keep"])
        if sums["signalled"]:
            self.signal = next(number for name, number in WATCHED.items() if sums[name])

    def sync(self) -> None:
        """All-reduce the flags on their own, between steps."""
        if self._world.size == 1:
            return self.accept(self.flags())
        with unless_lost():
            self.accept(sum_by_name(self._world, self.flags()))

    # Counting

    def between_epochs(self) -> bool:
        """An epoch whose loader failed at once has begun, though it has had no step."""
        state = self._state
        return state.epoch_step == 0 and self.epoch_start.get("epoch") != state.epoch

    def begin_epoch(self) -> None:
        self.epoch_start = {k: v for k, v in self._state.state_dict().items() if k != "seconds"}

    def count_step(self, samples: int, tokens: float, skipped: bool, had_loss: bool) -> None:
        state = self._state
        state.step += 1
        state.epoch_step += 1
        state.samples += samples
        state.tokens += int(tokens) if tokens == int(tokens) else tokens
        state.skipped_steps += skipped
        self.steps_taken += 1
        self.steps_without_loss = 0 if had_loss else self.steps_without_loss + 1
        if self.steps_without_loss == self._config.max_bad_steps and self._world.is_main:
            count = self.steps_without_loss
            log.warning("%d steps in a row had no loss, and were skipped.", count)

    def count_validation(
        self, sets: Sequence[str], metrics: Mapping[str, float]
    ) -> dict[str, float]:
        """Rank the metrics. Returns those that count for patience and plateaus.

        One that only closes the run does not count, so a stopped run continues as if unbroken.
        """
        on_schedule = [name for name in sets if self.validation[name].due()]
        if any(self.validation[name].is_timed for name in sets):
            self.sync()  # The next interval begins now, and not before the validation.
        for name in sets:
            self.validation[name].done()
        self.monitor.rank(metrics, self._state.step)
        return self.monitor.count(metrics, on_schedule)

    # Deciding

    def stop_reason(self) -> str | None:
        for name, counter, limit in self._limits:
            if getattr(self._state, counter) >= limit:
                return name
        patience = self._config.patience
        if patience is not None and self.monitor.waited >= patience:
            return "patience"
        return "requested" if self.stop_requested else None

    def anything_due(self) -> bool:
        """Whether the loop has work between steps, which is seldom so.

        A job's first two steps are followed by checks.
        """
        counters = vars(self._state)
        for trigger in self.between_steps:
            if counters[trigger.counter] >= trigger.next:
                return True
        is_urgent = self.signal or self.save_failed or self.save_requested
        return bool(is_urgent or self.steps_taken <= 2 or self.stop_reason())

    def may_log(self, length: RunLength) -> bool:
        is_last = self._state.step + 1 == length.total("steps")
        return is_last or self.log.may_follow_step(length.epoch_steps)

    def only_logs_are_due(self) -> bool:
        others = [trigger.due() for trigger in self.between_steps if trigger is not self.log]
        return not (any(others) or self.signal or self.save_requested or self.stop_reason())

    def is_due(self, trigger: Trigger) -> bool:
        """Whether a trigger is due, or the run ends at a step that has not had it."""
        owed = self.stop_reason() is not None and trigger.last_step != self._state.step
        return trigger.due() or owed
