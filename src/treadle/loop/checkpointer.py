"""A run's folder: continuing from it, and saving to it when that is due."""

import functools
import logging
from typing import Any

from torch import nn

from treadle.checkpoint import files, folder
from treadle.checkpoint.health import FiniteWeights
from treadle.checkpoint.staging import Staging
from treadle.checkpoint.store import Store
from treadle.distributed import slurm
from treadle.loop.checkpoint_contents import Contents
from treadle.loop.run import Run
from treadle.state import Result
from treadle.system import signals

log = logging.getLogger(__name__)


class Checkpointer:
    """Restores the run, and only then writes to the folder: a refusal leaves that as it was."""

    def __init__(self, start: folder.Start, contents: Contents, run: Run) -> None:
        self._run, self._control, self._state = run, run.control, run.state
        self._config, self._world = run.strategy.config, run.strategy.world
        self._monitor = run.control.monitor
        self.run_dir, self.contents = start.run_dir, contents
        checkpoints = self.run_dir / files.CHECKPOINTS
        on_failure = functools.partial(setattr, run.control, "own_save_failed", True)
        self.store = Store(checkpoints, self._monitor.ledger, self._world, on_failure)
        self._finite = FiniteWeights({}, self._world)

        #: None if the run is new.
        self.restored = None
        if start.checkpoint is not None:
            self.restored = contents.restore(start.checkpoint, start.saved)
            start.saved.clear()
            if start.checkpoint.parent.resolve() != checkpoints.resolve():
                self._control.save.last_step = -1  # It is another folder that holds this step.
        self._done_when_saved = self._done()
        self._world.on_main(self._describe)
        self.store.adopt()

    def _describe(self) -> None:
        if self.restored and not isinstance(self._config.resume, bool):
            folder.set_aside_later(self.run_dir, self._state.step)
        folder.describe(self.run_dir, self.contents.config, self.contents.facts)

    def announce(self) -> None:
        run, size = self._run, self._world.size
        params = {id(p): p for one in run.optimizers for p in one.params if p.requires_grad}
        modules = run.strategy.modules
        log.info(
            "Training %s of %s parameters with %s, on %s%s in %s. The run is in %s",
            f"{sum(param.numel() for param in params.values()):,}",
            f"{sum(param.numel() for param in modules.parameters.values()):,}",
            " and ".join(dict.fromkeys(map(str, run.optimizers))),
            run.strategy.device,
            f" ({size} ranks, {self.contents.facts['strategy']})" if size > 1 else "",
            self._config.precision,
            self.run_dir,
        )

    def check_initial_state(self, model: nn.Module) -> None:
        """Refuse what could not be saved, and note which weights must stay finite."""
        roots = {"model": model}
        for name, value in self.contents.stateful_attributes().items():
            if isinstance(value, nn.Module):
                roots[files.ATTRIBUTE + name] = value
        self._finite = FiniteWeights(roots, self._world)
        self._check_savable()

    def _check_savable(self) -> None:
        self._world.jointly(lambda: Staging().take(self.contents.users_state(), copy=False))

    def save_if_due(self) -> None:
        control, step = self._control, self._state.step
        if control.save_failed:
            self.store.wait()
        if control.steps_taken == 1 and self._config.keep_last:
            self._check_savable()  # Much state appears only with the first update.
        if control.save.last_step == step:
            wanted = self._done() != self._done_when_saved
        else:
            # While updates are being skipped, the last checkpoint may be the last good one.
            troubled = any(updater.guard.bad_in_a_row for updater in self._run.updaters)
            routine = control.save.due() and not troubled
            is_last = bool(control.signal or control.stop_reason())
            wanted = routine or is_last or self._monitor.ledger.is_among_best(step)
        if wanted:
            self.save()

    def _done(self) -> list[Any]:
        """Tells whether a step that has a checkpoint has since been validated or logged."""
        return [trigger.state_dict() for trigger in self._control.triggers]

    def save(self) -> None:
        """Returns once the state is copied. It is written in the background."""
        self._control.save.done()
        self._done_when_saved = self._done()
        self.store.save(self._state.step, self._collect, self._finite.check)

    def _collect(self) -> dict[str, Any]:
        strategy = self._run.strategy
        strategy.modules.check_replicas(self._world)
        checkpoint = self.contents.collect()
        if strategy.sharded:
            self._finite.check_shards(checkpoint["model"], self._state.step)
        return checkpoint

    def leave_if_signalled(self) -> None:
        number, step = self._control.signal, self._state.step
        if not number:
            return
        self.store.wait()
        if self._world.is_main:
            log.info("Stopped by signal %d at step %d, in %s", number, step, self.run_dir)
        if self._config.distributed.requeue and number == signals.WARNING:
            self._world.on_main(slurm.requeue)
        signals.leave(number)

    def finish(self) -> Result:
        """Wait until the checkpoints are on disk, and sum the run up."""
        self.store.wait()
        state, metrics, stop_reason = self._state, self._run.metrics, self._control.stop_reason()
        assert stop_reason is not None
        metrics.progress.close()
        if self._world.is_main:
            log.info("Finished at step %d: %s.", state.step, stop_reason)
            if 0 < state.step == state.skipped_steps:
                log.warning("Every step was skipped or had no loss. Does train_step return one?")
        ledger, kept = self._monitor.ledger, self.store.folder
        best = ledger.best.get(self._monitor.main or "")
        return Result(
            metrics=self._world.broadcast(dict(metrics.latest)),
            history=self._world.broadcast(metrics.history()),
            steps=state.step,
            skipped_steps=state.skipped_steps,
            stop_reason=stop_reason,
            best_metric=best[0]["score"] if best else self._monitor.best,
            best_checkpoint=kept / best[0]["name"] if best else None,
            last_checkpoint=kept / ledger.newest[0] if ledger.newest else None,
            run_dir=self.run_dir,
        )
