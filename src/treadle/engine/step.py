"""One phase's update: forward, backward, reducing, judging, clipping and the optimiser's step."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from treadle.config import TrainConfig, to_plain
from treadle.data.stream import Window
from treadle.distributed.reducers import Reducer, Tally, Totals
from treadle.engine.cross_entropy import CrossEntropyWatch
from treadle.engine.guard import NO_LOSS, BufferBackup, Guard, clip_factor
from treadle.engine.loss import MicroBatch, MicroBatcher, Split, Weigher, read_output
from treadle.errors import annotate, listing
from treadle.loggers.means import OF_ALL, MetricLogger
from treadle.model.signatures import advise
from treadle.model.strategy import Strategy
from treadle.optim.optimizer import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.state import State
from treadle.system import devices, torch_private
from treadle.system.seeding import PhaseSeeds
from treadle.system.snapshot import Snapshot
from treadle.values import LikeLoss

log = logging.getLogger(__name__)
#: Values to log, each with its name, its weight, and whether that is in samples. If not, it is a
#: part of the loss's weight.
Logs = list[tuple[str, Any, Any, bool]]
#: The mean loss if there is one, what that is over, and the logs.
PassResult = tuple[Tensor | None, Any, Logs]
#: Runs one forward and backward. Its last argument is the batch, on the device.
Backprop = Callable[[MicroBatch, Split, Any], PassResult]
#: Refuses the gradient of a parameter that is in no optimiser.
Unclaimed = Callable[[Any], None]


class Owner(Protocol):
    """The trainer, as far as an update knows it."""

    state: State
    scheduled: Any
    total_steps: int | None

    def train_step(self, batch: Any) -> Any: ...


class Passes(NamedTuple):
    """What this rank's passes over a window gave, beside the gradient."""

    #: Each mean loss, still on the device, with its weight.
    losses: list[tuple[Tensor, Any]]
    logs: Logs
    #: The gradient is that of the weighted sum of the losses, times this.
    scale: Any
    tally: Tally
    #: Why all ranks gave the window up, if they did.
    skip_reason: str | None = None


class Reduced(NamedTuple):
    """A gradient that all ranks have summed. It lies in the parameters' `.grad`."""

    params: list[Tensor]
    passes: Passes
    totals: Totals


class Outcome(NamedTuple):
    """What came of an update, in plain numbers that are the same on every rank."""

    tally: Tally
    weight: float
    loss: float
    grad_norm: float
    #: Why the weights were left alone, if they were.
    skip_reason: str | None


#: Fills `.grad` from this rank's share of a window.
Gradient = Callable[[Window], Passes]


#: Judges the reduced gradient of some parameters, and then unscales, clips and steps, or does not.
Apply = Callable[[Window, list[Tensor], Totals], Callable[[], Outcome]]


class UpdateChecks(Protocol):
    """Takes the place of `reduced_gradient` in the updates that have to be checked."""

    #: While this is false, only a window of several batches calls for a check.
    may_be_due: bool
    #: The check of a split, which is a part of the run's state.
    split: Any

    def __call__(self, context: "PhaseContext", gradient: Gradient, window: Window) -> Reduced: ...


@dataclass(frozen=True)
class PhaseContext:
    """What the pieces of one phase's update work with."""

    phase: Phase
    #: Whether the run has no other phase.
    is_only_phase: bool
    config: TrainConfig
    state: State
    strategy: Strategy
    batcher: MicroBatcher
    optimizer: OptimizerAdapter
    reducer: Reducer
    guard: Guard
    #: The buffers as they were before the update's first forward.
    buffers: BufferBackup
    seeds: PhaseSeeds
    metrics: MetricLogger
    #: This rank's stops, signals and clock, which are summed along with the gradients.
    flags: Callable[[], Tally]
    #: Whether the step that is running may be followed by a row of the log; and what adds to that.
    may_log: Callable[[], bool]
    figures: list[Callable[[], dict[str, float]]] = field(default_factory=list)

    def weighted(self, logged: list[tuple[str, Any]], piece: MicroBatch, weight: Any) -> Logs:
        """What a step has logged. `weight` is its loss's."""
        terms, logs = piece.terms, []
        by_samples = bool(piece.samples) and not self.batcher.slicer.is_users
        for name, value in logged:
            if type(value) is LikeLoss:
                logs.append((name, value.value, weight, False))
            elif terms and (name in terms.shares or not by_samples):
                term = name if name in terms.counted else next(iter(terms.shares))
                share = terms.shares[term] if term in terms.counted else piece.weight
                logs.append((name, value, share, False))
            else:
                logs.append(
                    (name, value, piece.samples if by_samples else piece.weight, by_samples)
                )
        return logs


