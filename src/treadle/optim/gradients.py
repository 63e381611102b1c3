"""The gradient of one window, as if all ranks' micro-batches were one batch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle import devices, steps
from treadle.data import batches
from treadle.data.feed import Window
from treadle.distributed.collectives import is_sharded, local
from treadle.reporting.averages import Notes
from treadle.runtime import Runtime

_TWICE_ADVICE = "Treadle: declare Phase(..., double_backward=True), and that phase runs eagerly."


@dataclass
class Measured:
    """A reduced gradient. It is the mean gradient once multiplied by `factor`."""

    grads: list[Tensor]
    factor: float
    norm: float
    loss: float
    weight: float
    riders: list[float]


class Gradients:
    def __init__(
        self,
        runtime: Runtime,
        train_step: Callable[[Any], Any],
        batch_weight: Callable[[Any], Any],
        notes: Notes,
        usual_weight: float,
    ) -> None:
        self._runtime, self._world, self._notes = runtime, runtime.world, notes
        self._train_step, self._batch_weight = train_step, batch_weight
        self._usual_weight = usual_weight
        config = runtime.config
        self._recovers = config.on_oom != "raise"
        self._narrow = "fp16" in (config.precision, config.distributed.gradient_dtype) or any(
            param.dtype == torch.float16 for param in runtime.modules.parameters.values()
        )
        self.micro_batch = config.micro_batch
        #: After `measure` gave None: the samples of the largest slice that did not fit.
        self.failed_size = 0

    def measure(
        self, params: list[Tensor], window: Window, scale: float, riders: Callable[[], list[float]]
    ) -> Measured | None:
        """Accumulate and reduce. None if some rank ran out of memory.

        `riders` are summed over the ranks along with the totals, which saves a round trip.
        """
        runtime, strategy = self._runtime, self._runtime.strategy
        for param in params:
            param.grad = None
        pieces = self._pieces(window)
        reference = self._reference_weight(pieces)
        with self._normalising(len(pieces)):
            losses, weights = self._accumulate(pieces, window, scale * strategy.divisor / reference)
        if self._recovers:
            self.failed_size = int(self._world.max([self.failed_size])[0])
            if self.failed_size:
                return None
        with runtime.section("update"):
            used = strategy.reduce(params)
            tally = [sum(weights), *used, *riders()]
            norm, loss_sum, tally = self._read(params, losses, weights, tally)
            for param, count in zip(params, tally[1 : 1 + len(used)], strict=False):
                if not count:
                    param.grad = None  # Or weight decay and momentum would move it.
        weight = tally[0]
        factor = reference / (weight * scale) if weight else 0.0
        loss = loss_sum / weight if weight else 0.0
        grads = [local(grad) for param in params if (grad := param.grad) is not None]
        return Measured(grads, factor, norm * factor, loss, weight, tally[1 + len(used) :])

    def norm(self, params: list[Tensor]) -> float:
        return self._read(params, [], [], [])[0]

    def _pieces(self, window: Window) -> list[tuple[Any, float]]:
        pieces = []
        for loaded in window.loaded:
            most = self.micro_batch
            for piece in batches.split(loaded.batch, most) if most else (loaded.batch,):
                # A mean over nothing is NaN, so a piece without weight is never run.
                if weight := steps.weight_of(piece, self._batch_weight):
                    pieces.append((piece, weight))
        return pieces

    def _normalising(self, count: int) -> contextlib.AbstractContextManager[None]:
        """SyncBatchNorm would wait for ever for a rank that has fewer batches in this step."""
        modules = self._runtime.modules
        uneven = modules.synced_norms and sum(self._world.max([count, -count]))
        return modules.unsynced() if uneven else contextlib.nullcontext()

    def _reference_weight(self, pieces: list[tuple[Any, float]]) -> float:
        """What weights are divided by before backward. Any number that all ranks share is exact.

        The true total keeps fp16 gradients in range, but among ranks it costs a round trip.
        """
        if self._world.size > 1 and not self._narrow:
            return self._usual_weight
        return self._world.sum([sum(weight for _, weight in pieces)])[0] or 1.0

    def _accumulate(
        self, pieces: list[tuple[Any, float]], window: Window, per_weight: float
    ) -> tuple[list[Tensor], list[float]]:
        runtime, notes = self._runtime, self._notes
        losses, weights = [], []
        upcoming = window.following.batch if window.following and not self.micro_batch else None
        rounds = runtime.strategy.rounds(len(pieces))
        self.failed_size = 0
        for index in range(rounds):
            piece, weight = pieces[index] if index < len(pieces) else (None, 0.0)
            following = pieces[index + 1][0] if index + 1 < len(pieces) else upcoming
            notes.weight = weight
            try:
                with runtime.section("forward"):
                    output = runtime.forward(self._train_step if weight else None, piece, following)
                loss = None if output is None else self._unpack(output)
                with runtime.section("backward"):
                    runtime.strategy.backward(loss, weight * per_weight, index == rounds - 1)
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    if "double backward" in str(error) and runtime.config.compile:
                        steps.add_advice(error, _TWICE_ADVICE)
                    raise
                if not self._recovers:
                    steps.add_advice(error, steps.OOM_ADVICE)
                    raise
                self.failed_size = batches.sliceable_size(piece) or 1
                break
            if loss is not None:
                losses.append(loss.detach())
                weights.append(weight)
        return losses, weights

    def _unpack(self, output: Any) -> Tensor:
        values = steps.named(output)
        loss = steps.training_loss(values)
        if len(values) > 1:
            for name, value in values.items():
                if name != "loss":
                    self._notes.add(name, value)
        return loss

    def _read(
        self, params: list[Tensor], losses: list[Tensor], weights: list[float], tally: list[float]
    ) -> tuple[float, float, list[float]]:
        """The gradient norm, the weighted loss and the summed tally, in one read of the device."""
        grads = [grad for param in params if (grad := param.grad) is not None]
        if self._world.size == 1:
            norms = _norms(grads)
            values = devices.read(torch.stack([*norms, *losses])) if norms or losses else []
            loss_sum = sum(a * b for a, b in zip(values[len(norms) :], weights, strict=True))
            return math.hypot(*values[: len(norms)]), loss_sum, tally
        device = self._runtime.device
        votes = torch.tensor([0, 0, *tally], dtype=torch.float64, device="cpu")
        votes = votes.to(device, non_blocking=True)
        for loss, weight in zip(losses, weights, strict=True):
            votes[0].add_(loss, alpha=weight)
        if shards := [local(grad) for grad in grads if is_sharded(grad)]:
            votes[1] = torch.stack(_norms(shards)).double().square().sum()
        self._runtime.strategy.sum(votes)
        if norms := _norms([grad for grad in grads if not is_sharded(grad)]):
            votes[1] += torch.stack(norms).double().square().sum()
        loss_sum, squared_norm, *tally = devices.read(votes)
        return math.sqrt(squared_norm), loss_sum, tally


def _norms(grads: Sequence[Tensor]) -> list[Tensor]:
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    return list(torch._foreach_norm(dense)) if dense else []
