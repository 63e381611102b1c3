"""When a rank is lost, the others put back the last committed step and save it, each node alone."""

import functools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from treadle.checkpoint import files
from treadle.distributed.world import talks_over_gloo
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run
from treadle.optim.optimizers import OptimizerAdapter
from treadle.system import trees
from treadle.system.snapshot import Snapshot
from treadle.update.runner import PhaseRunner

log = logging.getLogger(__name__)
#: Of an attribute's state, which is copied at each step.
_MOST_BYTES = 2**24


class Survivor:
    """`token` names the job."""

    def __init__(self, run: Run, checkpointer: Checkpointer, token: str) -> None:
        self._run, self._checkpointer = run, checkpointer
        self._lock = Path(tempfile.gettempdir(), f"treadle-{token}.lock")
        #: What takes back the step that began at this count.
        self._step, self._undo = -1, Snapshot()
        world, folder = run.task.world, checkpointer.store.folder
        self._stale = world.on_main(lambda: set(files.reading(folder, folder.list)))
        self._is_on = talks_over_gloo() and not run.strategy.sharded and run.task.config.keep_last
        if self._is_on and (own := next(self._own_state(), None)) and world.is_main:
            log.warning("A lost rank costs the steps since the last checkpoint, because %s.", own)
        if self._is_on and not own:
            run.before_step.append(self._remember)
            for phase in run.phases:
                phase.on_start.append(functools.partial(self._remember_phase, phase))

    def _own_state(self) -> Iterator[str]:
        reader = self._run.data.reader
        if reader.stateful or not (reader.shared or type(reader.loader) in (list, tuple)):
            yield f"each rank has its own place in {reader.name}"
        for name, state in self._run.user.objects().state_dict().items():
            if sum(x.nbytes for x in trees.leaves(state) if isinstance(x, Tensor)) > _MOST_BYTES:
                yield f"each rank has its own {name}"

    def _remember(self) -> None:
        run, user = self._run, self._run.user
        self._step = run.state.step
        if run.control.steps_taken < 2:  # By then it is known what steps write.
            self._objects = user.objects()
            self._undo = user.parts(weights=False).snapshot()
        else:
            self._undo = user.variables.hold_written_by_steps(self._objects.snapshot())
        self._undo.on_restore(run.upkeep.end_step)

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
        if not (self._step >= 0 and is_followed) or next(self._own_state(), None):
            return False
        if self._step == run.state.step:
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
