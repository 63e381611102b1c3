"""Decides when a checkpoint is due, and saves it. A resume begins here too."""

import contextlib
import functools
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.contents import CheckpointContents
from treadle.checkpoint.identity import Identity
from treadle.checkpoint.resume import Rewind
from treadle.checkpoint.retention import FiniteWeights, Health
from treadle.checkpoint.run_folder import (
    RunStart,
    describe_run,
    names_checkpoint,
    set_aside_later,
    set_aside_log,
)
from treadle.checkpoint.storage import LOCK_NAME, Location
from treadle.checkpoint.writer import CheckpointWriter, Staging
from treadle.config import Interval
from treadle.distributed import slurm
from treadle.distributed.world import World, waits_are_for
from treadle.engine.hooks import methods_of
from treadle.engine.run import Run
from treadle.errors import CheckpointError, ConfigError, annotate
from treadle.model.modules import checksums
from treadle.optim.groups import assign, settings_of
from treadle.optim.optimizer import OptimizerAdapter
from treadle.state import Result
from treadle.system import signals
from treadle.system.snapshot import Parts, Snapshot
from treadle.weights.frozen import FrozenParameters

log = logging.getLogger(__name__)


class Checkpointer:
    """Restores the run, and only then writes to the folder: a refusal leaves that as it was."""

    def __init__(
        self, run: Run, start: RunStart, identity: Identity, rewind: Rewind | None
    ) -> None:
        self._run, self._control, self._state = run, run.control, run.state
        self._config, self._world = run.task.config, run.task.world
        self._monitor, self._hooks = run.control.monitor, methods_of(run.task, "on_checkpoint")
        self.contents, self.ledger = CheckpointContents(run, start, identity), self._monitor.ledger
        self._start, self.identity, self._rewinds = start, identity, rewind is not None
        #: Whether the state is saved, and the fit is ending for a signal.
        self.is_leaving = False
        self._local = start.run_dir / files.CHECKPOINTS
        on_failure = functools.partial(setattr, run.control, "own_save_failed", True)
        patience = Interval.parse(self._config.upload_timeout).amount
        self.store = CheckpointWriter(
            self._local, start.mirror, patience, self.ledger, self._world, on_failure
        )
        self._finite = FiniteWeights({}, self._world)
        self.scored = ScoredState(run, self.contents.frozen, self.save, self._is_saved)

        self._restored = None if start.checkpoint is None else self._restore(rewind)
        self._done_when_saved = self._done()
        self._world.on_main(self._prepare_folder)
        self.store.adopt()
        self._best_when_saved = self.ledger.index()["best"]
        run.keep_for_replay.append(self._keep_for_replay)

    def _restore(self, rewind: Rewind | None) -> dict[str, Any]:
        saved, path = self.contents.restore(rewind), self._start.checkpoint
        if not (path and self._start.in_place and files.step_of(path.name) is not None):
            self._control.save.last_step = -1  # No checkpoint of this folder holds this step.
        later = (files.ATTRIBUTE, "loop.flags", "loop.variables", "torchmetrics")
        return {name: state if name.startswith(later) else None for name, state in saved.items()}

    def take_restored(self) -> dict[str, Any] | None:
        """The names of the parts that were restored. None if the run is new.

        Those that may belong to attributes which `on_fit_start` makes come with their state.
        """
        restored, self._restored = self._restored, None
        return restored

    def _prepare_folder(self) -> None:
        start = self._start
        if not start.in_place:
            set_aside_log(start.run_dir)
        elif "jsonl" in self._config.loggers:
            self.contents.history.complete_log()
        # Should a kill come before a rewind is saved, the run diverges and rewinds alike again.
        if start.checkpoint and (self._rewinds or names_checkpoint(self._config)):
            set_aside_later(self.store.folder, self.ledger.place(self._state.step))
        if start.checkpoint is None:
            self._describe()

    def _describe(self) -> None:
        description = self.contents.description
        describe_run(self._start.run_dir, description["config"], description["facts"])

    def refuse_if(self, reason: str | None) -> None:
        """Refuse the resume for this reason, unless `resume` names the checkpoint."""
        if reason and not (names_checkpoint(self._config) or self._rewinds):
            self.identity.refuse([reason])

    def save_start(self) -> None:
        """Describe the run, and save it if a rewind could need that.

        This comes after the starting hooks, when a resumed run can no longer be refused.
        """
        if self._start.checkpoint:
            self._world.on_main(self._describe)
        # This gives a run somewhere to rewind to, and makes sure that each rewind is counted.
        if self._rewinds or (self._config.on_diverge == "rewind" and not self._start.checkpoint):
            self.save()

    def close(self, kind: type[BaseException] | None, *_: object) -> None:
        """A second Ctrl-C does not wait for the upload."""
        all_sent = self.store.close(for_upload=kind is not KeyboardInterrupt)
        if all_sent and not self._config.local_dir:
            shutil.rmtree(self._start.run_dir, ignore_errors=True)

    def check_initial_state(self) -> None:
        """Refuse what could not be saved, and note which weights must stay finite."""
        self._finite = FiniteWeights(self._run.user.saved_modules(), self._world)
        self.contents.trained.note_initial()
        self._check_savable()

    def _check_savable(self, reserves: bool = False) -> None:
        """Check that the parts which come from the user's objects can be saved."""
        parts = self._run.user.parts() | self._run.loop_parts().only({"optimizers", "ema"})
        # The plain attributes need no check, since they leave out what cannot be saved.
        parts = parts.only(parts.names() - {"loop.variables", "loop.epoch_attributes"})
        check: Any = functools.partial(Staging().take, copy=False)
        check = self.store.staging.reserve if reserves and self._world.is_main else check
        self._world.jointly(lambda: check(parts.state_dict()))

    def save_if_due(self) -> bool:
        """Returns whether one was due."""
        control, step = self._control, self._state.step
        if control.save_failed:
            self.store.wait()
        if control.steps_taken == 1 and self._config.keep_last:
            self._check_savable(reserves=True)  # Much state appears only with the first update.
        if control.save_requested or control.keep.due():
            wanted = True
        elif control.save.last_step == step:
            is_last = bool(control.signal or control.stop_reason())
            is_ranked = self.ledger.best != self._best_when_saved
            wanted = is_ranked or (is_last and self._done() != self._done_when_saved)
        else:
            # While updates are being skipped, a checkpoint would hold nothing new.
            troubled = any(phase.context.guard.bad_in_a_row for phase in self._run.phases)
            routine = control.save.due() and not troubled
            is_last = bool(control.signal or control.stop_reason())
            wanted = routine or is_last or self.ledger.is_among_best(step)
        if wanted:
            with self.scored.to_be_saved():
                self.save()
        return wanted

    def _is_saved(self) -> bool:
        is_ranked_alike = self.ledger.best == self._best_when_saved
        return self._control.save.last_step == self._state.step and is_ranked_alike

    def save_if_asked(self) -> None:
        """Save or leave, if `on_fit_end` has asked for a checkpoint or has met a signal."""
        self._control.sync()
        if self._control.save_requested:
            self.save()
            self.wait()
        self.leave_if_signalled()

    def _done(self) -> list[Any]:
        """Tells whether a step that has a checkpoint has since been validated or logged."""
        return [trigger.state_dict() for trigger in self._control.triggers.values()]

    @waits_are_for("a checkpoint")
    def save(self) -> None:
        """Returns once the state is copied. It is written in the background."""
        control, step = self._control, self._state.step
        self.store.wait(for_upload=False)
        self._run.hook_effects.follow_groups()
        # This save may displace a checkpoint that the hooks have yet to be told of.
        self.call_hooks()
        asked = control.keep_requested or (control.save_requested and not self._config.keep_last)
        # A run that ends before `monitor_from` has no best, and may keep no other checkpoint.
        is_only = not (self._monitor.has_begun or self._config.keep_last) and control.stop_reason()
        for_good = bool(asked or control.keep.due() or (is_only and self._config.top_k))
        if control.save_requested:
            control.requests.save = control.requests.keep = False
            control.save_requested = control.keep_requested = False
        control.save.done()
        control.keep.done()
        self._done_when_saved = self._done()
        self._best_when_saved = self.ledger.index()["best"]
        if not self.ledger.enter(step, self._health(), for_good, bool(control.stop_reason())):
            return
        if self._keep_own_folder() and not self._start.mirror:
            self.ledger.forget(lambda name: name != self.ledger.name(step))
        self._write(self.ledger.name(step))

    def _write(self, name: str, alone: bool = False, store: CheckpointWriter | None = None) -> None:
        """Every checkpoint is written here. With `alone`, no other rank takes part.

        A resume takes one under a step's name unasked, so that one is checked and gets the history.
        """
        run, is_ordinary = self._run, files.step_of(name) is not None
        has_history = is_ordinary and self._world.is_main
        write_history = self.contents.history.file.take(run.metrics.rows) if has_history else None
        if is_ordinary and not alone:
            run.strategy.modules.check_replicas(self._world)
        state = self.contents.collect(alone)
        if is_ordinary and run.strategy.sharded:
            self._finite.check_shards(state["model"], self._state.step)

        def in_background(checkpoint: dict[str, Any]) -> None:
            if write_history:
                write_history(self._local)
            if is_ordinary:
                self._finite.check(checkpoint)

        (store or self.store).save(name, state, in_background, alone)

    def _health(self) -> Health:
        guards = [phase.context.guard for phase in self._run.phases]
        healthy = not any(guard.bad_in_a_row or guard.level.has_jumped() for guard in guards)
        return Health(healthy, steady=not any(guard.level.has_risen() for guard in guards))

    def _keep_own_folder(self, alone: bool = False) -> bool:
        """Returns whether it had been deleted. If it is another job's now, this one ends."""
        held, world = self._start.lock, World() if alone else self._world
        if world.on_main(lambda: held is not None and held.is_anothers()):
            raise CheckpointError(self._save_elsewhere(world, alone))
        return world.on_main(self._make_folder_again)

    def _save_elsewhere(self, world: World, alone: bool) -> str:
        run_dir = self._start.run_dir
        self._run.metrics.loggers.close()
        folder = world.on_main(
            lambda: Path(tempfile.mkdtemp("", f"{run_dir.name}-", run_dir.parent))
        )
        store = CheckpointWriter(folder, None, 0, self.ledger, world, lambda: None)
        name = files.rescue_name(self._state.step)
        self._write(name, alone, store)
        store.wait()
        return (
            f"{run_dir} was moved during the run, and another job has taken its name. To go on, "
            f"name a new run_dir and set resume: {folder / name}"
        )

    def _make_folder_again(self) -> bool:
        if self._local.is_dir():
            return False
        log.warning("%s has been deleted, and is made again.", self._local)
        self._local.mkdir(parents=True)
        if self._start.lock and not (self._start.run_dir / LOCK_NAME).exists():
            self._start.lock.take()
        self._describe()
        return True

    def rescue(self, alone: bool, hurried: bool) -> Location:
        """Save a state that may be half changed, under a name that is never picked by itself."""
        name = files.rescue_name(self._state.step)
        self.store.close_writer(for_upload=not hurried)
        self._keep_own_folder(alone)
        self._write(name, alone)
        if hurried:  # The next start sends it to the store.
            self.store.wait_alone(for_upload=False)
            return self._start.home / files.CHECKPOINTS / name
        self.store.wait_alone() if alone else self.store.wait()
        rescues = self.store.folder.matching(files.RESCUES) if alone or self._world.is_main else ()
        named = str(self._config.resume)  # The same command must find that one again.
        for earlier in [path for path in rescues if path.name < name and path.name not in named]:
            files.remove(earlier)
        return self.store.folder / name

    def _keep_for_replay(self) -> None:
        """Keep a checkpoint from which `replay` can reach a skipped step.

        If the run has none yet, this writes the present state under a name that is never resumed.
        """
        if self.ledger.newest:
            self.ledger.keep_for_good(self.ledger.newest[0])
        elif self._config.keep_last:
            self.store.wait(for_upload=False)
            self._write(f"before-skip-{self._state.step:08d}.pt")

    def save_alone(self) -> None:
        """An ordinary checkpoint, by a rank that has lost the others."""
        step, name = self._state.step, self.ledger.name(self._state.step)
        self._control.save.done()
        self.ledger.claim(files.name_for(step - 1))  # Another survivor may be a step behind.
        self.ledger.enter(step, self._health(), False, False)
        self._local.mkdir(parents=True, exist_ok=True)
        if not self._start.mirror:
            (self._local / f".{name}{files.SURVIVOR_SUFFIX}").touch()
        self._write(name, alone=True)
        self.store.wait_alone()

    def call_hooks(self) -> None:
        """`on_checkpoint`, for those that have been stored since. Only rank 0 knows of any."""
        while self.store.stored:
            path = self.store.folder / self.store.stored.popleft()
            try:
                for method in () if path.name.startswith("before-skip") else self._hooks:
                    method(path.for_users())
            except Exception as error:
                annotate(error, f"in on_checkpoint, for {path}", state_is_whole=False)
                raise

    @waits_are_for("a checkpoint")
    def wait(self) -> None:
        """Wait until the checkpoints are stored, and call `on_checkpoint` for them."""
        self.store.wait()
        self._world.jointly(self.call_hooks)

    def leave_if_signalled(self) -> None:
        number, step = self._control.signal, self._state.step
        if not number:
            return
        self.store.wait(for_upload=False)
        self.is_leaving = True
        self.wait()
        if self._world.is_main:
            log.info("Stopped by signal %d at step %d, in %s", number, step, self._start.home)
        if self._config.distributed.requeue and number == signals.WARNING:
            self._world.on_main(slurm.requeue)
        signals.leave(number)

    def finish(self) -> Result:
        """Wait until the checkpoints are on disk, and sum the run up."""
        self.wait()
        state, metrics, stop_reason = self._state, self._run.metrics, self._control.stop_reason()
        assert stop_reason is not None
        metrics.progress.close()
        for phase in self._run.phases if stop_reason != "requested" else ():
            phase.context.guard.check_whole_run(state.step)
        if self._world.is_main:
            skipped = f" Skipped steps: {state.skipped_steps}." * bool(state.skipped_steps)
            log.info("Finished at step %d: %s.%s", state.step, stop_reason, skipped)
        if 0 < state.step == self._control.steps_without_loss and stop_reason != "requested":
            raise ConfigError(
                f"none of the run's {state.step} steps had a loss, so nothing was trained. "
                "train_step must return one for some batch whose weight is above 0."
            )
        ledger, stored = self.ledger, self.store.folder
        best = ledger.best.get(self._monitor.main or "", [])
        paths = [(stored / entry["name"]).for_users() for entry in best]
        return Result(
            metrics=self._world.broadcast(dict(metrics.latest)),
            history=self._world.broadcast(metrics.history()),
            steps=state.step,
            skipped_steps=state.skipped_steps,
            stop_reason=stop_reason,
            best_metric=best[0]["score"] if best else self._monitor.best,
            best_checkpoint=paths[0] if paths else None,
            best_checkpoints=paths,
            last_checkpoint=(stored / ledger.newest[0]).for_users() if ledger.newest else None,
            run_dir=self._start.home.for_users(),
        )


