"""An accelerator named `sim`, for machines without one. It cannot be removed from a process.

Its tensors hold real values in host memory, and the CPU's kernels compute them at once. What is
simulated is everything else: an error when devices are mixed, streams, pinned memory, a generator,
autocast, graphs, and a clock on which kernels are queued and the host waits for them.
"""

import contextlib
import functools
import types
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward)
UPDATES = (aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_)
# These tell the host something that only the device knows.
READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)
VIEWS = ["as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex", "unfold"]
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Stream:
    """`busy_until` is the virtual time at which its queue will be empty."""

    def __init__(self, device=None):
        self.busy_until = 0.0
        #: The addresses that were written here, and that the default stream has not waited for.
        self.unannounced = set()
        machine.streams.append(self)

    def wait_stream(self, other):
        self.busy_until = max(self.busy_until, other.busy_until)
        other.unannounced.clear()


class Machine:
    """The clock, and counts of what has happened."""

    def __init__(self):
        self.streams, self.late_copies, self.libraries = [], [], []
        self.generator = torch.Generator().manual_seed(0)
        self.bare = False
        #: The graph that is being recorded, and each pinned storage that is alive.
        self.recording, self.pinned = None, weakref.WeakSet()

    def reset(self, product=0.0, update=0.0, upload=0.0):
        """The arguments are what a matrix product, a fused update and an upload each take."""
        self.product, self.update, self.upload = product, update, upload
        self.now = 0.0
        self.waits = self.uploads = self.copied_bytes = self.recordings = self.replays = 0
        #: The most bytes in one tensor.
        self.largest = float("inf")
        for stream in self.streams:
            stream.busy_until = 0.0

    def work_on_host(self, duration):
        self.now += duration

    def queue(self, duration):
        self.current.busy_until = max(self.current.busy_until, self.now) + duration

    def wait(self):
        _refuse_while_recording()
        self.waits += 1
        self.now = max(self.now, self.current.busy_until)
        while self.late_copies:
            target, values = self.late_copies.pop(0)
            target.copy_(values)

    def finish(self):
        self.wait()
        return self.now


machine = Machine()


def _refuse_while_recording():
    if machine.recording:
        machine.recording.is_spoilt = True
        raise RuntimeError("operation not permitted when stream is capturing")


class Generator:
    """As CUDA's, it has a state object, to which a graph is bound when it is recorded."""

    def clone_state(self):
        clone = torch.Generator()
        clone.set_state(machine.generator.get_state())
        return clone

    def graphsafe_set_state(self, state):
        machine.generator = state


class Graph:
    """The same operators on the same memory, with every constant as it was.

    Recording runs the kernels, for their results' shapes, and then takes their writes back.
    """

    def __init__(self):
        self.tape, self.made, self.before, self.is_spoilt = [], {}, {}, False

    def before_kernel(self, inputs):
        for storage in (x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor)):
            if storage.data_ptr() not in self.made and storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()

    def after_kernel(self, kernel, results):
        for storage in (x.untyped_storage() for x in results):
            if storage.data_ptr() not in self.before:
                self.made[storage.data_ptr()] = storage
        self.tape.append((kernel, [x.detach() for x in results]))

    def spoil_results(self):
        for storage in self.made.values():
            storage.fill_(255)

    def reset(self):
        self.tape = None
        self.pool.graphs.discard(self)

    def replay(self):
        _refuse_while_recording()
        machine.replays += 1
        for other in self.pool.graphs:
            other.spoil_results()
        with torch.no_grad(), _own_generator(self.generator):
            for kernel, results in self.tape:
                for target, value in zip(results, _tensors(kernel()), strict=True):
                    if target.untyped_storage().data_ptr() != value.untyped_storage().data_ptr():
                        target.untyped_storage().copy_(value.untyped_storage())


class Pool:
    def __init__(self):
        self.graphs, self.is_used, self.is_recording = weakref.WeakSet(), False, False


