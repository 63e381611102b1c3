"""Looking at a run before a long one: the benchmark, the learning-rate range test, a trace."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from treadle.config.options import ProfileConfig
from treadle.errors import ConfigError, DivergedError
from treadle.loop.run import Run
from treadle.optim.settings import assign
from treadle.reporting.plots import new_figure
from treadle.system import backends, devices
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)


def benchmark(
    step: Callable[[], None], run: Run, total_steps: int | None, steps: int, warmup: int
) -> dict[str, float]:
    if steps < 1 or warmup < 0:
        raise ConfigError("benchmark needs 1 or more steps, and a warmup of 0 or more.")
    device, world, state = run.strategy.device, run.strategy.world, run.state

    def clock() -> float:
        devices.synchronize(device)
        return time.perf_counter()

    def timed(count: int) -> float:
        began = clock()
        for _ in range(count):
            step()
        return clock() - began

    spent = dict.fromkeys(("data", "forward", "backward", "update"), 0.0)

    @contextlib.contextmanager
    def timing(stage: str) -> Iterator[None]:
        began, nested = clock(), sum(spent.values())
        yield
        nested = sum(spent.values()) - nested  # The next window is loaded within the update.
        spent[stage if stage in spent else "update"] += clock() - began - nested

    timed(warmup)
    backends.call(device, "reset_peak_memory_stats", device)
    samples = state.samples
    seconds = timed(steps)
    metrics = {"steps_per_second": steps / seconds}
    metrics["samples_per_second"] = (state.samples - samples) / seconds
    # In steps of their own, since waiting for the device at each stage slows the whole.
    with _watch_stages(run, timing):
        whole = timed(steps)
    metrics |= {f"{stage}_share": taken / whole for stage, taken in spent.items()}
    memory = devices.memory_metrics(device)
    metrics["peak_memory_mb"] = memory.get("device_memory_mb", devices.peak_process_memory_mb())
    if total_steps:
        metrics["projected_seconds"] = total_steps * seconds / steps
    if world.is_main:
        log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
    return world.broadcast(metrics)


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


def find_lr(step: Callable[[], None], run: Run, start: float, end: float, steps: int) -> RangeTest:
    if not 0 < start < end or steps < 10:
        raise ConfigError("find_lr needs 0 < start < end, and 10 or more steps.")
    if len(run.updaters) > 1:
        raise ConfigError(
            "find_lr needs one loss to judge by, but this trainer has several phases."
        )
    world, means = run.strategy.world, run.metrics.means
    (optimizer,) = run.optimizers
    optimizer.scheduler.frequency, run.schedules.warns = "never", False
    groups = optimizer.raw.param_groups
    own = [float(group.get("initial_lr") or group["lr"]) for group in optimizer.initial]
    ratios = [rate / max(own) if max(own) else 1.0 for rate in own]
    rates: list[float] = []
    losses: list[float] = []
    running = 0.0
    for index in range(steps):
        rate = start * (end / start) ** (index / (steps - 1))
        for group, ratio in zip(groups, ratios, strict=True):
            assign(group, "lr", rate * ratio)
        means.clear()
        try:
            step()
        except DivergedError:
            break
        loss = means.compute(world).get("train/loss")
        if loss is None:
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


def _watch_stages(run: Run, around: Callable[[str], AbstractContextManager[Any]]) -> Snapshot:
    """Run each stage within `around(stage)`, until the snapshot is restored."""
    watched: list[tuple[Any, str, str]] = [(run.data, "next_window", "data")]
    watched += [(run.feeder, "prefetch", "data")] if run.strategy.queues else []
    reducer = run.updaters[0].context.reducer
    watched += [(reducer, "backward", "backward"), (reducer, "finish", "reduce")]
    for runner in run.updaters:  # What the other stages leave of an update is its forward.
        watched += [(runner, "update", "forward"), (runner.update, "apply", "update")]

    def within(stage: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with around(stage):
            return method(*arguments, **options)

    undo = Snapshot().attributes((owner, name) for owner, name, _ in watched)
    for owner, name, stage in watched:
        setattr(owner, name, functools.partial(within, stage, getattr(owner, name)))
    return undo


@contextlib.contextmanager
def profiled(run: Run, config: ProfileConfig, run_dir: Path) -> Iterator[None]:
    """Trace steps `start` up to, but without, `stop` with torch.profiler."""
    state = run.state
    unused = [torch.profiler.profile(on_trace_ready=lambda trace: _write(trace, config, run_dir))]

    def around(stage: str) -> AbstractContextManager[Any]:
        if not config.start <= state.step < config.stop:
            tracing.close()
            return contextlib.nullcontext()
        if unused:
            tracing.enter_context(unused.pop())
        return torch.profiler.record_function(f"{state.phase}/{stage}" if state.phase else stage)

    with contextlib.ExitStack() as tracing, _watch_stages(run, around):
        yield


def _write(trace: Any, config: ProfileConfig, run_dir: Path) -> None:
    path = run_dir / f"trace-{config.start}-{config.stop}.json"
    trace.export_chrome_trace(str(path))
    log.info("Wrote the trace %s. Open it in Perfetto.", path)
