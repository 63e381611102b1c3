"""Choosing a device, reading from it, its memory, and torch's global switches."""

import functools
import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from treadle.errors import ConfigError, TreadleError
from treadle.system.snapshot import Snapshot


def choose_device(name: str, local_rank: int | None) -> torch.device:
    if name == "auto":
        # Ranks cannot talk over MPS, so launched ones use the CPU.
        mps = local_rank is None and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    device = torch.device(name)
    if device.type == "mps":
        if not torch.backends.mps.is_available():
            raise ConfigError("device 'mps' is not available here. Use device: auto or cpu.")
        return torch.device("mps", 0)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index: int | None = device.index
    if index is None and count:
        # A scheduler may show each task only its own GPU.
        index = torch.cuda.current_device() if local_rank is None or count == 1 else local_rank
    if index is None or index >= count:
        rank = "" if local_rank is None else f" for local rank {local_rank}"
        raise ConfigError(
            f"device '{name}' is not available{rank}: torch {torch.__version__} sees {count} CUDA "
            "device(s). Use device: auto or cpu, or start no more ranks than there are GPUs."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def read(value: Tensor | float) -> float:
    """Wait for the device and fetch a scalar. The meta device has no values, and gives zero."""
    return 0.0 if getattr(value, "is_meta", False) else float(value)


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).synchronize()


class UnrecoverableMemoryError(TreadleError, torch.OutOfMemoryError):
    """Splitting has reached a batch that cannot be made smaller."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "out of memory on a batch that on_oom cannot split any further: it has one sample, or "
            "cannot be sliced. Use smaller inputs or a smaller model, precision: bf16, or "
            "strategy: fsdp."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator:", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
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
    """Within an `except` block this frees little, as the traceback holds the activations."""
    gc.collect()
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Megabytes that this process holds, and its peak on the device."""
    metrics = {}
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        metrics["memory_mb"] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    elif peak := peak_process_memory_mb():
        metrics["memory_mb"] = peak
    if device.type == "cuda":
        metrics["device_memory_mb"] = torch.cuda.max_memory_allocated(device) / 1e6
    elif device.type == "mps":
        metrics["device_memory_mb"] = torch.mps.driver_allocated_memory() / 1e6
    return metrics


def peak_process_memory_mb() -> float:
    if sys.platform == "win32":
        return 0.0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def switched(matmul_precision: str | None, deterministic: bool) -> Snapshot:
    """Set torch's global switches. Restoring the snapshot sets them back."""
    before = Snapshot()
    if matmul_precision is not None:
        before.on_restore(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(matmul_precision)
    if deterministic:
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        set_back = functools.partial(torch.use_deterministic_algorithms, warn_only=warn_only)
        before.on_restore(set_back, torch.are_deterministic_algorithms_enabled())
        before.attributes([(torch.backends.cudnn, "benchmark")])
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            before.on_restore(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    return before
