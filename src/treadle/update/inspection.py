"""Refuses a step in several pieces that would not equal the step in one.

It looks at the first such step of a job, and calls nothing of the user's again.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compute import counts
from treadle.compute.counts import Term
from treadle.compute.feeder import MicroBatch, Split
from treadle.distributed.lockstep import AloneError, watching_collectives
from treadle.errors import ConfigError
from treadle.system import graphs, trees
from treadle.update.pieces import PhaseContext

#: What a term may divide by for each sample. The pieces must have one in common. None if unknown.
Ratios = set[str] | None
_A_SUM = "sum"
_SUM = 2  # Torch's code for reduction="sum".
_LINEAR = re.compile(
    "Neg|Add|Sub|Sum|View|UnsafeView|Reshape|Squeeze|Select|Where|ToCopy|Mul|Div|Mean"
)
_CURVED = re.compile("Sqrt|Rsqrt|Log(10|2|1p)?Back|Exp(m1)?Back|Pow|Div|Reciprocal")
_SPLIT = "accumulate, global_batch, micro_batch or several ranks"
_WORD = "If it is meant for each piece alone, define batch_weight to return the piece's samples."
_REFUSALS = {
    "sum": "the loss is a sum over the batch, as from reduction='sum', and not a mean. Write "
    "`return treadle.Sum(loss)`, or take the mean.",
    "count": "the loss is a mean over something other than the batch's samples, such as tokens. "
    "Write `return treadle.Mean(loss, count)`, with what it was divided by.",
    "curved": "the loss is a function of totals over the batch, as a root mean square or a Dice "
    "score is. Compute it for each sample, and then take the mean.",
    "mixed": "the loss compares the batch's samples with each other, as InfoNCE does. Use "
    "ContrastiveTrainer, which shows it all samples of a step.",
    "terms": "the loss adds terms that are means over different counts, as when only one ignores "
    'some labels. Return a dict of them, and their counts from batch_weight: `{"a": n, "b": m}`.',
}


def refusal(kind: str) -> ConfigError:
    return ConfigError(f"a step has several pieces, by {_SPLIT}, but {_REFUSALS[kind]} {_WORD}")


class Inspection:
    """Made by all ranks, before the step's first forward."""

    def __init__(self, context: PhaseContext, split: Split) -> None:
        self._context, self._world = context, context.strategy.world
        own = sum([bool(one.weight) for one in split.micro_batches])
        #: The pieces that every rank has. In a later one, a collective would wait for ever.
        self._in_step = min(self._world.gather(own))
        self._pieces = 0
        self._outputs: list[Tensor] = []
        self._faults: set[str] = set()
        #: For each piece, and each term of its loss.
        self._ratios: list[list[Ratios]] = []
        self._factors: list[tuple[float, float, float]] = []

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Surrounds the step. If it calls a collective alone, it gives no loss."""
        strategy, self._outputs = self._context.strategy, []
        self._pieces += 1
        with contextlib.ExitStack() as stack:
            if self._world.size > 1 and not (strategy.sharded or strategy.modules.synced_norms):
                stack.enter_context(contextlib.suppress(AloneError))
                is_alone = self._pieces > self._in_step
                stack.enter_context(watching_collectives(self._note_collective, is_alone))
            if not (strategy.sharded or strategy.is_compiled()):
                self._note_outputs(stack)
            yield

    def _note_collective(self) -> None:
        self._faults.add("collective")

    def _note_outputs(self, stack: contextlib.ExitStack) -> None:
        """Of the outermost calls of the model and its networks."""
        depth = 0

        def enter(*_: Any) -> None:
            nonlocal depth
            depth += 1

        def leave(module: nn.Module, inputs: Any, output: Any) -> None:
            nonlocal depth
            depth -= 1
            found = [] if depth else [x for x in trees.leaves(output) if isinstance(x, Tensor)]
            self._outputs += [x for x in found if x.grad_fn is not None and x.ndim]

        for name, module in self._context.strategy.modules.submodules.items():
            is_outer = name.split(".")[0] == "model" and name.count(".") < 2
            if is_outer and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))

    def add(self, loss: Tensor, micro_batch: MicroBatch, terms: list[Term]) -> None:
        """A loss for which the user has not said what it is over."""
        samples, outputs, self._outputs = micro_batch.samples, self._outputs, []
        if loss.is_meta or not samples:
            return
        found, ratios = counts.counts_of(terms, samples), []
        for term, count in zip(terms, found, strict=True):
            if term.count is not None and count == term.count:
                self._factors.append((float(term.factor), float(count), samples))
            ratios.append(
                None if term.count is not None else self._ratio(term, samples, len(terms))
            )
            if samples > 1 and _mixes(term.source, outputs, int(samples)):
                self._faults.add("mixed")
        self._ratios.append(ratios)

    def _ratio(self, term: Term, samples: float, terms: int) -> Ratios:
        node, name = term.source, term.source.name()
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        divisor = math.prod(map(float, term.divisors))
        if not edges or not counts.reads_data(node):
            return None
        if _CURVED.match(name) and samples > 1 and terms < samples and _has_total(node, samples):
            self._faults.add("curved")
        shape, reduction = graphs.shape(edges[0]), graphs.saved(node, "reduction")
        if name == "SumBackward0" or reduction == _SUM:
            if term.divisors:
                return {f"{divisor / samples:.5g}"}
            is_undivided = reduction == _SUM or _is_undivided(edges[0], samples)
            is_one_of_many = terms >= max(samples, 2)
            return {_A_SUM} if is_undivided and not (term.multipliers or is_one_of_many) else None
        if (name == "MeanBackward0" or reduction is not None) and shape:
            if any(map(_selects, graphs.first_nodes(edges[0][0], 6))):
                self._faults.add("count")
            # The samples may be on another axis, and rows that the step draws are none at all.
            rows = [shape[0], *[samples] * (samples in shape)]
            return {f"{divisor * n / samples:.5g}" for n in rows} | {f"{divisor:.5g} {shape[0]}"}
        return None

    def conclude(self, tally: dict[str, float]) -> None:
        """Before the update is applied. All ranks raise together."""
        own = self._faults, self._ratios, self._factors, tally
        faults, ratios, factors, tallies = zip(*self._world.gather(own), strict=True)
        found, pieces = set().union(*faults), [one for theirs in ratios for one in theirs]
        config = self._context.config
        if "collective" in found and not (config.drop_last_step and self._in_step == self._pieces):
            raise ConfigError(
                "train_step calls a collective, which hangs when a rank has fewer batches than "
                "another. Set drop_last_step: true, and give all ranks as many batches in a step."
            )
        if has_uneven_terms({key: sum(one[key] for one in tallies) for key in tally}):
            found.add("terms")
        for term in zip(*pieces, strict=True) if len(set(map(len, pieces))) == 1 else ():
            if all(ratios == {_A_SUM} for ratios in term):
                found.add("sum")
            elif None not in term and {_A_SUM} not in term and not set.intersection(*term):
                found.add("count")
        if _undoes_its_count([one for theirs in factors for one in theirs]):
            found.add("count")
        for kind in filter(found.__contains__, _REFUSALS):
            raise refusal(kind)


def has_uneven_terms(tally: dict[str, float]) -> bool:
    """Whether the ratio of the terms' counts has differed between the pieces."""
    pieces, total, squares = tally["with_terms"], tally["ratio"], tally["ratio_squared"]
    return squares * pieces - total**2 > 1e-11 * total**2