@contextlib.contextmanager
def _record(graph, pool, stream, capture_error_mode):
    """A spoilt recording leaves its stream, its pool and the generator in disorder, as torch's."""
    if pool.is_recording or (pool.is_used and not pool.graphs) or machine.generator is None:
        raise AssertionError("the pool or the generator cannot be used any more")
    machine.wait()
    machine.recordings += 1
    graph.pool, graph.generator, usual = pool, machine.generator, machine.current
    pool.is_used = pool.is_recording = True
    machine.recording, machine.current, drawn = graph, stream, machine.generator.get_state()
    try:
        yield
    finally:
        machine.recording = None
        machine.generator.set_state(drawn)
        for storage, values in graph.before.values():
            storage.copy_(values)
        graph.spoil_results()
        if graph.is_spoilt:
            machine.generator = None
            raise RuntimeError("operation failed due to a previous error during capture")
        machine.current, pool.is_recording = usual, False
        pool.graphs.add(graph)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run(operation, arguments, options):
    """On tensors that the CPU's kernels take."""
    graph = machine.recording
    if graph is None:
        return operation(*arguments, **options)
    graph.before_kernel(tree_leaves((arguments, options)))
    result = operation(*arguments, **options)
    graph.after_kernel(functools.partial(operation, *arguments, **options), _tensors(result))
    return result


def _alias(tensor, device):
    """A tensor on `device` that shares this one's memory, and keeps it alive."""
    owner = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    memory.owner = owner
    if device == CPU:
        alias = torch.empty(0, dtype=tensor.dtype)
    else:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, alias, memory, *layout)
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _on_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _check_inputs(operation, inputs):
    takes_host_indices = "index" in str(operation)
    for value in inputs:
        if _on_sim(value):
            address = value.untyped_storage().data_ptr()
            if any(address in s.unannounced for s in machine.streams if s is not machine.current):
                raise RuntimeError(f"{operation} reads what another stream may still be writing.")
        elif isinstance(value, torch.Tensor) and value.ndim and not takes_host_indices:
            raise RuntimeError(f"{operation} expected all tensors on sim, but one is on the CPU.")


def _adopt(result):
    if machine.bare and result.dtype in (torch.float64, torch.complex128):
        raise TypeError("sim has no float64.")
    if result.nbytes > machine.largest:
        raise torch.OutOfMemoryError(f"sim is out of memory for {result.nbytes} bytes.")
    return _alias(result, torch.device("sim", 0))


@contextlib.contextmanager
def _own_generator(generator):
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _kernel(operation, *arguments, **options):
    kind = operation.overloadpacket
    if machine.bare and kind in UPDATES:
        raise NotImplementedError(f"sim has no {operation}.")
    if "_foreach_" in str(kind) and not all(map(_on_sim, arguments[0])):  # Torch goes one by one.
        rows = [
            [x[n : n + 1] if type(x) is list else x for x in arguments]
            for n in range(len(arguments[0]))
        ]
        found = [operation(*row, **options) for row in rows]
        return None if found[0] is None else [one for (one,) in found]
    _check_inputs(operation, tree_leaves((arguments, options)))
    given = {}

    def for_cpu(value):
        if machine.recording and isinstance(value, torch.Tensor) and not _on_sim(value):
            return value.clone()  # A constant, from now on.
        if not _on_sim(value):
            return CPU if isinstance(value, torch.device) else value
        alias = _alias(value, CPU)
        given[id(alias)] = alias, value
        return alias

    def for_sim(value):
        if id(value) not in given:
            return _adopt(value) if isinstance(value, torch.Tensor) else value
        return given[id(value)][1]

    machine.queue(machine.product * (kind in PRODUCTS) + machine.update * (kind in UPDATES))
    if kind in READS:
        machine.wait()
    draws = torch.Tag.nondeterministic_seeded in operation.tags and not machine.bare
    with _own_generator(machine.generator) if draws else contextlib.nullcontext():
        result = _run(operation, tree_map(for_cpu, arguments), tree_map(for_cpu, options))
    return tree_map(for_sim, result)


def _is_pinned(tensor):
    address = tensor.untyped_storage().data_ptr()
    return any(0 <= address - one.data_ptr() <= max(one.nbytes() - 1, 0) for one in machine.pinned)


def _pin(tensor):
    if machine.bare:
        raise RuntimeError("sim has no pinned memory.")
    pinned = tensor.clone()
    machine.pinned.add(pinned.untyped_storage())
    return pinned


