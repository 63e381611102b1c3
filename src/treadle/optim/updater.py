"""One phase's update of the weights. `Updater.update` is the heart of the loop."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compute.buffers import BufferBackup
from treadle.compute.calling import advise
from treadle.compute.strategy import Strategy
from treadle.data.stream import DataStream, Window
from treadle.distributed.collectives import equalize
from treadle.distributed.reducers import Losses, Reducer, Totals
from treadle.distributed.world import start_sum
from treadle.errors import ConfigError, annotate, listing
from treadle.optim import terms
from treadle.optim.ema import Ema
from treadle.optim.guard import NO_LOSS, Guard, clip_factor
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.reporting.metrics import MetricLogger, scalar
from treadle.state import State
from treadle.system import seeding, torch_private
from treadle.system.snapshot import Snapshot


class MicroBatch(NamedTuple):
    batch: Any
    #: What its loss is a mean over. 0 for a pass that only keeps pace with other ranks.
    weight: float
    last: bool
    #: Its batch's place among those of all ranks.
    number: int = 0
    #: Only if the loss has terms with weights of their own.
    shares: terms.Shares | None = None

    @property
    def log_weight(self) -> float:
        """What the values that its step logs are means over."""
        return (self.shares and next(iter(self.shares.values()))) or self.weight


@dataclass(eq=False)
class Updater:
    """Updates one phase's weights from a window, as if all ranks' micro-batches were one batch.

    Another way to make or apply the gradient is a subclass that overrides stages: see `closure.py`.
    """

    phase: Phase
    #: Its place among the run's phases, and how many there are.
    index: int
    phase_count: int
    optimizer: OptimizerAdapter
    strategy: Strategy
    reducer: Reducer
    data: DataStream
    metrics: MetricLogger
    state: State
    seed: int
    train_step: Callable[[Any], Any]
    before_update: Callable[[], None] | None
    control_flags: Callable[[], list[float]]
    #: The samples of a full step on all ranks, or any other number that the ranks share.
    usual_weight: float
    ema: Ema | None = None
    scheduled: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config = self.strategy.config
        self.world = self.strategy.world.data
        self.modules = self.strategy.modules
        has_buffers = bool(self.modules.buffer_places)
        self.guard = Guard(self.phase.name, config, self.world.is_main, has_buffers)
        self.prefix = f"train/{self.phase.name}/" if self.phase_count > 1 else "train/"
        #: The learning rates of the latest update, for the log.
        self.rates: list[Any] = []
        #: The micro-batch that is in forward or backward.
        self.running: MicroBatch | None = None
        #: The buffers as they were before this update's first forward.
        self.buffers = BufferBackup(self.modules)
        self._logged: list[tuple[str, Any, float]] = []
        #: Whether a batch may be run again, and so must be kept from a step's in-place edits.
        self.reuses_batches = self.phase_count > 1
        self._terms = terms.Weigher(self.world)
        self._averages_buffers = config.distributed.buffers == "average"
        self._step_seeds = seeding.derive(self.seed, "step")
        self._update_seeds = seeding.derive(self.seed, "update")
        # Seeding takes time, and torch's own optimisers draw no random numbers.
        known = type(self.optimizer.raw).__module__.startswith(("torch.", "treadle."))
        self._seeds_update = bool(self.before_update) or not known or self.world.size > 1
        self._has_fp16 = "fp16" in (config.precision, config.distributed.gradient_dtype) or any(
            param.dtype == torch.float16 for param in self.modules.parameters.values()
        )
        self.take_up_parameters()

    @property
    def max_norm(self) -> float | None:
        return self.phase.grad_clip or self.strategy.config.grad_clip

    def take_up_parameters(self) -> None:
        """A starting hook may have added modules, or parameters to the optimiser."""
        own = set(map(id, self.optimizer.params))
        self._other_params = [p for p in self.modules.parameters.values() if id(p) not in own]
        self._complex_params = [param for param in self.optimizer.params if param.is_complex()]

    def update(self, window: Window) -> Totals:
        params = self.optimizer.trainable()
        self.zero_grad(params)
        micro_batches, scale = self.split(window)
        losses = []
        for micro_batch in micro_batches:
            with self.strategy.autocast():
                loss = self.forward(micro_batch)
            # Each loss is a mean, so it counts by its weight.
            self.backward(loss, micro_batch.weight * scale(), micro_batch.last)
            if loss is not None:  # A copy, since a CUDA graph would write the next loss over it.
                kept = loss.detach().to(self.strategy.device, copy=self.strategy.queues)
                losses.append((kept, micro_batch.weight))
        # Reduce before judging, so that a NaN on one rank makes every rank skip the update.
        totals = self.reduce(window, params, losses, scale())
        if self.check(params, totals):
            self.unscale_and_clip(params, totals)
            self.step(window, totals)
        return totals

    # The stages of `update`, in order

    def zero_grad(self, params: list[Tensor]) -> None:
        """Also reseeds from the step's number, so that checkpoints need no random state."""
        self.reducer.begin(self.phase.name, params)  # First, as setting up DDP leaves gradients.
        for param in params:
            param.grad = None
        self.metrics.pending = []
        seeding.seed_all(self.own_seed(), self.strategy.device)

    def own_seed(self, part: int = 0) -> int:
        """This rank's, for this update or for a later part of it."""
        turn = self.state.step * self.phase_count + self.index
        stream = seeding.derive(self._step_seeds, part) if part else self._step_seeds
        return seeding.nth(stream, turn * self.world.size + self.world.rank)

    def split(self, window: Window) -> tuple[list[MicroBatch], Callable[[], float]]:
        """The passes to make, and their scale: fp16's loss scale over the window's weight.

        Any weight that the ranks share will do, since `reduce` corrects it. The true one keeps
        fp16 gradients in range, and comes from the other ranks during the first forward.
        """
        pieces = self.data.micro_batches(window)
        loss_scale, count = self.guard.loss_scale, len(pieces)
        passes = self.reducer.passes(count)
        micro_batches = [
            MicroBatch(batch, weight, n == passes, number)
            for n, (batch, weight, number) in enumerate(pieces, 1)
        ]
        for n, (weight, shares) in enumerate(self._terms.shares_of(pieces)):
            micro_batches[n] = micro_batches[n]._replace(weight=weight, shares=shares)
        micro_batches += [MicroBatch(None, 0.0, n + 1 == passes) for n in range(count, passes)]
        own = sum([micro_batch.weight for micro_batch in micro_batches])
        if self.world.size == 1 or not (self._has_fp16 or self.modules.synced_norms):
            scale = loss_scale / (own or 1.0 if self.world.size == 1 else self.usual_weight)
            return micro_batches, lambda: scale
        sums = start_sum(self.world, [own, count, count**2])
        if self.modules.synced_norms:
            # SyncBatchNorm would wait for ever for a rank that has fewer batches in this step.
            _, total, squares = sums()
            self.modules.sync_norms(total**2 == squares * self.world.size)
        return micro_batches, lambda: loss_scale / (sums()[0] or 1.0)

    def forward(self, micro_batch: MicroBatch) -> Tensor | None:
        self.running = micro_batch
        if not micro_batch.weight:
            self.strategy.idle()
            return None
        self.metrics.weight = micro_batch.log_weight
        output = self.train_step(self.data.place(micro_batch.batch, keep=self.reuses_batches))
        if micro_batch.shares:
            loss = terms.combine(output, micro_batch.shares, self.metrics, as_scalar)
            return checked_loss(loss / micro_batch.weight)
        return self.loss_of(output)

    def loss_of(self, output: Any) -> Tensor | None:
        """From what a step has returned, whose other values are logged."""
        if output is None:
            return None
        if type(output) is Tensor or not isinstance(output, Mapping):
            return checked_loss(output)
        if "loss" not in output:
            raise ConfigError(
                f"train_step returned a dict without 'loss'. It has: {listing(output)}."
            )
        loss = checked_loss(output["loss"])
        for name, value in output.items():
            if name != "loss":
                self.metrics.log(name, value)
        return loss

    def backward(self, loss: Tensor | None, factor: float, last: bool) -> None:
        """Add the gradient of `loss * factor`. DDP starts to reduce during the last one."""
        self.reducer.backward(loss, factor, last)
        self.running = None

    def reduce(self, window: Window, params: list[Tensor], losses: Losses, scale: float) -> Totals:
        self.meet()
        for param in self._complex_params:
            if param.grad is not None:  # Several kernels refuse one that is conjugated lazily.
                param.grad = param.grad.resolve_conj()
        if (spoilt := self.buffers.nan_if_spoilt()) is not None:
            losses = [*losses, (spoilt, 0.0)]  # It adds nothing to the loss, unless it is NaN.
        return self.reducer.reduce(params, losses, scale, self.flags(window))

    def flags(self, window: Window) -> list[float]:
        """What the ranks add up along with the gradients."""
        return [*self.data.counts(window), *self.control_flags()]

    def meet(self) -> None:
        """Comes before any collective that follows a forward or a backward."""

    def check(self, params: list[Tensor], totals: Totals) -> bool:
        """Wait for the gradient, and show it to `before_update`. Returns whether it is good."""
        self.wait_for(totals)
        if not totals.weight:
            totals.skip_reason = NO_LOSS
            return False
        if self._seeds_update:
            self.seed_update()
        if self.before_update and math.isfinite(totals.loss + totals.grad_norm):
            multiply_gradients(params, totals.unscale)
            totals.unscale = 1.0
            self.metrics.weight = totals.weight
            self.before_update()
            totals.grad_norm = self.reducer.norm(params)
        totals.skip_reason = self.skip_reason(totals)
        return totals.skip_reason is None

    def wait_for(self, totals: Totals) -> None:
        if self.strategy.queues:
            self.data.load_next_window()  # The host loads while the device works.
        totals.read()

    def seed_update(self) -> None:
        """The same on all ranks, or noise would drive the replicas apart."""
        turn = self.state.step * self.phase_count + self.index
        seeding.seed_all(seeding.nth(self._update_seeds, turn), self.strategy.device)

    def skip_reason(self, totals: Totals) -> str | None:
        return self.guard.skip_reason(totals.loss, totals.grad_norm)

    def unscale_and_clip(self, params: list[Tensor], totals: Totals) -> None:
        """Both in one pass over the gradients."""
        factor = totals.unscale
        if self.max_norm is not None:
            factor *= clip_factor(totals.grad_norm, self.max_norm)
        multiply_gradients(params, factor)

    def step(self, window: Window, totals: Totals) -> None:
        self.optimizer.step()

    # What surrounds `update`

    def is_due(self) -> bool:
        step, when = self.state.step, self.phase.when
        return step % self.phase.every == 0 if when is None else when(step)

    def run(self, window: Window) -> Totals:
        """`update`, with only this phase's parameters taking gradients. `finish` must follow."""
        self.state.phase = self.phase.name
        self.buffers.take()
        isolated = self._other_params or self.phase.double_backward or self.modules.synced_norms
        try:
            with self._isolation() if isolated else contextlib.nullcontext():
                totals = self.update(window)
        except Exception as error:
            self._explain(error, window)
            raise
        self.settle_buffers(totals)
        for param in self.optimizer.params:
            param.grad = None
        self.rates = self.optimizer.rates()
        self._logged = self.metrics.pending or []
        self.state.phase = self.metrics.pending = None
        return totals

    def _explain(self, error: Exception, window: Window) -> None:
        if self.running is not None and isinstance(error, RuntimeError | MemoryError):
            advise(error, self.strategy.config.compile is True)
        state = self.state
        first = state.epoch_step * self.data.window_size()
        numbers = listing(range(first, first + len(window.loaded)))
        place = f"in step {state.step}, on batch {numbers} of epoch {state.epoch}"
        if indices := [index for loaded in window.loaded for index in loaded.indices or ()]:
            place += f" (dataset indices {listing(indices)})"
        annotate(error, place, state_is_whole=False)

    def settle_buffers(self, totals: Totals) -> None:
        """A skipped update leaves them as they were. After any other, all ranks get the same."""
        if totals.skip_reason is None:
            self.share_buffers()
        else:
            self.buffers.restore()

    def share_buffers(self) -> None:
        if self.strategy.world.size > 1:
            equalize(list(self.modules.buffers().values()), self._averages_buffers)

    def finish(self, totals: Totals) -> None:
        """Log the update, once every phase of the step has been run."""
        if totals.skip_reason is None:
            self._log(totals)

    @contextlib.contextmanager
    def _isolation(self) -> Iterator[None]:
        """Only this phase's parameters take gradients."""
        thawed = [param for param in self._other_params if param.requires_grad]
        before = Snapshot().attributes((param, "requires_grad") for param in thawed)
        before.on_restore(self.modules.sync_norms, True)
        with before, self.strategy.eager(self.phase.double_backward):
            for param in thawed:
                param.requires_grad = False
            yield

    def _log(self, totals: Totals) -> None:
        means = self.metrics.means
        for name, value, weight in self._logged:
            if name not in ("loss", "grad_norm"):
                means.add(self.prefix + name, value, weight / totals.weight)
        if self.world.is_main:  # These two are over all ranks already.
            means.add(self.prefix + "loss", totals.loss, 1.0)
            means.add(self.prefix + "grad_norm", totals.grad_norm, 1.0)

    def settings(self) -> dict[str, float]:
        """For the log: the latest update's learning rates, and the loss scale."""
        found = {}
        groups = self.optimizer.raw.param_groups
        rates = self.rates or self.optimizer.rates()
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            suffix = f"/{group.get('name', index)}" if len(groups) > 1 else ""
            if rate is not None:
                found[f"{self.prefix}lr{suffix}"] = float(rate)
        if self.guard.scale:
            found[f"{self.prefix}loss_scale"] = self.guard.loss_scale
        return found


def multiply_gradients(params: list[Tensor], factor: float | Tensor) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        grads = [torch_private.local(param.grad) for param in params if param.grad is not None]
        torch_private.each("mul_", grads, factor)


def as_scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        is_float = isinstance(loss, float)
        advice = "the loss tensor, without .item()" if is_float else "a dict with a 'loss' key"
        raise ConfigError(
            f"train_step returned a {type(loss).__name__} as its loss. Return {advice}."
        )
    if loss.numel() != 1 or loss.is_complex():
        scalar(loss, "loss")  # Raises, with the remedy.
    loss = loss.reshape(()) if loss.ndim else loss
    # In 16 bits, the loss could hold neither its weight nor its scale.
    return loss.float() if loss.element_size() < 4 else loss


def checked_loss(given: object) -> Tensor:
    loss = as_scalar(given)
    if not loss.requires_grad:
        raise ConfigError(
            "train_step returned a loss that has no graph, so there is no gradient. Check for "
            ".detach() and no_grad, and that it depends on parameters of this phase's optimiser."
        )
    return loss
