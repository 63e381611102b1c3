"""The update on an accelerator, which is queued whole before the host waits for any of it."""

import torch
from torch import Tensor

from treadle.data.stream import Window
from treadle.distributed.reducers import Totals
from treadle.optim.guard import NO_LOSS, clip_factor, is_good
from treadle.optim.updater import Updater, multiply_gradients
from treadle.system import torch_private


class QueuedUpdater(Updater):
    """The device judges the gradient, and a fused optimiser skips a bad one through `found_inf`.

    The host comes to the same verdict from the same numbers, when `finish` has read them.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._has_float64 = any(param.dtype == torch.float64 for param in self.optimizer.params)
        #: Whether the device finds the gradient bad. None once the host has judged it too.
        self._bad: Tensor | None = None
        self._factor: Tensor | float = 1.0
        self._grad_scale: Tensor | None = None
        self._settled = True

    def check(self, params: list[Tensor], totals: Totals) -> bool:
        good = is_good(totals.loss, totals.grad_norm, self.guard.largest_good_norm())
        self._bad = ~good | (totals.weight == 0)
        self._factor = totals.unscale
        if self.max_norm is not None:
            self._factor = self._factor * clip_factor(totals.grad_norm, self.max_norm)
        # Only the host can leave out a gradient that no rank has, or keep hooks from running.
        if totals.unused or torch_private.has_step_hooks(self.optimizer.raw):
            self.seed_update()
            return self._judge(totals)
        return True

    def unscale_and_clip(self, params: list[Tensor], totals: Totals) -> None:
        """The fused kernel does that on its way, but only to the precision of float32."""
        self._grad_scale = None
        if isinstance(self._factor, Tensor) and not self._has_float64:
            self._grad_scale = self._factor.reciprocal().float()
        else:
            multiply_gradients(params, self._factor)

    def step(self, window: Window, totals: Totals) -> None:
        found_inf = None if self._bad is None else self._bad.float()
        self.optimizer.step_unless(found_inf, self._grad_scale)

    def settle_buffers(self, totals: Totals) -> None:
        """The next phase needs them right, and should not have to wait for this one."""
        self._settled = self._bad is None or self.phase_count > 1
        if self._bad is not None and self._settled and self.buffers.can_restore_on_device():
            self.buffers.restore_where(self._bad)
            self.share_buffers()
        elif self._settled:
            self._judge(totals)
            super().settle_buffers(totals)

    def finish(self, totals: Totals) -> None:
        self._judge(totals)
        if not self._settled:
            super().settle_buffers(totals)
        super().finish(totals)

    def _judge(self, totals: Totals) -> bool:
        if self._bad is not None:
            self._bad = None
            self.wait_for(totals)
            totals.skip_reason = self.skip_reason(totals) if totals.weight else NO_LOSS
        return totals.skip_reason is None
