"""The parts of one call of `fit`, `benchmark` or `find_lr`, and how a step moves them on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.checkpoint.parts import Field, Part, Parts
from treadle.compute.feeder import Feeder
from treadle.compute.strategy import Strategy
from treadle.config.length import RunLength
from treadle.data.readers import Reader
from treadle.data.source import Source, Window
from treadle.data.stream import DataStream
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import sum_by_name
from treadle.loop.control import Control
from treadle.loop.evaluator import Evaluator
from treadle.loop.hooks import Hooks
from treadle.loop.upkeep import Upkeep
from treadle.loop.user_state import UserState
from treadle.optim.ema import Ema
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.schedules import Schedules
from treadle.reporting.metrics import MetricLogger
from treadle.state import State
from treadle.task import Task
from treadle.update.guard import HARMLESS, NO_LOSS
from treadle.update.pieces import Pending
from treadle.update.runner import PhaseRunner


@dataclass(frozen=True)
class Run:
    task: Task
    state: State
    user: UserState
    length: RunLength
    control: Control
    data: DataStream
    #: What the steps get their windows from. It is `data`, unless the trainer has built another.
    source: Source
    feeder: Feeder
    strategy: Strategy
    reducer: Reducer
    phases: list[PhaseRunner]
    #: Fewer than the phases, if some share one.
    optimizers: list[OptimizerAdapter]
    schedules: Schedules
    ema: Ema | None
    evaluator: Evaluator
    valid_sets: dict[str, Reader]
    metrics: MetricLogger
    hooks: Hooks
    upkeep: Upkeep
    #: Opens the task's `train_loader`, which a hook may have replaced.
    open_reader: Callable[[], Reader]
    #: Called once a step has its window, before anything has changed.
    before_step: list[Callable[[], None]] = field(default_factory=list)
    #: Called before the run's first bad step is committed.
    keep_for_replay: list[Callable[[], None]] = field(default_factory=list)

    def parts(self, weights: bool = True) -> Parts:
        """All that changes as the run goes on, by its names in a checkpoint."""
        return self.user.parts(weights=weights) | self.loop_parts()

    def loop_parts(self) -> Parts:
        own: dict[str, Part] = {
            "optimizers": Parts({one.name: one for one in self.optimizers}),
            "guards": Parts({one.phase.name: one.context.guard for one in self.phases}),
            "schedules": self.schedules,
            "monitor": self.control.monitor,
            "gradient_order": self.reducer,
            "loop.counters": self.state,
            "loop.epoch_start": Field(self.control, "epoch_start"),
            "loop.triggers": Parts(self.control.triggers),
            "loop.data": self.data,
            "loop.micro_batch": self.feeder,
            "loop.phases": Parts({one.phase.name: one for one in self.phases}),
            "loop.split": Parts({one.phase.name: one.split for one in self.phases}),
            "loop.means": self.metrics.means,
            "loop.epoch_means": self.metrics.epoch_means,
        }
        if self.ema:
            own |= {"ema": self.ema, "loop.ema_updates": Field(self.ema, "updates")}
        if self.source is not self.data:
            own["loop.source"] = self.source
        return Parts(own)

    def refresh(self) -> None:
        """After the parts were loaded, or a starting hook has added modules or groups."""
        self.upkeep.follow_parameters()
        self.schedules.apply(self.state)

    def take_step(self) -> None:
        """For a trial: a step as in the loop, without the hooks and whatever falls due."""
        window, updates = self.source.next_window(), []
        assert window is not None
        for phase in filter(PhaseRunner.is_due, self.phases):
            with phase.running(window):
                updates.append((phase, phase.update(window)))
        self.commit(window, updates)

    def commit(self, window: Window, updates: Sequence[tuple[PhaseRunner, Pending]]) -> None:
        """Only here do the position, the counters, the schedules and the EMA move on."""
        state, control = self.state, self.control
        outcomes, details = [], []
        for phase, pending in updates:
            outcomes.append((phase.context, outcome := phase.finish(pending)))
            is_bad = outcome.skip_reason not in HARMLESS
            details.append(self._explain_skip(phase, window, pending) if is_bad else "")
            phase.gradients = ()
        if outcomes:  # The last has the latest flags. The tokens are the first phase's.
            first = outcomes[0][1]
            tokens = first.weight if first.tally["counted"] else first.tally["tokens"]
            tally = outcomes[-1][1].tally | {"tokens": tokens}
        else:
            own = self.phases[0].context.tally(window, {"tokens": self.feeder.tokens(window)})
            tally = sum_by_name(self.task.world, own)
        samples, tokens = int(tally["samples"]), tally["tokens"]
        control.accept(tally)
        pass_is_over = self.source.commit(window, tally)
        for (context, outcome), detail in zip(outcomes, details, strict=True):
            context.guard.record(outcome.skip_reason, outcome.loss, state.step, detail)

        # The step counts as skipped if any phase's update was refused, or if none had a loss.
        reasons = {outcome.skip_reason for _, outcome in outcomes}
        skipped = reasons == {NO_LOSS} or bool(reasons - {None, NO_LOSS})
        control.count_step(samples, tokens, skipped, had_loss=bool(reasons - {NO_LOSS}))
        if self.upkeep.edited_for_step:
            self.upkeep.end_step()
        self.schedules.offset += self.schedules.pace - 1
        self.step_schedulers("step")
        per_epoch = self.task.config.steps_per_epoch
        if state.epoch_step >= per_epoch if per_epoch else pass_is_over:
            self.end_epoch()
        if self.task.config.schedules:
            self.schedules.apply(state)
        stepped = [one.optimizer for one, outcome in outcomes if outcome.skip_reason is None]
        for copy in self.upkeep.copies:
            copy.after_update(param for optimizer in stepped for param in optimizer.params)
        if self.ema:
            if any(self.ema.follows(optimizer.params) for optimizer in stepped):
                self.ema.after_update(state.step, samples, state.samples)
            if control.copy_back.due():
                self.ema.copy_back()
                control.copy_back.done()
        self.metrics.count_step(samples, tokens, window.began, window.ready)

    def _explain_skip(self, phase: PhaseRunner, window: Window, pending: Pending) -> str:
        from treadle.loop import skips

        text = skips.describe(phase, window, pending.terms)
        if self.keep_for_replay and not any(one.context.guard.bad for one in self.phases):
            self.keep_for_replay.pop()()
        if self.task.config.keep_last:
            text += f" To look into it: trainer.replay({self.state.step})"
        return text

    def end_epoch(self) -> None:
        self.state.epoch += 1
        self.state.epoch_step = 0
        self.step_schedulers("epoch")

    def step_schedulers(self, frequency: str, metrics: Mapping[str, float] | None = None) -> None:
        """After a validation, a scheduler is stepped if its metric is among `metrics`."""
        for optimizer in self.optimizers:
            for one in optimizer.schedulers:
                if one.frequency != frequency or (metrics and one.metric not in metrics):
                    continue
                value = metrics[one.metric or ""] if metrics else self.control.monitor.latest
                due = 1
                if one.spans_run and self.schedules.pace != 1:
                    due = round(self.state.step + self.schedules.offset) - one.steps
                for _ in range(due):
                    optimizer.rates.step(one, value)
