"""The training loop. `Loop.train` is the outline that the manual gives."""

from treadle.checkpoint.manager import Checkpointer
from treadle.distributed.world import waits_are_for
from treadle.engine import starting_hooks
from treadle.engine.run import Run
from treadle.state import Result
from treadle.system import devices
from treadle.system.signals import Interrupted


class Loop:
    """Runs one call of `fit`, from the run's start or from its checkpoint."""

    def __init__(self, run: Run, checkpointer: Checkpointer) -> None:
        self._run, self._checkpointer = run, checkpointer

    def train(self) -> None:
        run, control, hooks = self._run, self._run.control, self._run.hooks
        stored = self._checkpointer.store.stored
        with starting_hooks.fit_start(run, self._checkpointer):
            hooks.call("on_fit_start")
        self._do_what_is_due()  # Whatever an interruption left undone.

        while control.stop_reason() is None:
            if not run.state.epoch_step and control.between_epochs():
                with starting_hooks.epoch_start(run):
                    hooks.call("on_epoch_start")
            if window := run.source.next_window():
                for action in run.before_step:
                    action()
                if "on_step_start" in hooks:
                    hooks.call("on_step_start", sync=False)
                updated = []
                for phase in run.phases:
                    if phase.is_due():
                        phase.update(window)  # train_step, before_update and the update.
                        updated.append(phase)
                run.commit(window, updated)  # Counters, schedules and the EMA advance.
                if "on_step_end" in hooks:
                    hooks.call("on_step_end")
            else:  # The data have run out, which the epoch's last step could not know.
                run.end_epoch()
            if stored or control.anything_due():
                self._do_what_is_due()  # Validate, on_epoch_end, log, save and on_checkpoint.

    def finish(self) -> Result:
        result = self._checkpointer.finish()
        with self._checkpointer.scored.protected_from("on_fit_end"):
            self._run.hooks.call("on_fit_end")
        self._checkpointer.save_if_asked()
        return result

    def _do_what_is_due(self) -> None:
        run, control, checkpointer = self._run, self._run.control, self._checkpointer
        if checkpointer.store.stored:
            checkpointer.call_hooks()
        if not control.anything_due():
            return
        run.hook_effects.check_not_replaced()
        if control.steps_taken == 1:
            checkpointer.identity.losses.note_first_step()
        if control.steps_taken <= 2 or not control.only_logs_are_due():
            run.hook_effects.follow_modules("on_step_start", "on_step_end")
            run.user.variables.note_changes(control.steps_taken)
        if run.strategy.records and not control.only_logs_are_due():
            run.strategy.records.make_room()

        # After a signal only the checkpoint is made. The rest stays due, for the resumed run.
        self._validate([name for name, trigger in control.validation.items() if trigger.due()])
        if has_epoch_ended := control.epoch_end.due() and not control.signal:
            self._end_epoch()
        owed = [name for name, trigger in control.validation.items() if control.is_due(trigger)]
        if owed and not control.signal:
            with checkpointer.scored.closing_validation():  # The last step is always validated.
                self._validate(owed)
        if not control.pictures.never and control.is_due(control.pictures):
            run.evaluator.draw_training(run.data.latest)
            control.pictures.done()
        is_time = has_epoch_ended or control.stop_reason()
        if is_time and control.steps_taken and run.task.world.is_main:
            run.schedules.report_unread()
        if control.is_due(control.log) and not control.signal:
            self._log()
        run.metrics.flush()
        if checkpointer.save_if_due() or control.steps_taken <= 1:
            run.user.edits.check()
        checkpointer.leave_if_signalled()

    def _end_epoch(self) -> None:
        run = self._run
        has_hook = "on_valid_end" in run.hooks
        if counted := run.control.monitor.count_epoch(run.metrics, run.state, has_hook):
            run.step_schedulers("validation", counted)
        if "on_epoch_end" in run.hooks:
            protected = self._checkpointer.scored.protected_from("on_epoch_end")
            with protected, run.user.variables.following_dataset():
                run.hooks.call("on_epoch_end")
            run.user.variables.note_changes()
        run.control.epoch_end.done()

    def _validate(self, names: list[str]) -> None:
        run, control, sets = self._run, self._run.control, self._run.valid_sets
        if not (due := {name: sets[name] for name in names}) or control.signal:
            return
        # A validation that does not end is done again, so it must leave no trace. Weights are
        # copied only for on_valid_start, which may swap others in for on_valid_end to swap back.
        parts = run.user.parts(weights="on_valid_start" in run.hooks)
        if "on_valid_start" not in run.hooks and "on_valid_end" not in run.hooks:
            parts = parts.only(parts.names() - {"config_edits", "loop.flags"})  # Slow to take.
        before = parts.snapshot()
        try:
            with self._checkpointer.identity.losses.noting_validation():
                metrics = run.evaluator.validate(due, list(sets), control.signals)
            control.monitor.check(metrics, due)
        except Interrupted:
            before.restore()
            control.sync()
            return
        except Exception as error:
            before.restore()
            # The other ranks could not follow a second try.
            has_graphs = run.task.world.size == 1 and getattr(run.strategy.records, "graphs", None)
            if not (has_graphs and devices.is_out_of_memory(error)):
                raise
            metrics = None
        if metrics is None:
            run.strategy.records.free()
            devices.release_memory(run.task.device)
            return self._validate(names)
        if (counted := control.count_validation(list(due), metrics)) and run.state.step:
            run.step_schedulers("validation", counted)
        run.metrics.add(metrics)
        run.user.variables.by_validation |= run.user.variables.note_changes()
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