def reduced_gradient(context: PhaseContext, gradient: Gradient, window: Window) -> Reduced:
    """Zero the gradients, fill them from the window, and sum them over the ranks."""
    optimizer, buffers = context.optimizer, context.buffers
    params = optimizer.trainable()
    context.reducer.begin(context.phase.name, params)  # Setting up DDP leaves gradients.
    for zero_grad in optimizer.own_zero_grad:
        zero_grad()
    for param in params:
        param.grad = None
    passes = gradient(window)
    for param in optimizer.complex_params:
        if param.grad is not None:  # Several kernels refuse one that is conjugated lazily.
            param.grad = param.grad.resolve_conj()
    losses = passes.losses
    if buffers.finite and (spoilt := buffers.nan_if_spoilt()) is not None:
        losses = [*losses, (spoilt, 0.0)]  # This adds 0 to the loss, or NaN.
    tally = {**window.counts, **passes.tally, **context.flags()}
    return Reduced(params, passes, context.reducer.finish(params, losses, passes.scale, tally))


@dataclass(eq=False)
class Accumulate:
    """The usual `Gradient`: the weighted sum of each micro-batch's."""

    context: PhaseContext
    backprop: Backprop

    def __call__(self, window: Window) -> Passes:
        context, losses, logs = self.context, [], []
        device, loss_scale = context.strategy.device, context.guard.loss_scale
        split = context.batcher.split(window, loss_scale)
        for micro_batch in split.micro_batches:
            context.seeds.seed_pass(micro_batch.place)
            try:
                batch = None if micro_batch.is_idle else context.batcher.place(micro_batch.batch)
                loss, weight, logged = self.backprop(micro_batch, split, batch)
            except (RuntimeError, MemoryError) as error:
                advise(error, context.config.compile is True)
                raise
            logs += logged
            if loss is not None:
                loss = loss.detach()
                losses.append((loss if loss.device == device else loss.to(device), weight))
        scale = split.scale()
        if split.is_whole and losses and split.tally["has_count"]:
            # The step's only loss was multiplied by the loss scale alone. The reducer will divide
            # by its count, so `scale` has to cancel that. A count of 0 is replaced by 1.
            count = losses[0][1]
            scale = loss_scale / (count + (count == 0))
        return Passes(losses, logs, scale, split.tally)


@dataclass(eq=False)
class EagerBackprop:
    """The usual `Backprop`: the user's step under autocast, and then backward."""

    context: PhaseContext
    train_step: Callable[[Any], Any]
    weigher: Weigher
    #: The ids of the parameters that a backward within the step has reached.
    reached_within: set[int] = field(default_factory=set)

    def observed(
        self, step: Callable[[Any], Any], observe: Callable[..., None] = lambda *_: None
    ) -> Snapshot:
        """Until the snapshot is restored, `step` runs eagerly, and `observe` is shown its loss."""
        undo = Snapshot().attributes([(self, "train_step"), (self.weigher, "observe")])
        self.train_step, self.weigher.observe = step, observe
        return undo

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> PassResult:
        context, loss, weight = self.context, None, micro_batch.weight
        strategy, metrics = context.strategy, context.metrics
        # The step may call backward or zero_grad for ends of its own, such as an attack.
        params = () if strategy.sharded else context.optimizer.params
        earlier = [(param, param.grad) for param in params if param.grad is not None]
        for param, _ in earlier:
            param.grad = None
        watch = CrossEntropyWatch() if self.weigher.watches else None
        with strategy.autocast():
            if micro_batch.is_idle:
                strategy.idle()
            else:
                output = watch.call(self.train_step, batch) if watch else self.train_step(batch)
                loss = read_output(output, metrics.log, micro_batch.terms)
        for param in params:
            if param.grad is not None:
                self.reached_within.add(id(param))
                param.grad = None
        for param, grad in earlier:
            param.grad = grad

        if loss is not None:
            loss, weight = self.weigher.weigh(loss, micro_batch, split, watch)
        # Each loss is a mean, so it counts by its weight. For a step's only micro-batch, its
        # estimated weight cancels the estimate in `scale`, which leaves just the loss scale.
        share = (micro_batch.weight if split.is_whole else weight) * split.scale()
        context.reducer.backward(loss, share, micro_batch.last)
        if not metrics.captured:
            return loss, weight, []
        return loss, weight, context.weighted(metrics.take_captured(), micro_batch, weight)


