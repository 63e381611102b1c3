"""An `Apply` for accelerators, which is queued whole before the host waits for any of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.data.stream import Window
from treadle.distributed.reducers import Totals
from treadle.engine.guard import NO_LOSS, clip_factor, is_good
from treadle.engine.step import Outcome, PhaseContext, multiply_gradients


@dataclass(eq=False)
class ApplyOnDevice:
    """The device judges the gradient, and a fused optimiser skips a bad one through `found_inf`.

    The host comes to the same verdict from the same numbers, when it reads them.
    """

    context: PhaseContext

    def __post_init__(self) -> None:
        self._has_float64 = any(p.dtype == torch.float64 for p in self.context.optimizer.params)

    def __call__(
        self, window: Window, params: list[Tensor], totals: Totals
    ) -> Callable[[], Outcome]:
        context, buffers = self.context, self.context.buffers
        # Only the host can leave out a gradient that no rank has, or keep hooks from running.
        if totals.unused or any(context.optimizer.step_hooks):
            outcome = self._read(totals)
            if outcome.skip_reason is None:
                context.seeds.seed_alike()
                self._step(params, totals, found_inf=None)
            buffers.settle(keep=outcome.skip_reason is None)
            return lambda: outcome

        good = is_good(totals.loss, totals.grad_norm, context.guard.largest_good_norm())
        bad = ~good | (totals.weight == 0)
        self._step(params, totals, bad.float())
        if context.is_only_phase:
            return functools.partial(self._read_and_settle, totals)
        # The next phase needs the right buffers, and should not have to wait for this one.
        if buffers.can_settle_on_device():
            buffers.settle_on_device(bad)
            return functools.partial(self._read, totals)
        outcome = self._read_and_settle(totals)
        return lambda: outcome

    def _step(self, params: list[Tensor], totals: Totals, found_inf: Tensor | None) -> None:
        factor, grad_scale = totals.unscale, None
        if max_norm := self.context.phase.grad_clip or self.context.config.grad_clip:
            factor = factor * clip_factor(totals.grad_norm, max_norm)
        # The fused kernel can unscale on its way, but only to the precision of float32.
        if isinstance(factor, Tensor) and not self._has_float64:
            grad_scale = factor.reciprocal().float()
        elif isinstance(factor, Tensor) or factor != 1:
            multiply_gradients(params, factor)
        self.context.optimizer.step_unless(found_inf, grad_scale)

    def _read(self, queued: Totals) -> Outcome:
        self.context.batcher.prefetch()  # The host loads while the device works.
        tally, weight, loss, norm, *_ = queued.read()
        skip_reason = self.context.guard.skip_reason(loss, norm) if weight else NO_LOSS
        return Outcome(tally, weight, loss, norm, skip_reason)

    def _read_and_settle(self, totals: Totals) -> Outcome:
        outcome = self._read(totals)
        self.context.buffers.settle(keep=outcome.skip_reason is None)
        return outcome
