"""The update of one phase's weights, and the pieces that it usually has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.compute.calling import advise
from treadle.compute.feeder import MicroBatch, Split
from treadle.compute.watching import Watch
from treadle.data.source import Window
from treadle.distributed.reducers import Totals
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.update.guard import NO_LOSS, clip_factor
from treadle.update.outputs import read_output
from treadle.update.pieces import (
    Backprop,
    Gradient,
    Outcome,
    PhaseContext,
    Reduced,
    Result,
    Terms,
)
from treadle.update.weighing import Weigher


def reduced_gradient(context: PhaseContext, gradient: Gradient, window: Window) -> Reduced:
    """Zero the gradients, fill them from the window, and sum them over the ranks."""
    optimizer, buffers = context.optimizer, context.buffers
    params = optimizer.trainable()
    context.reducer.begin(context.phase.name, params)  # Setting up DDP leaves gradients.
    for zero_grad in optimizer.own_zero_grad:
        zero_grad()
    for param in params:
        param.grad = None
    terms = gradient(window)
    for param in optimizer.complex_params:
        if param.grad is not None:  # Several kernels refuse one that is conjugated lazily.
            param.grad = param.grad.resolve_conj()
    losses = terms.losses
    if buffers.finite and (spoilt := buffers.nan_if_spoilt()) is not None:
        losses = [*losses, (spoilt, 0.0)]  # It adds nothing to the loss, unless it is NaN.
    tally = {**window.counts, **terms.tally, **context.flags()}
    return Reduced(params, terms, context.reducer.finish(params, losses, terms.scale, tally))


@dataclass(eq=False)
class Accumulate:
    """The usual `Gradient`: the weighted sum of each micro-batch's."""

    context: PhaseContext
    backprop: Backprop

    def __call__(self, window: Window) -> Terms:
        context, losses, logs = self.context, [], []
        device, loss_scale = context.strategy.device, context.guard.loss_scale
        split = context.feeder.split(window, loss_scale)
        for micro_batch in split.micro_batches:
            context.seeds.seed_pass(micro_batch.place)
            try:
                batch = None if micro_batch.is_idle else context.feeder.place(micro_batch.batch)
                loss, weight, logged = self.backprop(micro_batch, split, batch)
            except (RuntimeError, MemoryError) as error:
                advise(error, context.config.compile is True)
                raise
            logs += logged
            if loss is not None:
                loss = loss.detach()
                losses.append((loss if loss.device == device else loss.to(device), weight))
        scale = split.scale()
        # A lone loss was differentiated as it is, before its own count was known.
        if split.is_whole and losses and split.tally["counted"]:
            scale = loss_scale / (weight + (weight == 0))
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
        context, loss, weight = self.context, None, micro_batch.weight
        strategy, metrics = context.strategy, context.metrics
        # The step may call backward or zero_grad for ends of its own, such as an attack.
        params = () if strategy.sharded else context.optimizer.params
        earlier = [(param, param.grad) for param in params if param.grad is not None]
        for param, _ in earlier:
            param.grad = None
        watch = Watch() if self.weigher.watches else None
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
        # Each loss is a mean, so it counts by its weight. A lone loss needs no count to be right.
        share = (micro_batch.weight if split.is_whole else weight) * split.scale()
        context.reducer.backward(loss, share, micro_batch.last)
        if not metrics.captured:
            return loss, weight, []
        return loss, weight, context.weighted(metrics.take_captured(), micro_batch, weight)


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
        if context.strategy.modules.buffer_places:
            context.buffers.settle(keep=outcome.skip_reason is None)
        return lambda: outcome

    def judge_and_clip(
        self, params: list[Tensor], totals: Totals, judge: Callable[[float, float], str | None]
    ) -> Outcome:
        context = self.context
        if type(totals.loss) is not float:
            context.feeder.prefetch()  # The host loads while the device works.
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
