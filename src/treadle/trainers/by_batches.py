"""A metric function's mean over batches that cannot be joined, and whether that is right."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.reporting.metrics import Means
from treadle.trainers import held_batches
from treadle.trainers.held_batches import BASES, Held
from treadle.values import Mean, Sum

#: Values that differ by less than this share are the same, but for rounding.
_TOLERANCE = 1e-3
#: The basis of a value that is a `Mean` or a `Sum`, and so needs no measurement.
_DECLARED = "declared"


class ByBatches:
    """`call` gives the functions' values for a batch, by name.

    A function is a mean if its value for two batches together is the mean of its values for each.
    That is measured for a few samples of each batch, together with a few of the batch before.
    """

    def __init__(self, call: Callable[[Held], dict[str, Any]]) -> None:
        self._call = call
        self._means = {basis: Means(totals_sums=True) for basis in (*BASES, _DECLARED)}
        self._previous: Held | None = None
        #: By name and basis: the largest error in a measurement that could have shown one.
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)
        #: By name: the batches' values; and the names whose values depend on how they are laid out.
        self._seen: dict[str, set[float]] = defaultdict(set)
        self._need_layout: set[str] = set()

    def add(self, batch: Held, is_held: bool) -> None:
        """If the set `is_held`, its positions may be joined, so all of those must be tried."""
        if not (counts := batch.counts()):
            return
        values = self._call(batch)
        plain = {name: x for name, x in values.items() if not isinstance(x, Mean | Sum)}
        for name, value in values.items():
            for basis, count in counts.items() if name in plain else [(_DECLARED, 1.0)]:
                self._means[basis].add(name, value, count)
        if not plain:
            return
        parts = [part for part in batch.parts() if part.counts()]
        for name, value in plain.items():
            self._seen[name].add(value)
        if plain.keys() - self._need_layout:
            self._try_positions(*((batch, plain) if is_held else (parts[0], None)))
        # Until each function has been measured, any sample may be the one that tells.
        chosen = parts[:1] if all(self._errors.get(name) for name in plain) else parts
        self.measure([self._previous, *chosen] if self._previous else chosen)
        self._previous = parts[-1].copy()

    def _try_positions(self, batch: Held, values: dict[str, Any] | None) -> None:
        try:
            values, flat = values or self._call(batch), self._call(held_batches.by_positions(batch))
            same = {n for n in self._seen if _error_of(values[n], flat[n]) <= _TOLERANCE}
        except Exception:  # A function need not take a batch that was made for a measurement.
            same = set()
        self._need_layout |= self._seen.keys() - same

    def measure(self, batches: Sequence[Held]) -> None:
        with contextlib.suppress(Exception):
            alike = [one for one in held_batches.made_alike(batches) if one.counts()]
            apart, counts = list(map(self._call, alike)), [one.counts() for one in alike]
            for name, true in self._call(held_batches.join(alike)).items():
                if isinstance(true, Mean | Sum):
                    continue
                values = [one[name] for one in apart]
                if len({true, *values}) == 1:  # Any function would pass.
                    continue
                for basis in BASES:
                    weights = [one[basis] for one in counts]
                    total = sum(x * weight for x, weight in zip(values, weights, strict=True))
                    error = _error_of(total / (sum(weights) or math.nan), true)
                    self._errors[name][basis] = max(error, self._errors[name].get(basis, 0))

    def needing_layout(self, world: World) -> set[str]:
        """The names whose values change if each position of a batch is made a sample."""
        return set().union(*world.gather(self._need_layout))

    def compute(self, world: World, cause: str, known: dict[str, float]) -> dict[str, float]:
        """The values beside those that are `known`. `cause` says why the set was not joined."""
        means = {basis: own.compute(world) for basis, own in self._means.items()}
        ranks = world.gather((dict(self._errors), dict(self._seen)))
        need_layout, found = self.needing_layout(world), known | means[_DECLARED]
        for name in [name for name in means["samples"] if name not in found]:
            measured = [errors[name] for errors, _ in ranks if errors.get(name)]
            worst = {basis: max((x[basis] for x in measured), default=0) for basis in BASES}
            fitting = [basis for basis in BASES if worst[basis] <= _TOLERANCE]
            values = {value for _, seen in ranks for value in seen.get(name, ())}
            if not fitting or (not measured and len(set(filter(math.isfinite, values))) > 1):
                _refuse(name, cause, is_measured=bool(measured))
            # If several fit, a function that needs whole samples is taken for a mean over those.
            basis = "samples" if "samples" in fitting and name in need_layout else fitting[0]
            found[name] = means[basis].get(name, math.nan)
        return found


def _error_of(value: float, true: float) -> float:
    if value == true or not (math.isfinite(value) or math.isfinite(true)):
        return 0.0  # A model that has diverged is no fault of the metric.
    error = abs(value - true) / max(abs(true), 1e-3)
    return error if math.isfinite(error) else math.inf


def _refuse(name: str, cause: str, is_measured: bool) -> None:
    verdict = f"'{name}' is no mean over them" if is_measured else ""
    verdict = verdict or f"whether '{name}' is a mean over them cannot be told"
    raise ConfigError(
        f"a set's batches cannot be joined for a metric function, since {cause}; and {verdict}. "
        "Pass a metric object with update, compute and reset, such as a treadle.metrics.Gathered "
        "that keeps only what it needs. If it is a mean, return treadle.Mean(value, count)."
    )