class ScoredState:
    """A best checkpoint has the weights that were scored. Any others of its step get a new name."""

    def __init__(
        self,
        run: Run,
        frozen: FrozenParameters | None,
        save: Callable[[], None],
        is_saved: Callable[[], bool],
    ) -> None:
        self._run, self._ledger = run, run.control.monitor.ledger
        self._frozen, self._save, self._is_saved = frozen, save, is_saved
        #: Parts that a closing validation has changed, as they were before it.
        self._before_closing: tuple[Parts, Snapshot] | None = None

    @contextlib.contextmanager
    def protected_from(self, hook: str) -> Iterator[None]:
        """Keep the scored weights for a best checkpoint, while a hook that may change them runs."""
        run, step = self._run, self._run.state.step
        if hook not in run.hooks or not self._ledger.is_among_best(step):
            yield
            return
        # What the checkpoint leaves out needs no copy, even if the hook then changes it.
        left_out = self._frozen.unchanged() if self._frozen and not self._is_saved() else set()
        parts, before = self._small_parts() | run.user.weights(left_out), self._checksums()
        scored = None if self._is_saved() else parts.snapshot()
        yield
        if self._have_changed(before):
            if scored is not None:
                run.hook_effects.follow_groups()  # The snapshot must cover any new layers.
                with parts.snapshot() as undo:
                    if self._frozen:
                        undo.attributes([(self._frozen, "as_before")])
                        self._frozen.as_before = left_out
                    scored.restore()
                    self._save()
            self._ledger.revise(step)

    @contextlib.contextmanager
    def closing_validation(self) -> Iterator[None]:
        """Run a validation that is off the schedule.

        If the run later goes on, it must be as if that validation had never been.
        """
        run = self._run
        if "on_valid_start" not in run.hooks and "on_valid_end" not in run.hooks:
            yield
            return
        parts, weights = self._small_parts(), run.user.weights()
        snapshot, weights_before, before = parts.snapshot(), weights.snapshot(), self._checksums()
        yield
        if self._have_changed(before):
            parts, snapshot = parts | weights, snapshot.on_restore(weights_before.restore)
            if self._ledger.is_among_best(run.state.step):
                if not self._is_saved():
                    self._save()
                self._ledger.revise(run.state.step)
        self._before_closing = parts, snapshot

    def _small_parts(self) -> Parts:
        """What hooks change, apart from the weights."""
        run = self._run
        rates = Parts({optimizer.name: _Rates(optimizer) for optimizer in run.optimizers})
        return run.user.parts(weights=False) | Parts({"rates": rates, "schedules": run.schedules})

    @contextlib.contextmanager
    def to_be_saved(self) -> Iterator[None]:
        """Within this block, the trainer lacks what the closing validation's hooks have written."""
        held, self._before_closing = self._before_closing, None
        with held[0].snapshot() if held else contextlib.nullcontext():
            if held:
                held[1].restore()
            yield

    def _checksums(self) -> list[float]:
        modules = self._run.user.saved_modules().values()
        return checksums(t for module in modules for t in (*module.parameters(), *module.buffers()))

    def _have_changed(self, before: list[float]) -> bool:
        return bool(self._run.task.world.max([before != self._checksums()])[0])


class _Rates:
    """An optimiser's settings and its scheduler's state, without its moments."""

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": settings_of(self._optimizer.raw),
            "schedulers": [scheduler.state_dict() for scheduler in self._optimizer.schedulers],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for group, settings in zip(self._optimizer.raw.param_groups, state["groups"], strict=False):
            for key, value in settings.items():
                assign(group, key, value)
        for scheduler, saved in zip(self._optimizer.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
