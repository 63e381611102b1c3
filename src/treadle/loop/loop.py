"""The training loop. `Loop.fit` is the outline that the manual gives."""

from treadle.distributed.watchdog import waits_are_for
from treadle.loop import starting
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.run import Run
from treadle.state import Result
from treadle.system.signals import Interrupted


class Loop:
    """One call of `fit`, from its start or its checkpoint."""

    def __init__(self, run: Run, checkpointer: Checkpointer) -> None:
        self._run, self._checkpointer = run, checkpointer

    def fit(self) -> Result:
        run, control, hooks = self._run, self._run.control, self._run.hooks
        with starting.fit_start(run, self._checkpointer):
            hooks.call("on_fit_start")
        self._do_what_is_due()  # Whatever an interruption left undone.

        while control.stop_reason() is None:
            if control.between_epochs():
                with starting.epoch_start(run):
                    hooks.call("on_epoch_start")
            if window := run.data.next_window():
                updates = []
                for phase in run.phases:
                    if phase.is_due():
                        with phase.running(window):  # train_step, before_update and the update.
                            updates.append((phase, phase.update(window)))
                run.commit(window, updates)  # Counters, schedules and the EMA advance.
                hooks.call("on_step_end")
            else:  # The last step could not know that it was the last.
                run.end_epoch()
            self._do_what_is_due()  # Validate, on_epoch_end, log, save and on_checkpoint.

        result = self._checkpointer.finish()
        hooks.call("on_fit_end")
        self._checkpointer.save_if_asked()
        return result

    def _do_what_is_due(self) -> None:
        run, control, checkpointer = self._run, self._run.control, self._checkpointer
        if checkpointer.store.stored:
            checkpointer.call_hooks()
        if not control.anything_due():
            return
        run.checks.check_not_replaced()
        run.checks.check_rows(run.data.latest)
        if run.state.epoch_step:
            run.checks.check_modes()

        # After a signal only the checkpoint is made. The rest stays due, for the resumed run.
        self._validate()
        if control.epoch_end.due() and not control.signal:
            if control.monitor.count_epoch(run.metrics, run.state):
                run.step_schedulers("validation")
            run.hooks.call("on_epoch_end")
            control.epoch_end.done()
        if control.stop_reason():  # The last step is validated, even if that was only just decided.
            self._validate()
        if not control.pictures.never and control.is_due(control.pictures):
            run.evaluator.draw_training(run.data.latest)
            control.pictures.done()
        if control.is_due(control.log) and not control.signal:
            self._log()
        run.metrics.flush()
        if checkpointer.save_if_due() or control.steps_taken <= 1:
            run.user.edits.check()
        checkpointer.leave_if_signalled()

    def _validate(self) -> None:
        run, control, sets = self._run, self._run.control, self._run.valid_sets
        due = {name: sets[name] for name in sets if control.is_due(control.validation[name])}
        if not due or control.signal:
            return
        # One that does not end is done again, so it must leave no trace. Weights are copied only
        # for on_valid_start, which may swap others in for on_valid_end to swap back.
        before = run.user.parts(weights="on_valid_start" in run.hooks).snapshot()
        try:
            metrics = run.evaluator.validate(due, list(sets), control.signals)
            control.monitor.check(metrics, due)
        except Interrupted:
            before.restore()
            control.sync()
            return
        except Exception:
            before.restore()
            raise
        if control.count_validation(list(due), metrics) is not None and run.state.step:
            run.step_schedulers("validation")
        run.metrics.add(metrics)
        control.sync()

    @waits_are_for("the logged metrics")
    def _log(self) -> None:
        run = self._run
        settings = run.schedules.settings()
        for phase in run.phases:
            settings |= phase.settings()
        run.metrics.add_training(settings, run.task.device)
        if run.control.log.due():  # A row that only closes the run leaves the means to a resume.
            run.metrics.means.clear()
        run.control.log.done()
