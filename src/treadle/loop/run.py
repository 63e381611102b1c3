"""A run in its folder: what is due between steps, and the logging, ranking and saving of it."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from treadle.checkpoint import files, folder
from treadle.checkpoint.store import Store
from treadle.config import TrainConfig
from treadle.config.length import Cadence, limits
from treadle.config.options import SetConfig
from treadle.data.sources import Source
from treadle.distributed import slurm
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loop.monitor import Monitor
from treadle.loop.persistence import Persistence
from treadle.loop.training import Training
from treadle.reporting.loggers import make_loggers
from treadle.reporting.profiling import Profiler
from treadle.reporting.progress import Progress
from treadle.reporting.reporter import Reporter
from treadle.state import COUNTER_OF_UNIT, Result
from treadle.system import devices, signals

log = logging.getLogger(__name__)


class Start(NamedTuple):
    run_dir: Path
    seed: int
    checkpoint: Path | None
    saved: dict[str, Any]


def find_start(
    config: TrainConfig, own_dir: Path | None, seed: int, world: World, stack: contextlib.ExitStack
) -> Start:
    """Claim the folder and read its checkpoint. `own_dir` is that of this trainer's last fit."""
    again = own_dir is not None and config.run_dir is None and config.resume is not False
    read: dict[str, Any] = {}

    def on_main() -> tuple[Path, Path | None, int]:
        run_dir = stack.enter_context(folder.claim(own_dir if again else config.run_dir))
        path, saved = folder.find_start(run_dir, config.resume) or (None, {})
        read.update(saved)
        kept = saved["config"]["seed"] if saved else config.seed
        if config.seed not in (None, kept):
            raise ConfigError(
                f"'seed' cannot change from {kept} to {config.seed} in a run. Use a new run_dir."
            )
        return run_dir, path, seed if kept is None else kept

    run_dir, path, seed = world.on_main(on_main)
    if path is not None and world.max([not path.exists()])[0]:
        read = world.broadcast(read)  # The nodes share no file system.
    elif path is not None and not world.is_main:
        read = files.read_checkpoint(path, verify=False)
    return Start(run_dir, seed, path, read)


