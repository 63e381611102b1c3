"""What stays on the host, what comes back to it, and what a failing kernel says."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from tests.device.simulated import machine
from tests.device.target import DEVICE, DTYPE, NAME, TOLERANCE, full_simulation_only, make, on_cpu
from tests.support import Regression, distance, hook, loader, mlp, newest
from treadle.checkpoint import writer
from treadle.data.transfer import Transfer
from treadle.distributed.reducers import Totals

pytestmark = pytest.mark.skipif(NAME == "cpu", reason="needs an accelerator")


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = mlp(dtype=DTYPE), nn.Embedding(4, 4, dtype=DTYPE)

    def forward(self, x, rows):
        return self.layers(x + self.table(rows).to(x.device))


class Looking(Regression):
    def train_step(self, batch):
        assert batch["rows"].is_cpu and batch["x"].device.type == self.device.type
        return F.mse_loss(self.model(batch["x"], batch["rows"]), batch["y"])


def test_entry_and_module_stay_on_the_cpu_and_resume():
    data = [{"x": x, "y": y, "rows": torch.arange(4)} for x, y in loader(dtype=DTYPE)]

    def run(device, steps):
        options = {"keep_on_cpu": ["batch.rows", "model.table"], "ema": True, "grad_clip": 0.1}
        options |= {"device": device, "run_dir": device, "max_steps": steps}
        (trainer := make(Looking, Table(), data, **options)).fit()
        assert trainer.model.table.weight.is_cpu
        return on_cpu(trainer.model)

    run(DEVICE, 3)
    assert distance(run(DEVICE, 7), run("cpu", 7)) < TOLERANCE


def test_unknown_module_to_keep_is_refused():
    with pytest.raises(treadle.ConfigError, match=r"Did you mean 'model.table'"):
        make(Looking, Table(), keep_on_cpu=["model.tabel"])


def test_predictions_in_16_bits_come_back_as_float32():
    trainer = make(dtype=torch.float32, precision="bf16")
    assert trainer.predict(loader(dtype=torch.float32)).numpy().dtype == "float32"


def test_channels_last_batch_keeps_its_layout():
    images = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert Transfer(torch.device(DEVICE, 0))(images).stride() == images.stride()


def test_kernels_error_at_the_wait_names_the_batch(monkeypatch, caplog):
    def fail(self):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(Totals, "read", fail)
    with caplog.at_level(logging.ERROR), pytest.raises(RuntimeError) as caught:
        make(train=loader(dtype=DTYPE)).fit()
    assert "dataset indices 0, 1, 2, 3" in caught.value.__notes__[0]
    assert "The device failed in step 0, on batch 0" in caplog.text


def test_optimisers_hook_is_seeded_after_the_next_batch_is_loaded():
    def draws(train):
        found = []

        def register(trainer):
            trainer.optimizer.register_step_pre_hook(lambda *_: found.append(torch.rand(()).item()))

        make(train=train, callbacks=[hook(on_fit_start=register)]).fit()
        return found

    class Drawing(list):
        def __iter__(self):
            yield from (batch for batch in super().__iter__() if torch.rand(()) < 2)

    batches = list(loader(dtype=DTYPE))
    assert draws(Drawing(batches)) == draws(batches)


@full_simulation_only
def test_several_fused_optimisers_skip_on_the_device():
    class Two(Regression):
        def build_optimizer(self):
            parts = self.model[0], self.model[2]
            return [torch.optim.AdamW(part.parameters(), fused=True) for part in parts]

        def train_step(self, batch):
            return super().train_step(batch) * (torch.nan if self.state.step == 2 else 1)

    ours, cpus = make(Two), make(Two, device="cpu")
    assert ours.fit().skipped_steps == cpus.fit().skipped_steps == 1
    assert distance(on_cpu(ours.model), cpus.model) < TOLERANCE


@full_simulation_only
def test_pinned_copy_takes_little_more_than_the_state():
    tensors = {str(n): torch.empty(3 * 2**10 + 1, n + 1) for n in range(30)}
    earlier, found = set(machine.pinned), writer._pinned_like(tensors)
    assert all(
        found[name].is_pinned() and found[name].shape == x.shape for name, x in tensors.items()
    )
    size = sum(x.nbytes for x in tensors.values())
    assert sum(block.nbytes() for block in set(machine.pinned) - earlier) < 1.1 * size
    trainer = make(train=loader(dtype=DTYPE))
    assert distance(newest(trainer.fit().run_dir)["model"], on_cpu(trainer.model)) == 0
