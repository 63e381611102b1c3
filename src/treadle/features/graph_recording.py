"""Records one forward and backward as a CUDA graph, and replays it."""

import contextlib
import dataclasses
import itertools
import operator
import sysconfig
import traceback
import warnings
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from treadle.distributed.collectives import buckets
from treadle.distributed.reducers import gather_gradients
from treadle.engine.loss import MicroBatch, Split
from treadle.engine.step import Backprop, PassResult, PhaseContext
from treadle.system import backends, devices, torch_private, trees
from treadle.system.rollback import memory_of
from treadle.system.snapshot import Snapshot
from treadle.system.trees import leaves

#: Gives what the step is to see in the place of a plain value, which has this name.
Shown = Callable[[str, Any], Any]
_PLAIN = (int, float, complex, str, torch.dtype, torch.memory_format, type(None))
_USES = (
    "getattr call bool repr hash len iter next getitem setitem contains index float round neg abs"
)
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
#: A pool is begun anew once it has so many graphs, those that are no longer used included.
_MOST_GRAPHS = 256
_OWN = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


class Memory(NamedTuple):
    """Where a tensor lies. Its address alone would not tell it from a later one."""

    #: Two of these are equal only if they were made for the same storage.
    storage: weakref.ref[Any]
    address: int
    shape: tuple[int, ...]


class Pass:
    """A micro-batch as a graph sees it: a `form`, with tensors, numbers and plain values."""

    def __init__(self, micro_batch: MicroBatch, split: Split, batch: Any, scheduled: Any) -> None:
        self.micro_batch, self.split, self.batch = micro_batch, split, batch
        self.scheduled, terms = scheduled, micro_batch.terms
        self.numbers = [micro_batch.weight, split.scale(), *dict.values(scheduled)]
        self.numbers += terms.shares.values() if terms else ()
        self.tensors, self.values = list[Tensor](), dict[str, str]()
        names = terms and (tuple(terms.shares), terms.counted, terms.even)
        facts = micro_batch.samples, micro_batch.is_guess, split.is_whole, names
        self.form: Hashable = (*facts, self._form(batch, "batch"))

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
    """Whether a node holds only plain values, as a list of the samples' names does."""
    if type(node) in (list, tuple):
        return all(map(_is_plain, node))
    return type(node) in (int, float, str, bytes, bool) or isinstance(node, PurePath)


