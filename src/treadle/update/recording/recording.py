"""One forward and backward as a graph: what it is given, making it, and replaying it."""

import contextlib
import dataclasses
import operator
from array import array
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor

from treadle.compute.feeder import MicroBatch, Split
from treadle.distributed.lasting import LastingGradients
from treadle.system import backends, torch_private, trees
from treadle.update.pieces import Backprop, PhaseContext, Result
from treadle.update.recording.operators import CannotRecordError, Operators, described

#: Gives what the step is to see in the place of a plain value, which has this name.
Shown = Callable[[str, Any], Any]


class Pass:
    """A micro-batch as a graph sees it: a `form`, with tensors, numbers and plain values."""

    def __init__(self, micro_batch: MicroBatch, split: Split, batch: Any, scheduled: Any) -> None:
        self.micro_batch, self.split, self.batch = micro_batch, split, batch
        self.scheduled, terms = scheduled, micro_batch.terms
        self.numbers = [micro_batch.weight, split.scale(), *dict.values(scheduled)]
        self.numbers += terms.shares.values() if terms else ()
        self.tensors, self.values = list[Tensor](), dict[str, str]()
        names = terms and (tuple(terms.shares), terms.counted, terms.even)
        own = micro_batch.samples, micro_batch.is_guess, split.is_whole, names
        self.form: Hashable = (*own, self._form(batch, "batch"))

    def _form(self, node: Any, name: str) -> Any:
        if isinstance(node, Tensor) and node.layout is torch.strided and not node.is_nested:
            if node.is_cpu:
                self.values[name] = repr(node.tolist())
            else:
                self.tensors.append(node)
            return node.shape, node.dtype, node.stride(), node.requires_grad
        if node is None or type(node) is bool:
            return node
        if _is_plain(node):
            self.values[name] = repr(node)
            return type(node)
        if (children := trees.children_of(node)) is None:
            raise CannotRecordError(f"its batch holds a {type(node).__name__}")
        return type(node), *[(k, self._form(x, f"{name}[{k!r}]")) for k, x in children.items()]


def _is_plain(node: Any) -> bool:
    """Such as a list of the samples' names."""
    is_list = type(node) in (list, tuple)
    return all(map(_is_plain, node)) if is_list else type(node) in (int, float, str, bool)


class Recording:
    """Making one runs the step's Python, and none of its kernels."""

    def __init__(
        self,
        context: PhaseContext,
        inner: Backprop,
        kept: LastingGradients,
        params: list[Tensor],
        one: Pass,
        shown: Shown,
    ) -> None:
        self._context, self._kept, strategy = context, kept, context.strategy
        self._inputs = [torch.empty_like(tensor.detach()) for tensor in one.tensors]
        self._slots = torch.zeros(len(one.numbers), dtype=torch.float64, device=strategy.device)
        self._written: list[float] = []
        with kept.receiving(params) as self._reached:
            self.graph = strategy.records.record(lambda: self._run(inner, one, shown))

    def _run(self, inner: Backprop, one: Pass, shown: Shown) -> None:
        context, inputs, terms = self._context, iter(self._inputs), one.micro_batch.terms

        def staged(node: Any, name: str) -> Any:
            if isinstance(node, Tensor) and not node.is_cpu:
                return next(inputs).detach().requires_grad_(node.requires_grad)
            if _is_plain(node) or (children := trees.children_of(node)) is None:
                return shown(name, node)
            return trees.rebuild(
                node, {k: staged(x, f"{name}[{k!r}]") for k, x in children.items()}
            )

        numbers: Any = self._slots.unbind()
        weight, scale, *rest = numbers
        if terms:
            shares = dict(zip(terms.shares, rest[len(one.scheduled) :], strict=True))
            terms = terms._replace(shares=shares, weight=weight)
        split = one.split._replace(scale=lambda: scale, tally=dict.fromkeys(one.split.tally, 0.0))
        dtype = torch.promote_types(context.optimizer.params[0].real.dtype, torch.float32)
        scheduled = {
            key: x.to(dtype, copy=True) for key, x in zip(one.scheduled, rest, strict=False)
        }
        versions, operators = [*map(torch_private.version, scheduled.values())], Operators()
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.metrics.capture())
            stack.callback(one.scheduled.update, [*dict.items(one.scheduled)])
            one.scheduled.update(scheduled)
            if (
                is_compiled := context.strategy.is_compiled()
            ) and not context.phase.double_backward:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            if backends.torch_is_at_least(2, 9) or not is_compiled:
                stack.enter_context(operators)
            micro_batch = dataclasses.replace(one.micro_batch, weight=weight, terms=terms)
            result = inner(micro_batch, split, staged(one.batch, "batch")), split.tally
        if versions != [*map(torch_private.version, scheduled.values())]:
            raise CannotRecordError("it changes a value of self.scheduled in place")

        # Each tensor in the result gives way to its place among the numbers and the outputs.
        places, outputs = {id(x): n for n, x in enumerate(numbers)}, list[Tensor]()

        def placed(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.is_cpu:
                operators.listed.append(("a result of", described(leaf)))
                return leaf
            if id(leaf) not in places:
                places[id(leaf)] = len(places)
                outputs.append(leaf.detach().to(torch.float64))
            return operator.itemgetter(places[id(leaf)])

        self._result, self.operators = trees.map_leaves(placed, result), operators.listed
        self._outputs = torch.stack(outputs) if outputs else self._slots[:0]

    def replay(self, one: Pass) -> Result:
        if one.numbers != self._written:
            host = torch.frombuffer(array("d", one.numbers), dtype=torch.float64).pin_memory()
            self._slots.copy_(host, non_blocking=True)
            self._written = one.numbers
        for target, tensor in zip(self._inputs, one.tensors, strict=True):
            target.copy_(tensor.detach())
        self._kept.prepare()
        self.graph.replay()  # It reads the generator's seed anew.
        for param, grad in self._reached:
            param.grad = grad
        values = [*one.numbers, *self._outputs.clone().unbind()]
        result, tally = trees.map_leaves(
            lambda leaf: leaf(values) if type(leaf) is operator.itemgetter else leaf, self._result
        )
        one.split.tally.update({name: one.split.tally[name] + x for name, x in tally.items()})
        return cast(Result, result)
