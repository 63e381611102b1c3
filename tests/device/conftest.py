import pytest
import torch

from tests.device import target
from treadle.system import torch_private


@pytest.fixture(autouse=True)
def _fresh_clock():
    target.simulated.machine.reset()


@pytest.fixture
def compiler(monkeypatch):
    """Inductor writes no code for the simulated device. Gives a list of the graphs' calls there."""
    calls, compile_ = [], torch.compile

    def backend(graph, *_):
        return lambda *inputs: calls.append(None) or graph.forward(*inputs)

    if target.NAME == "bare":
        pytest.skip("needs float64")
    if target.DEVICE == "sim":
        monkeypatch.setattr(torch_private, "inductor", backend)
        monkeypatch.setattr(
            torch, "compile", lambda f, **o: compile_(f, **{"backend": backend} | o)
        )
    return calls
