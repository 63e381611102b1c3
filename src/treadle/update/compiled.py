"""`compile: step`: the user's step, backward, the guard, the update and the EMA as one graph."""

import contextlib
import logging
from array import array
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from treadle.compute import counts
from treadle.compute.feeder import MicroBatch, Split, TermShares
from treadle.compute.watching import Watch
from treadle.data.source import Window
from treadle.optim.ema import Ema
from treadle.state import State
from treadle.system import backends, torch_private, trees
from treadle.update import formulas
from treadle.update.counting import first_count
from treadle.update.formulas import wide, write
from treadle.update.graphs import CannotCompileError, Graph
from treadle.update.guard import NO_LOSS, clip_factor, is_good
from treadle.update.outputs import read_output
from treadle.update.pieces import Apply, Backprop, Logs, Outcome, Pending, Result
from treadle.update.recording import live
from treadle.update.update import Accumulate, Eager, Update
from treadle.values import LikeLoss, Mean, Sum

log = logging.getLogger(__name__)
#: A parameter, its group's place, the group, and its state.
Slot = tuple[Tensor, int, dict[str, Any], dict[str, Tensor]]
#: Of each logged value: its name, and that of its kind if it is no plain number.
Names = list[tuple[str, str | None]]
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Mean, Sum, LikeLoss)}
#: What a graph must know of a `TermShares`: the terms, those that count, and whether evenly.
TermNames = tuple[tuple[str, ...], tuple[str, ...], bool]


class Compiled:
    """A `Backprop` that runs the user's step and backward as one graph, or else `eager`.

    Whatever changes from step to step enters as a tensor, and torch's guards see to it that a
    graph is used only while its Python would do the same.
    """

    def __init__(self, eager: Eager, scheduled: dict[str, Any]) -> None:
        self.context, self._eager, self._scheduled = eager.context, eager, scheduled
        self.counter = eager.counter
        self._graph = Graph(self.gradient)
        self.is_eager = self._has_warned = False
        self.params: list[Tensor] = []
        if cause := self._obstacle():
            self.fall_back(cause)

    def _obstacle(self) -> str | None:
        context = self.context
        if not backends.torch_is_at_least(2, 11):
            return f"it needs torch 2.11 or later, not {torch.__version__}"
        if context.strategy.sharded:
            return "the model is sharded; compile: true compiles its blocks"
        if context.phase.has_closure or context.phase.joint_loss:
            return "it has a closure or a joint loss"
        if context.reducer.own_backward:
            return "backward is overridden"
        if context.config.on_oom != "raise":
            return "on_oom must be able to take a step back"
        return None

    def fall_back(self, cause: str) -> None:
        self.is_eager, self._has_warned = True, False
        self.warn("runs eagerly", cause)

    def warn(self, what: str, cause: str) -> None:
        if self.context.strategy.world.is_main and not self._has_warned:
            name = self.context.phase.name
            log.warning("compile: step: phase '%s' %s, because %s.", name, what, cause)
        self._has_warned = True

    def begin(self, params: list[Tensor]) -> None:
        self.params = params
        if not self.is_eager and torch_private.has_gradient_hooks(params):
            self.fall_back("a parameter has a gradient hook")

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Result:
        found = self.run(self._graph, micro_batch, split, batch, [], not split.is_whole)
        if found is None:
            return self._eager(micro_batch, split, batch)
        loss, grads, counted, names, values = found
        for param, grad in zip(self.params, grads, strict=False):
            if grad is not None and param.grad is None:  # It may share memory with another.
                param.grad = torch.empty_like(param).copy_(grad)
            elif grad is not None:
                param.grad += grad
        weight = self.weight(counted, micro_batch, split)
        if loss is not None and isinstance(counted, str):
            loss = loss / weight
        return loss, weight, self.logs(micro_batch, weight, names, values)

    def weight(self, counted: Any, micro_batch: MicroBatch, split: Split) -> Any:
        """`counted` is "sum", or what the graph has found each term of the loss to be over."""
        if isinstance(counted, str):
            split.tally["summed"] = 1.0
        elif (count := first_count(counted, micro_batch, split)) is not None:
            split.tally["counted"] = 1.0
            return counts.number(count)
        return micro_batch.weight

    def logs(self, micro_batch: MicroBatch, weight: Any, names: Names, values: list[Any]) -> Logs:
        parts = iter(values)
        logged = [
            (name, _KINDS[kind](*islice(parts, len(_KINDS[kind]._fields))) if kind else next(parts))
            for name, kind in names
        ]
        return self.context.weighted(logged, micro_batch, weight)

    def run(
        self,
        graph: Graph,
        micro_batch: MicroBatch,
        split: Split,
        batch: Any,
        more: list[float],
        *others: Any,
    ) -> Any:
        """The graph's result. None if it cannot be used, and then nothing has run."""
        if self.is_eager or self.counter.inspection or not micro_batch.weight:
            return None
        terms, scheduled = micro_batch.terms, dict(self._scheduled)
        names = terms and (tuple(terms.shares), terms.counted, terms.even)
        numbers = [micro_batch.weight, split.scale(), *(terms.shares.values() if terms else ())]
        samples = micro_batch.samples if micro_batch.is_guess else None
        try:
            if scheduled:
                values = self._tensor([*scheduled.values()])
                self._scheduled.update(zip(scheduled, values, strict=True))
            with self.context.strategy.autocast():
                return graph(batch, names, self._tensor(numbers + more), samples, *others)
        except CannotCompileError as error:
            self.fall_back(str(error))
            return None
        finally:
            self._scheduled.update(scheduled)

    def _tensor(self, numbers: list[float]) -> Any:
        strategy = self.context.strategy
        if strategy.records and (recorded := live.stack(numbers)) is not None:
            return recorded
        tensor = torch.frombuffer(array("d", numbers), dtype=torch.float64)  # The quickest way.
        return strategy.place(tensor) if strategy.queues else tensor

    # What is compiled

    def gradient(
        self, batch: Any, terms: TermNames | None, numbers: Tensor, samples: Any, weighs: bool
    ) -> Any:
        """With `samples`, the loss's count is looked for. If it `weighs`, the gradient has that."""
        weight, scale, *shares = numbers[: 2 + len(terms[0] if terms else ())].unbind()
        own = terms and TermShares(dict(zip(terms[0], shares, strict=True)), weight, *terms[1:])
        watch = Watch()
        counted: list[Any] = []
        with (
            self.context.metrics.capture() as logged,
            watch if samples else contextlib.nullcontext(),
        ):
            # Only a tensor that is made within the graph can be set to require a gradient.
            output = self._eager.train_step(trees.map_tensors(torch.clone, batch))
            loss = read_output(output, self.context.metrics.log, own)
        names = [(name, type(x).__name__ if isinstance(x, tuple) else None) for name, x in logged]
        parts = [part for _, x in logged for part in (x if isinstance(x, tuple) else [x])]
        values = [numbers.new_zeros(()) + part for part in parts]
        if loss is None:
            return None, [], counted, names, values
        if type(loss) is Sum:
            return *self._differentiate(loss.value, scale), "sum", names, values
        if type(loss) is Mean:
            loss, counted = loss.value, [numbers.new_zeros(()) + loss.count]
        elif samples:
            counted = counts.counts_of(watch.terms_of(loss), samples)
        for count in [count for count in counted if count is not None][:1]:
            loss, weight = torch.where(count > 0, loss, 0), count if weighs else weight
        return *self._differentiate(loss, weight * scale), counted, names, values

    def _differentiate(self, loss: Tensor, factor: Tensor) -> tuple[Tensor, Any]:
        with torch.autocast(self.context.strategy.device.type, enabled=False):
            scaled = loss * factor.to(loss.dtype)
            return loss.detach(), torch.autograd.grad(scaled, self.params, allow_unused=True)


