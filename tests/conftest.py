import contextlib
import os
import sys

import pytest
import torch

with contextlib.suppress(ImportError):  # The tests of `make gpu` do without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=30,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")
# Each needs a process or an environment of its own.
collect_ignore = [
    f for f in ("device", "ecosystem", "null_cuda") if f"TREADLE_TEST_{f.upper()}" not in os.environ
]
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Credentials are never sought on the network.
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def toys_are_left_out(monkeypatch):
    """Has `save_frozen: false` treat a toy's tensors like large ones."""
    monkeypatch.setattr("treadle.weights.frozen.FEWEST_LEFT_OUT", 0)
