"""Runs that leave no trace, such as `benchmark` and `find_lr`."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path

from treadle.checkpoint.user_state import UserState
from treadle.data import loaders
from treadle.engine import checks, starting_hooks
from treadle.engine.hooks import modules_of
from treadle.engine.run import Run
from treadle.engine.session import Session
from treadle.engine.setup import build_run
from treadle.errors import ConfigError, DivergedError, TreadleError, listing
from treadle.features.profiling import watch_stages
from treadle.model import precision
from treadle.model.modules import Modules, checksums, frozen_parameters
from treadle.model.strategy import Strategy
from treadle.optim import reuse
from treadle.optim.groups import assign
from treadle.system import backends, devices
from treadle.system.rollback import CopyOnWrite
from treadle.system.snapshot import Snapshot
from treadle.tools.plots import new_figure
from treadle.weights.frozen import FEWEST_LEFT_OUT

log = logging.getLogger(__name__)


@contextlib.contextmanager
def building(
    session: Session,
    validates: bool = False,
    measures: bool = False,
    spares_frozen: bool = False,
) -> Iterator[Run]:
    """A run without a folder. Afterwards the trainer is as it was.

    If it `measures`, each phase's first update measures a split, whatever the loss and the config.
    If it `spares_frozen`, it copies less, but each of torch's operations takes a little longer.
    """
    task = session.task
    with session.call() as stack:
        checks.check_training(task.config, task.train_loader)
        stack.enter_context(precision.undoing_widening(Modules(modules_of(task)).submodules))
        session.set_dtypes()
        strategy = session.place_modules(stack)
        # Building a run assigns to these. All that its steps change is in its parts.
        before = stack.enter_context(Snapshot().attributes([(session, "ema")]))
        for owner in (task, task.state, task._treadle.passed):
            before.entries(vars(owner))
        before.entries(task._treadle.left_by_epoch_start)
        before.entries(task.scheduled).on_restore(reuse.keeping_notes().restore)
        spared = stack.enter_context(protecting_frozen(strategy)) if spares_frozen else ()
        user = UserState(task, strategy.modules)
        stack.enter_context(user.all_weights(spared=spared).snapshot())
        stack.enter_context(user.unsaved_objects_snapshot())
        sets = loaders.open_sets(task.valid_loader if validates else None, task.world.data)
        run = build_run(session, strategy, stack.enter_context(sets), stack, measures)
        stack.enter_context(run.parts(weights=False).snapshot())
        session.prepare_plugins()
        with run.data.reader.snapshot() if validates else contextlib.nullcontext():
            yield run


@contextlib.contextmanager
def trial(session: Session, measures: bool = False) -> Iterator[Run]:
    """Started as by `fit`."""
    with building(session, measures=measures) as run:
        with starting_hooks.first_start(run):
            run.hooks.call("on_fit_start")
        with starting_hooks.epoch_start(run):
            run.hooks.call("on_epoch_start")
        with run.data.reader.snapshot():
            yield run


def split_verdict(run: Run) -> tuple[bool | None, str]:
    """Whether a trial that `measures` has found the split exact, and that in words."""
    verdicts = [phase.checks.split.verdict for phase in run.phases if phase.checks.split.verdict]
    if wrong := [
        verdict for verdict in verdicts if verdict.problem and not math.isnan(verdict.error)
    ]:
        return False, wrong[0].problem
    if unknown := [verdict for verdict in verdicts if math.isnan(verdict.error)]:
        return None, unknown[0].problem or f"not measured, since {unknown[0].detail}."
    if not verdicts:
        return None, "not measured, since check_split is false, or the step gave no loss."
    return True, "the update is the same, apart from any BatchNorm and random draws."


def benchmark(run: Run, steps: int, warmup: int) -> dict[str, float]:
    if steps < 1 or warmup < 0:
        raise ConfigError("benchmark needs 1 or more steps, and a warmup of 0 or more.")
    device, world, state = run.strategy.device, run.strategy.world, run.state

    def clock() -> float:
        if not (run.strategy.records and run.strategy.records.is_recording):
            devices.synchronize(device)
        return time.perf_counter()

    def timed(count: int) -> float:
        began = clock()
        for _ in range(count):
            run.take_step()
        return clock() - began

    spent = dict.fromkeys(("data", "forward", "backward", "update"), 0.0)

    #: How long the device went on after the host had queued a forward or a backward.
    behind: list[float] = []

    @contextlib.contextmanager
    def timing(stage: str) -> Iterator[None]:
        arrived = time.perf_counter()
        began, nested = clock(), sum(spent.values())
        if stage == "backward":
            behind.append(began - arrived)
        yield
        queued = time.perf_counter()
        nested = sum(spent.values()) - nested  # The next window is loaded within the update.
        ended = clock()
        spent[stage if stage in spent else "update"] += ended - began - nested
        if stage in ("forward", "backward"):
            behind.append(ended - queued)

    timed(warmup)
    backends.call(device, "reset_peak_memory_stats", device)
    samples = state.samples
    seconds = timed(steps)
    metrics = {"steps_per_second": steps / seconds}
    metrics["samples_per_second"] = (state.samples - samples) / seconds
    # The stages are timed in steps of their own, since waiting for the device at each stage slows
    # the whole.
    with watch_stages(run, timing):
        whole = timed(steps)
    metrics |= {f"{stage}_share": taken / whole for stage, taken in spent.items()}
    memory = devices.memory_metrics(device)
    kind = "reserved_memory_mb" if run.strategy.records else "device_memory_mb"
    metrics["peak_memory_mb"] = memory.get(kind, devices.peak_process_memory_mb())
    if total_steps := run.task.total_steps:
        metrics["projected_seconds"] = total_steps * seconds / steps
    if world.is_main:
        log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        waits = run.strategy.queues and sum(behind) < 0.2 * (spent["forward"] + spent["backward"])
        if waits and backends.lookup(device, "CUDAGraph") and not run.task.config.cuda_graph:
            log.warning(
                "The device waits for the host: it finishes each kernel before Python has queued "
                "the next. Try cuda_graph: true."
            )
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


def find_lr(run: Run, start: float, end: float, steps: int) -> RangeTest:
    if not 0 < start < end or steps < 10:
        raise ConfigError("find_lr needs 0 < start < end, and 10 or more steps.")
    if len(run.phases) > 1:
        raise ConfigError(
            "find_lr needs one loss to judge by, but this trainer has several phases."
        )
    world, means = run.strategy.world, run.metrics.means
    (optimizer,) = run.optimizers
    for scheduler in optimizer.schedulers:
        scheduler.frequency = "never"
    groups = optimizer.raw.param_groups
    initial_rates = [float(group.get("initial_lr") or group["lr"]) for group in optimizer.initial]
    ratios = [rate / max(initial_rates) if max(initial_rates) else 1.0 for rate in initial_rates]
    rates: list[float] = []
    losses: list[float] = []
    running = 0.0
    for index in range(steps):
        rate = start * (end / start) ** (index / (steps - 1))
        # The update sets the rates as it begins, so they replace any that a hook has set.
        for group, ratio in zip(groups, ratios, strict=True):
            run.phases[0].once.append(functools.partial(assign, group, "lr", rate * ratio))
        means.clear()
        try:
            run.take_step()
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


@contextlib.contextmanager
def protecting_frozen(strategy: Strategy) -> Iterator[set[int]]:
    """Let a dry run put frozen parameters back without copying them. The block is given their ids.

    It has none where a checkpoint would copy them anyway, or compiled kernels could write unseen.
    """
    config = strategy.config
    copies_all = config.save_frozen or config.compile or config.cuda_graph or strategy.sharded
    candidates = {} if copies_all else frozen_parameters(strategy.modules.submodules)
    frozen = {name: param for name, param in candidates.items() if param.numel() >= FEWEST_LEFT_OUT}
    guard, before = CopyOnWrite(frozen.values()), checksums(frozen.values())
    try:
        with guard if frozen else contextlib.nullcontext():
            yield set(map(id, frozen.values()))
    finally:
        guard.restore_tensors()
    sums = zip(frozen, before, checksums(frozen.values()), strict=True)
    if changed := [name for name, old, new in sums if old != new]:
        raise TreadleError(
            f"the dry run has changed {listing(changed, 3)} from outside torch, and has no copy "
            "under save_frozen: false. Build the model again before you train it."
        )
