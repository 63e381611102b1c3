"""Warm-up, hold and decay, for optimiser settings and for scalars of the user's own."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.config import Interval
from treadle.config.edits import ReadDict
from treadle.config.length import RunLength
from treadle.config.options import ScheduleConfig
from treadle.errors import ConfigError, listing
from treadle.optim.groups import assign, kind_of
from treadle.optim.optimizer import OptimizerAdapter
from treadle.state import State

log = logging.getLogger(__name__)
OPTIMIZER_SETTINGS = ("lr", "weight_decay", "momentum", "beta1")


class ScheduledValues(ReadDict):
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


_LEFT: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}
_UNITS = ("steps", "samples", "tokens")


class Curve:
    """A schedule's shape. It is counted in steps, or in samples or tokens if those alone are known.

    The warm-up and the hold may need another unit than the decay, as steps do beside `max_tokens`.
    """

    def __init__(self, name: str, config: ScheduleConfig, length: RunLength) -> None:
        self._config = config
        rise = [Interval.parse(config.warmup), Interval.parse(config.hold)]
        cooldown = Interval.parse(config.cooldown or "0 steps")
        rises = [u for u in _UNITS if None not in [length.convert(part, u) for part in rise]]
        decays = [u for u in _UNITS if length.total(u) and length.convert(cooldown, u) is not None]
        if config.decay == "constant":
            decays = rises
        if not (rises and decays):
            raise ConfigError(
                f"'schedules.{name}' needs lengths that this run cannot tell. Set max_steps or "
                "steps_per_epoch, and give its parts in steps or in the unit of the run's limit."
            )
        shared = [unit for unit in rises if unit in decays]
        self.unit, self._decay_unit = (shared[0],) * 2 if shared else (rises[0], decays[0])
        #: The warm-up, the hold and the cooldown.
        self.parts: list[float] = [length.convert(part, self.unit) or 0 for part in rise]
        self.parts.append(length.convert(cooldown, self._decay_unit) or 0)
        self._total = length.total(self._decay_unit)
        #: The count of the decay's unit at which the hold ended, where that has another unit.
        self.decay_from: float | None = None
        taken = sum(self.parts) if shared else self.parts[2]
        if self._total is not None and taken > self._total:
            raise ConfigError(
                f"'schedules.{name}' is longer than the run: its parts take {taken} "
                f"{self._decay_unit} of {self._total}. Shorten them, or raise the limit."
            )

    def __str__(self) -> str:
        names = ("warm-up", "hold", "cooldown")
        parts = [f"{n} {x:,.0f} {self.unit}" for n, x in zip(names, self.parts, strict=True) if x]
        end = f" until {self._total:,} {self._decay_unit}" if self._total else ""
        return ", ".join([*parts, self._config.decay + end * (self._config.decay != "constant")])

    def value(self, count: Callable[[str], float], peak: float) -> float:
        config, t = self._config, count(self.unit)
        warmup, hold, cooldown = self.parts
        if t < warmup:
            return config.start + (peak - config.start) * t / warmup
        if t < warmup + hold or config.decay == "constant" or not self._total:
            return peak
        t, start = count(self._decay_unit), warmup + hold
        if config.cooldown is not None:
            start = self._total - cooldown
        elif self.unit != self._decay_unit:
            start = self.decay_from = t if self.decay_from is None else self.decay_from
        done = min(1.0, max(0.0, t - start) / max(self._total - start, 1))
        return config.end + (peak - config.end) * _LEFT[config.decay](done)


class Schedules:
    """`apply` writes the values for the coming step into the optimisers and `values`."""

    def __init__(
        self,
        configs: Mapping[str, ScheduleConfig],
        length: RunLength,
        optimizers: Sequence[OptimizerAdapter],
        values: ScheduledValues,
    ) -> None:
        self._values, self._length, values.read = values, length, {}
        self._curves: dict[str, Curve] = {}
        #: After a change of the batch or the ranks, this is the step that an unbroken run of the
        #: present kind would have reached, less the true step.
        self.offset = 0.0
        self._named: list[tuple[str, Curve, float]] = []
        self._settings: list[tuple[str, Curve, float, OptimizerAdapter, float]] = []
        for given, config in configs.items():
            curve = self._curves[given] = Curve(given, config, length)
            if (name := given.lower()) not in OPTIMIZER_SETTINGS:
                if config.peak is None:
                    raise ConfigError(
                        f"'schedules.{given}' needs a peak, since it is not one of the optimiser "
                        f"settings ({', '.join(OPTIMIZER_SETTINGS)})."
                    )
                self._named.append((given, curve, config.peak))
                continue
            for owner in optimizers:
                usual = _usual(name, owner)
                peak = usual if config.peak is None else config.peak
                self._settings.append((name, curve, peak, owner, usual))
        #: The steps of the schedules in one of the run's, if an epoch is not of the usual length.
        self.pace = 1.0
        #: The factors by which hooks have edited each group's rate, for each phase.
        self._edits: dict[str, list[float]] = {}

    def rescale(self, optimizer: OptimizerAdapter, factors: Sequence[float]) -> None:
        earlier = [*self._edits.get(optimizer.name, ()), *[1.0] * len(factors)]
        self._edits[optimizer.name] = [a * b for a, b in zip(earlier, factors, strict=False)]

    def describe(self) -> dict[str, str]:
        return {name: str(curve) for name, curve in self._curves.items()}

    def settings(self) -> dict[str, float]:
        """The values of the user's own scalars, for the log."""
        values = dict(dict.items(self._values))  # The log does not count as a reader.
        return {f"train/scheduled/{name}": values[name] for name, _, _ in self._named}

    def report_unread(self) -> None:
        """Warn of each of the user's own scalars that no step or hook has read so far."""
        for name in [name for name, _, _ in self._named if name not in self._values.read]:
            self._values.read[name] = True
            log.warning(
                "Nothing has read the schedule '%s', so it has had no effect. Read it as "
                "self.scheduled[%r]. Only %s reach the optimiser by themselves.",
                *(name, name, listing(OPTIMIZER_SETTINGS)),
            )

    def state_dict(self) -> dict[str, Any]:
        curves = {name: [*curve.parts, curve.decay_from] for name, curve in self._curves.items()}
        return {
            "offset": self.offset,
            "pace": self.pace,
            "edits": dict(self._edits),
            "curves": curves,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.offset, self.pace, self._edits = state["offset"], state["pace"], dict(state["edits"])
        for name, saved in state["curves"].items():
            *self._curves[name].parts, self._curves[name].decay_from = saved

    def rescaled(
        self, saved: Mapping[str, Any], before: RunLength, step: int, unchanged: set[str]
    ) -> dict[str, Any]:
        """A state that goes on at the share of the run that is done, though its length differed.

        The `unchanged` curves also keep the shares of their parts. The others take their new ones.
        """
        now, then = self._length.total("steps"), before.total("steps")
        ratio = now / then if now and then else 1.0
        offset = saved["offset"] if ratio == 1 else (step + saved["offset"]) * ratio - step
        if now is not None and now == self._length.config.max_steps:
            offset = 0.0
        curves = {}
        for name in unchanged & saved["curves"].keys():
            *parts, decay_from = saved["curves"][name]
            factor = ratio if self._curves[name].unit == "steps" else 1
            curves[name] = [*(part * factor for part in parts), decay_from]
        return {**saved, "offset": offset, "curves": curves}

    def apply(self, state: State) -> None:
        def count(unit: str) -> float:
            return state.count(unit) + (self.offset if unit == "steps" else 0)

        for name, curve, peak in self._named:
            self._values[name] = curve.value(count, peak)
        for name, curve, peak, owner, usual in self._settings:
            value = self._values[name] = curve.value(count, peak)
            edits = self._edits.get(owner.name, ()) if name == "lr" else ()
            groups = zip(owner.raw.param_groups, owner.initial, strict=False)
            for index, (group, initial) in enumerate(groups):
                if _key(name) not in initial:  # One of several optimisers may have no such setting.
                    continue
                setting = (
                    value
                    * _ratio(name, initial, usual)
                    * (edits[index] if index < len(edits) else 1)
                )
                assign(
                    group,
                    _key(name),
                    (setting, *group["betas"][1:]) if name == "beta1" else setting,
                )


def _key(name: str) -> str:
    return "betas" if name == "beta1" else name


def _read(name: str, group: Mapping[str, Any]) -> float:
    return float(group["betas"][0] if name == "beta1" else group[name])


def _ratio(name: str, group: Mapping[str, Any], usual: float) -> float:
    """A group's own value, as a multiple of the one that a schedule speaks of."""
    ratio = _read(name, group) / usual if usual else 1.0
    # timm leaves its layer decay to the scheduler. Others have applied it already.
    scale = group.get("lr_scale", 1.0) if name == "lr" else 1.0
    return ratio if math.isclose(ratio, scale) else float(ratio * scale)


def _usual(name: str, owner: OptimizerAdapter) -> float:
    """The value that a schedule speaks of."""
    values = [_read(name, group) for group in owner.initial if _key(name) in group]
    if not values:
        kind = kind_of(owner.raw)
        raise ConfigError(f"'schedules.{name}' cannot apply: {kind} has no setting '{name}'.")
    scheduler = owner.schedulers[0].raw
    cycled = name in ("momentum", "beta1") and getattr(scheduler, "cycle_momentum", False)
    if scheduler is not None and (name == "lr" or cycled):
        raise ConfigError(
            f"'schedules.{name}' and the scheduler {type(scheduler).__name__} would both set "
            f"{name}. Keep one of them."
        )
    default = _read(name, owner.raw.defaults) if _key(name) in owner.raw.defaults else 0
    scales = [group.get("lr_scale", 1) if name == "lr" else 1 for group in owner.initial]
    is_scaled = any(
        math.isclose(x, default * scale) for x, scale in zip(values, scales, strict=False)
    )
    usual = default if default and (default in values or is_scaled) else max(values)
    if not usual and len(values) > 1:
        raise ConfigError(
            f"'schedules.{name}' cannot tell which groups it is for, since all have {name} 0. Set "
            f"optimizer.{name} to the peak."
        )
    return usual
