"""Runs torch's own CUDA code without a GPU: its allocator, graphs, autocast and choice of kernels.

    python -m tests.null_cuda.runtime ARGUMENTS

That starts Python with runtime.cpp preloaded. It needs g++ and torch's build for CUDA 13. No kernel
runs, so a float on the device reads as 1, a boolean as true, and a large tensor as zeros. There is
no cuDNN, NCCL, Triton or second device.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


class Books:
    """The counters at the top of runtime.cpp, such as `waits`. `limit` is the device's memory."""

    def _counter(self, name):
        return ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), f"null_{name}")

    def __getattr__(self, name):
        return self._counter(name).value

    def __setattr__(self, name, value):
        self._counter(name).value = value


def prepare():
    """Switch off what this runtime lacks, and return its books."""
    import torch

    from treadle.optim import factory

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Treadle judges the fused kernels by their values, and these are a GPU's.
    factory._stepped = lambda cls, device, found_inf: 0.9 if found_inf is None else 1.0
    return Books()


def main():
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
    options = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/null_cuda.so"
        subprocess.run(["g++", *options, *headers, source, "-o", library], check=True)
        environment = os.environ | {"LD_PRELOAD": library, "TORCH_DISABLE_NATIVE_JIT": "1"}
        return subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
