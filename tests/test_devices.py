"""Runs tests/device in processes of their own, since a simulated device cannot be removed."""

import re
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, child_environment, python

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="needs back ends written in Python")
@pytest.mark.parametrize(
    ("device", "part"),
    [
        ("sim", "test_recording.py"),
        ("sim", "test_combinations.py"),
        ("sim", "not test_recording.py and not test_combinations.py"),
        ("bare", ""),
    ],
)
def test_on_a_simulated_device(device, part):
    environment = child_environment() | {"TREADLE_TEST_DEVICE": device}
    done = python("-m", "pytest", "-q", "-k", part, ROOT / "tests/device", env=environment)
    assert done.returncode == 0, done.stdout[-8000:]


def test_make_gpu_runs_at_toy_size_on_the_cpu():
    parts = "ARGS=placement memory mlp resnet18 bert lora gpt2 checkpoint"
    parts += " --device cpu --toy --no-peers"
    command = ["make", "-C", ROOT, "gpu", f"PYTHON={sys.executable}", parts]
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    assert re.search(r"placement +\d+ skipped", done.stdout)
    assert re.search(r"lora +recorded .* of plain; goal of 0.35", done.stdout)
    assert "the first costs" in done.stdout
