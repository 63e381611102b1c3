"""The device that this folder's tests run on, which TREADLE_TEST_DEVICE names.

`sim` and `bare` are the simulated accelerator, with and without its optional features.
"""

import os

import pytest
import torch

from tests import support
from tests.device import simulated

NAME = os.environ["TREADLE_TEST_DEVICE"]
if NAME in ("sim", "bare"):
    simulated.install(bare=NAME == "bare")
DEVICE = "sim" if NAME == "bare" else NAME
DTYPE = torch.float32 if NAME in ("bare", "mps") else torch.float64
#: Between the device and the CPU.
TOLERANCE = 1e-9 if DTYPE is torch.float64 else 1e-5

simulated_only = pytest.mark.skipif(DEVICE != "sim", reason="needs the simulated device")
full_simulation_only = pytest.mark.skipif(NAME != "sim", reason="needs the full simulated device")
graphs_only = pytest.mark.skipif(NAME not in ("sim", "cuda"), reason="needs graphs")
real_only = pytest.mark.skipif(DEVICE == "sim", reason="needs a real device")
cuda_only = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def make(cls=support.Regression, model=None, train=None, dtype=DTYPE, **options):
    model = support.mlp(dtype=dtype) if model is None else model
    train = support.loader(dtype=dtype, shuffle=True) if train is None else train
    return support.make(cls, model, train, **{"device": DEVICE, "seed": 0} | options)


def on_cpu(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


def start_ranks():
    """Over gloo, which lets ranks share a GPU. It is shown the simulated device's host memory."""
    torch.distributed.init_process_group("gloo")
    if DEVICE == "sim":
        simulated.share_with_gloo()