class Run:
    def __init__(
        self,
        run_dir: Path,
        model: nn.Module,
        training: Training,
        sets: Mapping[str, Source],
        members: Callable[[list[Any]], dict[str, Any]],
    ) -> None:
        runtime, state, self.sets = training.runtime, training.state, sets
        config = self._config = runtime.config
        self._runtime, self._world, self._state = runtime, runtime.world, state
        self.run_dir, self.training, self.decisions = run_dir, training, training.decisions
        self._limits = limits(config)
        plateau = any(one.on_plateau for one in training.optimizers.values())
        self._monitor = Monitor(config, list(sets), plateau)
        self.reporter = Reporter()
        self._store = Store(run_dir / files.CHECKPOINTS, self._monitor.ledger, runtime.world)
        self.decisions.has_failed_save = lambda: self._store.failed
        self._logging = Cadence(config.log_every, state)
        self._saving = Cadence(config.save_every, state)
        self.epoch_end = Cadence("1 epoch", state)
        drawn = config.pictures.train_every or ("never" if sets else config.validate_every)
        self._drawing, self._draws = Cadence(drawn, state), drawn != "never"
        self._validating = {}
        for name in sets:
            own = config.validation.get(name, SetConfig())
            self._validating[name] = Cadence(
                own.every or config.validate_every, state, own.at_start
            )
        parts = {
            "ledger": self._monitor.ledger,
            "monitor": self._monitor,
            "reporter": self.reporter,
            "cadence.log": self._logging,
            "cadence.save": self._saving,
            "cadence.epoch": self.epoch_end,
            "cadence.pictures": self._drawing,
            **{f"cadence.set.{name}": cadence for name, cadence in self._validating.items()},
        }
        self._cadences = [part for part in parts.values() if isinstance(part, Cadence)]
        self.persistence = Persistence(model, training, parts, members)
        self._profiler = None
        if config.profile and runtime.world.is_main:
            self._profiler = Profiler(config.profile, runtime, state, run_dir)
        #: Whether something has happened at this step that its checkpoint does not hold.
        self._unsaved = False
        self._among_best = False
        self._quiet_until = [0.0] * 4

    def __enter__(self) -> "Run":
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(self.decisions.signals.watching())
        if self._profiler:
            self._undo.callback(self._profiler.close)
        self._undo.callback(self.reporter.close)
        self._undo.callback(self._store.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def open(self, start: Start) -> None:
        """Restore, and only then write to the folder: a refusal leaves it as it was."""
        config, state = self._config, self._state
        loggers = self._world.jointly(lambda: make_loggers(config) if self._world.is_main else [])
        if start.checkpoint is not None:
            self.persistence.restore(start.checkpoint, start.saved)
            start.saved.clear()
            if start.checkpoint.parent.resolve() != self._store.folder.resolve():
                self._saving.last_step = -1  # It is another folder that holds this step.

        def describe() -> None:
            if start.checkpoint and not isinstance(config.resume, bool):
                folder.set_aside_later(self.run_dir, state.step)
            folder.describe(self.run_dir, self.persistence.config, self.persistence.facts)

        self._world.on_main(describe)
        self._store.adopt()
        if self._world.is_main:
            first_new = state.step + (start.checkpoint is not None)
            self.reporter.loggers.start(loggers, self.run_dir, self.persistence.config, first_new)
            self._announce()
            total = self.training.length.total("steps")
            self.reporter.progress = Progress(config.progress, state.step, total)

    def _announce(self) -> None:
        groups = [
            g for one in self.training.optimizers.values() for g in one.optimizer.param_groups
        ]
        trainable = {id(p): p.numel() for g in groups for p in g["params"] if p.requires_grad}
        world = self._world
        log.info(
            "Training %s of %s parameters on %s%s in %s. The run is in %s",
            f"{sum(trainable.values()):,}",
            f"{sum(p.numel() for p in self._runtime.modules.parameters.values()):,}",
            self._runtime.device,
            f" ({world.size} ranks, {self._runtime.strategy.name})" if world.size > 1 else "",
            self._config.precision,
            self.run_dir,
        )

    def begin(self) -> None:
        """Call it after `on_fit_start`."""
        self.persistence.settle()
        self.decisions.agree()

    def is_quiet(self) -> bool:
        """Whether nothing at all is due, as after most steps."""
        decisions, state = self.decisions, self._state
        steps, epochs, samples, seconds = self._quiet_until
        return (
            state.step < steps
            and state.epoch < epochs
            and state.samples < samples
            and state.seconds < seconds
            and not (decisions.signal or decisions.stop or decisions.failed_save)
        )

    def look_ahead(self) -> None:
        """Note when something will next be due, and start or end the profiler."""
        thresholds = [cadence.threshold() for cadence in self._cadences]
        thresholds += [(COUNTER_OF_UNIT[unit], amount) for _, unit, amount in self._limits]
        if self._profiler:
            self._profiler.before_step(self._state.step)
        if (profile := self._config.profile) and self._state.step < profile.stop:
            thresholds.append(("step", 0))
        self._quiet_until = [
            min((amount for counter, amount in thresholds if counter == wanted), default=math.inf)
            for wanted in ("step", "epoch", "samples", "seconds")
        ]

    def stop_reason(self) -> str | None:
        for name, unit, amount in self._limits:
            if self._state.count(unit) >= amount:
                return name
        if self._monitor.exhausted:
            return "patience"
        return "requested" if self.decisions.stop else None

    def sets_due(self, closing: bool) -> dict[str, Source]:
        due = [name for name, cadence in self._validating.items() if cadence.outstanding(closing)]
        return {} if self.decisions.signal else {name: self.sets[name] for name in due}

    def pictures_due(self, closing: bool) -> bool:
        if due := self._draws and self._drawing.outstanding(closing):
            self._drawing.done()
        return due

    def record_validation(self, names: Sequence[str], metrics: dict[str, float]) -> None:
        monitor = self._monitor
        try:
            monitor.check(metrics, names)
        except ConfigError:
            self._save()  # The steps so far are good, and need not be taken again.
            self._store.wait()
            raise
        # A closing validation is left out of these, so a stopped run continues as if unbroken.
        on_schedule = [name for name in names if self._validating[name].due()]
        if (
            monitor.main in metrics
            and monitor.owner(monitor.main) in (*on_schedule, None)
            and on_schedule
        ):
            monitor.count(metrics[monitor.main])
            if self._state.step:
                self.training.step_schedulers("validation", metrics[monitor.main])
        self._among_best |= monitor.rank(metrics, self._state.step)
        self.reporter.add(metrics)
        for name in names:
            self.mark_done(self._validating[name])

    def mark_done(self, cadence: Cadence) -> None:
        cadence.done()
        self._unsaved = True

    def log(self, closing: bool) -> None:
        state, training = self._state, self.training
        if self._logging.outstanding(closing) and not self.decisions.signal:
            figures = {"epoch": state.epoch, "samples": state.samples}
            figures |= {"skipped_steps": state.skipped_steps}
            timing = training.speed.figures() | devices.memory_figures(self._runtime.device)
            self.reporter.add(training.averages.compute(self._world))
            self.reporter.add(training.settings())
            self.reporter.add({f"train/{k}": v for k, v in (figures | timing).items()})
            if self._logging.due():  # A closing row leaves the averages to a later continuation.
                training.averages.clear()
            self.mark_done(self._logging)
        self.reporter.flush(state.step, state.epoch)

    def save(self, closing: bool) -> None:
        if self.decisions.failed_save:
            self._store.wait()
        if self._saving.last_step == self._state.step:
            wanted = self._unsaved
        else:
            # While updates are being skipped, the last checkpoint may be the last good one.
            routine = self._saving.due() and not self.training.troubled
            wanted = routine or closing or self._among_best or bool(self.decisions.signal)
        if wanted:
            self._save()

    def _save(self) -> None:
        self._saving.done()
        self._unsaved = self._among_best = False
        ending = {"stop_reason": None if self.decisions.signal else self.stop_reason()}
        self._store.save(self._state.step, lambda: self.persistence.collect() | ending)

    def leave_if_signalled(self) -> None:
        if not (number := self.decisions.signal):
            return
        self._store.wait()
        if self._world.is_main:
            log.info(
                "Stopped by signal %d at step %d, in %s", number, self._state.step, self.run_dir
            )
        if self._config.distributed.requeue and number == signals.WARNING:
            self._world.on_main(slurm.requeue)
        signals.leave(number)

    def finish(self, stop_reason: str) -> Result:
        self._store.wait()
        ledger, kept = self._monitor.ledger, self._store.folder
        best = ledger.best.get(self._monitor.main or "")
        if self._world.is_main:
            self.reporter.progress.close()
            log.info("Finished at step %d: %s.", self._state.step, stop_reason)
        return Result(
            metrics=self._world.broadcast(dict(self.reporter.latest)),
            history=self._world.broadcast(self.reporter.history()),
            steps=self._state.step,
            skipped_steps=self._state.skipped_steps,
            stop_reason=stop_reason,
            best_metric=best[0]["score"] if best else self._monitor.best,
            best_checkpoint=kept / best[0]["name"] if best else None,
            last_checkpoint=kept / ledger.newest[0] if ledger.newest else None,
            run_dir=self.run_dir,
        )
