"""`on_fit_start` and `on_epoch_start`: following what they set up, and repeating them on resume.

These hooks may set up what no checkpoint holds, such as a loader, so a resumed run calls them
again. But they may also change what it does hold, such as the weights, and that must not happen
twice. So the parts that the checkpoint has are put back after a repeated hook.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

from treadle.checkpoint import attributes, files
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.hooks import modules_of
from treadle.loop.run import Run
from treadle.optim.optimizers import BEFORE_EPOCHS
from treadle.reporting.loggers import Loggers
from treadle.system.snapshot import Snapshot


@contextlib.contextmanager
def fit_start(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Surrounds `on_fit_start`. After it, a resumed run is back in the middle of its epoch."""
    saved = checkpointer.take_restored()
    with first_start(run) if saved is None else _repeated_start(run, saved):
        yield
    checkpointer.check_initial_state()
    run.control.sync()
    if saved is not None:
        _return_to_epoch(run, saved)
    checkpointer.save_start()


@contextlib.contextmanager
def first_start(run: Run) -> Iterator[None]:
    yield
    _follow_fit_start(run)
    run.user.extra.set_up_keys = list(run.state.extra)
    if run.ema:
        run.ema.on_weights_loaded()  # The hook may have set the initial weights.


@contextlib.contextmanager
def epoch_start(run: Run) -> Iterator[None]:
    """Surrounds `on_epoch_start`."""
    run.control.begin_epoch()
    yield
    run.checks.check_not_replaced()
    run.user.edits.check()
    run.checks.check_modes()
    if "on_epoch_start" in run.hooks:
        _follow_groups(run, run.state.epoch)
    _follow_loader(run, keep_position=False)
    if "on_epoch_start" in run.hooks or "on_epoch_end" in run.hooks:
        run.data.restart_workers()


def _follow_fit_start(run: Run) -> None:
    if "on_fit_start" in run.hooks:
        run.strategy.adopt(modules_of(run.task))
        _follow_loader(run, keep_position=True)
        _follow_groups(run, BEFORE_EPOCHS)


def _follow_groups(run: Run, epoch: int) -> None:
    if any([optimizer.adopt_new_groups(epoch) for optimizer in run.optimizers]):
        run.schedules.apply(run.state)
    for phase in run.phases:
        phase.refresh()


def _follow_loader(run: Run, keep_position: bool) -> None:
    old = run.data.reader
    if run.task.train_loader is not old.loader:
        run.checks.check_new_loader(old, new := run.open_reader())
        run.data.switch(new, keep_position)


# On resume


def _before_repeating(run: Run, saved: Collection[str], epoch: int) -> Snapshot:
    """Takes the saved parts, and hides the groups that the hook for `epoch` will add again."""
    snapshot = run.parts().only(saved).snapshot()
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
        # The hook may have made attributes, which only now can be given their state.
        run.user.parts().load_state_dict({k: x for k, x in saved.items() if x is not None})
    else:
        yield
    if run.task.world.is_main:
        held = [key for key in saved if key.startswith(files.ATTRIBUTE)]
        attributes.report_mismatch(run.user.attributes(), held)


def _return_to_epoch(run: Run, saved: Collection[str]) -> None:
    if "on_epoch_start" in run.hooks and _epoch_set_up_matters(run):
        _repeat_epoch_start(run, saved)
    sets_up = "on_epoch_start" in run.hooks or "on_epoch_end" in run.hooks
    if run.control.stop_reason() and not sets_up:
        run.data.fingerprints.check_finished(run.data.reader)


def _epoch_set_up_matters(run: Run) -> bool:
    """Whether the rest of a resumed run depends on what the latest `on_epoch_start` did."""
    control = run.control
    finished = control.stop_reason() is not None
    validates = any(map(control.is_due, control.validation.values()))
    if control.epoch_end.due() or (not control.between_epochs() and (validates or not finished)):
        return True
    # Between epochs, only to learn whether the next one keeps the loader.
    return not finished and bool(run.task.world.max([run.data.switch_matters])[0])


def _repeat_epoch_start(run: Run, saved: Collection[str]) -> None:
    """Under the counters and schedules of its first call, and with nothing logged."""
    state, counters = run.state, run.control.epoch_start
    with _before_repeating(run, saved, int(counters.get("epoch", 0))) as snapshot:
        snapshot.attributes([(run.metrics, "loggers")])
        run.metrics.loggers = Loggers(state)
        state.load_state_dict(counters)
        run.schedules.apply(state)
        run.hooks.call("on_epoch_start", sync=False)
        _follow_loader(run, keep_position=True)
    run.checks.check_not_replaced()
    run.schedules.apply(state)
