"""The graphs' memory on a real GPU. These tests fill it, so nothing else may be using it."""

import gc

import pytest
import torch

from tests.device.target import cuda_only
from tests.support import distance

pytestmark = cuda_only
real_models = pytest.importorskip("tests.real_models")


def reserved_after(trainer):
    trainer.fit()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_pool_ends_with_the_fit():
    gc.collect()
    gc.disable()
    try:
        torch.cuda.reset_peak_memory_stats()
        left = [reserved_after(real_models.wide([65536] * 4)) for _ in range(3)]
    finally:
        gc.enable()
    assert max(left) < torch.cuda.max_memory_reserved() / 4


@pytest.mark.parametrize("waits", [False, True])
def test_job_fits_a_device_that_cannot_hold_its_activations_twice(waits, caplog):
    class Greedy(real_models.Classify):
        def train_step(self, batch):
            loss = super().train_step([batch[0] + torch.randn_like(batch[0]), batch[1]])
            return loss * torch.equal(loss, loss + 0) if waits else loss

        def valid_step(self, batch):
            with torch.enable_grad():
                return self.train_step(batch).detach()

    def fit(cuda_graph):
        torch.manual_seed(0)
        sizes, valid = [65536] * 20 + [50000], [(torch.zeros(65536, 16), torch.zeros(65536).long())]
        trainer = real_models.wide(sizes, Greedy, valid, cuda_graph=cuda_graph, seed=0)
        reserved_after(trainer)
        return trainer.model.cpu()

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    eager = fit(cuda_graph=False)
    room = int(1.4 * torch.cuda.max_memory_reserved())
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device="cuda")
    try:
        assert distance(fit(cuda_graph=True), eager) == 0
    finally:
        del ballast
    assert ("runs eagerly" in caplog.text) == waits
