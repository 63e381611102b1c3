"""Going back to a healthy checkpoint after a divergence."""

import contextlib
import logging
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.storage import Location
from treadle.checkpoint.store import newest_good
from treadle.errors import CheckpointError, DivergedError
from treadle.loop.changes import Rewind
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run

log = logging.getLogger(__name__)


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
    # If the last chance would be spent on one that has failed before, an older one gets it.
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
