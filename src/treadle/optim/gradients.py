"""The gradient of one window, as if all ranks' micro-batches were one batch."""

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compute import steps
from treadle.compute.runtime import Runtime
from treadle.data import batches
from treadle.data.feed import Window
from treadle.distributed import votes
from treadle.distributed.collectives import as_real, is_sharded, local
from treadle.reporting.averages import Notes
from treadle.system import devices, seeding

log = logging.getLogger(__name__)
Riders = Callable[[], list[float]]
_NOTHING = contextlib.nullcontext()


class Seeds(NamedTuple):
    #: For `train_step`, on this rank.
    own: int
    #: For `before_update` and the optimiser, whose noise must not drive the replicas apart.
    shared: int


class Task(NamedTuple):
    """A gradient to measure. Measuring it again draws the same random numbers."""

    params: list[Tensor]
    window: Window
    seeds: Seeds
    loss_scale: float
    #: For the names of what the step logs.
    prefix: str


@dataclass(slots=True)
class Measured:
    """A reduced gradient. It is the mean gradient once multiplied by `factor`."""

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
        self._train_step, self._batch_weight = runtime.wrap(train_step), batch_weight
        self._usual_weight = usual_weight
        config = runtime.config
        self._recovers = config.on_oom != "raise"
        self._narrow = "fp16" in (config.precision, config.distributed.gradient_dtype) or any(
            param.dtype == torch.float16 for param in runtime.modules.parameters.values()
        )
        self.micro_batch = config.micro_batch

    @functools.cached_property
    def _has_complex(self) -> bool:
        return any(param.is_complex() for param in self._runtime.modules.parameters.values())

    def measure(self, task: Task, riders: Riders) -> Measured | None:
        """Accumulate and reduce, in smaller slices if need be. None if the step is dropped instead.

        `riders` are summed over the ranks along with the totals, which saves a round trip.
        """
        runtime, (params, window, (seed, _), scale, prefix) = self._runtime, task
        while True:
            seeding.seed_all(seed, runtime.device)
            self._notes.open(prefix)
            for param in params:
                param.grad = None
            pieces, total = self._pieces(window)
            reference = total or 1.0 if self._world.size == 1 else self._shared_reference(total)
            per_weight = scale * runtime.strategy.divisor / reference
            with self._norms_for(len(pieces)) if runtime.modules.synced_norms else _NOTHING:
                losses, weights, too_large = self._accumulate(pieces, window, per_weight)
            if not (self._recovers and (too_large := int(self._world.max([too_large])[0]))):
                break
            if not self._make_room(params, too_large):
                return None
        runtime.mark("update")
        for param in params if self._has_complex else ():
            if param.grad is not None:  # Several kernels refuse one that is conjugated lazily.
                param.grad = param.grad.resolve_conj()
        if self._world.size == 1:
            norm, loss_sum = _read_alone(params, losses, weights)
            weight, sums = sum(weights), riders()
        else:
            norm, loss_sum, (weight, *sums) = self._reduce(params, losses, weights, riders())
        if not weight:
            return Measured(0.0, 0.0, 0.0, 0.0, sums)
        factor = reference / (weight * scale)
        return Measured(factor, norm * factor, loss_sum / weight, weight, sums)

    def _norms_for(self, piece_count: int) -> AbstractContextManager[None]:
        """SyncBatchNorm would wait for ever for a rank that has fewer batches in this step."""
        uneven = sum(self._world.max([piece_count, -piece_count]))
        return self._runtime.modules.unsynced() if uneven else _NOTHING

    def _make_room(self, params: list[Tensor], too_large: int) -> bool:
        """After some rank ran out of memory on so many samples: whether to try again."""
        runtime = self._runtime
        for param in params:
            param.grad = None
        runtime.modules.restore_buffers()
        devices.release_memory(runtime.device)
        if runtime.config.on_oom == "skip":
            return False
        if too_large == 1:
            raise devices.UnrecoverableMemoryError
        self.micro_batch = (too_large + 1) // 2
        if self._world.is_main:
            log.warning("Out of memory: continuing with micro_batch %d.", self.micro_batch)
        return True

    def norm(self, params: list[Tensor]) -> float:
        sharded = [local(p.grad) for p in params if p.grad is not None and is_sharded(p)]
        whole, _ = _read_alone([param for param in params if not is_sharded(param)], [], [])
        if self._runtime.strategy.mesh is None:
            return whole
        return math.sqrt(
            whole**2 + self._world.sum([sum(float(n) ** 2 for n in _norms(sharded))])[0]
        )

    def _pieces(self, window: Window) -> tuple[list[tuple[Any, float]], float]:
        """The micro-batches with their weights, and the sum of those."""
        pieces, total, most = [], 0.0, self.micro_batch
        for loaded in window.loaded:
            for piece in batches.split(loaded.batch, most) if most else (loaded.batch,):
                # A mean over nothing is NaN, so a piece without weight is never run.
                if weight := steps.weight_of(piece, self._batch_weight):
                    pieces.append((piece, weight))
                    total += weight
        return pieces, total

    def _shared_reference(self, total: float) -> float:
        """What weights are divided by before backward. Any number that all ranks share is exact.

        The true total keeps fp16 gradients in range, but costs a round trip.
        """
        return (self._world.sum([total])[0] or 1.0) if self._narrow else self._usual_weight

    def _accumulate(
        self, pieces: list[tuple[Any, float]], window: Window, per_weight: float
    ) -> tuple[list[Tensor], list[float], int]:
        """The losses, their weights, and the samples of a piece that did not fit, or 0."""
        runtime, strategy = self._runtime, self._runtime.strategy
        losses: list[Tensor] = []
        weights: list[float] = []
        upcoming = window.following.batch if window.following and not self.micro_batch else None
        rounds = strategy.rounds(len(pieces))
        for index in range(rounds):
            piece, weight = pieces[index] if index < len(pieces) else (None, 0.0)
            following = pieces[index + 1][0] if index + 1 < len(pieces) else upcoming
            self._notes.weight, loss = weight, None
            try:
                runtime.mark("forward")
                if not weight:
                    strategy.idle()
                elif (output := self._train_step(runtime.transfer(piece, following))) is not None:
                    loss = self._unpack(output)
                runtime.mark("backward")
                strategy.backward(loss, weight * per_weight, index == rounds - 1)
            except (RuntimeError, MemoryError) as error:
                if self._recovers and devices.is_out_of_memory(error):
                    return losses, weights, batches.sliceable_size(piece) or 1
                steps.advise(error, runtime.config.compile)
                raise
            if loss is not None:
                losses.append(loss.data.to(runtime.device))
                weights.append(weight)
        return losses, weights, 0

    def _unpack(self, output: Any) -> Tensor:
        values = {"loss": output} if type(output) is Tensor else steps.named(output)
        loss = steps.training_loss(values)
        if len(values) > 1:
            for name, value in values.items():
                if name != "loss":
                    self._notes.add(name, value)
        return loss

    def _reduce(
        self, params: list[Tensor], losses: list[Tensor], weights: list[float], riders: list[float]
    ) -> tuple[float, float, list[float]]:
        """The gradient norm, the weighted loss, and the weight and riders, all over the ranks.

        It takes one reduction and one read of the device.
        """
        strategy, world = self._runtime.strategy, self._world
        own = torch.zeros(2, dtype=torch.float64, device=self._runtime.device)
        for loss, weight in zip(losses, weights, strict=True):
            own[0].add_(loss, alpha=weight)
        if shards := [local(p.grad) for p in params if is_sharded(p) and p.grad is not None]:
            own[1] = torch.stack(_norms(shards)).double().square().sum()
        tally = [sum(weights), *riders]
        summed = strategy.reduce(
            params, votes.pack(params, world, own, tally, strategy.used(params))
        )
        norms = _norms([p.grad for p in params if p.grad is not None and not is_sharded(p)])
        values = devices.read(torch.cat([summed, torch.stack(norms)]) if norms else summed)
        (loss_sum, squared, *sums), used = votes.unpack(
            values[: len(summed)], world, strategy.divisor
        )
        for param, is_used in zip(params, used, strict=True):
            if not is_used:
                param.grad = None  # Or weight decay and momentum would move it.
        return math.hypot(math.sqrt(squared), *values[len(summed) :]), loss_sum, sums[: len(tally)]


def _read_alone(
    params: list[Tensor], losses: list[Tensor], weights: list[float]
) -> tuple[float, float]:
    """The gradient norm and the weighted loss, in one read of the device."""
    found = losses + _norms([grad for param in params if (grad := param.grad) is not None])
    values = devices.read(torch.stack(found)) if found else []
    return math.hypot(*values[len(losses) :]), sum(map(operator.mul, values, weights))


def _norms(grads: Sequence[Tensor]) -> list[Tensor]:
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    # A complex norm takes each element's modulus first, which is many times slower.
    real = [as_real(grad.resolve_conj()) for grad in dense]
    return list(torch._foreach_norm(real)) if real else []
