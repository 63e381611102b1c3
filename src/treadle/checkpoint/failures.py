"""What a fit saves or goes back to when it raises, diverges or loses a rank."""

import contextlib
import functools
import logging
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.manager import Checkpointer
from treadle.checkpoint.plain_values import outline
from treadle.checkpoint.resume import Rewind
from treadle.checkpoint.storage import Location
from treadle.checkpoint.writer import newest_good
from treadle.distributed.rendezvous import FailedRanks
from treadle.distributed.world import is_lost_rank, raise_if_lost, talks_over_gloo
from treadle.engine.run import Run
from treadle.engine.step import PhaseUpdate
from treadle.errors import CheckpointError, DivergedError, ending_of, left_state_whole, listing
from treadle.optim.optimizer import OptimizerAdapter
from treadle.system import signals
from treadle.system.signals import Interrupted
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)


@contextlib.contextmanager
def handling_failures(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Save or rewind if the fit within this block fails.

    Whatever goes wrong while doing so, the first error is the one that is raised.
    """
    failed, survivor = FailedRanks(run.task.world), None
    if run.task.world.size > 1:
        survivor = Survivor(run, checkpointer, failed.token)
    try:
        try:
            with failed.hosting_inner_fits():
                yield
        except Interrupted:
            if not run.control.steps_taken:  # There is nothing to save, or to agree on.
                signals.leave(signals.received() or signal.SIGTERM)
            run.control.sync()
            checkpointer.save_if_due()
            checkpointer.leave_if_signalled()
            raise
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        from_user = left_state_whole(error) is not None
        if ending_of(error) == "finished":
            raise
        if survivor and is_lost_rank(error) and _survive(run, survivor, error):
            raise
        if isinstance(error, DivergedError) and not from_user:
            if failed.all_at("divergence"):
                rewind_if_asked(run, checkpointer, error)
        elif from_user or not (isinstance(error, CheckpointError) or checkpointer.is_leaving):
            if sys.version_info < (3, 11):  # Older tracebacks leave an exception's notes out.
                log.error("%r %s", error, " ".join(getattr(error, "__notes__", [])))
            try:
                _save(run, checkpointer, failed, error)
            except Exception as second:
                log.error("The state could not be saved after that error: %s", second)
        raise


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
                level,
                "A lost rank costs the steps since the last checkpoint, because %s. Training is "
                "not affected, and save_every limits that cost.",
                cause,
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
        """Note how to take the coming step back. This copies nothing, and so takes no time."""
        run = self._run
        self._step, self._undo = run.state.step, Snapshot().on_restore(run.hook_effects.end_step)
        if self._looks != run.user.variables.looks:
            # Later, the writer of an object may have been a hook that follows a validation.
            if not (run.state.epoch_step and run.control.steps_taken in (1, 2)):
                self._objects = {}
            if not self._has_said and (cause := next(self._obstacles(), "")):
                self._say(cause)
            self._looks, self._objects = run.user.variables.looks, self._outline_objects()

    def _remember_phase(self, phase: PhaseUpdate) -> None:
        """Note how to take a phase's update back.

        The last update needs no copy, since it follows all of the step's collectives.
        """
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


def _survive(run: Run, survivor: Survivor, error: BaseException) -> bool:
    """Try to save after a rank is lost.

    That is unsafe within a hook between steps, which may be half done.
    """
    if left_state_whole(error) is False and run.state.phase is None:
        return False
    try:
        _close_readers(run)
        return survivor.save()
    except Exception as second:
        log.error("The state could not be saved after a rank was lost: %s", second)
        return True


def _close_readers(run: Run) -> None:
    """Torch raises wherever this thread is when one of their workers dies, even within a save."""
    for reader in [run.data.reader, *run.valid_sets.values()]:
        with contextlib.suppress(RuntimeError):
            reader.close()


def _save(run: Run, checkpointer: Checkpointer, failed: FailedRanks, error: BaseException) -> None:
    state, world, whole = run.state, run.task.world, bool(left_state_whole(error))
    if not run.control.steps_taken:
        return
    _close_readers(run)
    together = failed.all_at(f"{state.step}/{state.phase}/{whole}")
    if together and whole:
        run.metrics.flush()
        checkpointer.save()
        checkpointer.wait()
        if world.is_main and checkpointer.ledger.newest:
            log.warning("Saved step %d. The same command continues from there.", state.step)
        return
    if not run.task.config.keep_last:
        return
    for runner in run.phases:
        if runner.phase.name == state.phase:
            runner.context.buffers.restore()
    if run.strategy.sharded and not together:
        log.warning("No rescue checkpoint: the other ranks have not failed, and hold shards.")
        return
    with contextlib.nullcontext(True) if together else failed.first() as saves:
        if saves:
            path = checkpointer.rescue(not together, hurried=isinstance(error, KeyboardInterrupt))
    if saves and (world.is_main or not together):
        log.warning("Step %d may be half done. To go on from it, set resume: %s", state.step, path)


class Restart(Exception):
    """Ends a fit that has diverged, for another to begin."""

    def __init__(self, rewind: Rewind) -> None:
        self.rewind = rewind


def rewind_if_asked(run: Run, checkpointer: Checkpointer, error: DivergedError) -> None:
    """Otherwise it only names the last healthy checkpoint in the error."""
    config, world, state = run.task.config, run.task.world, run.state
    rewinds, folder = checkpointer.contents.rewinds, checkpointer.store.folder
    with contextlib.suppress(DivergedError):
        checkpointer.store.wait()
    run.control.own_save_failed = False
    goes_back = config.on_diverge == "rewind" and len(rewinds) < config.max_rewinds
    # If the last rewind would go to a checkpoint that has failed before, an older checkpoint gets
    # it.
    failed_before = rewinds if goes_back and len(rewinds) + 1 == config.max_rewinds else []
    try:
        path = world.on_main(lambda: _healthy(folder, failed_before))
    except CheckpointError as reason:
        error.args = (f"{error} No healthy checkpoint was found: {reason}",)
        return
    if path is not None:
        error.args = (f"{error} The last healthy checkpoint is {path}.",)
    if path is None or not goes_back:
        return

    run.control.sync()
    checkpointer.leave_if_signalled()
    if world.is_main:
        count = f"{len(rewinds) + 1} of {config.max_rewinds}"
        message = "%s Rewinding (%s) from step %d to step %d, and passing over the data in between."
        log.warning(message, error, count, state.step, files.step_of(path.name))
    checkpointer.contents.undo_hooks()
    scheduled_step = round(state.step + run.schedules.offset) + 1
    raise Restart(Rewind(path, run.data.state_dict(), state.seconds, rewinds, scheduled_step))


def _healthy(folder: Location, failed_before: list[int]) -> Location | None:
    """The newest that can be read. The ledger in memory may name one that was refused."""
    if (newest := newest_good(folder)) is None:
        return None
    ledger: dict[str, Any] = newest[1]["ledger"]
    names: list[str] = [*ledger["healthy"], *filter(None, [ledger["spare"]])]
    if names and files.step_of(names[0]) in failed_before:
        names.reverse()
    for name in names:
        with contextlib.suppress(files.DamagedError):
            if name == newest[0].name or (
                name in files.reading(folder, folder.list) and files.read_checkpoint(folder / name)
            ):
                return folder / name
    return None


def _hold_update(undo: Snapshot, optimizer: OptimizerAdapter) -> None:
    for member in optimizer.members:
        if not type(member).__module__.startswith("torch.") or "LBFGS" in type(member).__name__:
            undo.state(member)
            continue
        undo.entries(member.state)
        for moments in member.state.values():
            undo.entries(moments).values([x for x in moments.values() if isinstance(x, Tensor)])
    undo.values(optimizer.trainable())
