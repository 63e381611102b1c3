"""Chooses a device, reads from it, and looks after its memory and torch's global switches."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from treadle.errors import ConfigError, TreadleError, suggest
from treadle.system import backends, torch_private
from treadle.system.snapshot import Snapshot

#: cuBLAS, cuDNN and cuFFT allocate for themselves, and report it with a status that ends so.
_CUDA_OUT_OF_MEMORY = "_ALLOC_FAILED"
_CUDA_FAILED = "CUDA error"
_STATM = Path("/proc/self/statm")


def _deterministic_cuda() -> Snapshot:
    """What cuDNN and cuBLAS need beyond torch's own switch. The snapshot undoes it."""
    before = Snapshot().attributes([(torch.backends.cudnn, "benchmark")])
    torch.backends.cudnn.benchmark = False
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        before.on_restore(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return before


def _set_matmul_precision(precision: str) -> Snapshot:
    """Torch has an old switch for TF32, and new ones. Once those are set, the old is unreadable."""
    switches = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    before = Snapshot().attributes(
        (switch, "fp32_precision") for switch in switches if hasattr(switch, "fp32_precision")
    )
    old = "highest"
    with contextlib.suppress(RuntimeError):
        old = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    return before.on_restore(torch.set_float32_matmul_precision, old)


def choose_device(name: str, local_rank: int | None) -> torch.device:
    backends.accelerator.cache_clear()  # A plug-in may have been imported since.
    device = _usual_device(local_rank) if name == "auto" else torch.device(name)
    if not backends.is_accelerator(device):
        return device
    count = _count(device)
    index: int | None = device.index
    if index is None and count:
        # A scheduler may show each task only its own GPU.
        alone = local_rank is None or count == 1
        index = backends.call(device, "current_device") or 0 if alone else local_rank
    if index is None or index >= count:
        rank = "" if local_rank is None else f" for local rank {local_rank}"
        raise ConfigError(
            f"device '{name}' is not available{rank}: torch {torch.__version__} sees {count} "
            f"{device.type.upper()} device(s). Use device: auto or cpu, or start no more ranks "
            "than there are devices."
        )
    backends.call(device, "set_device", index)
    return torch.device(device.type, index)


def _usual_device(local_rank: int | None) -> torch.device:
    accelerator = backends.accelerator()
    # Ranks cannot talk over MPS, so launched ones use the CPU.
    if (
        accelerator is None
        or not _count(accelerator)
        or (accelerator.type == "mps" and local_rank is not None)
    ):
        return torch.device("cpu")
    return torch.device(accelerator.type)


def _count(device: torch.device) -> int:
    if not backends.call(device, "is_available"):
        return 0
    return int(backends.call(device, "device_count") or 1)


def has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()])


def kept_modules(roots: Mapping[str, nn.Module], paths: Sequence[str]) -> set[nn.Module]:
    """The modules that `keep_on_cpu` names, and all within them."""
    if not (paths := [path for path in paths if not path.startswith("batch.")]):
        return set()
    named = {
        path: module
        for name, root in roots.items()
        for path, module in root.named_modules(prefix=name, remove_duplicate=False)
    }
    if unknown := [path for path in paths if path not in named]:
        raise ConfigError(
            f"keep_on_cpu names '{unknown[0]}', which is neither a module of the trainer nor an "
            f"entry such as 'batch.lengths'. {suggest(unknown[0], named)}"
        )
    return {inner for path in paths for inner in named[path].modules()}


