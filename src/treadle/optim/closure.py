"""The update for an optimiser that evaluates the loss again and again, as LBFGS and SAM do."""

import math

import torch
from torch import Tensor

from treadle.data.stream import Window
from treadle.distributed.reducers import Totals
from treadle.optim.updater import Updater
from treadle.system.snapshot import Snapshot


class _Abandon(Exception):
    """Leaves the optimiser's line search, with the reason to skip the update."""


class ClosureUpdater(Updater):
    """Its closure runs `update` on the same window, with the step left out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reuses_batches = True
        self._searching = False

    def skip_reason(self, totals: Totals) -> str | None:
        if not self._searching:
            return super().skip_reason(totals)
        finite = math.isfinite(totals.loss + totals.grad_norm)
        return None if finite else "its line search met a non-finite value"

    def step(self, window: Window, totals: Totals) -> None:
        if self._searching:
            return
        # LBFGS first asks for the gradient that is there already. SAM takes that unasked.
        unused = [] if self.phase.closure else [totals]

        def closure() -> Tensor:
            current = unused.pop() if unused else self._evaluate_again(window)
            return torch.tensor(current.loss, dtype=torch.float64)

        before = self.optimizer.snapshot(on_host=False).values(self.optimizer.trainable())
        # What the first evaluation logged stands for the step.
        with Snapshot().attributes([(self, "_searching"), (self.metrics, "pending")]) as first:
            if self.phase.closure:  # So do its buffers, as the later ones have shifted weights.
                first.tensors(self.modules.filled_buffers())
            self._searching = True
            try:
                self.optimizer.raw.step(closure)
            except _Abandon as reason:
                before.restore()
                totals.skip_reason = str(reason)

    def _evaluate_again(self, window: Window) -> Totals:
        self.buffers.restore()
        totals = self.update(window)
        if totals.skip_reason:
            raise _Abandon(totals.skip_reason)
        return totals
