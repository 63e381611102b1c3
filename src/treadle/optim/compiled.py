"""`compile: step`: the user's step, backward, the guard, the update and the EMA as one graph."""

import logging
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compute.graphs import CannotCompileError, Graph
from treadle.data import batches
from treadle.data.stream import Window
from treadle.distributed.reducers import Losses, Totals
from treadle.optim import formulas, terms
from treadle.optim.formulas import wide, write
from treadle.optim.guard import clip_factor, is_good
from treadle.optim.updater import MicroBatch, Updater, as_scalar, checked_loss
from treadle.system import backends, torch_private

log = logging.getLogger(__name__)
#: A parameter, its group's place, the group, and its state.
Slot = tuple[Tensor, int, dict[str, Any], dict[str, Tensor]]


class _Outcome(NamedTuple):
    """Of an update that a graph has made."""

    #: The loss, the gradient's norm, and the values in `logged`.
    numbers: Tensor
    logged: list[tuple[str, float]]
    weight: float


class CompiledUpdater(Updater):
    """`forward` runs a graph that has backward in it; for the last micro-batch, the update too.

    The later stages then only read its outcome. Whatever changes from step to step enters as a
    tensor, and torch's guards see to it that a graph is used only while its Python would do the
    same. Where the update cannot be in the graph, the later stages run as usual.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        device = self.strategy.device
        self._dtype = backends.widest_float(device)
        self._gradient_graph = Graph(self._gradient, device, captures=False)
        self._update_graph = Graph(self._whole_update, device, captures=True)
        self._is_eager = self._has_warned = False
        self._outcome: _Outcome | None = None
        if cause := self._obstacle():
            self._fall_back(cause)

    def _obstacle(self) -> str | None:
        if not backends.torch_is_at_least(2, 11):
            return f"it needs torch 2.11 or later, not {torch.__version__}"
        if self.strategy.sharded:
            return "the model is sharded; compile: true compiles its blocks"
        if self.phase.has_closure or self.phase.joint_loss:
            return "it has a closure or a joint loss"
        if self.strategy.config.on_oom != "raise":
            return "on_oom must be able to take a step back"
        return None

    def _fall_back(self, cause: str) -> None:
        self._is_eager, self._has_warned = True, False
        self._warn("runs eagerly", cause)

    def _warn(self, what: str, cause: str) -> None:
        if self.world.is_main and not self._has_warned:
            log.warning("compile: step: phase '%s' %s, because %s.", self.phase.name, what, cause)
        self._has_warned = True

    # The stages

    def zero_grad(self, params: list[Tensor]) -> None:
        super().zero_grad(params)
        self._params, self._outcome = params, None
        #: The sums of weight times loss, and of weight, over the micro-batches so far.
        self._earlier: Tensor | None = None
        self._weight = 0.0
        if not self._is_eager and torch_private.has_gradient_hooks(params):
            self._fall_back("a parameter has a gradient hook")

    def split(self, window: Window) -> tuple[list[MicroBatch], Callable[[], float]]:
        micro_batches, self._scale = super().split(window)
        self._samples = int(window.counts.samples)
        return micro_batches, self._scale

    def forward(self, micro_batch: MicroBatch) -> Tensor | None:
        if self._is_eager or not micro_batch.weight:
            return super().forward(micro_batch)
        self.running = micro_batch
        try:
            if micro_batch.last and self._can_update():
                self._run_update(micro_batch)
                return None
            return self._run_gradient(micro_batch)
        except CannotCompileError as error:  # Nothing has run yet.
            self._fall_back(str(error))
        return super().forward(micro_batch)

    def backward(self, loss: Tensor | None, factor: float, last: bool) -> None:
        super().backward(loss if self._is_eager else None, factor, last)

    def reduce(self, window: Window, params: list[Tensor], losses: Losses, scale: float) -> Totals:
        if self._outcome is None:
            return super().reduce(window, params, losses, scale)
        numbers, logged, weight = self._outcome
        flags = self.flags(window)
        self.data.load_next_window()  # The host loads while the device works.
        loss, norm, *values = numbers.tolist()
        self._keep_logged(logged, values)
        return Totals(flags, weight, loss, norm)

    def check(self, params: list[Tensor], totals: Totals) -> bool:
        """The graph has come to the same verdict from the same numbers, and has acted on it."""
        if self._outcome is None:
            return super().check(params, totals)
        totals.skip_reason = self.skip_reason(totals)
        if self._moves_ema and self.ema and totals.skip_reason is None:
            self.ema.has_moved = True
        return False

    # Around the graphs

    def _can_update(self) -> bool:
        if self.strategy.world.size > 1:  # The reduction comes between.
            return False
        cause = "before_update must see the gradient" if self.before_update else None
        if cause := cause or formulas.obstacle(self.optimizer.raw):
            self._warn("has only its forward and backward compiled", cause)
        return cause is None

    def _run_gradient(self, micro_batch: MicroBatch) -> Tensor | None:
        loss, grads, logged, values = self._call(self._gradient_graph, micro_batch, [])
        self._keep_logged(self._weighed(logged, micro_batch), values)
        if loss is None:
            return None
        for param, grad in zip(self._params, grads, strict=True):
            if grad is not None and param.grad is None:  # It may share memory with another.
                param.grad = torch.empty_like(param).copy_(grad)
            elif grad is not None:
                param.grad += grad
        weighted = loss.to(self._dtype) * micro_batch.weight
        self._earlier = weighted if self._earlier is None else self._earlier + weighted
        self._weight += micro_batch.weight
        return loss  # type: ignore[no-any-return]

    def _run_update(self, micro_batch: MicroBatch) -> None:
        weight, ema, state = self._weight + micro_batch.weight, self.ema, self.state
        # With several phases, the average has to wait for all of them.
        self._moves_ema = bool(ema and self.phase_count == 1 and ema.follows(self._params))
        averages, pull = [], 0.0
        if ema and self._moves_ema:
            averages = ema.entries()
            pull = ema.pull(state.step + 1, self._samples, state.samples + self._samples)
        numbers = [weight, 1 / (weight * self._scale()), self.guard.largest_good_norm(), pull]
        slots, raw = [], self.optimizer.raw
        for index, group in enumerate(raw.param_groups):
            numbers += formulas.settings(group)
            for param in group["params"]:
                if param.requires_grad:
                    if not (own := raw.state[param]):
                        formulas.start_state(group, param, own)
                    slots.append((param, index, group, own))
        if self.strategy.queues:
            self._update_graph.hold_still([x for *_, own in slots for x in own.values()])
            self._update_graph.hold_still([entry.average for entry in averages])
        others = slots, averages, self.buffers.watched(), self._earlier
        found, logged, values = self._call(self._update_graph, micro_batch, numbers, *others)
        torch_private.count_as_stepped(raw)
        if found is None:  # The step left the batch out, so any earlier ones are applied as usual.
            self._keep_logged(self._weighed(logged, micro_batch), values)
        else:
            self._outcome = _Outcome(found, self._weighed(logged, micro_batch), weight)

    def _call(self, graph: Graph, micro_batch: MicroBatch, more: list[float], *others: Any) -> Any:
        shares = micro_batch.shares or {}
        numbers = [micro_batch.weight, self._scale(), *shares.values(), *more]
        counted = {name: float(share > 0) for name, share in shares.items()}
        batch = self.data.place(micro_batch.batch, keep=self.reuses_batches)
        pending, scheduled = self.metrics.pending, dict(self.scheduled)
        self.metrics.pending, self.metrics.weight = None, 1.0
        try:
            if scheduled:
                values = self._tensor([*scheduled.values()])
                self.scheduled.update(zip(scheduled, values, strict=True))
            return graph(batch, counted, self._tensor(numbers), *others)
        finally:
            self.metrics.pending = pending
            self.scheduled.update(scheduled)

    def _tensor(self, numbers: list[float]) -> Any:
        tensor = torch.frombuffer(array("d", numbers), dtype=torch.float64)  # The quickest way.
        return self.strategy.place(tensor) if self.strategy.queues else tensor

    def _weighed(self, names: list[str], micro_batch: MicroBatch) -> list[tuple[str, float]]:
        shares = micro_batch.shares or {}
        return [(name, shares.get(name) or micro_batch.log_weight) for name in names]

    def _keep_logged(self, logged: list[tuple[str, float]], values: list[Any]) -> None:
        assert self.metrics.pending is not None
        self.metrics.pending += [(n, x, w) for (n, w), x in zip(logged, values, strict=True)]

    # What is compiled

    def _gradient(self, batch: Any, counted: terms.Shares, numbers: Tensor) -> Any:
        weight, scale, *shares = numbers[: 2 + len(counted)].unbind()
        logged: list[Any] = []
        self.metrics.pending = logged
        # Only a tensor that is made within the graph can be set to require a gradient.
        output = self.train_step(batches.map_tensors(torch.clone, batch))
        if counted:
            sizes = dict(zip(counted, shares, strict=True))
            total = terms.combine(output, counted, self.metrics, as_scalar, sizes)
            loss: Tensor | None = checked_loss(total / weight)
        else:
            loss = self.loss_of(output)
        self.metrics.pending = None
        names = [name for name, _, _ in logged]
        values = [numbers.new_zeros(()) + value for _, value, _ in logged]
        if loss is None:
            return None, [], names, values
        with torch.autocast(self.strategy.device.type, enabled=False):
            scaled = loss * (weight * scale).to(loss.dtype)
            grads = torch.autograd.grad(scaled, self._params, allow_unused=True)
        return loss.detach(), grads, names, values

    def _whole_update(
        self,
        batch: Any,
        counted: terms.Shares,
        numbers: Tensor,
        slots: list[Slot],
        averages: list[Any],
        buffers: list[tuple[Any, str]],
        earlier: Tensor | None,
    ) -> Any:
        loss, grads, names, values = self._gradient(batch, counted, numbers)
        if loss is None:
            return None, names, values
        weight, unscale, largest_norm, pull, *settings = numbers[2 + len(counted) :].unbind()
        with torch.no_grad(), torch.autocast(self.strategy.device.type, enabled=False):
            loss = (loss * numbers[0] + (0 if earlier is None else earlier)) / weight
            for module, name in buffers:  # NaN if the forward has spoilt one.
                loss = loss + wide(getattr(module, name)).mul(0).sum()
            used = []
            for slot, grad in zip(slots, grads, strict=True):
                parts = [wide(part) for part in (slot[0].grad, grad) if part is not None]
                if parts:
                    used.append((slot, sum(parts[1:], parts[0])))
            squares = sum([grad.square().sum() for _, grad in used], numbers.new_zeros(()))
            norm = squares.sqrt() * unscale
            good = is_good(loss, norm, largest_norm)
            if self.max_norm is not None:
                unscale = unscale * clip_factor(norm, self.max_norm)
            for (param, index, group, state), grad in used:
                own = settings[5 * index : 5 * index + 5]
                formulas.apply(group, own, param, grad * unscale, state, good)
            for average, module, key, is_averaged, _ in averages:
                live, moves = getattr(module, key), good & (pull > 0)
                if is_averaged:
                    moved = wide(average) + pull * (wide(live) - wide(average))
                    write(average, torch.where(pull == 1, wide(live), moved), moves)
                else:
                    average.copy_(torch.where(moves, live, average))
            return torch.stack([loss, norm, *values]), names, []
