"""The number of ranks has no say in the result: to rounding by default, and to the bit if asked."""

import multiprocessing
import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from tests.distributed.ranks import run_cases, whole
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
    succeed,
)
from tests.trainers.test_gan import gan, pairs
from treadle.distributed.fixed_order import subtrees
from treadle.distributed.world import block_of

pytestmark = pytest.mark.slow


class Diffusing(Regression):
    def train_step(self, batch):
        noise = torch.randn_like(batch[0])
        return F.mse_loss(self.model(batch[0] + noise), batch[1])


def noisy(seed=0, **options):
    model = nn.Sequential(nn.Dropout(0.3), mlp())
    train, valid = DataLoader(Augmented(29), 3, shuffle=True), loader(11, 2)
    trainer = make(Diffusing, model, train, valid, global_batch=12, seed=seed, **options)
    return trainer.fit().metrics["valid/loss"], whole(trainer.model)


def noisy_gan():
    trainer = gan(train=pairs(2, shuffle=True), global_batch=8, seed=0, max_epochs=2)
    return trainer.fit().steps, whole(trainer.model)


class Labels(Regression):
    def train_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


def exact(run_dir, steps, deterministic=True, **options):
    """Float32, with dropout, clipping, counts, slices, an idle layer, a short step and the EMA."""
    torch.manual_seed(0)
    labels = torch.randint(-1, 5, (53,))
    data = TensorDataset(torch.randn(53, 9), labels.masked_fill(labels < 0, -100))
    model = nn.Sequential(nn.Linear(9, 33), nn.Dropout(0.2), nn.Tanh(), nn.Linear(33, 5))
    model[0].idle = nn.Linear(1, 1)
    options |= {"global_batch": 21, "micro_batch": 2, "grad_clip": 0.3, "ema": True, "seed": 0}
    options |= {"run_dir": run_dir, "max_steps": steps, "deterministic": deterministic}
    make(Labels, model, DataLoader(data, 3, shuffle=True), **options).fit()
    saved = newest(run_dir)
    return [saved["model"], saved["ema"], saved["optimizers"]["train"]["optimizer"]["state"]]


def lookups(kind):
    class Pulling(treadle.Trainer):
        def train_step(self, rows):
            return (self.model(rows) - 1).square().mean()

    torch.manual_seed(0)
    own = {"sparse": True} if kind == "sparse" else {"max_norm": 1.0}
    options = {"optimizer": {"class": "SparseAdam" if kind == "sparse" else "SGD", "lr": 0.1}}
    model, data = nn.Embedding(40, 4, **own).double(), DataLoader(torch.arange(30), 4)
    (trainer := make(Pulling, model, data, global_batch=12, grad_clip=1, **options)).fit()
    return 0, whole(trainer.model)


def codebook(first_step):
    class Quantising(Regression):
        def train_step(self, batch):
            if self.state.step >= first_step:
                self.model.codes.data.lerp_(batch[0].mean(0), 0.5)
            return super().train_step([batch[0] - self.model.codes, batch[1]])

    (model := mlp()).codes = nn.Parameter(torch.zeros(4).double(), requires_grad=False)
    assert make(Quantising, model).fit().last_checkpoint
    return model.codes.tolist()


def probing(everywhere):
    sizes = []

    def probe(trainer):
        if everywhere or trainer.world.is_main:
            sizes.append(make(max_steps=2).fit().metrics["train/samples"])

    return make(callbacks=[hook(on_epoch_end=probe)]).fit().steps, sizes


ALIKE = {
    "noise": (noisy,),
    "a gan": (noisy_gan,),
    "sparse": (lookups, "sparse"),
    "max_norm": (lookups, "max_norm"),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any-ranks")
    two = {"exact": (exact, "exact", 4), "control": (exact, "control", 4, False)}
    two |= {(f, x): (f, x) for f, xs in [(codebook, (0, 3)), (probing, (0, 1))] for x in xs}
    three = {"exact": (exact, "exact", 8), "control": (exact, "control", 8, False)}
    return folder, run_cases(2, ALIKE | two, folder), run_cases(3, ALIKE | three, folder)


@pytest.mark.parametrize("case", ALIKE)
def test_any_number_of_ranks_gives_the_update_of_one(found, case):
    function, *arguments = ALIKE[case]
    number, weights = function(*arguments)
    for theirs, their_weights in (outcomes[case][-1] for outcomes in found[1:]):
        assert theirs == pytest.approx(number, abs=1e-9)
        assert distance(their_weights, weights) < 1e-9


def test_control_other_noise_gives_another_update():
    assert distance(noisy()[1], noisy(seed=1)[1]) > 1e-3


def test_run_from_two_ranks_to_three_to_one_has_the_bits_of_an_unbroken_one(found):
    assert_identical(exact(found[0] / "exact", 11), exact("unbroken", 11))
    moved, unbroken = exact(found[0] / "control", 11, False), exact("plain", 11, False)
    assert 0 < distance(moved[0], unbroken[0]) < 1e-4


@given(st.integers(1, 40), st.integers(1, 9))
def test_ranks_subtrees_have_each_leaf_once(leaves, size):
    nodes = [n for rank in range(size) for n in subtrees(block_of(rank, size, leaves), (0, leaves))]
    assert [leaf for node in nodes for leaf in range(*node)] == list(range(leaves))


@pytest.mark.parametrize(
    ("cause", "options"),
    [("BatchNorm", {"model": mlp(noisy=True)}), ("on_oom", {"on_oom": "skip"}), (None, {})],
)
def test_what_prevents_equal_bits_is_said_at_the_start(cause, options, caplog):
    make(global_batch=8, deterministic=True, **options).fit()
    said = [message for message in caplog.messages if "other bits" in message]
    assert [cause in line for line in said] == [True] * bool(cause)


def test_any_buffer_that_a_forward_writes_is_named_as_preventing_equal_bits(caplog):
    model = mlp()
    model.register_buffer("mask", torch.tensor([0, -torch.inf, torch.nan]))
    torch.nn.utils.spectral_norm(model[0])
    make(model=model, global_batch=8, deterministic=True).fit()
    (said,) = [message for message in caplog.messages if "other bits" in message]
    assert "model.0.weight_u" in said and "mask" not in said


@pytest.mark.parametrize("first_step", [0, 3])
def test_codebook_that_a_forward_writes_is_the_same_on_all_ranks(found, first_step):
    first, second = found[1][codebook, first_step]
    assert first == second != [0] * 4


def test_fit_in_a_hook_takes_the_ranks_that_come_to_it(found):
    assert found[1][probing, 0] == [(6, [8, 8]), (6, [])]
    assert found[1][probing, 1] == [(6, [16, 16])] * 2


def blocked_signals():
    sys.exit(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))


def start_process_after_a_fit():
    context = multiprocessing.get_context("forkserver")
    make(train=loader(num_workers=1, multiprocessing_context=context), max_steps=1).fit()
    (process := context.Process(target=blocked_signals)).start()
    process.join()
    sys.exit(process.exitcode)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a fork server")
def test_later_processes_get_signals():
    succeed("-c", f"from {__name__} import *; start_process_after_a_fit()")
