"""What is saved when a fit ends with an exception, and going back after a divergence."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator

from treadle.checkpoint import files
from treadle.distributed.failing import FailedRanks
from treadle.errors import CheckpointError, DivergedError, left_state_whole
from treadle.loop.checkpointer import Checkpointer, Rewind
from treadle.loop.run import Run
from treadle.loop.session import Session
from treadle.system import signals
from treadle.system.signals import Interrupted

log = logging.getLogger(__name__)


class Restart(Exception):
    """Ends a fit that has diverged, for another to begin."""

    def __init__(self, rewind: Rewind) -> None:
        self.rewind = rewind


@contextlib.contextmanager
def handled(session: Session, run: Run, checkpointer: Checkpointer) -> Iterator[None]:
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
    except DivergedError as error:
        if failed.all_at("divergence"):
            _rewind(run, checkpointer, error)
        raise
    except CheckpointError:
        raise
    except Exception as error:
        if sys.version_info < (3, 11):  # Its tracebacks leave notes out.
            log.error("%r %s", error, " ".join(getattr(error, "__notes__", [])))
        if run.control.steps_taken:
            session.failed_at = run.state.step
            try:
                _save(run, checkpointer, failed, bool(left_state_whole(error)))
            except Exception as second:
                log.error("The state could not be saved after that error: %s", second)
        raise


def _save(run: Run, checkpointer: Checkpointer, failed: FailedRanks, whole: bool) -> None:
    state, world = run.state, run.strategy.world
    together = failed.all_at(f"{state.step}/{state.phase}/{whole}")
    if together and whole:
        run.metrics.flush()
        checkpointer.save()
        checkpointer.wait()
        if world.is_main and checkpointer.ledger.newest:
            log.warning("Saved step %d. The same command continues from there.", state.step)
        return
    if not run.strategy.config.keep_last:
        return
    for runner in run.phases:
        if runner.phase.name == state.phase:
            runner.context.buffers.restore()
    if together:
        path = checkpointer.rescue(alone=False)
    elif run.strategy.sharded:
        log.warning("No rescue checkpoint: the other ranks have not failed, and hold shards.")
        return
    else:
        with failed.first() as is_first:
            if not is_first:
                return
            path = checkpointer.rescue(alone=True)
    if world.is_main or not together:
        log.warning("Step %d may be half done. To go on from it, set resume: %s", state.step, path)


def _rewind(run: Run, checkpointer: Checkpointer, error: DivergedError) -> None:
    """Name the last healthy checkpoint. Start again from it, if that is asked for."""
    config, world, state = run.task.config, run.task.world, run.state
    contents, store = checkpointer.contents, checkpointer.store
    with contextlib.suppress(DivergedError):
        store.wait()
    run.control.own_save_failed = False
    # The ledger in memory may name a checkpoint that was refused.
    index = world.on_main(lambda: files.read_index(store.folder)) or {}
    names = [*index.get("healthy", []), *filter(None, [index.get("spare")])]
    if names:
        error.args = (f"{error} The last healthy checkpoint is {store.folder / names[0]}.",)
    rewinds, most = contents.rewinds, config.max_rewinds
    if config.on_diverge != "rewind" or not names or len(rewinds) >= most:
        return
    # If the last chance would be spent on one that has failed before, the older spare gets it.
    spent = len(rewinds) + 1 == most and files.step_of(names[0]) in rewinds
    path = store.folder / names[-1 if spent else 0]

    run.control.sync()
    checkpointer.leave_if_signalled()
    if world.is_main:
        count, back = f"{len(rewinds) + 1} of {most}", files.step_of(path.name)
        message = "%s Rewinding (%s) from step %d to step %d, and passing over the data in between."
        log.warning(message, error, count, state.step, back)
    run.user.undo_hooks()
    raise Restart(Rewind(path, run.data.state_dict(), state.seconds, rewinds))
