"""The update under `on_oom: skip` and `on_oom: split`."""

import logging

from treadle.data import batches
from treadle.data.stream import Window
from treadle.distributed.reducers import Totals
from treadle.optim.updater import Updater
from treadle.system import devices

log = logging.getLogger(__name__)


class _OtherRankFailed(Exception):
    """Carries the size of the micro-batch that did not fit there."""


class RecoveringUpdater(Updater):
    """When one rank runs out of memory in forward or backward, all ranks retry or skip together.

    Before reducing, each rank tells the others the size of a micro-batch that did not fit, or 0.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reuses_batches |= self.strategy.config.on_oom == "split"

    def update(self, window: Window) -> Totals:
        while True:
            try:
                return super().update(window)
            except _OtherRankFailed as failure:
                too_large = failure.args[0]
            except (RuntimeError, MemoryError) as error:
                if self.running is None or not devices.is_out_of_memory(error):
                    raise
                too_large = self._largest(batches.sliceable_size(self.running.batch) or 1)
            self._free_memory()
            if self.strategy.config.on_oom == "skip":
                flags = self.world.sum(self.flags(window))
                return Totals(flags, skip_reason="it ran out of memory")
            if too_large == 1:
                raise devices.UnrecoverableMemoryError
            self.data.micro_batch = (too_large + 1) // 2
            if self.world.is_main:
                log.warning("Out of memory: continuing with micro_batch %d.", self.data.micro_batch)

    def meet(self) -> None:
        if too_large := self._largest(0):
            raise _OtherRankFailed(too_large)

    def _largest(self, size: int) -> int:
        return int(self.world.max([size])[0])

    def _free_memory(self) -> None:
        self.running = None
        for param in self.optimizer.params:
            param.grad = None
        self.buffers.restore()
        self.data.free_device()
        devices.release_memory(self.strategy.device)
