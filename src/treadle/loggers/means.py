"""Logged values on their way from a step to the history, the loggers and the screen."""

import contextlib
import json
import math
import numbers
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.config import TrainConfig
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loggers.dispatch import Loggers
from treadle.loggers.progress import Progress, Speed
from treadle.state import State
from treadle.system import devices
from treadle.values import LikeLoss, Mean, Sum

Scalar = Tensor | float
_MOST_UNREAD = 4096
_is_compiling = torch.compiler.is_compiling
#: Begins the name of a mean whose values are over all ranks already. Each rank keeps it, in case
#: another is lost, and only the first one's counts.
OF_ALL = "="


class MetricLogger:
    """Keeps the means since the last log step, and makes one row of metrics for each step."""

    def __init__(self, state: State, world: World) -> None:
        self._state, self._world = state, world
        self.means = Means()
        #: The epoch's means of the training values that are monitored.
        self.epoch_means = Means()
        #: Where `log` puts values during an update, and within `capture`.
        self.captured: list[tuple[str, Scalar]] | None = None
        self.latest: dict[str, float] = {}
        self.loggers = Loggers(state)
        self.progress = Progress("off", 0, None)
        self._speed: Speed | None = None
        self._counts_tokens = False
        self._samples = self._tokens = self._busy = self._waiting = 0.0
        #: The row of this step, until it is flushed.
        self.row: dict[str, float] = {}
        #: The history, with a line of JSON for each logged step.
        self.rows: list[str] = []
        #: The step of the history's last row.
        self.last_step = -1

    @contextlib.contextmanager
    def showing(self, config: TrainConfig, total_steps: int | None) -> Iterator[None]:
        """Measure speed from the current step on, and show progress on rank 0."""
        self._speed = Speed(self._state, config, total_steps)
        self._counts_tokens = bool(config.max_tokens)
        if self._world.is_main:
            self.progress = Progress(config.progress, self._state.step, total_steps)
            self.progress.describe(self._state.epoch)
        with contextlib.closing(self.progress):
            yield

    def watch(self, names: Collection[str]) -> None:
        """Keep these training values' means over the epoch too."""
        keys = [*names, *(OF_ALL + name for name in names)]
        self.means.passing_on = dict.fromkeys(keys, self.epoch_means)

    def end_epoch(self) -> dict[str, float]:
        means = self.epoch_means.compute(self._world)
        self.epoch_means.clear()
        return means

    def log(self, name: str, value: Any) -> None:
        if self.captured is None:
            self.means.add(f"train/{name}", scalar(value, name), 1.0)
        else:
            self.captured.append((name, scalar(value, name)))

    @contextlib.contextmanager
    def capture(self) -> Iterator[list[tuple[str, Scalar]]]:
        """Give what the block logs to the caller, who knows what those values count for."""
        outer = self.captured
        self.captured = []
        try:
            yield self.captured
        finally:
            self.captured = outer

    def take_captured(self) -> list[tuple[str, Scalar]]:
        """What has been captured so far, which is then forgotten."""
        if not self.captured:
            return []
        taken = self.captured.copy()
        self.captured.clear()
        return taken

    def count_step(self, samples: float, tokens: float, began: float, data_ready: float) -> None:
        self._samples += samples
        self._tokens += tokens
        self._busy += time.perf_counter() - began
        self._waiting += data_ready - began
        if self.progress.bar is not None:
            self.progress.count_step(self._state.epoch)

    def add(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to this step's row."""
        self.row.update(metrics)
        self.latest.update(metrics)

    def add_training(self, settings: Mapping[str, float], device: torch.device) -> None:
        """The means, the given `settings`, the counters, the speed and the memory."""
        figures = {
            name: getattr(self._state, name) for name in ("epoch", "samples", "skipped_steps")
        }
        if self._state.tokens not in (0, self._state.samples) or self._counts_tokens:
            figures["tokens"] = self._state.tokens
            figures |= {"tokens_per_second": self._tokens / self._busy} if self._busy else {}
        if self._speed and self._busy:
            figures |= self._speed.metrics(self._samples, self._busy, self._waiting)
        self._samples = self._tokens = self._busy = self._waiting = 0.0
        figures |= devices.memory_metrics(device)
        self.add(self.means.compute(self._world))
        self.add(settings)
        self.add({f"train/{name}": value for name, value in figures.items()})

    def flush(self) -> None:
        if not self.row:
            return
        step, row, self.row = self._state.step, self.row, {}
        earlier = json.loads(self.rows.pop()) if step == self.last_step else {"step": step}
        self.rows.append(json.dumps(earlier | row))
        self.last_step = step
        self.loggers.scalars(step, row)
        self.progress.show(step, self._state.epoch, row)

    def history(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.rows]

    def restore(self, latest: dict[str, float], rows: list[str], row: dict[str, float]) -> None:
        self.latest, self.rows, self.row = latest, rows, row
        self.last_step = json.loads(self.rows[-1])["step"] if self.rows else -1


def scalar(value: Any, name: str) -> Any:
    """A copy of a value to log. A tensor stays on its device."""
    if type(value) is Tensor and value.is_cpu and not (value.ndim or _is_compiling()):
        if type(number := value.item()) is float:  # Quicker than any copy.
            return number
    elif type(value) in (Mean, Sum, LikeLoss):
        return type(value)(*[scalar(part, name) for part in value])
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ConfigError(
                f"'{name}' must be a real scalar, but is a {value.dtype} tensor of shape "
                f"{tuple(value.shape)}. Reduce it, for instance with .mean()."
            )
        return (value.reshape(()) if value.ndim else value).detach().clone()
    if value.__class__ in (int, float):
        return value * 1.0  # Unlike `float`, this leaves a compiled step's counters live.
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    raise ConfigError(f"'{name}' must be a number or a scalar tensor, not {type(value).__name__}.")


def of_all_ranks(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: sums for name, sums in state.items() if name.startswith(OF_ALL)}


class Means:
    """Weighted means. Tensors are kept, and read many at a time, which costs no kernel for each."""

    differs_by_rank = True

    def __init__(self, totals_sums: bool = False) -> None:
        """A `Sum` gives its total with `totals_sums`, and otherwise its total for a step."""
        self._totals_sums = totals_sums
        self._sums: dict[str, tuple[float, float]] = {}
        #: Each name, value and weight that is not yet in the sums, and whether the value is a
        #: `Sum`.
        self._unread: list[tuple[str, Scalar, Scalar, bool]] = []
        #: Other means, which get the values of some name too.
        self.passing_on: dict[str, Means] = {}

    def add(self, name: str, value: Any, weight: Any) -> None:
        """A `Mean` brings its own weight. One over nothing is left out, as it may be NaN."""
        if name in self.passing_on:
            self.passing_on[name].add(name, value, weight)
        if type(value) is float and type(weight) is float and not self._unread:
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + (value * weight if weight else 0.0), weights + weight
        elif type(value) is Sum:
            self._unread.append((name, value.value, weight, True))
        else:
            value, weight = value if type(value) is Mean else (value, weight)
            self._unread.append((name, value, weight, False))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        """Add the unread values to the sums.

        They are added in order, so the sums have the same bits whenever this runs.
        """
        unread, self._unread = self._unread, []
        read = iter(devices.read([number for entry in unread for number in entry[1:3]]))
        for (name, _, _, is_sum), value, weight in zip(unread, read, read, strict=False):
            if not is_sum:
                value = value * weight if weight else 0.0
            elif self._totals_sums:
                weight = -math.inf
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + value, weights + weight

    def compute(self, world: World) -> dict[str, float]:
        """The means over all ranks, matched by name."""
        totals: Counter[str] = Counter()
        weights: Counter[str] = Counter()
        for rank, theirs in enumerate(world.gather(self.state_dict())):
            for name, (total, weight) in theirs.items():
                if not (rank and name.startswith(OF_ALL)):
                    totals[name.removeprefix(OF_ALL)] += total
                    weights[name.removeprefix(OF_ALL)] += weight
        return {
            name: totals[name] / (1 if weight < 0 else weight)
            for name, weight in weights.items()
            if weight
        }

    def clear(self) -> None:
        self._sums, self._unread = {}, []

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return dict(self._sums)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._unread = dict(state), []
