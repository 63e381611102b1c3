"""`compile: step`: the user's step and its backward as one compiled graph."""

import contextlib
import logging
import random
import re
import weakref
from array import array
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from treadle.engine.cross_entropy import CrossEntropyWatch
from treadle.engine.loss import MicroBatch, Split, TermShares, read_output
from treadle.engine.step import EagerBackprop, PassResult
from treadle.system import backends, torch_private, trees
from treadle.values import LikeLoss, Mean, Sum

log = logging.getLogger(__name__)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Mean, Sum, LikeLoss)}
#: What a graph must know of a `TermShares`: the terms, those that count, and whether evenly.
TermNames = tuple[tuple[str, ...], tuple[str, ...], bool]
#: Enough for a short batch, and for a hook that freezes or thaws some layers. Only their number
#: counts, and not their order, so a resume falls back only where the unbroken run does.
MOST_GRAPHS = 6


class CompiledBackprop:
    """A `Backprop` that runs the user's step and backward as one graph, or else `eager`.

    Whatever changes from step to step enters as a tensor, and torch's guards see to it that a
    graph is used only while its Python would do the same.
    """

    def __init__(self, eager: EagerBackprop, scheduled: dict[str, Any]) -> None:
        self._context, self._eager, self._scheduled = eager.context, eager, scheduled
        self._graph = Graph(self._forward_and_backward)
        self._is_eager = False
        self._params: list[Tensor] = []
        if cause := self._obstacle():
            self._fall_back(cause)

    def _obstacle(self) -> str | None:
        context = self._context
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

    def _fall_back(self, cause: str) -> None:
        if self._context.strategy.world.is_main and not self._is_eager:
            name = self._context.phase.name
            log.warning("compile: step: phase '%s' runs eagerly, because %s.", name, cause)
        self._is_eager = True

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> PassResult:
        self._params = [param for param in self._context.optimizer.params if param.requires_grad]
        if torch_private.has_gradient_hooks(self._params):
            self._fall_back("a parameter has a gradient hook")
        is_eager = self._is_eager or self._eager.weigher.observe or micro_batch.is_idle
        if is_eager or (outputs := self._run_graph(micro_batch, split, batch)) is None:
            return self._eager(micro_batch, split, batch)
        loss, grads, kind, count, names, values = outputs
        self._accumulate(grads)
        weight = micro_batch.weight
        if kind == "Sum":
            split.tally["is_sum"], loss = 1.0, loss / weight
        elif loss is not None:
            weight = self._eager.weigher.choose_weight(micro_batch, split, count, kind == "Mean")
        parts = iter(values)
        logged = [
            (name, _KINDS[kind](*islice(parts, len(_KINDS[kind]._fields))) if kind else next(parts))
            for name, kind in names
        ]
        return loss, weight, self._context.weighted(logged, micro_batch, weight)

    def _accumulate(self, grads: list[Tensor | None]) -> None:
        """Add the graph's gradients to `.grad`. Two of them may share memory, as for `a + b`."""
        taken = set()
        for param, grad in zip(self._params, grads, strict=False):
            if grad is not None and param.grad is not None:
                param.grad += grad
            elif grad is not None:
                memory = grad.untyped_storage().data_ptr()
                fits = memory not in taken and grad.stride() == param.stride()
                param.grad = grad if fits else torch.empty_like(param).copy_(grad)
                taken.add(memory)

    def _run_graph(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Any:
        """The graph's outputs. None if it cannot be compiled, and then nothing has run."""
        terms, generator = micro_batch.terms, random.getstate()
        scheduled = dict(dict.items(self._scheduled))  # This does not count as reading them.
        names = terms and (tuple(terms.shares), terms.counted, terms.even)
        numbers = [micro_batch.weight, split.scale(), *(terms.shares.values() if terms else ())]
        weigher = self._eager.weigher
        # Alone in its step, a loss needs no count to give the right gradient.
        basis = None if split.is_whole else weigher.basis if micro_batch.is_guess else "samples"
        finds_labels = micro_batch.is_guess and weigher.basis != "samples"
        try:
            if scheduled:
                values = self._tensor([*scheduled.values()])
                self._scheduled.update(zip(scheduled, values, strict=True))
            with self._context.strategy.autocast():
                return self._graph(batch, names, self._tensor(numbers), finds_labels, basis)
        except CannotCompileError as error:
            self._fall_back(str(error))
            return None
        finally:
            self._scheduled.update(scheduled)
            if random.getstate() != generator:
                self._fall_back("it draws from Python's random, and a graph may repeat that draw")

    def _tensor(self, numbers: list[Any]) -> Any:
        strategy = self._context.strategy
        if isinstance(numbers[0], Tensor):  # The step is being recorded.
            return torch.stack(numbers).double()
        tensor = torch.frombuffer(array("d", numbers), dtype=torch.float64)  # The quickest way.
        return strategy.place(tensor) if strategy.queues else tensor

    # What is compiled

    def _forward_and_backward(
        self, batch: Any, terms: TermNames | None, numbers: Tensor, finds_labels: bool, basis: Any
    ) -> Any:
        """The loss, the gradients, the loss's kind and count, and the logged names and values."""
        weight, scale, *shares = numbers.unbind()
        term_shares = terms and TermShares(
            dict(zip(terms[0], shares, strict=True)), weight, *terms[1:]
        )
        watch = CrossEntropyWatch()
        with (
            self._context.metrics.capture() as logged,
            watch if finds_labels else contextlib.nullcontext(),
        ):
            # Only a tensor that is made within the graph can be set to require a gradient.
            output = self._eager.train_step(trees.map_tensors(torch.clone, batch))
            loss = read_output(output, self._context.metrics.log, term_shares)
        names = [(name, type(x).__name__ if isinstance(x, tuple) else None) for name, x in logged]
        parts = [part for _, x in logged for part in (x if isinstance(x, tuple) else [x])]
        values = [numbers.new_zeros(()) + part for part in parts]
        kind, count = type(loss).__name__, None
        if loss is None:
            return None, [], kind, count, names, values
        if type(loss) is Sum:
            return *self._differentiate(loss.value, scale), kind, count, names, values
        if type(loss) is Mean:
            loss, count = loss.value, numbers.new_zeros(()) + loss.count
        elif finds_labels:
            count = watch.first_count(loss)
        if count is not None:
            loss, weight = torch.where(count > 0, loss, 0), count if basis else weight
        if basis == "alike" and kind != "Mean":
            weight = torch.ones_like(scale)
        return *self._differentiate(loss, weight * scale), kind, count, names, values

    def _differentiate(self, loss: Tensor, factor: Tensor) -> tuple[Tensor, Any]:
        with torch.autocast(self._context.strategy.device.type, enabled=False):
            scaled = loss * factor.to(loss.dtype)
            return loss.detach(), torch.autograd.grad(scaled, self._params, allow_unused=True)


class CannotCompileError(Exception):
    """A function cannot be compiled, and has not run. The error's text is the cause."""


class Graph:
    """A function that is compiled as one graph.

    Each shape has its own graph, so which one runs does not depend on what ran before.
    """

    def __init__(self, method: Any) -> None:
        self._method = method
        self._compiled: Any = None
        self._calls = 0
        #: The calls that have needed a new graph.
        self._compiled_at: set[int] = set()

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._function = torch_private.with_own_code(self._method.__func__)
            compile_weakly = weakref.WeakMethod(self._compile)  # Torch keeps a backend for good.

            def backend(graph: Any, inputs: list[Any]) -> Any:
                return compile_weakly()(graph, inputs)  # type: ignore[misc]

            options: Any = {"fullgraph": True, "dynamic": False, "backend": backend}
            self._compiled = torch.compile(self._function, **options)
        self._calls += 1
        try:
            return self._compiled(self._method.__self__, *arguments)
        except Exception as error:
            if not torch_private.is_compiler_error(error):
                raise
            raise CannotCompileError(_cause(error)) from None

    def _compile(self, graph: Any, inputs: list[Any]) -> Any:
        self._compiled_at.add(self._calls)
        if len(self._compiled_at) > MOST_GRAPHS:
            change = torch_private.why_recompiled(self._function) or "something that it reads"
            raise CannotCompileError(f"it keeps recompiling, for a change in {change}")
        # Torch's own random operations draw what an eager step would.
        options = {"fallback_random": True, "triton.cudagraphs": False}
        return torch_private.inductor(graph, inputs, options)


def _cause(error: Any) -> str:
    """The first line of torch's long account, with the line of code that it blames."""
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, CannotCompileError):
        return str(inner)
    summary = next(iter(str(inner).strip().splitlines()), type(inner).__name__).rstrip(".")
    places = re.findall(r'File "(.*?)", line (\d+), in (\w+)\n\s*(.*)', str(error))
    in_library = r"[/\\](torch|python3[.\d]*(?![.\d]|.site-packages))[/\\]"
    users_places = [place for place in places if not re.search(in_library, place[0])]
    where = " (in {2}, line {1}: {3})".format(*users_places[-1]) if users_places else ""
    return f"torch cannot compile it: {summary[:300]}{where}"
