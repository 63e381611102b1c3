"""One forward and backward as a graph: making it, and replaying it."""

import contextlib
import itertools
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.compute.feeder import MicroBatch, Split
from treadle.system import backends, places, torch_private, trees
from treadle.system.snapshot import Snapshot
from treadle.update.pieces import Backprop, Owner, PhaseContext
from treadle.update.recording import gradients, live, scene
from treadle.update.recording.operators import CannotRecordError, Operators
from treadle.update.recording.surroundings import Surroundings


class Pass:
    """A micro-batch as a graph sees it: a `form` that it is made for, tensors, and live values."""

    def __init__(self, micro_batch: MicroBatch, split: Split, batch: Any, owner: Owner):
        self.micro_batch, self.split, self.batch = micro_batch, split, batch
        self.tensors: list[Tensor] = []
        self.values = scene.counters(owner)
        self._first_own, terms = len(self.values), micro_batch.terms
        self.values += [
            micro_batch.weight,
            split.scale(),
            *(terms.shares.values() if terms else ()),
        ]
        names = terms and (tuple(terms.shares), terms.counted, terms.even)
        own = micro_batch.samples, micro_batch.is_guess, split.is_whole, names
        self.form: Hashable = (*own, self._form(batch))

    def _form(self, node: Any) -> Any:
        if isinstance(node, Tensor) and node.layout == torch.strided and not node.is_nested:
            if node.is_cpu:
                return node.shape, node.dtype, tuple(node.flatten().tolist())
            self.tensors.append(node)
            return node.shape, node.dtype, node.stride(), node.requires_grad
        if type(node) in (int, float, str):
            self.values.append(node)
            return type(node)
        if node is None or type(node) is bool:
            return node
        if (children := trees.children_of(node)) is None:
            raise CannotRecordError(f"its batch holds a {type(node).__name__}")
        return type(node), *[(key, self._form(child)) for key, child in children.items()]

    def new_inputs(self) -> list[Tensor]:
        return [torch.empty_like(tensor.detach()) for tensor in self.tensors]

    def staged(self, inputs: list[Tensor], trace: live.Trace) -> tuple[MicroBatch, Split, Any]:
        """As the step gets it while it is recorded."""
        tensors, numbers, terms = (
            iter(inputs),
            itertools.count(self._first_own),
            self.micro_batch.terms,
        )

        def number(name: str) -> Any:
            return trace.input(next(numbers), name)

        def stand_in(node: Any) -> Any:
            if isinstance(node, Tensor) and not node.is_cpu:
                return next(tensors).detach().requires_grad_(node.requires_grad)
            if type(node) in (int, float, str):
                return number("a value in the batch")
            if (children := trees.children_of(node)) is None:
                return node
            return trees.rebuild(node, {key: stand_in(child) for key, child in children.items()})

        weight, scale = number("batch_weight"), number("the step's weight")
        if terms:
            shares = {name: number("batch_weight") for name in terms.shares}
            terms = terms._replace(shares=shares, weight=weight)
        split = self.split._replace(scale=lambda: scale, tally=dict.fromkeys(self.split.tally, 0.0))
        return self.micro_batch._replace(weight=weight, terms=terms), split, stand_in(self.batch)


@dataclass(eq=False)
class Recording:
    """It holds while its trace's assumptions do, and while what it has `read` is unchanged."""

    step: int
    trace: live.Trace
    read: Surroundings
    inputs: list[Tensor]
    slots: Tensor
    #: The cause and the user's line, if the step cannot be recorded on these assumptions.
    failed: tuple[str, str | None] | None = None
    graph: Any = None
    operators: list[tuple[Any, ...]] = field(default_factory=list)
    #: The parameters that it gives a gradient, each with that gradient's memory.
    reached: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    #: The `Backprop`'s result, and its tensors as one, which each replay fills.
    result: Any = None
    outputs: Tensor | None = None
    tally: dict[str, float] = field(default_factory=dict)
    _written: list[float] | None = None

    def replay(self, one: Pass) -> Any:
        numbers = [formula(one.values) for formula in self.trace.formulas]
        if numbers != self._written and numbers:
            host = torch.frombuffer(array("d", numbers), dtype=torch.float64).pin_memory()
            self.slots[: len(numbers)].copy_(host, non_blocking=True)
            self._written = numbers
        with torch.no_grad():
            for target, tensor in zip(self.inputs, one.tensors, strict=True):
                target.copy_(tensor)
            gradients.attach(self.reached)
        self.graph.replay()  # It reads the generator's seed anew.
        outputs = iter(() if self.outputs is None else self.outputs.clone().unbind())

        def filled(leaf: Any) -> Any:
            return next(outputs) if leaf is Tensor else live.formula_of(leaf)(one.values)

        one.split.tally.update(self.tally)
        return trees.map_leaves(filled, self.result)

    def difference(self, new: "Recording") -> str | None:
        if new.failed:
            return new.failed[0]
        for before, now in itertools.zip_longest(self.operators, new.operators):
            if before != now:
                return f"it had {before}, and now has {now}"
        return None