class LastingGradients:
    """Keeps one gradient tensor for each parameter, to which all of a phase's graphs add.

    It is a parameter's `.grad` only once a pass of the update has reached it. So a parameter
    without a gradient has None, as in an eager run.
    """

    def __init__(self) -> None:
        self._flats: list[Tensor] = []
        self._kept: dict[Tensor, Tensor] = {}
        #: Each parameter's shape, dtype and strides when it was given its tensor.
        self._forms: dict[Tensor, tuple[Any, ...]] = {}

    @contextlib.contextmanager
    def receiving(self, params: list[Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Give a list that, after the block, pairs each reached parameter with its tensor."""
        reached: list[tuple[Tensor, Tensor]] = []
        with Snapshot().attributes((param, "grad") for param in params):
            for bucket in buckets([p for p in params if self._forms.get(p) != _form(p)]):
                self._flats.append(bucket[0].new_zeros(sum(param.numel() for param in bucket)))
                gather_gradients(bucket, self._flats[-1])
                # Through `.data`, each view counts its own writes.
                self._kept |= {param: cast(Tensor, param.grad).data for param in bucket}
                self._forms |= {param: _form(param) for param in bucket}
            versions = {param: torch_private.version(self._kept[param]) for param in params}
            for param in params:
                param.grad = self._kept[param]
            yield reached
        pairs = [(param, self._kept[param]) for param in params]
        reached += [(p, kept) for p, kept in pairs if torch_private.version(kept) != versions[p]]

    def memories(self) -> set[int | None]:
        return set(map(memory_of, self._flats))

    def prepare(self) -> None:
        """Have each tensor hold its parameter's gradient so far."""
        if all([param.grad is None for param in self._kept]):
            torch_private.each("zero_", self._flats)
            return
        for param, kept in self._kept.items():
            grad = param.grad
            if grad is not None and grad is not kept and _form(param) == self._forms[param]:
                param.grad = kept.copy_(grad)
        blank = [kept for param, kept in self._kept.items() if param.grad is None]
        torch_private.each("zero_", blank)

    def release(self) -> None:
        """Give each parameter a copy, for code that keeps a `.grad` and trusts the next step to
        make a new one.
        """
        for param, kept in self._kept.items():
            if param.grad is kept:
                param.grad = kept.clone()


class Recording:
    """Making one runs the step's Python, and none of its kernels."""

    def __init__(
        self,
        context: PhaseContext,
        inner: Backprop,
        kept: LastingGradients,
        params: list[Tensor],
        current: Pass,
        shown: Shown,
    ) -> None:
        self._context, self._kept, strategy = context, kept, context.strategy
        self._inputs = [torch.empty_like(tensor.detach()) for tensor in current.tensors]
        self._slots = torch.zeros(len(current.numbers), dtype=torch.float64, device=strategy.device)
        self._written: list[float] = []
        #: The tensors that the step used and did not make, by their place among all that it used.
        #: `find_outside` fills this in, and `RecordedBackprop` keeps those that no attribute holds.
        self.outside: dict[int, Memory] = {}
        with kept.receiving(params) as self._reached:
            self.graph = strategy.records.record(lambda: self._run(inner, current, shown))

    def _run(self, inner: Backprop, current: Pass, shown: Shown) -> None:
        context, inputs, terms = self._context, iter(self._inputs), current.micro_batch.terms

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
            shares = dict(zip(terms.shares, rest[len(current.scheduled) :], strict=True))
            terms = terms._replace(shares=shares, weight=weight)
        split = current.split._replace(
            scale=lambda: scale, tally=dict.fromkeys(current.split.tally, 0.0)
        )
        dtype = torch.promote_types(context.optimizer.params[0].real.dtype, torch.float32)
        scheduled = {
            key: x.to(dtype, copy=True) for key, x in zip(current.scheduled, rest, strict=False)
        }
        versions, operators = [*map(torch_private.version, scheduled.values())], Operators()
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.metrics.capture())
            stack.callback(current.scheduled.update, [*dict.items(current.scheduled)])
            current.scheduled.update(scheduled)
            if (
                is_compiled := context.strategy.is_compiled()
            ) and not context.phase.double_backward:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            if backends.torch_is_at_least(2, 9) or not is_compiled:
                stack.enter_context(operators)
            micro_batch = dataclasses.replace(current.micro_batch, weight=weight, terms=terms)
            result = inner(micro_batch, split, staged(current.batch, "batch")), split.tally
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

        self._result = trees.map_leaves(placed, result)
        self._outputs = torch.stack(outputs) if outputs else self._slots[:0]
        self._operators, self._memories = operators.listed, operators.memories

    def find_outside(self, other: "Recording") -> None:
        """Each recording makes tensors of its own, so one that both use was there before."""
        pairs = enumerate(zip(self._memories, other._memories, strict=False))
        self.outside = {n: mine for n, (mine, others) in pairs if mine.storage == others.storage}

    def difference(self, later: "Recording") -> str | None:
        """Say what a later recording of the same pass does otherwise, if anything."""
        for before, now in itertools.zip_longest(self._operators, later._operators):
            if before != now:
                return f"it had {before}, and now has {now}"
        for place, memory in self.outside.items():
            if later._memories[place : place + 1] != [memory]:
                return f"it uses another tensor of shape {memory.shape}"
        return None

    def replay(self, current: Pass) -> PassResult:
        if current.numbers != self._written:
            host = torch.frombuffer(array("d", current.numbers), dtype=torch.float64).pin_memory()
            self._slots.copy_(host, non_blocking=True)
            self._written = current.numbers
        for target, tensor in zip(self._inputs, current.tensors, strict=True):
            target.copy_(tensor.detach())
        self._kept.prepare()
        self.graph.replay()  # The graph reads the generator's seed anew.
        for param, grad in self._reached:
            param.grad = grad
        values = [*current.numbers, *self._outputs.clone().unbind()]
        result, tally = trees.map_leaves(
            lambda leaf: leaf(values) if type(leaf) is operator.itemgetter else leaf, self._result
        )
        current.split.tally.update(
            {name: current.split.tally[name] + x for name, x in tally.items()}
        )
        return cast(PassResult, result)


class CannotRecordError(Exception):
    """A pass cannot be recorded. The error's text is the cause."""


def cause_of(error: Exception) -> str:
    text = next(iter(str(error).splitlines()), "").rstrip(".")
    text = text if isinstance(error, CannotRecordError) else f'recording fails with "{text:.120}"'
    return f"{text} ({line})" if (line := users_line(error)) else text


class Withheld:
    """Takes the place of a value that a graph must not depend on. Any use of it fails."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        self._refuse = refuse


for _name in f"{_USES} eq lt le gt ge {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(Withheld, f"__{_name}__", lambda self, *_, **__: self._refuse())


class Operators(torch_private.DispatchMode):
    """Lists them with their constants, and refuses those that a replay would get wrong."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.listed: list[tuple[Any, ...]] = []
        #: Each tensor that an operator was given, in order.
        self.memories: list[Memory] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise compiled code would run uncompiled.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        given = list(leaves((arguments, options or {})))
        name, tensors = str(operator), [x for x in given if isinstance(x, Tensor)]
        if name.startswith(("c10d", "_c10d")):
            raise CannotRecordError("it talks to other ranks")
        if any(isinstance(x, torch.Generator) for x in given):
            raise CannotRecordError("it draws from a random generator of its own")
        if "_local_scalar_dense" in name and not tensors:  # A Python number that autograd kept.
            return given[0]
        if "_local_scalar_dense" in name and not tensors[0].is_cpu:
            raise CannotRecordError("it waits for a value from the device")
        if name.startswith(("aten._to_copy", "aten.copy_")):
            devices = [x.device for x in tensors] + [x for x in given if type(x) is torch.device]
            if len({device.type for device in devices}) > 1:
                raise CannotRecordError("it copies between the host and the device")
        self.listed.append((name, *map(described, given)))
        for tensor in tensors:
            if not tensor.is_cpu and (address := memory_of(tensor)):
                storage = weakref.ref(tensor.untyped_storage())
                self.memories.append(Memory(storage, address, tuple(tensor.shape)))
        return operator(*arguments, **options or {})


def described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, _PLAIN) else None
    is_constant = value.is_cpu and not value.ndim and not value.requires_grad
    return repr(value.item()) if is_constant else tuple(value.shape)


