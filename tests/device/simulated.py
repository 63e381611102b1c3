"""An accelerator named `sim`, for machines without one. It cannot be removed from a process.

Its tensors hold real values in host memory, and the CPU's kernels compute them at once. What is
simulated is everything else: an error when devices are mixed, streams, pinned memory, a generator,
autocast, and a clock on which kernels are queued and the host waits for them.
"""

import contextlib
import functools
import types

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

    def reset(self, product=0.0, update=0.0, upload=0.0):
        """The arguments are what a matrix product, a fused update and an upload each take."""
        self.product, self.update, self.upload = product, update, upload
        self.now = 0.0
        self.waits = self.uploads = self.copied_bytes = 0
        #: The most bytes in one tensor.
        self.largest = float("inf")
        for stream in self.streams:
            stream.busy_until = 0.0

    def work_on_host(self, duration):
        self.now += duration

    def queue(self, duration):
        self.current.busy_until = max(self.current.busy_until, self.now) + duration

    def wait(self):
        self.waits += 1
        self.now = max(self.now, self.current.busy_until)
        while self.late_copies:
            target, values = self.late_copies.pop(0)
            target.copy_(values)

    def finish(self):
        self.wait()
        return self.now


machine = Machine()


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
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(machine.generator.get_state())
    try:
        yield
    finally:
        machine.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _kernel(operation, *arguments, **options):
    kind = operation.overloadpacket
    if machine.bare and kind in UPDATES:
        raise NotImplementedError(f"sim has no {operation}.")
    _check_inputs(operation, tree_leaves((arguments, options)))
    given = {}

    def for_cpu(value):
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
    with _own_generator() if draws else contextlib.nullcontext():
        result = operation(*tree_map(for_cpu, arguments), **tree_map(for_cpu, options))
    return tree_map(for_sim, result)


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def _pin(tensor):
    if machine.bare:
        raise RuntimeError("sim has no pinned memory.")
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _copy(target, source, non_blocking=False):
    to, out_of = (_alias(t, CPU) if _on_sim(t) else t for t in (target, source))
    if _on_sim(target) and _on_sim(source):
        machine.copied_bytes += source.nbytes
    else:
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
    to.copy_(out_of)
    return target


def _resize(tensor, size, memory_format=None):
    fresh = _adopt(torch.empty(size, dtype=tensor.dtype))
    layout = fresh.untyped_storage(), 0, fresh.shape, fresh.stride()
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


def _module():
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=machine.generator.manual_seed,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    if not machine.bare:
        vars(module).update(
            Stream=Stream,
            stream=_on_stream,
            current_stream=lambda device=None: machine.current,
            synchronize=lambda device=None: machine.wait(),
            manual_seed=machine.generator.manual_seed,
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
    named.impl("copy_", _copy, "PrivateUse1")
    named.impl("resize_", _resize, "PrivateUse1")
    for name in VIEWS:
        view = getattr(aten, name).default
        named.impl(view, functools.partial(view.redispatch, _CPU_KEYS), "PrivateUse1")
    for operation in _functional_composites():
        named.impl(operation, functools.partial(_kernel, operation), "PrivateUse1")
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin, _is_pinned
    torch.Tensor.record_stream = lambda tensor, stream: None
