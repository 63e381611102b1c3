"""What keeps ranks from waiting, or tells when they do."""

import logging
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.distributed.ranks import run_cases, strategy_options, whole
from tests.support import Regression, distance, hook, loader, make, mlp, newest
from treadle.distributed import world
from treadle.model.strategy import Strategy, repeated_blocks

pytestmark = pytest.mark.slow


class Deep(nn.Module):
    """Its layers are registered against the order of their use, and one is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(700, 700) for _ in range(14))
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        x = x.float().repeat(1, 175)
        for layer in reversed(self.layers):
            x = layer(x).tanh()
        return x[:, :1].double()


def bucket_starts(run_dir, steps):
    """For the last step: how many layers had finished backward when each bucket started."""
    model, finished, starts = Deep(), [], []
    for layer in model.layers:
        layer.weight.register_hook(lambda _: finished.append(1))

    def reduce(state, bucket):
        starts.append(len(finished))
        summed = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return summed.then(lambda done: done.value()[0])

    class Watched(nn.parallel.DistributedDataParallel):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.register_comm_hook(None, reduce)

    class Clearing(Regression):
        def train_step(self, batch):
            del finished[:], starts[:]
            return super().train_step(batch)

    optimizer = {"groups": [{"match": "*.bias", "weight_decay": 0}]}
    with mock.patch("torch.nn.parallel.DistributedDataParallel", Watched):
        options = strategy_options("ddp") | {"run_dir": run_dir, "max_steps": steps}
        make(Clearing, model, optimizer=optimizer, seed=0, **options).fit()
    return starts


class Branching(Regression):
    """Rank 1 meets a NaN at step 3, and only rank 0 uses the extra layer, at every third step."""

    def train_step(self, batch):
        step, rank = self.state.step, self.world.rank
        loss = super().train_step(
            [batch[0] * (math.nan if (step, rank) == (3, 1) else 1), batch[1]]
        )
        return loss + self.model[0].extra.square().sum() if (step % 3, rank) == (1, 0) else loss


def as_on_an_accelerator(strategy, queued):
    """The CPU's fused kernels take found_inf too."""
    build = Strategy.__init__

    def pretend(self, *arguments):
        build(self, *arguments)
        self.queues = queued

    model, kinds = mlp(noisy=True), set()
    model[0].extra = nn.Parameter(torch.ones(2, dtype=torch.float64))
    note = hook(on_step_end=lambda t: kinds.add(type(t._treadle_session.run.phases[0].apply)))
    options = {"grad_clip": 0.5, "accumulate": 2, "optimizer": {"eps": 1e-3}, "seed": 0}
    options |= strategy_options(strategy) | {"max_epochs": 3}
    with mock.patch.object(Strategy, "__init__", pretend):
        result = make(Branching, model, loader(36), callbacks=[note], **options).fit()
    return whole(model), result.skipped_steps, {kind.__name__ for kind in kinds}


def with_a_slow_hook():
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger(world.__name__).addHandler(handler)
    slow = hook(on_epoch_end=lambda trainer: time.sleep(2 * trainer.world.rank))
    with mock.patch.object(world, "PATIENCE_SECONDS", 1.0):
        make(callbacks=[slow], max_epochs=1).fit()
    return said


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {"slow": (with_a_slow_hook,)}
    cases |= {("buckets", n): (bucket_starts, "resumed", n) for n in (1, 2)}
    cases["buckets", "unbroken"] = (bucket_starts, "unbroken", 2)
    for strategy in ("ddp", "allreduce"):
        cases |= {(strategy, on): (as_on_an_accelerator, strategy, on) for on in (False, True)}
    folder = tmp_path_factory.mktemp("ranks")
    return run_cases(2, cases, folder) | {"folder": folder}


def test_buckets_follow_the_order_of_gradients_from_the_second_step_and_after_a_resume(outcomes):
    first, resumed, unbroken = (outcomes["buckets", key][0] for key in (1, 2, "unbroken"))
    assert first == [] and unbroken[0] == 1 < unbroken[1] and resumed == unbroken
    ours, theirs = (newest(outcomes["folder"] / name)["model"] for name in ("resumed", "unbroken"))
    assert distance(ours, theirs) == 0


@pytest.mark.parametrize("strategy", ["ddp", "allreduce"])
def test_update_that_the_device_judges_equals_one_that_the_host_does(outcomes, strategy):
    (usual, skipped, kinds), _ = outcomes[strategy, False]
    assert skipped == 1 and "ApplyOnDevice" not in kinds
    for queued, skipped, kinds in outcomes[strategy, True]:
        assert skipped == 1 and "ApplyOnDevice" in kinds and distance(queued, usual) < 1e-9


def test_rank_that_waits_long_says_for_what(outcomes):
    waiting, late = outcomes["slow"]
    assert any("Rank 0 has waited 1 s for the other ranks, for a hook" in line for line in waiting)
    assert not any("a hook (" in line for line in late)


def test_blocks_to_compile_one_by_one_are_the_repeated_ones():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3)
    assert repeated_blocks(nn.Sequential(nn.Linear(8, 8), encoder)) == list(encoder.layers)
    assert repeated_blocks(mlp()) == []
