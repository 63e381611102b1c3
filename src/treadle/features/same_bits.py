"""What a sum in a fixed order needs of the passes, and what keeps it from giving the same bits."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treadle.data.readers import Reader
from treadle.distributed.fixed_order import FixedOrder
from treadle.engine.loss import MicroBatch, Split
from treadle.engine.step import Backprop, PassResult, PhaseContext
from treadle.errors import listing
from treadle.model.strategy import Strategy
from treadle.optim.groups import members_of
from treadle.optim.phase import Phase

log = logging.getLogger(__name__)
_OTHER_BITS = "Another number of ranks gives other bits, because %s."


@dataclass(eq=False)
class AsLeaves:
    """A `Backprop` that hands each batch's gradient to the reducer."""

    context: PhaseContext
    inner: Backprop
    _steps: int = 0
    _has_warned: bool = False

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> PassResult:
        reducer, turn = self.context.reducer, micro_batch.place[0]
        assert isinstance(reducer, FixedOrder)
        if micro_batch is split.micro_batches[0]:
            reducer.forget()  # An earlier attempt may have run out of memory.
        result = self.inner(micro_batch, split, batch)
        if micro_batch.place == max([m.place for m in split.micro_batches if m.place[0] == turn]):
            reducer.take(turn)
        if micro_batch.last:
            self._name_written_buffers()
            self.context.batcher.prefetch()  # The host loads while the device works.
        return result

    def _name_written_buffers(self) -> None:
        """Comparing them waits for the device, so it is done at steps 1, 2, 4, 8 and so on."""
        self._steps += 1
        is_due = self._steps.bit_count() == 1 and self.context.strategy.world.is_main
        if is_due and not self._has_warned and (names := self.context.buffers.written()):
            self._has_warned = True
            cause = "a forward writes to buffers from a rank's own batches, as BatchNorm does"
            log.warning(_OTHER_BITS, f"{cause} ({listing(names, 3)})")


def make_reducer(
    strategy: Strategy, reader: Reader, phases: list[Phase], has_own_source: bool
) -> FixedOrder | None:
    """Make a reducer with a fixed order, or return None if the run cannot have one.

    This also warns of whatever keeps the bits from being the same.
    """
    blocking = list(_blocking(strategy, phases))
    blocking += ["the trainer deals out its own batches"] * has_own_source
    if (causes := [*blocking, *_spoiling(strategy, reader)]) and strategy.world.is_main:
        log.warning(_OTHER_BITS, "; ".join(causes))
    batches = reader.batches_per_step or 1
    return None if blocking or batches == 1 else FixedOrder(strategy.world, batches)


def _blocking(strategy: Strategy, phases: list[Phase]) -> Iterator[str]:
    optimizers = [member for phase in phases for member in members_of(phase.optimizer)]
    if strategy.config.strategy == "fsdp":
        yield "fsdp sums in an order of its own"
    if strategy.config.distributed.gradient_dtype:
        yield "distributed.gradient_dtype rounds each rank's sum"
    if any(phase.joint_loss for phase in phases):
        yield "a joint loss is summed by rank"
    if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in optimizers):
        yield "SparseAdam's gradients are summed by rank"


def _spoiling(strategy: Strategy, reader: Reader) -> Iterator[str]:
    if not reader.shared:
        yield f"{reader.name} is not dealt by index"
    if strategy.config.on_oom != "raise":
        yield "on_oom acts on the memory that a rank has"
    if strategy.device.type == "cpu" and (threads := torch.get_num_threads()) > 1:
        yield f"launchers change the number of threads, which is {threads}: set OMP_NUM_THREADS=1"
