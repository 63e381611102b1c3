"""What is saved when a fit ends with an exception."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator

from treadle.distributed.failing import FailedRanks
from treadle.errors import CheckpointError, DivergedError, left_state_whole
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.rewinding import rewind_if_asked
from treadle.loop.run import Run
from treadle.system import signals
from treadle.system.signals import Interrupted

log = logging.getLogger(__name__)


@contextlib.contextmanager
def handled(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Surrounds the whole of a fit. Whatever goes wrong in here, the first error is raised."""
    failed = FailedRanks(run.task.world)
    try:
        try:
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


def _save(run: Run, checkpointer: Checkpointer, failed: FailedRanks, error: BaseException) -> None:
    state, world, whole = run.state, run.task.world, bool(left_state_whole(error))
    if not run.control.steps_taken:
        return
    # Torch raises wherever this thread is when one of their workers dies, even within the save.
    for reader in [run.data.reader, *run.valid_sets.values()]:
        with contextlib.suppress(RuntimeError):
            reader.close()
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
