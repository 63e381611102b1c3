"""What is particular to CUDA. Everything else goes through `backends`."""

import contextlib
import os

import torch

from treadle.system.snapshot import Snapshot

#: cuBLAS, cuDNN and cuFFT allocate for themselves, and report it with a status that ends so.
OUT_OF_MEMORY = "_ALLOC_FAILED"
FAILED = "CUDA error"


def deterministic() -> Snapshot:
    """What cuDNN and cuBLAS need beyond torch's own switch. The snapshot undoes it."""
    before = Snapshot().attributes([(torch.backends.cudnn, "benchmark")])
    torch.backends.cudnn.benchmark = False
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        before.on_restore(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return before


def matmul_precision(precision: str) -> Snapshot:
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
