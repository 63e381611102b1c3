"""`on_fit_start` and `on_epoch_start`: taking up what they set up, and repeating them on resume.

These hooks may set up what no checkpoint holds, such as a loader, so a resumed run calls them
again. But they may also change what it does hold, such as the weights, and that must not happen
twice. So a snapshot is taken before the repeated hook, and restored after it.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from treadle.checkpoint import attributes, torchmetrics
from treadle.compute.modules import Modules
from treadle.loop import build, checks
from treadle.loop.checkpoint_contents import Contents, Restored
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run
from treadle.optim.optimizers import BEFORE_EPOCHS
from treadle.reporting.loggers import Loggers
from treadle.system.snapshot import Snapshot

if TYPE_CHECKING:
    from treadle.trainer import Trainer


@contextlib.contextmanager
def fit_start(trainer: "Trainer", run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Surrounds `on_fit_start`. After it, a resumed run is back in the middle of its epoch."""
    contents, restored = checkpointer.contents, checkpointer.restored
    if restored and "on_fit_start" in run.hooks:
        saved_keys = set(trainer.state.extra)
        with _snapshot(trainer, run, contents, restored, BEFORE_EPOCHS):
            yield
            # Keys that changed code has added stay, as opposed to those that the run had removed.
            known = saved_keys.union(contents.set_up_keys)
            new = {k: copy.deepcopy(v) for k, v in trainer.state.extra.items() if k not in known}
        trainer.state.extra.update(new)
        contents.set_up_keys += new
    else:
        yield
    after_fit_start(trainer, run)

    if restored:
        _restore_new_attributes(trainer, run, contents, restored)
    else:
        contents.set_up_keys = list(trainer.state.extra)
        if run.ema:
            run.ema.restart()  # The hook may have set the initial weights.
    checkpointer.check_initial_state()
    run.control.sync()
    if restored and "on_epoch_start" in run.hooks and _epoch_set_up_matters(trainer, run):
        _repeat_epoch_start(trainer, run, contents, restored)
    if restored:
        torchmetrics.restore(run.strategy.modules, restored.metrics, trainer.device)
        sets_up = any(f"on_epoch_{end}" in run.hooks for end in ("start", "end"))
        if run.control.stop_reason() and not sets_up:
            run.data.fingerprints.check_finished(run.data.reader)
    checkpointer.restored = None  # It holds a second copy of the attributes' state.
    if not restored and trainer.config.on_diverge == "rewind":
        checkpointer.save()  # So that there is always somewhere to go back to.


def after_fit_start(trainer: "Trainer", run: Run) -> None:
    if "on_fit_start" in run.hooks:
        run.strategy.adopt(build.modules_of(trainer))
        _follow_loader(trainer, run, keep_position=True)
        _follow_parameters(run, BEFORE_EPOCHS)


def after_epoch_start(trainer: "Trainer", run: Run) -> None:
    checks.check_not_replaced(trainer, run.began_with)
    run.checks.check_modes()
    if "on_epoch_start" in run.hooks:
        _follow_parameters(run, trainer.state.epoch)
    _follow_loader(trainer, run, keep_position=False)
    if "on_epoch_start" in run.hooks or "on_epoch_end" in run.hooks:
        run.data.restart_workers()


def _follow_parameters(run: Run, epoch: int) -> None:
    groups = [len(optimizer.initial) for optimizer in run.optimizers]
    for optimizer in run.optimizers:
        optimizer.take_up_groups(epoch)
    for updater in run.updaters:
        updater.refresh()
    if groups != [len(optimizer.initial) for optimizer in run.optimizers]:
        run.schedules.apply(run.state)


def _follow_loader(trainer: "Trainer", run: Run, keep_position: bool) -> None:
    old = run.data.reader
    if trainer.train_loader is not old.loader:
        new = build.open_train_reader(trainer)
        run.checks.check_new_loader(old, new)
        run.data.switch(new, keep_position)


def _snapshot(
    trainer: "Trainer", run: Run, contents: Contents, restored: Restored, epoch: int
) -> Snapshot:
    """Of all that the checkpoint held and the hook that began `epoch` can reach."""
    stateful = contents.stateful_attributes()
    held = {name: value for name, value in stateful.items() if name in restored.states}
    roots = {name: value for name, value in held.items() if isinstance(value, nn.Module)}
    snapshot = Modules({"model": trainer.model} | roots).snapshot()
    snapshot.on_restore(attributes.snapshot(held).restore)
    for optimizer in run.optimizers:
        snapshot.on_restore(optimizer.snapshot().restore)
        optimizer.hide_groups_since(epoch)
    state = trainer.state
    snapshot.state(run.metrics.means).state(run.metrics.epoch_means)
    snapshot.on_restore(attributes.refill_extra, state.extra, copy.deepcopy(state.extra))
    if restored.has_config_edits:
        snapshot.state(contents.edits)
    return snapshot


def _restore_new_attributes(
    trainer: "Trainer", run: Run, contents: Contents, restored: Restored
) -> None:
    stateful = contents.stateful_attributes()
    if trainer.world.is_main:
        attributes.report_mismatch(stateful, restored.states)
    new = {name: x for name, x in stateful.items() if restored.objects.get(name) is not x}
    attributes.restore(new, restored.states, "the checkpoint")
    run.strategy.modules.set_flags(restored.flags)


def _epoch_set_up_matters(trainer: "Trainer", run: Run) -> bool:
    """Whether the rest of a resumed run depends on what the latest `on_epoch_start` did."""
    control = run.control
    finished = control.stop_reason() is not None
    validates = any(map(control.is_due, control.validation.values()))
    if control.epoch_end.due() or (not control.between_epochs() and (validates or not finished)):
        return True
    # Between epochs, only to learn whether the next one keeps the loader.
    return not finished and bool(trainer.world.max([run.data.switch_matters])[0])


def _repeat_epoch_start(
    trainer: "Trainer", run: Run, contents: Contents, restored: Restored
) -> None:
    """Under the counters and schedules of its first call, and with nothing logged."""
    state = trainer.state
    epoch = int(run.control.epoch_start.get("epoch", 0))
    with _snapshot(trainer, run, contents, restored, epoch) as snapshot:
        snapshot.attributes([(run.metrics, "loggers")]).entries(vars(state))
        run.metrics.loggers = Loggers(state)
        state.set_counters(run.control.epoch_start)
        run.schedules.apply(state)
        run.hooks.call("on_epoch_start", sync=False)
        checks.check_not_replaced(trainer, run.began_with)
        _follow_loader(trainer, run, keep_position=True)
    run.strategy.modules.set_flags(restored.flags)
    run.schedules.apply(state)
