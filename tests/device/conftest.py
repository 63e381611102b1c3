import pytest

from tests.device import target


@pytest.fixture(autouse=True)
def _fresh_clock():
    target.simulated.machine.reset()