@dataclass(eq=False)
class ApplyOnHost:
    """The usual `Apply`: wait for the gradient's norm, and step if the guard finds it good."""

    context: PhaseContext
    before_update: Callable[[], None] | None

    def __post_init__(self) -> None:
        # Seeding takes time, and torch's own optimisers draw no random numbers.
        known = type(self.context.optimizer.raw).__module__.startswith(("torch.", "treadle."))
        self._seeds = bool(self.before_update) or not known or self.context.strategy.world.size > 1

    def __call__(
        self, window: Window, params: list[Tensor], totals: Totals
    ) -> Callable[[], Outcome]:
        context = self.context
        outcome = self.judge_and_clip(params, totals, context.guard.skip_reason)
        if outcome.skip_reason is None:
            context.optimizer.step()
        if context.strategy.modules.buffer_places:
            context.buffers.settle(keep=outcome.skip_reason is None)
        return lambda: outcome

    def judge_and_clip(
        self, params: list[Tensor], totals: Totals, judge: Callable[[float, float], str | None]
    ) -> Outcome:
        context = self.context
        if type(totals.loss) is not float:
            context.batcher.prefetch()  # The host loads while the device works.
            totals = totals.read()
        if not totals.weight:
            return Outcome(totals.tally, 0.0, totals.loss, totals.grad_norm, NO_LOSS)
        if self._seeds or any(context.optimizer.step_hooks):
            context.seeds.seed_alike()
        norm, factor = totals.grad_norm, totals.unscale
        if self.before_update and math.isfinite(totals.loss + norm):
            if factor != 1:
                multiply_gradients(params, factor)
            self.before_update()
            norm, factor = context.reducer.norm(params), 1.0
        if (skip_reason := judge(totals.loss, norm)) is None:
            if max_norm := context.phase.grad_clip or context.config.grad_clip:
                factor *= clip_factor(norm, max_norm)
            if factor != 1:  # One pass over the gradients unscales and clips.
                multiply_gradients(params, factor)
        return Outcome(totals.tally, totals.weight, totals.loss, norm, skip_reason)


def multiply_gradients(params: list[Tensor], factor: float | Tensor) -> None:
    grads = [torch_private.local(param.grad) for param in params if param.grad is not None]
    torch_private.each("mul_", grads, factor)


