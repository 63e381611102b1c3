"""How long a run is."""

import math
from dataclasses import dataclass

from treadle.config.options import TrainConfig
from treadle.config.quantities import Interval
from treadle.errors import ConfigError

#: The options that end a run, with the unit that each counts.
LIMITS = {
    "max_epochs": "epochs",
    "max_steps": "steps",
    "max_samples": "samples",
    "max_tokens": "tokens",
    "max_time": "seconds",
}


def limits(config: TrainConfig) -> list[tuple[str, str, float]]:
    """The limits that are set: each one's option, unit and amount."""
    chosen = [
        (name, unit, Interval.parse(value).amount if unit == "seconds" else value)
        for name, unit in LIMITS.items()
        if (value := getattr(config, name))
    ]
    if not chosen:
        *most, last = LIMITS
        raise ConfigError(f"the run has no limit. Set {', '.join(most)} or {last}.")
    return chosen


@dataclass
class RunLength:
    """Converts between units, as far as the loader's own numbers allow."""

    config: TrainConfig
    #: The steps and the samples of one pass over the loader. None means unknown.
    pass_steps: int | None
    pass_samples: int | None
    #: Samples in a full step, over all ranks.
    step_samples: int | None

    @property
    def epoch_steps(self) -> int | None:
        return self.config.steps_per_epoch or self.pass_steps

    def ends_with_epochs(self) -> bool:
        epochs, steps = self.config.max_epochs, self.epoch_steps
        return bool(epochs and steps and self.total("steps") == epochs * steps)

    def total(self, unit: str) -> int | None:
        """The run's length by the first limit that is known to be reached."""
        lengths = [
            self.convert(Interval(n, limit_unit), unit) for _, limit_unit, n in limits(self.config)
        ]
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