def move(module: nn.Module, device: torch.device, kept: Collection[nn.Module] = ()) -> None:
    """Move a module in place.

    On some plug-ins `to` makes new parameters, which no optimiser would know.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if type(module).to is nn.Module.to and {x.device for x in tensors} == {device} and not kept:
        return
    if module in kept or (device.type != "meta" and has_meta(module)):
        return  # A meta module has no values yet, and gets its memory when it is filled.
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    with Snapshot().on_restore(torch.__future__.set_swap_module_params_on_conversion, swaps):
        if backends.is_accelerator(device) and not backends.takes_over_tensors(device):
            torch.__future__.set_swap_module_params_on_conversion(True)
        with torch_private.without_children(module, kept):
            module.to(device)


def identity(device: torch.device) -> str | None:
    """The same for two processes only if they share an accelerator. None if there is no telling."""
    uuid = getattr(backends.call(device, "get_device_properties", device), "uuid", None)
    return None if uuid is None else str(uuid)


def read(scalars: Sequence[Tensor | float]) -> list[float]:
    """Read scalars with one wait for the device. The meta device has no values, and gives zeros."""
    queued = [x for x in scalars if isinstance(x, Tensor) and not x.is_cpu]
    if len({x.dtype for x in queued}) > 1:  # Stacking would round an integer to the floats' dtype.
        queued = [x.to(backends.widest_float(x.device)) for x in queued]
    has_values = queued and not queued[0].is_meta
    fetched = iter(torch.stack(queued).tolist() if has_values else [0.0] * len(queued))
    return [next(fetched) if isinstance(x, Tensor) and not x.is_cpu else float(x) for x in scalars]


def together(scalars: list[Tensor]) -> list[Tensor]:
    """Put scalars on one device, though some come from a module that is kept on the CPU."""
    if not scalars or len({x.is_cpu for x in scalars}) == 1:
        return scalars
    device = next(x.device for x in scalars if not x.is_cpu)
    return [x.to(device) for x in scalars]


def synchronize(device: torch.device) -> None:
    is_current = backends.call(device, "current_device") in (None, device.index)
    backends.call(
        device, "synchronize", *[] if is_current else [device]
    )  # MPS's takes no argument.


class UnrecoverableMemoryError(TreadleError, torch.OutOfMemoryError):
    """Splitting has reached a batch that cannot be made smaller."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "out of memory on a batch that on_oom cannot split any further: it has one sample, or "
            "cannot be sliced. Use smaller inputs or a smaller model, precision: bf16, or "
            "strategy: fsdp."
        )


def has_failed(error: BaseException) -> bool:
    """Whether a kernel has, after which the device takes no more work."""
    return (
        isinstance(error, RuntimeError)
        and _CUDA_FAILED in str(error)
        and not is_out_of_memory(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator:", "out of memory", _CUDA_OUT_OF_MEMORY)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@functools.cache
def keep_freed_host_memory() -> None:
    """Otherwise glibc may hand a step's tensors back to the system, and fault them in again.

    It keeps twice the size of the largest block that has been freed, for blocks under 32 MiB.
    This one is never touched, so it costs no memory, and other allocators ignore it.
    """
    np.empty(31 << 20, np.uint8)


def release_memory(device: torch.device) -> None:
    """Free unused memory.

    Within an `except` block this frees little, since the traceback holds the activations.
    """
    gc.collect()
    backends.call(device, "empty_cache")


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Megabytes that this process holds, and its peak on the device."""
    metrics = {}
    if sys.platform == "linux":
        pages = int(_STATM.read_bytes().split()[1])
        metrics["memory_mb"] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    elif peak := peak_process_memory_mb():
        metrics["memory_mb"] = peak
    held = backends.call(device, "max_memory_allocated", device)
    if held := held or backends.call(device, "driver_allocated_memory"):
        metrics["device_memory_mb"] = held / 1e6
    # This includes the pool of any graphs.
    if reserved := backends.call(device, "max_memory_reserved", device):
        metrics["reserved_memory_mb"] = reserved / 1e6
    return metrics


def peak_process_memory_mb() -> float:
    if sys.platform == "win32":
        return 0.0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def switched(matmul_precision: str | None, deterministic: bool | str) -> Snapshot:
    """Set torch's global switches. Restoring the snapshot sets them back.

    With "warn", an operation that has no deterministic kernel only warns.
    """
    before = Snapshot()
    if matmul_precision is not None:
        before.on_restore(_set_matmul_precision(matmul_precision).restore)
    if deterministic:
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        set_back = functools.partial(torch.use_deterministic_algorithms, warn_only=warn_only)
        before.on_restore(set_back, torch.are_deterministic_algorithms_enabled())
        before.on_restore(_deterministic_cuda().restore)
        torch.use_deterministic_algorithms(True, warn_only=deterministic == "warn")
    return before