def _copy(target, source, non_blocking=False):
    to, out_of = (_alias(t, CPU) if _on_sim(t) else t for t in (target, source))
    if _on_sim(target) and _on_sim(source):
        machine.copied_bytes += source.nbytes
    else:
        _refuse_while_recording()
        machine.queue(machine.upload * _on_sim(target))
        machine.uploads += _on_sim(target)
        on_host = source if _on_sim(target) else target
        if not (non_blocking and (machine.bare or _is_pinned(on_host))):
            machine.wait()
        elif on_host is target:  # The values arrive only with the next wait.
            machine.late_copies.append((to, out_of.clone()))
            return target
        elif machine.current is not machine.streams[0]:
            machine.current.unannounced.add(target.untyped_storage().data_ptr())
    _run(torch.Tensor.copy_, (to, out_of), {})
    return target


def _resize(tensor, size, memory_format=None):
    fresh = _adopt(torch.empty(size, dtype=tensor.dtype))
    layout = fresh.untyped_storage(), 0, fresh.shape, fresh.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, *layout)


def _set_storage(tensor, storage):
    layout = storage, 0, [storage.nbytes() // tensor.element_size()], [1]
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, *layout)


@contextlib.contextmanager
def _on_stream(stream):
    before, machine.current = machine.current, stream
    try:
        yield
    finally:
        machine.current = before


def _linear_in_16_bits(*arguments):
    dtype = torch.get_autocast_dtype("sim")
    narrow = [x.to(dtype) if x is not None and x.dtype == torch.float32 else x for x in arguments]
    with torch.autocast("sim", dtype, enabled=False):
        return aten.linear.default(*narrow)


def _loss_in_32_bits(operation, *arguments):
    wide = [x.float() if isinstance(x, torch.Tensor) and x.itemsize < 4 else x for x in arguments]
    with torch.autocast("sim", torch.get_autocast_dtype("sim"), enabled=False):
        return operation(*wide)


def _module():
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: machine.generator.manual_seed(seed),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    if not machine.bare:
        vars(module).update(
            Stream=Stream,
            stream=_on_stream,
            current_stream=lambda device=None: machine.current,
            synchronize=lambda device=None: machine.wait(),
            set_stream=functools.partial(setattr, machine, "current"),
            CUDAGraph=Graph,
            graph=_record,
            graph_pool_handle=Pool,
            empty_cache=lambda: None,
            memory_reserved=lambda: 0,
            memory_allocated=lambda: 0,
            mem_get_info=lambda: (2**40, 2**40),
            get_sync_debug_mode=lambda: 0,
            set_sync_debug_mode=lambda mode: None,
            default_generators=[Generator()],
            manual_seed=lambda seed: machine.generator.manual_seed(seed),
            get_rng_state=lambda device=None: machine.generator.get_state(),
            set_rng_state=lambda state, device=None: machine.generator.set_state(state),
        )
    return module


def _functional_composites():
    """Torch would compute these through their `out=` forms, one small piece after another."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in {name for key in keys for name in names(key) if name.startswith("aten::")}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        results = operation._schema.returns
        if results and not any(result.alias_info for result in results) and packet != "_to_copy":
            yield operation


def install(bare=False):
    """A `bare` device has no streams, pinning, float64, fused kernels or generator of its own."""
    machine.bare = bare
    machine.current = Stream()
    machine.reset()
    backend_registration._setup_privateuseone_for_python_backend("sim", _module())
    anything, named = machine.libraries = [torch.library.Library(n, "IMPL") for n in ("_", "aten")]
    anything.fallback(_kernel, "PrivateUse1")
    anything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    named.impl("linear", _linear_in_16_bits, "AutocastPrivateUse1")
    for loss in (aten.mse_loss.default, aten.huber_loss.default):
        named.impl(loss, functools.partial(_loss_in_32_bits, loss), "AutocastPrivateUse1")
    named.impl("copy_", _copy, "PrivateUse1")
    named.impl("resize_", _resize, "PrivateUse1")
    named.impl("set_.source_Storage", _set_storage, "PrivateUse1")
    for name in VIEWS:
        view = getattr(aten, name).default
        named.impl(view, functools.partial(view.redispatch, _CPU_KEYS), "PrivateUse1")
    for operation in _functional_composites():
        named.impl(operation, functools.partial(_kernel, operation), "PrivateUse1")
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin, _is_pinned


def share_with_gloo():
    def on_host(function, *arguments, **options):
        _refuse_while_recording()
        aliases = tree_map(lambda x: _alias(x, CPU) if _on_sim(x) else x, arguments)
        return function(*aliases, **options)

    for name in ("all_reduce", "all_gather", "all_to_all_single", "broadcast"):
        setattr(
            torch.distributed, name, functools.partial(on_host, getattr(torch.distributed, name))
        )
