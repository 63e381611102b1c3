"""`on_fit_start` and `on_epoch_start`: following what they set up, and repeating them on resume.

These hooks may set up what no checkpoint holds, such as a loader, so a resumed run calls them
again. But they may also change what it does hold, such as the weights, and that must not happen
twice. So the parts that the checkpoint has are put back after a repeated hook.
"""

import contextlib
import copy
import logging
from collections.abc import Collection, Iterator
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.manager import Checkpointer
from treadle.data import loaders
from treadle.engine.run import Run
from treadle.errors import listing
from treadle.loggers.dispatch import Loggers
from treadle.optim.optimizer import BEFORE_EPOCHS
from treadle.system.snapshot import Snapshot
from treadle.weights.initial import saving_what_a_hook_copies

log = logging.getLogger(__name__)


@contextlib.contextmanager
def fit_start(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Prepare for `on_fit_start`, and follow it up.

    After this block, a resumed run is back in the middle of its epoch.
    """
    saved = checkpointer.take_restored()
    with first_start(run) if saved is None else _repeated_start(run, saved):
        yield
    checkpointer.check_initial_state()
    run.control.sync()
    if saved is not None:
        _return_to_epoch(run, saved)
        checkpointer.refuse_if(_lost_state(run, saved))
        checkpointer.identity.check_finished_run()
    checkpointer.save_start()


@contextlib.contextmanager
def first_start(run: Run) -> Iterator[None]:
    follow = saving_what_a_hook_copies(run.task) if "on_fit_start" in run.hooks else None
    yield
    _follow_fit_start(run)
    if follow:
        follow()
        run.hook_effects.on_weights_loaded()
    run.user.variables.forget_changes()
    run.user.extra.set_up_keys = list(run.state.extra)
    if run.ema:
        run.ema.on_weights_loaded()  # The hook may have set the initial weights.


@contextlib.contextmanager
def epoch_start(run: Run) -> Iterator[None]:
    """Begin an epoch, and follow up the `on_epoch_start` that runs within this block."""
    run.control.begin_epoch()
    has_hook = "on_epoch_start" in run.hooks
    with run.user.epoch_attributes.following() if has_hook else contextlib.nullcontext():
        yield
    run.hook_effects.check_not_replaced()
    run.user.edits.check()
    run.hook_effects.follow_modules("on_epoch_start", "on_epoch_end")
    _follow_loader(run, keep_position=False)
    if "on_epoch_start" in run.hooks or "on_epoch_end" in run.hooks:
        run.data.restart_workers()
        _follow_length(run)


def _follow_length(run: Run) -> None:
    """Schedules end with the run, though its epochs have changed their length."""
    task = run.task
    is_scheduled = task.config.schedules or any(
        s.spans_run for o in run.optimizers for s in o.schedulers
    )
    if is_scheduled and run.hook_effects.usual_steps:
        length = loaders.measure_run(task.config, run.data.reader, task.world.data)
        now = run.source.measure(length).epoch_steps
        run.schedules.pace = run.hook_effects.usual_steps / (now or run.hook_effects.usual_steps)


def _follow_fit_start(run: Run) -> None:
    if "on_fit_start" in run.hooks:
        run.hook_effects.follow_modules("on_fit_start")
        _follow_loader(run, keep_position=True)


def _follow_loader(run: Run, keep_position: bool) -> None:
    if run.task.train_loader is not run.data.reader.loader:
        run.data.switch(run.open_reader(), keep_position)


# On resume


def _before_repeating(run: Run, saved: Collection[str], epoch: int) -> Snapshot:
    """Take a snapshot of the saved parts, and hide the groups that the hook for `epoch` will add
    again.
    """
    # Only those plain attributes are covered that the run has saved. They are put back last.
    others = run.parts().only(set(saved) - {"loop.variables", "extra"})
    snapshot = Snapshot().state(run.user.variables).on_restore(others.snapshot().restore)
    # What the hook puts into `state.extra` stays there and is filled, since it may have two names.
    snapshot.on_restore(Snapshot(on_host=True).state(run.user.extra).restore)
    for optimizer in run.optimizers:
        optimizer.hide_groups_since(epoch)
    return snapshot


@contextlib.contextmanager
def _repeated_start(run: Run, saved: dict[str, Any]) -> Iterator[None]:
    if "on_fit_start" in run.hooks:
        known = {*run.state.extra, *run.user.extra.set_up_keys}
        with _before_repeating(run, saved, BEFORE_EPOCHS):
            yield
            # Keys that changed code has added stay, as opposed to those that the run had removed.
            new = {key: copy.deepcopy(x) for key, x in run.state.extra.items() if key not in known}
        run.state.extra.update(new)
        run.user.extra.set_up_keys += new
        _follow_fit_start(run)
        _load_attributes(run, saved)
    else:
        yield


def _load_attributes(run: Run, saved: dict[str, Any]) -> None:
    """A repeated hook may have made some, or made them anew, and no snapshot covers those."""
    run.user.save_too(saved)
    run.user.parts().load_state_dict({key: x for key, x in saved.items() if x is not None})


def _without_owner(run: Run, saved: dict[str, Any]) -> list[str]:
    held = {
        key
        for key, state in saved.items()
        if key.startswith(files.ATTRIBUTE) and _has_content(state)
    }
    return sorted(held - run.user.attributes().keys() - run.user.all_weights().names())


def _has_content(state: Any) -> bool:
    return state is not None and not (isinstance(state, dict) and not state)


def _return_to_epoch(run: Run, saved: dict[str, Any]) -> None:
    lacks_owner = bool(run.task.world.max([bool(_without_owner(run, saved))])[0])
    repeats = "on_epoch_start" in run.hooks and (_epoch_set_up_matters(run) or lacks_owner)
    if repeats := repeats and bool(run.control.epoch_start):
        _repeat_epoch_start(run, saved)
        _load_attributes(run, saved)
        run.user.epoch_attributes.restore_after_hook()
    else:
        run.user.epoch_attributes.restore_without_hook()
    run.data.settle(repeats)
    if run.task.world.is_main and (new := run.user.attributes().keys() - saved.keys()):
        log.warning("The checkpoint has no state for %s, which starts anew.", listing(sorted(new)))


def _lost_state(run: Run, saved: dict[str, Any]) -> str | None:
    if lost := run.task.world.broadcast(_without_owner(run, saved)):
        return (
            f"its state for {listing(lost)} has no owner any more. If that was renamed, give it "
            "its name back; and make it in __init__ or a starting hook"
        )
    return None


def _epoch_set_up_matters(run: Run) -> bool:
    """Whether the rest of a resumed run depends on what the latest `on_epoch_start` did."""
    control = run.control
    finished = control.stop_reason() is not None
    validates = any(map(control.is_due, control.validation.values()))
    if control.epoch_end.due() or (not control.between_epochs() and (validates or not finished)):
        return True
    # The next epoch may keep the loader, or whatever else the hook's attributes say is set up.
    is_kept = run.data.switch_matters or bool(run.user.epoch_attributes.awaiting)
    return not finished and bool(run.task.world.max([is_kept])[0])


def _repeat_epoch_start(run: Run, saved: Collection[str]) -> None:
    """Call the hook again, under the counters and schedules of its first call and with nothing
    logged.
    """
    state, counters = run.state, run.control.epoch_start
    with _before_repeating(run, saved, int(counters.get("epoch", 0))) as snapshot:
        snapshot.attributes([(run.metrics, "loggers")])
        run.metrics.loggers = Loggers(state)
        state.load_state_dict(counters)
        run.schedules.apply(state)
        with run.user.epoch_attributes.repeating():
            run.hooks.call("on_epoch_start", sync=False)
        _follow_loader(run, keep_position=True)
    run.hook_effects.check_not_replaced()
    run.hook_effects.follow_modules("on_epoch_start")
    run.schedules.apply(state)