class Recorder:
    """No graph is ever freed alone: torch would drop the cuBLAS workspace that the others use."""

    def __init__(self, device: torch.device) -> None:
        self._cuda, self._device = getattr(torch, device.type), device
        self._stream = self._cuda.Stream()
        self._pool_bytes, self.is_recording = 0, False
        #: The graphs share their memory, so each replay overwrites the others' results.
        self.graphs: list[Any] = []

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Run an eager pass on the graphs' stream.

        Autograd remembers a pass's stream, and may not use the default one.
        """
        usual = self._cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with self._cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def free(self) -> None:
        if self.graphs:
            devices.synchronize(self._device)
            while self.graphs:
                self.graphs.pop().reset()
            self._cuda.empty_cache()  # Nothing else could use the pool's memory.

    def make_room(self) -> None:
        """Eager work cannot use the pool, so free the graphs unless as much again is left."""
        if self.graphs:
            cached = self._cuda.memory_reserved() - self._cuda.memory_allocated() - self._pool_bytes
            if self._cuda.mem_get_info()[0] + cached < self._pool_bytes:
                self.free()

    def record(self, function: Callable[[], None]) -> Any:
        """Runs its Python and none of its kernels, and returns the graph."""
        if not 0 < len(self.graphs) < _MOST_GRAPHS:  # A pool ends with its last graph.
            self.free()
            self._pool, self._pool_bytes = self._cuda.graph_pool_handle(), 0
        cuda, usual = self._cuda, self._cuda.current_stream()
        generator = cuda.default_generators[self._device.index]
        untouched, graph = generator.clone_state(), cuda.CUDAGraph()
        self.graphs.append(graph)
        # thread_local lets the loader's pinning thread go on allocating meanwhile.
        capture = cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with warnings.catch_warnings(), capture, self._recording():
                function()
        except BaseException as error:
            if cuda.current_stream() == usual:
                raise
            # The capture did not end, so torch has left its stream current and its generator
            # recording. The other graphs would go on reading the generator's old state.
            cuda.set_stream(usual)
            generator.graphsafe_set_state(untouched)
            self.free()
            raise error.__context__ or error from None
        return graph

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        cuda, self.is_recording = self._cuda, True
        reserved, mode = cuda.memory_reserved(), cuda.get_sync_debug_mode()
        warnings.simplefilter("ignore")  # The eager pass has given the step's own.
        if not backends.torch_is_at_least(2, 14):  # There a wait would lose the pool for good.
            cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            cuda.set_sync_debug_mode(mode)
            self._pool_bytes += cuda.memory_reserved() - reserved
            self.is_recording = False


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()


def _is_users(file: str) -> bool:
    """A library's model counts, since it is where the user has to look."""
    is_python = file.startswith(sysconfig.get_path("stdlib")) and not file.startswith(_INSTALLED)
    return not (is_python or file.startswith(_OWN))


def users_line(error: BaseException) -> str | None:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(x.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else None
