"""A `Gradient` that survives running out of memory: `on_oom: skip` and `on_oom: split`."""

import logging
from dataclasses import dataclass

from treadle.data.stream import Window
from treadle.distributed.world import World
from treadle.engine.step import Gradient, Passes, PhaseContext
from treadle.system import devices

log = logging.getLogger(__name__)


class _OtherRankFailed(Exception):
    """Carries the size of the micro-batches that did not fit there."""


def check_other_ranks(world: World) -> None:
    """Must come before any collective that follows a forward or a backward."""
    if too_large := int(world.max([0])[0]):
        raise _OtherRankFailed(too_large)


@dataclass(eq=False)
class RetryOnOom:
    """When one rank runs out of memory within `gradient`, all ranks retry or skip together."""

    context: PhaseContext
    gradient: Gradient

    def __call__(self, window: Window) -> Passes:
        context, batcher, world = self.context, self.context.batcher, self.context.strategy.world
        while True:
            try:
                passes = self.gradient(window)
                check_other_ranks(world)
                return passes
            except _OtherRankFailed as failure:
                too_large = failure.args[0]
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                too_large = int(world.max([batcher.largest_slice(window)])[0])
            self._free_memory()
            if context.config.on_oom == "skip":
                tally = {"tokens": batcher.tokens(window), "has_count": 0.0, "is_sum": 0.0}
                return Passes([], [], 1.0, tally, "it ran out of memory")
            if too_large == 1:
                raise devices.UnrecoverableMemoryError
            batcher.micro_batch = (too_large + 1) // 2
            if world.is_main:
                log.warning("Out of memory: continuing with micro_batch %d.", batcher.micro_batch)

    def _free_memory(self) -> None:
        for param in self.context.optimizer.params:
            param.grad = None
        self.context.metrics.take_captured()
        self.context.buffers.restore()
        self.context.batcher.free_device()
        devices.release_memory(self.context.strategy.device)
