"""`cuda_graph` on torch's own CUDA code. Values mean nothing here, so tests/device has results."""

import gc
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from tests.real_models import (
    RECORDED,
    Burgers,
    Classify,
    gan,
    labelled,
    layers,
    llama,
    lora,
    pinn,
    resnet,
    texts,
    wide,
)
from tests.support import hook, stop_at
from treadle.features import graph_recording
from treadle.system import backends, torch_private

GLOBALS = {}


def lines(caplog):
    return [message for message in caplog.messages if message.startswith("cuda_graph")]


@pytest.mark.parametrize(("build", "phases"), [(resnet, 1), (lora, 1), (gan, 2), (pinn, 1)])
def test_every_update_of_a_long_run_and_its_resume_is_a_sound_replay(build, phases, books, caplog):
    """Each epoch of 51 steps ends with a short batch, a validation and a checkpoint."""
    config = RECORDED | {"run_dir": "run", "max_epochs": 10, "precision": "bf16", "seed": 0}
    waits = []
    note = hook(on_step_end=lambda trainer: waits.append(books.waits))
    assert build(config, [note, stop_at(420)]).fit().steps == 420
    assert build(config | {"resume": True}, []).fit().steps == 510
    assert books.replays == phases * 510 and not books.stale_replays and not lines(caplog)
    assert {b - a for a, b in itertools.pairwise(waits[410:419])} == {phases}


def test_control_freeing_one_graph_leaves_the_others_a_freed_workspace(books):
    recorder, x = graph_recording.Recorder(torch.device("cuda", 0)), torch.ones(8, 8, device="cuda")
    with recorder.on_stream():
        x @ x
    first, second = (recorder.record(lambda: x @ x) for _ in range(2))
    first.reset()
    torch.cuda.empty_cache()
    second.replay()
    recorder.free()
    assert books.stale_replays == 1


def shrink_device(books, eager):
    """To 40% more than this trainer needs."""
    eager.fit()
    del eager
    gc.collect()
    torch.cuda.empty_cache()
    books.limit = int(1.4 * books.peak)


def test_pool_ends_with_the_fit(books):
    gc.disable()
    try:
        for _ in range(3):
            wide([32768] * 4).fit()
            assert books.bytes < books.peak / 4
    finally:
        gc.enable()
    assert books.replays == 36


@pytest.mark.parametrize("last", [20000, 40000, 50000, 65536])
def test_job_fits_a_device_that_cannot_hold_its_activations_twice(last, books, caplog):
    class Greedy(Classify):
        def valid_step(self, batch):
            with torch.enable_grad():
                return self.train_step(batch).detach()

    sizes, valid = [65536] * 20 + [last], [(torch.zeros(65536, 16), torch.zeros(65536).long())]
    shrink_device(books, wide(sizes, Greedy, valid, cuda_graph=False))
    wide(sizes, Greedy, valid).fit()
    assert books.replays == 63 and not lines(caplog)


def test_shapes_that_do_not_fit_one_pool_are_recorded_in_turn(books, caplog):
    shrink_device(books, wide([65536] * 4, cuda_graph=False))
    wide([65536] * 10 + [40000]).fit()
    assert books.replays == 33 and not lines(caplog)


