"""The kinds of piece that an `Update` is composed of, and what they hand to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from treadle.compute.buffers import BufferBackup
from treadle.compute.feeder import Feeder, MicroBatch, Split
from treadle.compute.strategy import Strategy
from treadle.config import TrainConfig
from treadle.data.source import Window
from treadle.distributed.reducers import Reducer, Tally, Totals
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.reporting.metrics import MetricLogger
from treadle.system.seeding import PhaseSeeds
from treadle.update.guard import Guard

#: Values to log, each with its name and the weight that it is a mean over.
Logs = list[tuple[str, Any, float]]


class Terms(NamedTuple):
    """What this rank's passes over a window gave, beside the gradient."""

    #: Each mean loss, still on the device, with its weight.
    losses: list[tuple[Tensor, float]]
    logs: Logs
    #: The gradient is that of the weighted sum of the losses, times this.
    scale: float
    tokens: float
    #: Why all ranks gave the window up, if they did.
    skip_reason: str | None = None


class Outcome(NamedTuple):
    """What came of an update, in plain numbers that are the same on every rank."""

    tally: Tally
    weight: float
    loss: float
    grad_norm: float
    #: Why the weights were left alone, if they were.
    skip_reason: str | None


class Pending(NamedTuple):
    """An update that the device may still be working on. `read` waits for it."""

    terms: Terms
    read: Callable[[], Outcome]


#: One forward and backward. Returns the micro-batch's mean loss, if it has one.
Backprop = Callable[[MicroBatch, Split], tuple[Tensor | None, Logs]]
#: Fills `.grad` from this rank's share of a window.
Gradient = Callable[[Window], Terms]
#: Judges the reduced gradient of some parameters, and then unscales, clips and steps, or does not.
Apply = Callable[[Window, list[Tensor], Totals], Callable[[], Outcome]]


@dataclass(frozen=True)
class PhaseContext:
    """What the pieces of one phase's update work with."""

    phase: Phase
    #: Whether the run has no other phase.
    is_only_phase: bool
    config: TrainConfig
    strategy: Strategy
    feeder: Feeder
    optimizer: OptimizerAdapter
    reducer: Reducer
    guard: Guard
    #: The buffers as they were before the update's first forward.
    buffers: BufferBackup
    seeds: PhaseSeeds
    metrics: MetricLogger
    #: This rank's stops, signals and clock, which are summed along with the gradients.
    flags: Callable[[], Tally]

    def tally(self, window: Window, tokens: float) -> Tally:
        return {**window.counts, "tokens": tokens, **self.flags()}

    @property
    def max_norm(self) -> float | None:
        return self.phase.grad_clip or self.config.grad_clip
