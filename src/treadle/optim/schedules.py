"""Warm-up, hold and decay, for optimiser settings and for scalars of the user's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.config import Interval
from treadle.config.length import RunLength
from treadle.config.options import ScheduleConfig
from treadle.errors import ConfigError, listing
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.settings import assign
from treadle.state import State

OPTIMIZER_SETTINGS = ("lr", "weight_decay", "momentum", "beta1")


class ScheduledValues(dict[str, float]):
    def __missing__(self, name: str) -> float:
        raise KeyError(
            f"there is no schedule '{name}'. The config's schedules has: {listing(self)}"
        )


def final_values(configs: Mapping[str, ScheduleConfig]) -> dict[str, float]:
    """Where the schedules end, for a trainer that evaluates without having trained."""
    peaked = ((name, config, config.peak) for name, config in configs.items())
    return {
        n: peak if c.decay == "constant" else c.end for n, c, peak in peaked if peak is not None
    }


class Curve:
    """A schedule's shape. It is counted in steps, or in samples where only those are known."""

    def __init__(self, name: str, config: ScheduleConfig, length: RunLength) -> None:
        self._config = config
        parts = [Interval.parse(config.warmup), Interval.parse(config.hold)]
        for unit in ("steps", "samples"):
            warmup, hold = (length.convert(part, unit) for part in parts)
            total = length.total(unit)
            if warmup is not None and hold is not None and (total or config.decay == "constant"):
                break
        else:
            raise ConfigError(
                f"'schedules.{name}' needs lengths that this run cannot tell. Set max_steps or "
                "steps_per_epoch, and give warmup and hold in steps."
            )
        if total is not None and warmup + hold > total:
            raise ConfigError(
                f"'schedules.{name}' is longer than the run: warmup and hold take "
                f"{warmup + hold} {unit} of {total}. Shorten them, or raise the limit."
            )
        self._unit, self._warmup, self._hold, self._total = unit, warmup, hold, total

    def value(self, state: State, peak: float) -> float:
        config, t = self._config, state.count(self._unit)
        if t < self._warmup:
            return config.start + (peak - config.start) * t / self._warmup
        decay_from = self._warmup + self._hold
        if t < decay_from or config.decay == "constant" or not self._total:
            return peak
        done = min(1.0, (t - decay_from) / max(self._total - decay_from, 1))
        left = 1 - done if config.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return config.end + (peak - config.end) * left


class Schedules:
    """`apply` writes the values for the coming step into the optimisers and `values`."""

    def __init__(
        self,
        configs: Mapping[str, ScheduleConfig],
        length: RunLength,
        optimizers: Sequence[OptimizerAdapter],
        values: dict[str, float],
    ) -> None:
        self._values = values
        self._named: list[tuple[str, Curve, float]] = []
        self._settings: list[tuple[str, Curve, float, Any, list[float]]] = []
        for given, config in configs.items():
            curve = Curve(given, config, length)
            if (name := given.lower()) not in OPTIMIZER_SETTINGS:
                if config.peak is None:
                    raise ConfigError(
                        f"'schedules.{given}' needs a peak, since it is not one of the optimiser "
                        f"settings ({', '.join(OPTIMIZER_SETTINGS)})."
                    )
                self._named.append((given, curve, config.peak))
                continue
            for owner in optimizers:
                usual, ratios = _ratios(name, owner)
                peak = usual if config.peak is None else config.peak
                self._settings.append((name, curve, peak, owner.raw, ratios))

    def settings(self) -> dict[str, float]:
        """For the log: the values of the user's own scalars."""
        return {f"train/scheduled/{name}": self._values[name] for name, _, _ in self._named}

    def apply(self, state: State) -> None:
        for name, curve, peak in self._named:
            self._values[name] = curve.value(state, peak)
        for name, curve, peak, optimizer, ratios in self._settings:
            value = self._values[name] = curve.value(state, peak)
            for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
                if name == "beta1":
                    assign(group, "betas", (value * ratio, *group["betas"][1:]))
                else:
                    assign(group, name, value * ratio)


def _ratios(name: str, owner: OptimizerAdapter) -> tuple[float, list[float]]:
    """The value that a schedule speaks of, and each group's own as a multiple of it."""
    kind, key = type(owner.raw).__name__, "betas" if name == "beta1" else name
    if any(key not in group for group in owner.initial):
        raise ConfigError(f"'schedules.{name}' cannot apply: {kind} has no setting '{name}'.")
    scheduler = owner.scheduler.raw
    cycled = name in ("momentum", "beta1") and getattr(scheduler, "cycle_momentum", False)
    if scheduler is not None and (name == "lr" or cycled):
        raise ConfigError(
            f"'schedules.{name}' and the scheduler {type(scheduler).__name__} would both set "
            f"{name}. Keep one of them."
        )

    def read(group: Mapping[str, Any]) -> float:
        return float(group[key][0] if name == "beta1" else group[key])

    own = [read(group) for group in owner.initial]
    default = read(owner.raw.defaults)
    usual = default if default and default in own else max(own)
    if usual:
        return usual, [value / usual for value in own]
    if len(own) > 1:
        raise ConfigError(
            f"'schedules.{name}' cannot tell which groups it is for, since all have {name} 0. Set "
            f"optimizer.{name} to the peak."
        )
    return 0.0, [1.0]
