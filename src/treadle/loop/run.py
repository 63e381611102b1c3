"""A run in its folder: the validating, ranking, logging and saving between its steps."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.checkpoint import files, folder
from treadle.checkpoint.store import Store
from treadle.data.sources import Source
from treadle.distributed import slurm
from treadle.errors import ConfigError
from treadle.loop import oversights
from treadle.loop.agenda import Agenda, Cadence
from treadle.loop.evaluation import Interrupted
from treadle.loop.monitor import Monitor
from treadle.loop.persistence import Persistence
from treadle.loop.recipe import Recipe
from treadle.loop.start import Start
from treadle.loop.training import Training
from treadle.loop.validation import Validator
from treadle.reporting.loggers import make_loggers
from treadle.reporting.profiling import Profiler
from treadle.reporting.progress import Progress
from treadle.reporting.reporter import Reporter
from treadle.state import Result
from treadle.system import devices, signals

log = logging.getLogger(__name__)


class Run:
    """`validate`, `draw`, `log` and `save` act only if that is due, or owed at the run's close."""

    def __init__(
        self,
        run_dir: Path,
        recipe: Recipe,
        training: Training,
        validator: Validator,
        sets: Mapping[str, Source],
    ) -> None:
        config, state, runtime = recipe.config, recipe.state, training.runtime
        self._config, self._state, self._runtime = config, state, runtime
        self._world, self._validator, self._sets = runtime.world, validator, sets
        self.run_dir, self.recipe, self.training = run_dir, recipe, training
        self.hooks, self.decisions = training.hooks, training.decisions
        self._agenda = Agenda(config, state, sets)
        plateau = any(one.on_plateau for one in training.optimizers.values())
        self._monitor = Monitor(config, list(sets), plateau)
        self.reporter = Reporter()
        self._store = Store(run_dir / files.CHECKPOINTS, self._monitor.ledger, runtime.world)
        self.decisions.store = self._store
        parts = {
            "ledger": self._monitor.ledger,
            "monitor": self._monitor,
            "reporter": self.reporter,
            **self._agenda.cadences,
        }
        self.persistence = Persistence(recipe, training, parts)
        self._profiler = None
        if config.profile and runtime.world.is_main:
            self._profiler = Profiler(config.profile, runtime, state, run_dir)
        #: Whether something has happened at this step that its checkpoint does not hold.
        self._unsaved = False
        self._among_best = False
        self._first_step = 0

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
                self._agenda.saving.last_step = -1  # It is another folder that holds this step.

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
        optimizers, world = self.training.optimizers.values(), self._world
        params = [p for one in optimizers for g in one.optimizer.param_groups for p in g["params"]]
        trainable = {id(param): param.numel() for param in params if param.requires_grad}
        log.info(
            "Training %s of %s parameters with %s, on %s%s in %s. The run is in %s",
            f"{sum(trainable.values()):,}",
            f"{sum(p.numel() for p in self._runtime.modules.parameters.values()):,}",
            " and ".join(dict.fromkeys(map(str, optimizers))),
            self._runtime.device,
            f" ({world.size} ranks, {self._runtime.strategy.name})" if world.size > 1 else "",
            self._config.precision,
            self.run_dir,
        )
        for metric, mode in self._monitor.modes().items():
            oversights.warn_of_mode(metric, mode)

    def begin(self) -> None:
        """Call it after `on_fit_start`."""
        self.persistence.settle()
        self._first_step = self._state.step + 1
        self.decisions.agree()

    def needs_epoch_set_up(self) -> bool:
        """Whether the rest of a resumed run depends on what the latest `on_epoch_start` did."""
        agenda, finished = self._agenda, self.stop_reason() is not None
        owed = any(cadence.outstanding(finished) for cadence in agenda.validating.values())
        if agenda.epoch_end.due() or (self._state.epoch_step and (owed or not finished)):
            return True
        # Between epochs, only to learn whether the next one keeps the loader.
        return not finished and bool(self._world.max([self.training.feed.switch_matters])[0])

    def is_quiet(self) -> bool:
        """Whether nothing at all is due, as after most steps."""
        decisions = self.decisions
        return self._agenda.is_quiet() and not (
            decisions.signal or decisions.stop or decisions.failed_save
        )

    def look_ahead(self) -> None:
        """Note when something will next be due, and start or end the profiler."""
        self._agenda.look_ahead(self._first_step)
        if self._profiler:
            self._profiler.before_step(self._state.step)

    def stop_reason(self) -> str | None:
        if limit := self._agenda.limit_reached():
            return limit
        if self._monitor.exhausted:
            return "patience"
        return "requested" if self.decisions.stop else None

    def epoch_has_ended(self) -> bool:
        return self._agenda.epoch_end.due() and not self.decisions.signal

    def close_epoch(self) -> None:
        """Call it after `on_epoch_end`."""
        self._mark_done(self._agenda.epoch_end)
        self.decisions.agree()

    def validate(self, closing: bool) -> None:
        cadences = self._agenda.validating
        due = {name: self._sets[name] for name in cadences if cadences[name].outstanding(closing)}
        if not due or self.decisions.signal:
            return
        with contextlib.suppress(Interrupted):  # The sets stay due, for the resumed run.
            watched = self.decisions.signals
            metrics = self._validator.run(due, self.reporter.latest, list(self._sets), watched)
            self._record(list(due), metrics)
        self.decisions.agree()

    def _record(self, names: Sequence[str], metrics: dict[str, float]) -> None:
        monitor = self._monitor
        try:
            monitor.check(metrics, names)
        except ConfigError:
            self._save()  # The steps so far are good, and need not be taken again.
            self._store.wait()
            raise
        # A closing validation is left out of these, so a stopped run continues as if unbroken.
        on_schedule = [name for name in names if self._agenda.validating[name].due()]
        counts = on_schedule and monitor.owner(monitor.main or "") in (*on_schedule, None)
        if counts and monitor.main in metrics:
            monitor.count(metrics[monitor.main])
            if self._state.step:
                self.training.step_schedulers("validation", metrics[monitor.main])
        self._among_best |= monitor.rank(metrics, self._state.step)
        self.reporter.add(metrics)
        for name in names:
            self._mark_done(self._agenda.validating[name])

    def _mark_done(self, cadence: Cadence) -> None:
        cadence.done()
        self._unsaved = True

    def draw(self, closing: bool) -> None:
        if self._agenda.draws and self._agenda.drawing.outstanding(closing):
            self._agenda.drawing.done()
            self._validator.draw_training(self.training.window)

    def log(self, closing: bool) -> None:
        state, training = self._state, self.training
        if self._agenda.logging.outstanding(closing) and not self.decisions.signal:
            figures = {"epoch": state.epoch, "samples": state.samples}
            figures |= {"skipped_steps": state.skipped_steps}
            timing = training.speed.figures() | devices.memory_figures(self._runtime.device)
            self.reporter.add(training.averages.compute(self._world))
            self.reporter.add(training.settings())
            self.reporter.add({f"train/{k}": v for k, v in (figures | timing).items()})
            # A closing row leaves the averages to a later continuation.
            if self._agenda.logging.due():
                training.averages.clear()
            self._mark_done(self._agenda.logging)
        self.reporter.flush(state.step, state.epoch)

    def save(self, closing: bool) -> None:
        if self.decisions.failed_save:
            self._store.wait()
        if self._state.step == self._first_step and self._config.keep_last:
            self.persistence.check_savable()  # Much state appears only with the first update.
        if self._agenda.saving.last_step == self._state.step:
            wanted = self._unsaved
        else:
            # While updates are being skipped, the last checkpoint may be the last good one.
            routine = self._agenda.saving.due() and not self.training.troubled
            wanted = routine or closing or self._among_best or bool(self.decisions.signal)
        if wanted:
            self._save()

    def _save(self) -> None:
        self._agenda.saving.done()
        self._unsaved = self._among_best = False
        ending = {"stop_reason": None if self.decisions.signal else self.stop_reason()}
        persistence = self.persistence
        self._store.save(
            self._state.step, lambda: persistence.collect() | ending, persistence.check_finite
        )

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
            if 0 < self._state.step == self._state.skipped_steps:
                log.warning("Every step was skipped or had no loss. Does train_step return one?")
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
