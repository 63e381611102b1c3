"""Short runs that leave no trace: the benchmark and the learning-rate range test."""

import contextlib
import copy
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from treadle.checkpoint import attributes
from treadle.compute.modules import Modules
from treadle.errors import ConfigError, DivergedError
from treadle.loop.recipe import Recipe
from treadle.loop.training import Training
from treadle.optim.optimizers import unrecorded
from treadle.reporting.plots import new_figure
from treadle.system import devices

log = logging.getLogger(__name__)


@contextlib.contextmanager
def undone(recipe: Recipe, modules: Modules) -> Iterator[None]:
    """Put back a trainer's attributes, their state, and its modules' tensors and flags."""
    state = recipe.state
    stateful = attributes.find_stateful(recipe.attributes, recipe.callbacks, ())
    kept = [(now, dict(now)) for now in (recipe.attributes, vars(state), recipe.scheduled)]
    state.extra = copy.deepcopy(state.extra)
    try:
        with attributes.kept(stateful, modules), unrecorded():
            yield
    finally:
        for now, before in kept:
            now.clear()
            now.update(before)


def benchmark(
    step: Callable[[], bool],
    training: Training,
    steps: int,
    warmup: int,
) -> dict[str, float]:
    if steps < 1 or warmup < 0:
        raise ConfigError("benchmark needs 1 or more steps, and a warmup of 0 or more.")
    runtime, state = training.runtime, training.state
    device = runtime.device

    def clock() -> float:
        devices.synchronize(device)
        return time.perf_counter()

    marks: list[tuple[str, float]] = []

    def timed(count: int) -> float:
        began = clock()
        for _ in range(count):
            step()
        return clock() - began

    timed(warmup)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    samples = state.samples
    seconds = timed(steps)
    figures = {"steps_per_second": steps / seconds}
    figures["samples_per_second"] = (state.samples - samples) / seconds
    # In steps of their own, since waiting for the device at each part slows the whole.
    runtime.mark = lambda part: marks.append((part, clock()))
    whole = timed(steps)
    spent = dict.fromkeys(("data", "forward", "backward", "update", ""), 0.0)
    for (part, began), (_, ended) in itertools.pairwise(marks):
        spent[part] += ended - began
    figures |= {f"{part}_share": spent[part] / whole for part in spent if part}
    memory = devices.memory_figures(device)
    figures["peak_memory_mb"] = memory.get("device_memory_mb", devices.peak_process_memory_mb())
    if total := training.length.total("steps"):
        figures["projected_seconds"] = total * seconds / steps
    if runtime.world.is_main:
        log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    return runtime.world.broadcast(figures)


@dataclasses.dataclass(frozen=True)
class RangeTest:
    """Smoothed `losses` at rising `rates`. `suggestion` is a tenth of the best rate."""

    suggestion: float
    rates: list[float] = dataclasses.field(repr=False)
    losses: list[float] = dataclasses.field(repr=False)

    def plot(self, path: str | Path) -> None:
        figure = new_figure(6, 4)
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="smoothed loss")
        axes.plot(self.rates, self.losses)
        axes.axvline(self.suggestion, color="C1", label=f"suggestion: {self.suggestion:.2g}")
        axes.legend()
        figure.savefig(path)


def find_lr(
    step: Callable[[], bool], training: Training, start: float, end: float, steps: int
) -> RangeTest:
    if not 0 < start < end or steps < 10:
        raise ConfigError("find_lr needs 0 < start < end, and 10 or more steps.")
    if len(training.updaters) > 1:
        raise ConfigError(
            "find_lr needs one loss to judge by, but this trainer has several phases."
        )
    world = training.runtime.world
    (scheduled,) = training.optimizers.values()
    scheduled.frequency = "never"
    groups = scheduled.optimizer.param_groups
    own = [
        float(group["initial_lr" if "initial_lr" in group else "lr"]) for group in scheduled.initial
    ]
    ratios = [rate / max(own) if max(own) else 1.0 for rate in own]
    rates: list[float] = []
    losses: list[float] = []
    running = 0.0
    for index in range(steps):
        rate = start * (end / start) ** (index / (steps - 1))
        for group, ratio in zip(groups, ratios, strict=True):
            group["lr"] = rate * ratio
        training.averages.clear()
        try:
            step()
        except DivergedError:
            break
        if (loss := training.averages.compute(world).get("train/loss")) is None:
            continue
        running = 0.8 * running + 0.2 * loss
        rates.append(rate)
        losses.append(running / (1 - 0.8 ** len(rates)))
        if not math.isfinite(loss) or losses[-1] > losses[0] + 3 * abs(losses[0]):
            break
    if not losses:
        raise DivergedError(f"no step gave a finite loss, even at a learning rate of {start}.")
    suggestion = rates[losses.index(min(losses))] / 10
    if world.is_main:
        log.info("Suggested learning rate: %.2g", suggestion)
    return RangeTest(suggestion, rates, losses)