def test_validation_that_needs_more_than_a_step_gets_the_pool(books):
    class Greedy(Classify):
        def valid_step(self, batch):
            return torch.empty(int(0.75 * books.limit) // 4, device="cuda")[0]

    wide([32768] * 4, cuda_graph=False).fit()
    books.limit = 3 * books.peak
    assert wide([32768] * 8, Greedy, labelled(8, 16)).fit().steps == books.replays == 24


@pytest.mark.parametrize("wait", [torch.Tensor.item, lambda x: torch.equal(x, x + 0)])
def test_failed_recording_leaves_the_eager_passes_their_memory(wait, books):
    """Treadle sees the first wait coming, while the second spoils the capture."""

    class Reading(Classify):
        def train_step(self, batch):
            wait(loss := super().train_step(batch))
            return loss

    shrink_device(books, wide([65536] * 4, cuda_graph=False))
    assert wide([65536] * 4, Reading).fit().steps == 12 and not books.replays


def test_logged_memory_has_the_pool(books):
    def note(trainer):
        torch.cuda.reset_peak_memory_stats()

    trainer = wide([32768] * 4, max_epochs=1)
    trainer.callbacks.append(hook(on_step_end=note))
    row = trainer.fit().history[-1]
    (allocated,), (reserved,) = (
        [x for name, x in row.items() if name.endswith(kind)]
        for kind in ("device_memory_mb", "reserved_memory_mb")
    )
    assert reserved > 1000 > allocated


@pytest.mark.parametrize("is_old_torch", [False, True])
def test_step_that_waits_runs_eagerly_and_its_memory_comes_back(
    is_old_torch, books, caplog, monkeypatch
):
    class Waiting(Classify):
        def train_step(self, batch):
            logits = self.model(batch[0])
            return F.cross_entropy(logits, batch[1]) * torch.equal(logits, logits + 0)

    if is_old_torch:
        monkeypatch.setattr(backends, "torch_is_at_least", lambda *version: version <= (2, 11))
    assert wide([32768] * 4, Waiting).fit().steps == 12
    gc.collect()
    torch.cuda.empty_cache()
    (line,) = lines(caplog)
    assert "torch.equal" in line and not books.replays and books.bytes < books.peak / 4
    assert not (is_old_torch and books.spoilt) and not torch.cuda.get_sync_debug_mode()
    wide([8] * 4).fit()
    assert books.replays == 12


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_cross_entropy_with_an_added_term_waits_once_in_a_step(cuda_graph, books):
    class WithZLoss(treadle.Trainer):
        def train_step(self, batch):
            logits = self.model(batch[0])
            return F.cross_entropy(logits, batch[1]) + 1e-4 * logits.logsumexp(1).square().mean()

        def on_step_end(self):
            waits.append(books.waits)

    waits, config = [], RECORDED | {"max_epochs": 1, "accumulate": 4, "cuda_graph": cuda_graph}
    WithZLoss(nn.Linear(16, 10), labelled(320, 16), None, config).fit()
    assert waits[7] - waits[6] == 1 and books.replays == 36 * cuda_graph


def test_second_derivative_is_summed_in_one_order_whatever_ran_before(books):
    class Listing(torch_private.DispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            found[-1].append(operator)
            return operator(*arguments, **options or {})

    class Listed(Burgers):
        def backward(self, loss):
            found.append([])
            with Listing():
                loss.backward()

    found, config = [], RECORDED | {"max_steps": 150, "cuda_graph": False}
    Listed(layers(2, 32, 32, 1), labelled(400, 2), None, config).fit()
    assert len({tuple(operators) for operators in found}) == 1


def test_activation_checkpointing_is_recorded_without_a_warning(books, caplog):
    config = RECORDED | {"max_epochs": 1, "activation_checkpointing": True, "precision": "bf16"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        treadle.SupervisedTrainer(llama(), texts(40), None, config).fit()
    assert books.replays == 5 and not lines(caplog)


def test_default_optimiser_is_fused_as_on_a_gpu():
    batches = [(torch.randn(4, 2), torch.randn(4, 1))]
    config = {"max_steps": 1, "progress": "off"}
    trainer = treadle.SupervisedTrainer(nn.Linear(2, 1), batches, None, config, loss=nn.MSELoss())
    trainer.fit()
    assert trainer.device.type == "cuda" and trainer.optimizer.param_groups[0]["fused"]


def test_global_tensor_that_comes_back_to_its_address_is_seen_as_another():
    class Weighted(Classify):
        def on_epoch_start(self):
            GLOBALS["weight"] = torch.ones(1, device="cuda")

        def train_step(self, batch):
            return (super().train_step(batch) * GLOBALS["weight"]).mean()

    with pytest.raises(treadle.TreadleError, match=r"another tensor of shape \(1,\)"):
        Weighted(nn.Linear(16, 10), labelled(400, 16), None, RECORDED | {"max_epochs": 3}).fit()
