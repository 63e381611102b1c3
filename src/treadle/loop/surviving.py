"""When a rank is lost, the others put back the last committed step and save it, each node alone."""

import functools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.comparing import outline
from treadle.distributed.world import raise_if_lost, talks_over_gloo
from treadle.errors import listing
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run
from treadle.optim.optimizers import OptimizerAdapter
from treadle.system.snapshot import Snapshot
from treadle.update.runner import PhaseRunner

log = logging.getLogger(__name__)


class Survivor:
    """`token` names the job."""

    def __init__(self, run: Run, checkpointer: Checkpointer, token: str) -> None:
        self._run, self._checkpointer = run, checkpointer
        self._lock = Path(tempfile.gettempdir(), f"treadle-{token}.lock")
        #: What takes back the step that began at this count.
        self._step, self._undo = -1, Snapshot()
        world, folder = run.task.world, checkpointer.store.folder
        self._stale = world.on_main(lambda: set(files.reading(folder, folder.list)))
        #: The outline of each object with a `state_dict`, when attributes were last looked at.
        self._objects: dict[str, Any] = {}
        self._looks, self._has_said = -1, False
        run.before_step.append(raise_if_lost)
        if not run.task.config.keep_last:
            return
        if run.strategy.sharded or not talks_over_gloo():
            cause = "each holds shards" if run.strategy.sharded else "NCCL ends the other ranks"
            self._say(cause, logging.INFO)
        elif cause := next(self._obstacles(), ""):
            self._say(cause)
        else:
            run.before_step.append(self._remember)
            for phase in run.phases:
                phase.on_start.append(functools.partial(self._remember_phase, phase))

    def _say(self, cause: str, level: int = logging.WARNING) -> None:
        if self._run.task.world.is_main and not self._has_said:
            log.log(
                level, "A lost rank costs the steps since the last checkpoint, because %s.", cause
            )
        self._has_said = True

    def _obstacles(self) -> Iterator[str]:
        """What keeps one rank's state from standing for the last finished step of all."""
        reader = self._run.data.reader
        if reader.stateful or not (reader.shared or type(reader.loader) in (list, tuple)):
            yield f"each rank has its own place in {reader.name}"
        written = [f"{owner}.{name}" for owner, name in self._run.user.variables.by_steps]
        now = self._outline_objects()
        written += [name for name, before in self._objects.items() if now.get(name) != before]
        if written:
            yield f"steps write {listing(sorted(written), 3)}, which a failed step leaves half done"

    def _outline_objects(self) -> dict[str, Any]:
        states = self._run.user.objects().state_dict()
        return {name: outline(state) for name, state in states.items()}

    def _remember(self) -> None:
        """It copies nothing, and so takes no time from a step."""
        run = self._run
        self._step, self._undo = run.state.step, Snapshot().on_restore(run.upkeep.end_step)
        if self._looks != run.user.variables.looks:
            # Later, the writer of an object may have been a hook that follows a validation.
            if not (run.state.epoch_step and run.control.steps_taken in (1, 2)):
                self._objects = {}
            if not self._has_said and (cause := next(self._obstacles(), "")):
                self._say(cause)
            self._looks, self._objects = run.user.variables.looks, self._outline_objects()

    def _remember_phase(self, phase: PhaseRunner) -> None:
        """Only the last update of a step follows all of its collectives."""
        context = phase.context
        self._undo.on_restore(context.buffers.restore)
        if phase is not self._run.phases[-1] or phase.phase.has_closure:
            _hold_update(self._undo, context.optimizer)
            if context.config.spike_guard:
                self._undo.state(context.guard)

    def save(self) -> bool:
        """Returns whether the last committed step has a checkpoint now."""
        import filelock  # Slow to import.

        run, checkpointer = self._run, self._checkpointer
        is_followed = run.task.train_loader is run.data.reader.loader
        is_in_step = self._step == run.state.step
        if not is_in_step:
            self._objects = {}
        run.user.variables.note_changes(run.control.steps_taken + 1 if is_in_step else 0, True)
        if not (self._step >= 0 and is_followed) or next(self._obstacles(), None):
            return False
        if is_in_step:
            self._undo.restore()
        if not run.control.steps_taken:
            return True
        with filelock.FileLock(self._lock):  # A node's ranks take turns, so only one writes.
            name = checkpointer.ledger.name(run.state.step)
            checkpointer.store.close_writer()
            if name in self._stale or not (checkpointer.store.folder / name).kind():
                checkpointer.save_alone()
                log.warning("A rank was lost. Saved step %d, for the next start.", run.state.step)
        return True


def _hold_update(undo: Snapshot, optimizer: OptimizerAdapter) -> None:
    for member in optimizer.members:
        if not type(member).__module__.startswith("torch.") or "LBFGS" in type(member).__name__:
            undo.state(member)
            continue
        undo.entries(member.state)
        for own in member.state.values():
            undo.entries(own).values([x for x in own.values() if isinstance(x, Tensor)])
    undo.values(optimizer.trainable())
