import gc

import pytest
import torch

from tests.null_cuda import runtime


@pytest.fixture
def books():
    """The runtime's counters, from zero, on a device that holds nothing of earlier tests."""
    found = runtime.prepare()
    gc.collect()
    torch.cuda.empty_cache()
    found.waits = found.replays = found.captures = found.stale_replays = found.spoilt = 0
    found.peak, found.limit = found.bytes, 80 << 30
    yield found
    found.limit = 80 << 30
