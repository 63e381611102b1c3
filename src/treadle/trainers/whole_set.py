"""A metric function's value on a whole set, which for F1 or AUC is no mean of its batches'."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loop.joining import flatten
from treadle.plugins import Plugin
from treadle.reporting.metrics import Means
from treadle.task import Task
from treadle.trainers import held_batches, targets
from treadle.trainers.held_batches import Held, UnjoinableError
from treadle.values import Mean, Sum

#: Of one rank's outputs and targets.
MOST_BYTES = 128 * 2**20
#: A function counts as a mean if the mean over the batches is within this share of its true value.
_TOLERANCE = 1e-3
#: What a function may be a mean over. The first that fits is taken.
_BASES = ("labels", "labels after the first", "samples")
#: For each value and basis: its mean over some batches, and its true value for them.
Evidence = dict[tuple[str, str], tuple[float, float]]


class WholeSet(Plugin[Task]):
    """Holds a set's outputs and targets, and calls each of a trainer's metric functions once.

    Where they cannot be joined, it calls the functions for each batch. It then measures, on the
    batches that it holds, whether the mean of those values is the true one.
    """

    def __init__(self, functions: Mapping[str, Any], names_keys: bool) -> None:
        """With `names_keys`, a function's name goes before the keys of a dict that it returns."""
        self._functions, self._names_keys = functions, names_keys
        self._world, self._device = World(), torch.device("cpu")
        self.reset()

    def set_metric(self, trainer: Task) -> Any:
        self._world, self._device = trainer.world.data, trainer.device
        return self if self._functions else None

    def reset(self) -> None:
        self._held: list[Held] = []
        self._rows = self._row_bytes = 0
        #: Once the set has proved too large, each batch goes into these at once.
        self._means: Means | None = None
        self._evidence: Evidence = {}

    def add(self, batch: Held) -> None:
        if self._means is not None:
            return self._add_values(batch, self._means)
        self._rows += batch.rows
        self._row_bytes = max(self._row_bytes, batch.row_bytes())  # Padding may widen them all.
        if self._rows * self._row_bytes <= MOST_BYTES:
            return self._held.append(batch.copy())
        held = self._held if len(self._held) > 1 else [*self._held, batch]
        if len(held) == len(held[0].parts()) == 1:  # One sample shows nothing.
            return self._held.append(batch.copy())
        is_left = held is self._held
        self._held = held
        self._means = self._give_up_joining()
        if is_left:
            self._add_values(batch, self._means)

    def compute(self) -> dict[str, float]:
        world = self._world
        try:
            if not world.max([self._means is not None])[0] and (whole := self._joined()):
                values = world.jointly(lambda: self._call(whole))
                return world.broadcast({name: _number(value) for name, value in values.items()})
            means = world.jointly(lambda: self._means or self._give_up_joining())
            return self._chosen_means(means.compute(world), world.gather(self._evidence))
        finally:
            self.reset()

    def _joined(self) -> Held | None:
        held = self._held
        if self._world.size > 1:
            own = [one.to(torch.device("cpu")) for one in held]
            held = [one for theirs in self._world.gather(own) for one in theirs]
            held = [one.to(self._device) for one in sorted(held, key=lambda one: one.number)]
        try:
            return held_batches.join(held) if held else None
        except UnjoinableError:
            return None

    def _call(self, batch: Held) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, function in self._functions.items():
            with torch.autocast(self._device.type, enabled=False):
                result = targets.score(function, batch.output, batch.target)
            prefix = name if self._names_keys or not isinstance(result, Mapping) else ""
            own = _named(prefix, result)
            if twice := own.keys() & {*values, "loss"}:
                raise ConfigError(
                    f"the metric '{name}' gives '{min(twice)}', which is another value's name. "
                    "Pass the metrics as a dict, whose names then go before their keys."
                )
            values |= own
        return values

    # A set that cannot be joined

    def _add_values(self, batch: Held, means: Means) -> None:
        if counts := batch.counts():
            for name, value in self._call(batch).items():
                if isinstance(value, Mean | Sum):  # The function has said what it is over.
                    means.add(f"declared:{name}", value, 1.0)
                    continue
                for basis, count in zip(_BASES, counts, strict=True):
                    means.add(f"{basis}:{name}", value, count)

    def _give_up_joining(self) -> Means:
        held, self._held, means = self._held, [], Means(totals_sums=True)
        for batch in held:
            self._add_values(batch, means)
        if len(held) < held_batches.PARTS:
            held = [part for batch in held for part in batch.parts()]
        self._evidence = self._measure(held)
        return means

    def _measure(self, held: list[Held]) -> Evidence:
        """Empty if there is nothing to compare, or the functions cannot take these batches."""
        means = Means(totals_sums=True)
        try:
            alike = held_batches.made_alike(held) if len(held) > 1 else []
            for batch in alike:
                self._add_values(batch, means)
            true = self._call(held_batches.join(alike, roughly=True)) if alike else {}
        except Exception:
            return {}
        places = {_parts_of(key): mean for key, mean in means.compute(World()).items()}
        return {
            place: (mean, _number(true.get(place[1], math.nan))) for place, mean in places.items()
        }

    def _chosen_means(self, means: Mapping[str, float], ranks: list[Evidence]) -> dict[str, float]:
        by_place, found = {_parts_of(key): mean for key, mean in means.items()}, {}
        for name in dict.fromkeys(name for _, name in by_place):
            errors = {
                basis: max(_error(*theirs[basis, name]) for theirs in seen)
                for basis in _BASES
                if (seen := [theirs for theirs in ranks if (basis, name) in theirs])
            }
            if ("declared", name) in by_place:
                errors = {"declared": 0.0}
            # Errors that differ only by rounding are equal.
            basis = min(errors, key=lambda one: round(errors[one], 5), default="")
            if not basis or errors[basis] > _TOLERANCE:
                _refuse(name, errors.get(basis))
            found[name] = by_place.get((basis, name), math.nan)
        return found


def _parts_of(key: str) -> tuple[str, str]:
    basis, _, name = key.partition(":")
    return basis, name


def _named(name: str, result: Any) -> dict[str, Any]:
    if isinstance(result, Mean | Sum):
        return {name: result}
    if not isinstance(result, Mapping):
        return flatten(name, result)
    entries = (_named(f"{name}/{key}" if name else str(key), x) for key, x in result.items())
    return {key: value for entry in entries for key, value in entry.items()}


def _number(value: Any) -> float:
    return float(value.value if isinstance(value, Mean | Sum) else value)


def _error(mean: float, true: float) -> float:
    if mean == true or not (math.isfinite(mean) or math.isfinite(true)):
        return 0.0  # A model that has diverged is no fault of the metric.
    error = abs(mean - true) / max(abs(true), 1e-3)
    return error if math.isfinite(error) else math.inf


def _refuse(name: str, error: float | None) -> None:
    cause = f"whether '{name}' is a mean over them cannot be told"
    if error is not None:
        cause = f"'{name}' is no mean over them: that would be off by {error:.1%}"
    raise ConfigError(
        f"a set's batches differ in shape or exceed {MOST_BYTES / 2**20:g} MiB, so they cannot be "
        f"joined for a metric function, and {cause}. Pass a metric object with update, compute "
        "and reset, such as a treadle.metrics.Gathered that keeps only what it needs. If it is a "
        "mean, return treadle.Mean(value, count)."
    )