class PhaseUpdate:
    """Updates one phase's weights from a window, as if all ranks' micro-batches were one batch.

    It has no subclasses: set-up gives it the `gradient` and the `apply` that the run needs.
    """

    def __init__(
        self, context: PhaseContext, gradient: Gradient, apply: Apply, checks: UpdateChecks
    ) -> None:
        self.context, self.gradient, self.apply, self.checks = context, gradient, apply, checks
        self.phase, self._modules, self._state = (
            context.phase,
            context.strategy.modules,
            context.state,
        )
        self._prefix = "train/" if context.is_only_phase else f"train/{self.phase.name}/"
        self._loss_key, self._norm_key = (OF_ALL + self._prefix + x for x in ("loss", "grad_norm"))
        #: The learning rates of the latest update, for the log.
        self._rates: list[Any] = []
        #: All of the run's optimisers, and what is called if user code has edited their groups.
        self.optimizers: Sequence[OptimizerAdapter] = ()
        self.follow_groups: Callable[[], None] = lambda: None
        #: These are called at the start of each update, and at the start of the next one only.
        self.on_start: list[Callable[[], None]] = []
        self.once: list[Callable[[], None]] = []
        #: The gradients of the latest update, which explain a skip until the step is committed.
        self.gradients: Sequence[Tensor | None] = ()
        self._logged_by_hooks: list[tuple[str, Any]] = []
        self.refresh({})

    def refresh(self, unclaimed: Mapping[int, Unclaimed]) -> None:
        """A hook may have added modules, or parameters to the optimiser. `unclaimed` is by id."""
        self._unclaimed = unclaimed
        trained = set(map(id, self.context.optimizer.params))
        self._other_params = [p for p in self._modules.parameters.values() if id(p) not in trained]

    def is_due(self) -> bool:
        step, when = self._state.step, self.phase.when
        return step % self.phase.every == 0 if when is None else when(step)

    def update(self, window: Window) -> None:
        """Make the gradient and apply it. On an accelerator, this only queues that work."""
        context, modules, optimizer = self.context, self._modules, self.context.optimizer
        self.window = window
        while self.once:
            self.once.pop()()
        self._state.phase = self.phase.name
        for other in self.optimizers:
            if other.has_changed():
                self.follow_groups()
        for action in self.on_start:
            action()
        if modules.buffer_places:
            context.buffers.take()
        is_isolated = self._other_params or self.phase.double_backward or modules.synced_norms
        isolation = self._isolate() if is_isolated else None
        self._logged_by_hooks = context.metrics.captured = []
        try:
            # Reduce before judging, so that a NaN on one rank makes every rank skip the update.
            is_checked = self.checks.may_be_due or len(window.loaded) > 1
            reduce = self.checks if is_checked else reduced_gradient
            params, self.passes, totals = reduce(context, self.gradient, window)
            self.read_outcome = self.apply(window, params, totals)
        except Exception as error:
            self._explain(error)
            raise
        finally:
            context.metrics.captured = None
            if isolation:
                isolation.close()
        self.gradients = [param.grad for param in optimizer.params]
        for param in optimizer.params:
            param.grad = None
        self._rates, self._state.phase = optimizer.rates.read(), None

    def finish(self) -> Outcome:
        """Log the update, once all phases are queued. This is the step's one wait for a device."""
        passes, means = self.passes, self.context.metrics.means
        try:
            outcome = self.read_outcome()
        except RuntimeError as error:  # A kernel has failed, as for a label that is out of range.
            self._explain(error)
            raise
        if outcome.skip_reason:
            return outcome._replace(skip_reason=passes.skip_reason or outcome.skip_reason)
        for name, value in self._logged_by_hooks:
            passes.logs.append((name, value, outcome.weight, False))
        for name, value, weight, is_in_samples in passes.logs:
            if name not in ("loss", "grad_norm"):
                total = outcome.tally["samples"] if is_in_samples else outcome.weight
                means.add(self._prefix + name, value, weight / total)
        means.add(self._loss_key, outcome.loss, 1.0)
        means.add(self._norm_key, outcome.grad_norm, 1.0)
        return outcome

    def _isolate(self) -> ExitStack:
        """Let only this phase's parameters take gradients, until the returned stack is closed."""
        thawed = [param for param in self._other_params if param.requires_grad]
        before = Snapshot().attributes((param, "requires_grad") for param in thawed)
        stack = ExitStack()
        stack.enter_context(before.on_restore(self._modules.sync_norms, True))
        stack.enter_context(self.context.strategy.eager(self.phase.double_backward))
        for param in thawed:
            if refuse := self._unclaimed.get(id(param)):
                stack.enter_context(param.register_hook(refuse))
            else:
                param.requires_grad = False
        return stack

    def _explain(self, error: Exception) -> None:
        state, window = self._state, self.window
        first = state.epoch_step * len(window.turns)
        numbers = listing(range(first, first + len(window.loaded)))
        place = f"in step {state.step}, on batch {numbers} of epoch {state.epoch}"
        if indices := [index for loaded in window.loaded for index in loaded.indices or ()]:
            place += f" (dataset indices {listing(indices)})"
        annotate(error, place, state_is_whole=False)
        if devices.has_failed(error):  # Freeing a tensor may now abort the process.
            log.error("The device failed %s: %s", place, str(error).splitlines()[0])

    def settings(self) -> dict[str, float]:
        """The values for the log: the latest update's learning rates, and the loss scale."""
        optimizer, guard, settings = self.context.optimizer, self.context.guard, {}
        groups, rates = optimizer.raw.param_groups, self._rates or optimizer.rates.read()
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            suffix = f"/{group.get('name', index)}" if len(groups) > 1 else ""
            if rate is not None:
                settings[f"{self._prefix}lr{suffix}"] = float(rate)
        for figures in self.context.figures:
            settings |= figures()
        if guard.scale:
            settings[f"{self._prefix}loss_scale"] = guard.loss_scale
        return settings

    def state_dict(self) -> dict[str, Any]:
        return {"rates": to_plain(self._rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rates = state["rates"]