class WholeStep:
    """Stands in for an `Update`: the last micro-batch's graph judges, steps and averages too.

    Where the update cannot be in the graph, the gradient is reduced and applied as usual.
    """

    def __init__(
        self,
        backprop: Compiled,
        each_pass: Backprop,
        apply: Apply,
        state: State,
        ema: Ema | None,
        has_hook: bool,
    ) -> None:
        """`each_pass` is `backprop`, or what records it."""
        self._each_pass = each_pass
        self.context = context = backprop.context
        self._backprop, self._state, self._ema, self._has_hook = backprop, state, ema, has_hook
        self._ordinary = Update(context, Accumulate(context, self._pass, backprop.counter), apply)
        self.apply = apply
        self._graph = Graph(self._whole_update)
        self._dtype = backends.widest_float(context.strategy.device)

    def __call__(self, window: Window) -> Pending:
        context, ordinary = self.context, self._ordinary
        self._backprop.begin(params := ordinary.zero_grad())
        # A step that is looked at runs eagerly. Only step 0 may, or a resume would differ.
        self._backprop.counter.is_unchecked &= not self._state.step
        self._samples = int(window.counts["samples"])
        #: The earlier micro-batches' losses; and the weight, loss and norm of a graph's update.
        self._earlier: list[tuple[Tensor, float]] = []
        self._updated: tuple[float, float, float] | None = None
        terms = ordinary.gradient(window)
        if self._updated is None:
            return Pending(
                terms, self.apply(window, params, ordinary.reduce(window, params, terms))
            )

        # The graph has come to the same verdict from the same numbers, and has acted on it.
        weight, loss, norm = self._updated
        tally = context.tally(window, terms.tally)
        reason = context.guard.skip_reason(loss, norm) if weight else NO_LOSS
        outcome = Outcome(tally, weight, loss, norm, reason)
        context.buffers.settle(keep=outcome.skip_reason is None)
        if outcome.skip_reason is None and (ema := self._ema_in_graph()):
            ema.has_moved = True
        return Pending(terms, lambda: outcome)

    def _pass(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Result:
        # The graph's update divides by weights that are known beforehand.
        is_known = not (split.tally["counted"] or split.tally["summed"])
        can_update = micro_batch.last and is_known and self._can_update()
        if not (found := can_update and self._run_update(micro_batch, split, batch)):
            loss, weight, logs = self._each_pass(micro_batch, split, batch)
            self._earlier += [] if loss is None else [(loss.detach(), weight)]
            return loss, weight, logs
        results, counted, names, values = found
        torch_private.count_as_stepped(self.context.optimizer.raw)
        weight = micro_batch.weight
        if results is not None:  # Otherwise the step has left the batch out.
            self.context.feeder.prefetch()  # The host loads while the device works.
            mean_loss, norm, *values = results.tolist()
            weight = float(self._backprop.weight(counted, micro_batch, split))
            self._updated = self._weight(micro_batch) - micro_batch.weight + weight, mean_loss, norm
        return None, weight, self._backprop.logs(micro_batch, weight, names, values)

    def _weight(self, last: MicroBatch) -> float:
        return sum([weight for _, weight in self._earlier]) + last.weight

    def _ema_in_graph(self) -> Ema | None:
        """With several phases, the average has to wait for all of them."""
        ema, params = self._ema, self._backprop.params
        return ema if ema and self.context.is_only_phase and ema.follows(params) else None

    def _can_update(self) -> bool:
        # On several ranks the reduction comes between, and a recording ends with the backward.
        strategy = self.context.strategy
        if self._backprop.is_eager or strategy.world.size > 1 or strategy.records:
            return False
        if self.context.reducer.is_ordered:
            return False
        cause = "before_update must see the gradient" if self._has_hook else None
        cause = "watch must see the gradient" if self.context.config.watch else cause
        if cause := cause or formulas.obstacle(self.context.optimizer.raw):
            self._backprop.warn("has only its forward and backward compiled", cause)
        return cause is None

    def _run_update(self, last: MicroBatch, split: Split, batch: Any) -> Any:
        context, raw, weight = self.context, self.context.optimizer.raw, self._weight(last)
        averages, pull, state = [], 0.0, self._state
        if ema := self._ema_in_graph():
            averages = ema.entries()
            pull = ema.pull(state.step + 1, self._samples, state.samples + self._samples)
        numbers = [weight, 1 / (weight * split.scale()), context.guard.largest_good_norm(), pull]
        numbers += [x for group in raw.param_groups for x in formulas.settings(group)]
        slots = _slots(raw)
        weighted = [loss.to(self._dtype) * own for loss, own in self._earlier]
        earlier = sum(weighted[1:], weighted[0]) if weighted else None
        others = slots, averages, context.buffers.watched(), earlier
        return self._backprop.run(self._graph, last, split, batch, numbers, *others)

    # What is compiled

    def _whole_update(
        self,
        batch: Any,
        terms: TermNames | None,
        numbers: Tensor,
        samples: Any,
        slots: list[Slot],
        averages: list[Any],
        buffers: list[tuple[Any, str]],
        earlier: Tensor | None,
    ) -> Any:
        found = self._backprop.gradient(batch, terms, numbers, samples, False)
        loss, grads, counted, names, values = found
        if loss is None:
            return None, counted, names, values
        own_numbers = numbers[2 + len(terms[0] if terms else ()) :]
        weight, unscale, largest_norm, pull, *settings = own_numbers.unbind()
        unscale = unscale * numbers[0] if isinstance(counted, str) else unscale
        with torch.no_grad(), torch.autocast(self.context.strategy.device.type, enabled=False):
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
            for count in [x for x in counted if isinstance(x, Tensor)][:1]:
                good = good & (count > 0)
            if self.context.max_norm is not None:
                unscale = unscale * clip_factor(norm, self.context.max_norm)
            for (param, index, group, state), grad in used:
                own = settings[5 * index : 5 * index + 5]
                formulas.apply(group, own, param, grad * unscale, state, good)
            for average, module, key, is_averaged, _ in averages:
                now, moves = getattr(module, key), good & (pull > 0)
                if is_averaged:
                    moved = wide(average) + pull * (wide(now) - wide(average))
                    write(average, torch.where(pull == 1, wide(now), moved), moves)
                else:
                    average.copy_(torch.where(moves, now, average))
            return torch.stack([loss, norm, *values]), counted, names, []


def _slots(optimizer: Any) -> list[Slot]:
    slots = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if param.requires_grad:
                if not (own := optimizer.state[param]):
                    formulas.start_state(group, param, own)
                slots.append((param, index, group, own))
    return slots
