"""Watches validation metrics, for the best checkpoints, patience and plateau schedulers."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle.checkpoint.retention import Ledger
from treadle.config import Interval, TrainConfig
from treadle.config.monitored import Monitored, metric_of
from treadle.errors import ConfigError, annotate, listing
from treadle.loggers.means import MetricLogger
from treadle.state import COUNTER_OF_UNIT, State

log = logging.getLogger(__name__)


class Ranking(NamedTuple):
    mode: str
    top_k: int | str


class Monitor:
    """`main` is the metric behind patience, plateau schedulers and the run's best checkpoint."""

    def __init__(
        self,
        config: TrainConfig,
        state: State,
        monitored: Monitored,
        for_schedulers: Collection[str | None],
    ) -> None:
        """`for_schedulers` are the metrics that plateau schedulers need."""
        self._config, self.sets, self.owner = config, monitored.sets, monitored.owner
        self.main, self.mode = monitored.main, monitored.mode(monitored.main)
        self._state, self._from = state, Interval.parse(config.monitor_from or "0 steps")
        self._watches: dict[str, Ranking] = {}
        #: The metrics on which something depends that the user asked for.
        self._required = set(filter(None, for_schedulers))
        if self.main:
            self._watches[self.main] = Ranking(self.mode, config.top_k)
            self._required |= {self.main} if config.monitor or config.patience else set()
        for name, options in config.validation.items():
            if options.monitor or options.mode or options.top_k is not None:
                metric, top_k = (
                    metric_of(name, options),
                    config.top_k if options.top_k is None else options.top_k,
                )
                self._watches[metric] = Ranking(monitored.mode(metric), top_k)
                self._required.add(metric)
        self.ledger = Ledger(config.keep_last, self.main)
        #: The best value of all, and the best that patience has accepted.
        self.best: float | None = None
        self._to_beat: float | None = None
        self._best_batches: int | None = None
        #: Validations since the last one that patience accepted.
        self.waited = 0
        #: The followed metrics that steps log, unless `on_valid_end` turns out to give them.
        self.training_values = {name for name in self._required if name.startswith("train/")}
        self.latest: float | None = None
        self._warned = False

    @property
    def has_begun(self) -> bool:
        """Before `monitor_from`, a value counts for neither the best checkpoints nor patience."""
        counter = COUNTER_OF_UNIT.get(self._from.unit)
        return counter is not None and getattr(self._state, counter) >= self._from.amount

    def modes(self) -> dict[str, str]:
        return {metric: watch.mode for metric, watch in self._watches.items()}

    def check(self, metrics: Mapping[str, float], validated: Collection[str]) -> None:
        for metric in sorted({*self._watches, *self._required}):
            owner = self.owner(metric)
            expected = owner in validated if owner else len(validated) == len(self.sets)
            self.training_values -= metrics.keys()
            if metric in metrics or not expected or metric in self.training_values:
                continue
            message = f"monitor '{metric}' was not produced by validation, which gave: "
            message += f"{listing(metrics, 30)}."
            if metric in self._required:
                error = ConfigError(f"{message} Set monitor to one of these.")
                annotate(error, "after a validation", state_is_whole=True)
                raise error
            if not self._warned:
                self._warned = True
                log.warning("The default %s Set monitor to keep best checkpoints.", message)

    def rank(self, metrics: Mapping[str, float], step: int) -> None:
        if not self.has_begun:
            return
        value, batches = metrics.get(self.main or "", math.nan), self._batches(self.main or "")
        if math.isfinite(value) and (batches or math.inf) > (self._best_batches or math.inf):
            # The earlier values were measured on less of the set.
            self.best, self._to_beat, self.waited = None, None, 0
        is_comparable = self.best is None or batches == self._best_batches
        if is_comparable and self._beats(value, self.best, 0):
            self.best, self._best_batches = value, batches
        for metric, watch in self._watches.items():
            if metric in metrics:
                score, batches = metrics[metric], self._batches(metric)
                self.ledger.offer(metric, watch.mode, watch.top_k, step, score, batches)

    def _batches(self, metric: str) -> int | None:
        """How much of its set a metric is measured on. None for all of it."""
        sets = self._config.validation.items() if metric not in self.training_values else ()
        owner = self.owner(metric)
        return min(
            (c.max_batches for n, c in sets if c.max_batches and owner in (n, None)), default=None
        )

    def count(self, metrics: Mapping[str, float], sets: Collection[str]) -> dict[str, float]:
        """Returns the metrics that come from these sets. The main one counts for patience."""
        counted = {k: x for k, x in metrics.items() if sets and self.owner(k) in (*sets, None)}
        if (value := counted.get(self.main or "")) is not None:
            self.latest = value
        if value is not None and self.has_begun:
            self.waited += 1
            if self._beats(value, self._to_beat, self._config.min_delta):
                self._to_beat, self.waited = value, 0
        return counted

    def count_epoch(self, metrics: MetricLogger, state: State, has_hook: bool) -> dict[str, float]:
        """Rank, count and return the epoch's means of the training values that are followed.

        If the run `has_hook` on_valid_end, that may yet give such a value at its first validation.
        """
        if not self.training_values:
            return {}
        means = metrics.end_epoch()
        is_first = state.epoch == 1 and not state.skipped_steps
        missing = sorted(self.training_values - means.keys())
        may_come = has_hook and self.sets and not any(map(self.owner, metrics.latest))
        if missing and is_first and not may_come:
            raise ConfigError(
                f"monitor '{missing[0]}' was neither logged by a step nor produced by validation."
            )
        metrics.add({f"{name}_epoch": value for name, value in means.items()})
        self.rank(means, state.step)
        return self.count(means, ["train"])

    def _beats(self, value: float, best: float | None, margin: float) -> bool:
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        return value < best - margin if self.mode == "min" else value > best + margin

    def state_dict(self) -> dict[str, Any]:
        return {
            "main": self.main,
            "modes": self.modes(),
            "best": self.best,
            "to_beat": self._to_beat,
            "batches": self._best_batches,
            "waited": self.waited,
            "latest": self.latest,
            "by_validation": self.main not in self.training_values,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load this after the ledger, whose ranking it reads."""
        afresh = "Scores would be mixed. Use a new run_dir with init_from."
        if state["best"] is not None and self.main not in (None, state["main"]):
            raise ConfigError(
                f"'monitor' cannot change from {state['main']} to {self.main} in a run. {afresh}"
            )
        for metric, watch in self._watches.items():
            if (
                self.ledger.best.get(metric)
                and state["modes"].get(metric, watch.mode) != watch.mode
            ):
                raise ConfigError(f"'mode' cannot change to {watch.mode} for {metric}. {afresh}")
            self.ledger.trim(metric, watch.top_k)
        self.best, self._to_beat, self.waited = state["best"], state["to_beat"], state["waited"]
        self.latest, self._best_batches = state["latest"], state["batches"]
        if state["main"] == self.main and state["by_validation"]:
            self.training_values -= {self.main}
