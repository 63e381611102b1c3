"""The objects of one call of `fit`, `benchmark` or `find_lr`, and how a step moves them on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.checkpoint.user_state import UserState
from treadle.config.length import RunLength
from treadle.data.readers import Reader
from treadle.data.stream import DataStream, Source, Window
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import sum_by_name
from treadle.engine.control import Control
from treadle.engine.guard import HARMLESS, NO_LOSS, describe_skip
from treadle.engine.hook_effects import HookEffects
from treadle.engine.hooks import Hooks
from treadle.engine.loss import MicroBatcher
from treadle.engine.step import PhaseUpdate
from treadle.evaluation.evaluator import Evaluator
from treadle.loggers.means import MetricLogger
from treadle.model.strategy import Strategy
from treadle.optim.optimizer import OptimizerAdapter
from treadle.optim.schedules import Schedules
from treadle.state import State
from treadle.system.snapshot import Field, Part, Parts
from treadle.task import Task
from treadle.weights.ema import Ema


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
    batcher: MicroBatcher
    strategy: Strategy
    reducer: Reducer
    phases: list[PhaseUpdate]
    #: Phases may share an optimiser, which is then listed once.
    optimizers: list[OptimizerAdapter]
    schedules: Schedules
    ema: Ema | None
    evaluator: Evaluator
    valid_sets: dict[str, Reader]
    metrics: MetricLogger
    hooks: Hooks
    hook_effects: HookEffects
    #: Opens the task's `train_loader`, which a hook may have replaced.
    open_reader: Callable[[], Reader]
    #: Called once a step has its window, before anything has changed.
    before_step: list[Callable[[], None]] = field(default_factory=list)
    #: Called once a step is counted, with the optimisers that have stepped and the step's samples.
    after_update: list[Callable[[list[OptimizerAdapter], int], None]] = field(default_factory=list)
    #: Called before the run's first bad step is committed.
    keep_for_replay: list[Callable[[], None]] = field(default_factory=list)

    def parts(self, weights: bool = True) -> Parts:
        """All that changes as the run goes on, under the names that a checkpoint has for it."""
        return self.user.parts(weights=weights) | self.loop_parts()

    def loop_parts(self) -> Parts:
        parts: dict[str, Part] = {
            "optimizers": Parts({optimizer.name: optimizer for optimizer in self.optimizers}),
            "guards": Parts({phase.phase.name: phase.context.guard for phase in self.phases}),
            "schedules": self.schedules,
            "monitor": self.control.monitor,
            "gradient_order": self.reducer,
            "loop.counters": self.state,
            "loop.epoch_start": Field(self.control, "epoch_start"),
            "loop.triggers": Parts(self.control.triggers),
            "loop.data": self.data,
            "loop.micro_batch": self.batcher,
            "loop.phases": Parts({phase.phase.name: phase for phase in self.phases}),
            "loop.split": Parts({phase.phase.name: phase.checks.split for phase in self.phases}),
            "loop.means": self.metrics.means,
            "loop.epoch_means": self.metrics.epoch_means,
        }
        if self.ema:
            parts |= {"ema": self.ema, "loop.ema_updates": Field(self.ema, "updates")}
        if self.source is not self.data:
            parts["loop.source"] = self.source
        return Parts(parts)

    def refresh(self) -> None:
        """Catch up after the parts were loaded, or after a starting hook has added modules or
        groups.
        """
        self.hook_effects.follow_parameters()
        self.schedules.apply(self.state)

    def take_step(self) -> None:
        """Take a step for a trial: as in the loop, but without whatever falls due after it."""
        window, updated = self.source.next_window(), []
        assert window is not None
        self.hooks.call("on_step_start", sync=False)  # The step may need what this prepares.
        for phase in filter(PhaseUpdate.is_due, self.phases):
            phase.update(window)
            updated.append(phase)
        self.commit(window, updated)
        if "on_step_start" in self.hooks:  # This may take down what that has prepared.
            self.hooks.call("on_step_end")

    def commit(self, window: Window, updated: Sequence[PhaseUpdate]) -> None:
        """Count a finished step.

        Only here do the position, the counters, the schedules and the EMA move on.
        """
        state, control, outcomes = self.state, self.control, []
        for phase in updated:
            outcome = phase.finish()
            is_bad = outcome.skip_reason not in HARMLESS
            outcomes.append((phase, outcome, self._explain_skip(phase, window) if is_bad else ""))
            phase.gradients = ()
        if outcomes:  # The last phase has the latest flags. The tokens are the first phase's.
            tally, first = outcome.tally, outcomes[0][1]
            tokens = first.weight if first.tally["has_count"] else first.tally["tokens"]
        else:
            counts = {**window.counts, "tokens": self.batcher.tokens(window), **control.flags()}
            tally = sum_by_name(self.task.world, counts)
            tokens = tally["tokens"]
        control.accept(tally)
        pass_is_over = self.source.commit(window, tally)

        # The step counts as skipped if any phase's update was refused, or if no phase had a loss.
        stepped, refused = [], 0
        for phase, outcome, detail in outcomes:
            phase.context.guard.record(outcome.skip_reason, outcome.loss, state.step, detail)
            if outcome.skip_reason is None:
                stepped.append(phase.context.optimizer)
            elif outcome.skip_reason != NO_LOSS:
                refused += 1
        samples, is_skipped = int(tally["samples"]), bool(refused or (updated and not stepped))
        control.count_step(samples, tokens, is_skipped, had_loss=bool(stepped or refused))
        for action in self.after_update:
            action(stepped, samples)
        per_epoch = self.task.config.steps_per_epoch
        if state.epoch_step >= per_epoch if per_epoch else pass_is_over:
            self.end_epoch()
        self.metrics.count_step(samples, tokens, window.began, window.ready)

    def __post_init__(self) -> None:
        has_schedulers = any(x.schedulers[0].raw is not None for x in self.optimizers)
        if has_schedulers or self.task.config.schedules:
            self.after_update.append(self._advance_schedules)
        if self.hooks or self.hook_effects.copies:  # A hook may make a copy later.
            self.after_update.append(self._move_copies)
        if self.ema:
            self.after_update.append(self._move_ema)

    def _advance_schedules(self, stepped: list[OptimizerAdapter], samples: int) -> None:
        self.hook_effects.end_step()
        self.schedules.offset += self.schedules.pace - 1
        self.step_schedulers("step")
        if self.task.config.schedules:
            self.schedules.apply(self.state)

    def _move_copies(self, stepped: list[OptimizerAdapter], samples: int) -> None:
        for copy in self.hook_effects.copies:
            copy.after_update(param for optimizer in stepped for param in optimizer.params)

    def _move_ema(self, stepped: list[OptimizerAdapter], samples: int) -> None:
        ema, copy_back = self.ema, self.control.copy_back
        assert ema is not None
        if any(ema.follows(optimizer.params) for optimizer in stepped):
            ema.after_update(self.state.step, samples, self.state.samples)
        if copy_back.due():
            ema.copy_back()
            copy_back.done()

    def _explain_skip(self, phase: PhaseUpdate, window: Window) -> str:
        params = phase.context.optimizer.params
        text = describe_skip(self.strategy, window, phase.passes.losses, params, phase.gradients)
        if self.keep_for_replay and not any(phase.context.guard.bad for phase in self.phases):
            self.keep_for_replay.pop()()
        if self.task.config.keep_last:
            text += f" To look into it: trainer.replay({self.state.step})"
        return text

    def end_epoch(self) -> None:
        self.state.epoch += 1
        self.state.epoch_step = 0
        self.step_schedulers("epoch")

    def step_schedulers(self, frequency: str, metrics: Mapping[str, float] | None = None) -> None:
        """Step the schedulers of this frequency.

        After a validation, only those whose metric is among `metrics` are stepped.
        """
        for optimizer in self.optimizers:
            for scheduler in optimizer.schedulers:
                if scheduler.frequency != frequency or (
                    metrics and scheduler.metric not in metrics
                ):
                    continue
                value = metrics[scheduler.metric or ""] if metrics else self.control.monitor.latest
                due = 1
                if scheduler.spans_run and self.schedules.pace != 1:
                    due = round(self.state.step + self.schedules.offset) - scheduler.steps
                for _ in range(due):
                    optimizer.rates.step(scheduler, value)
