"""An `Apply` for an optimiser that evaluates the loss again and again, as LBFGS and SAM do."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.data.stream import Window
from treadle.distributed.reducers import Totals
from treadle.engine.step import ApplyOnHost, Gradient, Outcome, reduced_gradient
from treadle.system.snapshot import Snapshot


class _Abandon(Exception):
    """Leaves the optimiser's line search, with the reason to skip the update."""


class ApplyWithClosure:
    """The closure makes the window's gradient again, and clips it."""

    def __init__(self, on_host: ApplyOnHost, gradient: Gradient) -> None:
        self._context, self._on_host = on_host.context, on_host
        self._gradient = gradient

    def __call__(
        self, window: Window, params: list[Tensor], totals: Totals
    ) -> Callable[[], Outcome]:
        outcome = self._on_host.judge_and_clip(params, totals, self._context.guard.skip_reason)
        if outcome.skip_reason is None:
            outcome = outcome._replace(skip_reason=self._search(window, params, outcome.loss))
        self._context.buffers.settle(keep=outcome.skip_reason is None)
        return lambda: outcome

    def _search(self, window: Window, params: list[Tensor], loss: float) -> str | None:
        context = self._context
        # LBFGS first asks for the gradient that is there already. SAM takes that unasked.
        unused = [] if context.phase.closure else [loss]

        def closure() -> Tensor:
            return torch.tensor(
                unused.pop() if unused else self._again(window), dtype=torch.float64
            )

        before = Snapshot().state(context.optimizer).values(params)
        # SAM's later passes have shifted weights, so the buffers of its first one stand.
        buffers = context.strategy.modules.filled_buffers() if context.phase.closure else []
        # What the first evaluation logged stands for the step.
        with Snapshot().tensors(buffers), context.metrics.capture():
            try:
                context.optimizer.raw.step(closure)
            except _Abandon as reason:
                before.restore()
                return str(reason)
        return None

    def _again(self, window: Window) -> float:
        self._context.buffers.restore()
        params, passes, totals = reduced_gradient(self._context, self._gradient, window)
        outcome = self._on_host.judge_and_clip(params, totals, _unless_finite)
        if skip_reason := passes.skip_reason or outcome.skip_reason:
            raise _Abandon(skip_reason)
        return outcome.loss


def _unless_finite(loss: float, norm: float) -> str | None:
    return None if math.isfinite(loss + norm) else "its line search met a non-finite value"
