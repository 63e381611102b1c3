"""What is saved when a fit ends with an exception, and going back after a divergence."""

import contextlib
import copy
import functools
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from treadle.checkpoint import attributes, files, folder
from treadle.distributed.failing import FailedRanks
from treadle.errors import CheckpointError, DivergedError, left_state_whole
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run
from treadle.system import signals
from treadle.system.signals import Interrupted
from treadle.system.snapshot import Snapshot

if TYPE_CHECKING:
    from treadle.trainer import Trainer

log = logging.getLogger(__name__)
Fit = TypeVar("Fit", bound=Callable[..., object])


class _Rewound(Exception):
    """The run's newest checkpoint is a healthy one again, and the fit is to start from it."""


def again_after_rewind(fit: Fit) -> Fit:
    """Starting anew makes a rewind the same as a resume, with or without a kill in between."""

    @functools.wraps(fit)
    def repeated(trainer: "Trainer") -> object:
        with Snapshot().attributes([(trainer._treadle, "rewound")]):
            while True:
                with contextlib.suppress(_Rewound):
                    return fit(trainer)
                trainer._treadle.rewound = True

    return repeated  # type: ignore[return-value]


@contextlib.contextmanager
def handled(trainer: "Trainer", run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Surrounds the whole of a fit. Whatever goes wrong in here, the first error is raised."""
    failed = FailedRanks(trainer.world)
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
            _rewind(trainer, run, checkpointer, error)
        raise
    except CheckpointError:
        raise
    except Exception as error:
        if sys.version_info < (3, 11):  # Its tracebacks leave notes out.
            log.error("%r %s", error, " ".join(getattr(error, "__notes__", [])))
        if run.control.steps_taken:
            trainer._treadle.failed_at = run.state.step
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
    for updater in run.updaters:
        if updater.phase.name == state.phase:
            updater.context.buffers.restore()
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


def _rewind(trainer: "Trainer", run: Run, checkpointer: Checkpointer, error: DivergedError) -> None:
    """Save the last healthy checkpoint again, with the present position in the data."""
    config, world, state = trainer.config, trainer.world, run.state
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

    step, seconds, position = state.step, state.seconds, run.data.state_dict()
    saved = world.broadcast(world.jointly(lambda: world.is_main and files.read_checkpoint(path)))
    assert isinstance(saved, dict)
    contents.undo_hooks()
    contents.restore(path, saved, in_place=True)
    run.data.load_state_dict(position | {"fingerprints": {}})
    state.seconds, contents.rewinds = seconds, [*rewinds, state.step]
    # Should a kill come before the save, the run diverges and rewinds in the same way again.
    world.on_main(lambda: folder.set_aside_later(store.folder, state.step))
    store.adopt()
    checkpointer.save()
    checkpointer.wait()
    contents.undo_hooks()
    if world.is_main:
        count = f"{len(contents.rewinds)} of {most}"
        message = "%s Rewinding (%s) from step %d to step %d, and passing over the data in between."
        log.warning(message, error, count, step, state.step)
    run.control.sync()
    checkpointer.leave_if_signalled()
    raise _Rewound


@contextlib.contextmanager
def undone_if_abandoned(trainer: "Trainer", checkpointer: Checkpointer, run: Run) -> Iterator[None]:
    """Surrounds a validation. One that does not end is done again, so it must leave no trace."""
    extra = trainer.state.extra
    before = Snapshot().on_restore(attributes.refill_extra, extra, copy.deepcopy(extra))
    if "on_valid_start" in run.hooks:  # It may swap weights in, for on_valid_end to swap back.
        before.on_restore(run.strategy.modules.snapshot().restore)
        before.on_restore(attributes.snapshot(checkpointer.contents.stateful_attributes()).restore)
    try:
        yield
    except (Exception, Interrupted):
        before.restore()
        raise
