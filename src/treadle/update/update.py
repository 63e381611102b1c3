"""The update of one phase's weights, and the pieces that it usually has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.compute.calling import advise
from treadle.compute.feeder import MicroBatch, Split
from treadle.data.source import Window
from treadle.distributed.reducers import Totals
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.update.guard import NO_LOSS, clip_factor
from treadle.update.outputs import read_output
from treadle.update.pieces import (
    Apply,
    Backprop,
    Gradient,
    Outcome,
    Pending,
    PhaseContext,
    Reduced,
    Result,
    Terms,
)
from treadle.update.weighing import Weigher


@dataclass(eq=False)
class Update:
    """Updates the weights from a window, as if all ranks' micro-batches were one batch.

    It has no subclasses. `compose.py` gives it the pieces that the run needs.
    """

    context: PhaseContext
    gradient: Gradient
    apply: Apply
    #: Makes the reduced gradient of the first updates, while it checks them.
    checks: Callable[[Gradient, Window], Reduced | None]

    def __call__(self, window: Window) -> Pending:
        # Reduce before judging, so that a NaN on one rank makes every rank skip the update.
        checked = self.checks(self.gradient, window)
        params, terms, totals = checked or reduced_gradient(self.context, self.gradient, window)
        return Pending(terms, self.apply(window, params, totals))


def reduced_gradient(context: PhaseContext, gradient: Gradient, window: Window) -> Reduced:
    """Zero the gradients, fill them from the window, and sum them over the ranks."""
    params = context.optimizer.trainable()
    context.reducer.begin(context.phase.name, params)  # Setting up DDP leaves gradients.
    for zero_grad in context.optimizer.own_zero_grad:
        zero_grad()
    for param in params:
        param.grad = None
    terms = gradient(window)
    for param in context.optimizer.complex_params:
        if param.grad is not None:  # Several kernels refuse one that is conjugated lazily.
            param.grad = param.grad.resolve_conj()
    losses = terms.losses
    if context.buffers.finite and (spoilt := context.buffers.nan_if_spoilt()) is not None:
        losses = [*losses, (spoilt, 0.0)]  # It adds nothing to the loss, unless it is NaN.
    tally = context.tally(window, terms.tally)
    return Reduced(params, terms, context.reducer.finish(params, losses, terms.scale, tally))


@dataclass(eq=False)
class Accumulate:
    """The usual `Gradient`: the weighted sum of each micro-batch's."""

    context: PhaseContext
    backprop: Backprop

    def __call__(self, window: Window) -> Terms:
        context, strategy, losses, logs = self.context, self.context.strategy, [], []
        split = context.feeder.split(window, context.guard.loss_scale)
        for micro_batch in split.micro_batches:
            context.seeds.seed_pass(micro_batch.place)
            try:
                batch = context.feeder.place(micro_batch.batch) if micro_batch.weight else None
                loss, weight, logged = self.backprop(micro_batch, split, batch)
            except (RuntimeError, MemoryError) as error:
                advise(error, context.config.compile is True)
                raise
            logs += logged
            if loss is not None:
                losses.append((loss.detach().to(strategy.device), weight))
        scale = split.scale()
        if split.is_whole and losses and weight is not micro_batch.weight:
            scale = context.guard.loss_scale / (weight + (weight == 0))
        return Terms(losses, logs, scale, split.tally)


@dataclass(eq=False)
class Eager:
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

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Result:
        context, weigher, loss, weight = self.context, self.weigher, None, micro_batch.weight
        # The step may call backward or zero_grad for ends of its own, such as an attack.
        params = () if context.strategy.sharded else context.optimizer.params
        earlier = [(param, param.grad) for param in params if param.grad is not None]
        for param, _ in earlier:
            param.grad = None
        with context.strategy.autocast():
            if micro_batch.has_weight:
                with weigher.watching():
                    output = self.train_step(batch)
                loss = read_output(output, context.metrics.log, micro_batch.terms)
            else:
                context.strategy.idle()
        for param in [param for param in params if param.grad is not None]:
            self.reached_within.add(id(param))
            param.grad = None
        for param, grad in earlier:
            param.grad = grad
        if loss is not None:
            loss, weight = weigher.weigh(loss, micro_batch, split)
        # Each loss is a mean, so it counts by its weight. Alone, it needs no count to be right.
        share = (micro_batch.weight if split.is_whole else weight) * split.scale()
        context.reducer.backward(loss, share, micro_batch.last)
        logged = context.metrics.take_captured()
        return loss, weight, context.weighted(logged, micro_batch, weight) if logged else []


@dataclass(eq=False)
class OnHost:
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
        context.buffers.settle(keep=outcome.skip_reason is None)
        return lambda: outcome

    def judge_and_clip(
        self, params: list[Tensor], totals: Totals, judge: Callable[[float, float], str | None]
    ) -> Outcome:
        context = self.context
        if isinstance(totals.loss, Tensor):
            context.feeder.prefetch()  # The host loads while the device works.
            totals = totals.read()
        if not totals.weight:
            return Outcome(totals.tally, 0.0, totals.loss, totals.grad_norm, NO_LOSS)
        if self._seeds or any(map(torch_private.has_step_hooks, context.optimizer.members)):
            context.seeds.seed_alike()
        norm, factor = totals.grad_norm, totals.unscale
        if self.before_update and math.isfinite(totals.loss + norm):
            if factor != 1:
                multiply_gradients(params, factor)
            self.before_update()
            norm, factor = context.reducer.norm(params), 1.0
        if (skip_reason := judge(totals.loss, norm)) is None:
            if (max_norm := context.max_norm) is not None:
                factor *= clip_factor(norm, max_norm)
            if factor != 1:  # One pass over the gradients unscales and clips.
                multiply_gradients(params, factor)
        return Outcome(totals.tally, totals.weight, totals.loss, norm, skip_reason)


def multiply_gradients(params: list[Tensor], factor: float | Tensor) -> None:
    grads = [torch_private.local(param.grad) for param in params if param.grad is not None]
    torch_private.each("mul_", grads, factor)
