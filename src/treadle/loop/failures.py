"""What is saved when a fit ends with an exception."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from treadle.distributed.failing import FailedRanks
from treadle.distributed.world import is_lost_rank
from treadle.errors import CheckpointError, DivergedError, ending_of, left_state_whole
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.rewinding import rewind_if_asked
from treadle.loop.run import Run
from treadle.system import signals
from treadle.system.signals import Interrupted

if TYPE_CHECKING:
    from treadle.loop.surviving import Survivor

log = logging.getLogger(__name__)


@contextlib.contextmanager
def handled(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Surrounds the whole of a fit. Whatever goes wrong in here, the first error is raised."""
    failed, survivor = FailedRanks(run.task.world), None
    if run.task.world.size > 1:
        from treadle.loop.surviving import Survivor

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
            if sys.version_info < (3, 11):  # Its tracebacks leave notes out.
                log.error("%r %s", error, " ".join(getattr(error, "__notes__", [])))
            try:
                _save(run, checkpointer, failed, error)
            except Exception as second:
                log.error("The state could not be saved after that error: %s", second)
        raise


def _survive(run: Run, survivor: "Survivor", error: BaseException) -> bool:
    """Not from within a hook between steps, which may be half done."""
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