class Stage:
    """Makes a phase's recordings."""

    def __init__(
        self,
        context: PhaseContext,
        inner: Backprop,
        owner: Owner,
        memory: gradients.Gradients,
    ) -> None:
        self._context, self._inner, self._owner = context, inner, owner
        self._recorder, self._memory = context.strategy.records, memory

    def record(self, one: Pass, inputs: list[Tensor]) -> Recording:
        """It leaves no trace, whether it succeeds or not."""
        context, strategy = self._context, self._context.strategy
        seen = scene.Scene(self._owner, strategy.modules.submodules)
        slots = torch.zeros(live.MOST_SLOTS, dtype=torch.float64, device=strategy.device)
        trace = live.Trace(one.values, slots)
        made = Recording(self._owner.state.step, trace, seen.read, inputs, slots)
        params = context.optimizer.trainable()
        pairs = list(zip(params, self._memory.of(params), strict=True))
        versions = [torch_private.version(kept) for _, kept in pairs]
        with Snapshot().attributes((param, "grad") for param in context.optimizer.params):
            for param, kept in pairs:
                param.grad = kept
            try:
                with scene.make_live(self._owner, trace), context.metrics.capture():
                    made.graph, _ = self._recorder.record(lambda: self._pass(made, one, seen))
                if written := seen.written():
                    raise CannotRecordError(f"it changes {written[2]}")
            except Exception as error:  # If it is the user's own, the eager pass raises it again.
                seen.take_back()
                made.graph, made.failed = None, _cause(error)
        now = [torch_private.version(kept) for _, kept in pairs]
        made.reached = [pair for pair, a, b in zip(pairs, versions, now, strict=True) if a != b]
        return made

    def _pass(self, made: Recording, one: Pass, seen: scene.Scene) -> None:
        context, strategy = self._context, self._context.strategy
        micro_batch, split, batch = one.staged(made.inputs, made.trace)
        operators, tensors, is_compiled = Operators(), [], strategy.is_compiled()
        can_list = backends.torch_is_at_least(2, 9) or not is_compiled
        may_compile = is_compiled and not context.phase.double_backward
        stance: Any = torch.compiler.set_stance
        with (
            stance("fail_on_recompile") if may_compile else contextlib.nullcontext(),
            operators if can_list else contextlib.nullcontext(),
            seen.watching(True, context.config.compile == "step"),
        ):
            result = self._inner(micro_batch, split, batch)

        def kept(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.is_cpu:
                operators.listed += [] if type(leaf) is live.Live else [("a result of", repr(leaf))]
                return leaf
            tensors.append(leaf.detach().to(torch.float64))
            return Tensor

        made.result = trees.map_leaves(kept, result, lambda node: type(node) is live.Live)
        made.outputs = torch.stack(tensors) if tensors else None
        made.operators, made.tally = operators.listed, {k: x for k, x in split.tally.items() if x}


def _cause(error: BaseException) -> tuple[str, str | None]:
    while error.__context__ and not places.of_error(error):  # Ending the capture fails too.
        error = error.__context__
    text = next(iter(str(error).splitlines()), "").rstrip(".")
    is_own = isinstance(error, CannotRecordError)
    return text if is_own else f'recording it fails with "{text:.120}"', places.of_error(error)
