"""The kinds of piece that an `Update` is composed of, and what they hand to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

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
from treadle.state import State
from treadle.system.seeding import PhaseSeeds
from treadle.update.guard import Guard
from treadle.values import LikeLoss

#: Values to log, each with its name, its weight, and whether that is in samples. If not, it is a
#: part of the loss's weight.
Logs = list[tuple[str, Any, Any, bool]]


class Owner(Protocol):
    """The trainer, as far as an update knows it."""

    state: State
    scheduled: Any
    total_steps: int | None

    def train_step(self, batch: Any) -> Any: ...


class Terms(NamedTuple):
    """What this rank's passes over a window gave, beside the gradient."""

    #: Each mean loss, still on the device, with its weight.
    losses: list[tuple[Tensor, Any]]
    logs: Logs
    #: The gradient is that of the weighted sum of the losses, times this.
    scale: Any
    tally: Tally
    #: Why all ranks gave the window up, if they did.
    skip_reason: str | None = None


class Reduced(NamedTuple):
    """A gradient that all ranks have summed. It lies in the parameters' `.grad`."""

    params: list[Tensor]
    terms: Terms
    totals: Totals


class Outcome(NamedTuple):
    """What came of an update, in plain numbers that are the same on every rank."""

    tally: Tally
    weight: float
    loss: float
    grad_norm: float
    #: Why the weights were left alone, if they were.
    skip_reason: str | None


#: The mean loss if there is one, what that is over, and the logs.
Result = tuple[Tensor | None, Any, Logs]
#: One forward and backward. Its last argument is the batch, on the device.
Backprop = Callable[[MicroBatch, Split, Any], Result]
#: Fills `.grad` from this rank's share of a window.
Gradient = Callable[[Window], Terms]
#: Judges the reduced gradient of some parameters, and then unscales, clips and steps, or does not.
Apply = Callable[[Window, list[Tensor], Totals], Callable[[], Outcome]]


class UpdateChecks(Protocol):
    """Takes the place of `reduced_gradient` in the updates that have to be checked."""

    #: While this is false, only a window of several batches calls for a check.
    may_be_due: bool
    #: The check of a split, which is a part of the run's state.
    split: Any

    def __call__(self, context: "PhaseContext", gradient: Gradient, window: Window) -> Reduced: ...


@dataclass(frozen=True)
class PhaseContext:
    """What the pieces of one phase's update work with."""

    phase: Phase
    #: Whether the run has no other phase.
    is_only_phase: bool
    config: TrainConfig
    state: State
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
    #: Whether the step that is running may be followed by a row of the log; and what adds to that.
    may_log: Callable[[], bool]
    figures: list[Callable[[], dict[str, float]]] = field(default_factory=list)

    def weighted(self, logged: list[tuple[str, Any]], piece: MicroBatch, weight: Any) -> Logs:
        """What a step has logged. `weight` is its loss's."""
        terms, found = piece.terms, []
        by_samples = bool(piece.samples) and not self.feeder.slicer.is_users
        for name, value in logged:
            if type(value) is LikeLoss:
                found.append((name, value.value, weight, False))
            elif terms and (name in terms.shares or not by_samples):
                term = name if name in terms.counted else next(iter(terms.shares))
                share = terms.shares[term] if term in terms.counted else piece.weight
                found.append((name, value, share, False))
            else:
                found.append(
                    (name, value, piece.samples if by_samples else piece.weight, by_samples)
                )
        return found