def _vary(values: tuple[float, ...]) -> bool:
    return any(not math.isclose(value, values[0], rel_tol=1e-5) for value in values)


def _undoes_its_count(found: list[tuple[float, float, float]]) -> bool:
    """Whether the factor of a cross-entropy has gone up and down with its labels."""
    counted = [(factor, count, samples) for factor, count, samples in found if count]
    factors, _, _ = zip(*counted, strict=True) if counted else ((), (), ())
    by_piece = (
        tuple(f * (s if by_samples else 1) / n for f, n, s in counted) for by_samples in (0, 1)
    )
    return (
        _vary(factors) and _vary(tuple(n for _, n, _ in counted)) and not all(map(_vary, by_piece))
    )


def _selects(node: Any) -> bool:
    """By a mask, so that what is left depends on the data."""
    indices = graphs.saved(node, "indices") if node.name() == "IndexBackward0" else None
    is_masked = any(index is not None and index.dtype == torch.bool for index in indices or ())
    return is_masked or node.name() == "MaskedSelectBackward0"


def _is_undivided(edge: graphs.Edge, samples: float) -> bool:
    """A final sum proves nothing, if what it adds up has been scaled or averaged before."""
    node, shape = edge[0], graphs.shape(edge)
    if not shape or shape[0] != samples:
        return False
    name, edges = node.name(), [one for one in node.next_functions if one[0] is not None]
    if not _LINEAR.match(name):
        return True
    if name.startswith("Mean") and 0 in (graphs.saved(node, "dim") or [0]):
        return False
    if name.startswith("Div") or (name.startswith("Mul") and len(edges) == 1 and not _masks(node)):
        return False
    return all(_is_undivided(one, samples) for one in edges)


def _masks(node: Any) -> bool:
    other = torch.as_tensor(graphs.saved(node, "other" if node.next_functions[0][0] else "self"))
    return bool(other.numel() > 1 and ((other == 0) | (other == 1)).all())


def _has_total(node: Any, samples: float) -> bool:
    """Whether a scalar comes from a reduction over all samples."""
    for edge in node.next_functions:
        if edge[0] is None:
            continue
        shape = graphs.shape(edge)
        if math.prod(shape) > 1 and shape[0] == samples and counts.reads_data(edge[0]):
            return not node.name().startswith(("Select", "Index", "Slice", "Unbind"))
        if math.prod(shape) == 1 and _has_total(edge[0], samples):
            return True
    return False


def _mixes(node: Any, outputs: list[Tensor], samples: int) -> bool:
    """Send the first row of what is reduced back to the model's outputs, and see where it goes."""
    is_reduction = node.name() == "MeanBackward0" or graphs.saved(node, "reduction") is not None
    outputs = [output for output in outputs if len(output) % samples == 0]
    if not (is_reduction and outputs and (edge := node.next_functions[0])[0]):
        return False
    shape, ends = graphs.shape(edge), {output.grad_fn for output in outputs}
    between = [one.name() for one in graphs.behind(edge[0], ends)]
    if not shape or shape[0] % samples or any(re.search("BatchNorm|Function", n) for n in between):
        return False
    probe = graphs.zeros(edge)
    probe[0] = torch.linspace(1, 2, probe[0].numel()).view_as(probe[0])
    reached = {one for one in graphs.behind(edge[0], ends) if one in ends}
    outputs = [output for output in outputs if output.grad_fn in reached]
    if not outputs or any(not ends.isdisjoint(list(graphs.behind(one))[1:]) for one in reached):
        return False  # What happens within a network, such as BatchNorm, is exempt.
    start = torch.autograd.graph.GradientEdge(*edge)
    grads = torch.autograd.grad([start], outputs, [probe], retain_graph=True, allow_unused=True)
    # A sample that is NaN has such a gradient, whatever is sent back to it.
    rows = [(grad.reshape(len(grad), -1).abs() > 0).any(1) for grad in grads if grad is not None]
    return any(int(hit.sum()) > len(hit) // samples for hit in rows)
