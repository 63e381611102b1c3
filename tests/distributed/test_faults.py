"""Something happens on one rank, and all act alike."""

import math
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch.utils.data import DataLoader, Dataset, random_split

from tests.distributed.ranks import FSDP, STRATEGIES, needs_fsdp, run_cases, strategy_options, whole
from tests.optim.test_guards import exhaust
from tests.support import Regression, checkpoints, distance, hook, loader, make, mlp, points


class Faulty(Regression):
    """The fault strikes the batch that rank 1 of 2 gets at step 1."""

    def train_step(self, batch):
        x, y = batch
        struck = self.model.training and torch.equal(x, points().tensors[0][12:16])
        fault = self.config.extra["fault"] if struck else None
        if fault == "none":
            return None
        if fault == "detached":
            return torch.zeros((), requires_grad=True)
        if fault == "forward":
            exhaust()
        hidden = self.model[:-1](x * math.nan if fault == "nan" else x)
        if fault == "backward":
            hidden.register_hook(lambda grad: exhaust())
        loss = (self.model[-1](hidden) - y).square().mean()
        if fault == "stop":
            self.stop()
        return None if fault == "late none" else loss + (math.inf if fault == "loss" else 0)


def with_fault(fault, strategy, scale=1, on_oom="raise"):
    options = strategy_options(strategy) if strategy else {}
    trainer = make(
        Faulty, accumulate=scale, max_epochs=1, on_oom=on_oom, extra={"fault": fault}, **options
    )
    result = trainer.fit()
    return result.steps, result.skipped_steps, whole(trainer.model)


def on_rank_one(action, step=2):
    return hook(on_step_end=lambda t: t.world.rank == 1 and t.state.step == step and action(t))


def short_data(strategy):
    mine = list(loader())[:4] if os.environ["RANK"] == "0" else list(loader())[4:]
    trainer = make(train=mine, valid=mine, max_epochs=1, **strategy_options(strategy))
    return trainer.fit().metrics["valid/loss"], whole(trainer.model)


def odd_keys():
    class Odd(Regression):
        def train_step(self, batch):
            values = {
                "loss": super().train_step(batch),
                f"only{self.world.rank}": 5,
                "both": self.world.rank,
            }
            return dict(reversed(values.items())) if self.world.rank else values

    return make(Odd, train=loader(16), valid=loader(16)).fit().metrics


def stop_on_one_rank():
    callbacks = [on_rank_one(lambda trainer: trainer.stop())] * int(os.environ["RANK"])
    return make(callbacks=callbacks).fit().steps


def signal_to_one_rank(strategy):
    send = on_rank_one(lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    make(callbacks=[send], run_dir=f"signalled-{strategy}", **strategy_options(strategy)).fit()


def signal_in_validation():
    class Long(Regression):
        def valid_step(self, batch):
            if self.world.rank == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            return 0.0

    def endless():
        while True:
            yield points(2, seed=int(os.environ["RANK"])).tensors

    make(Long, valid=endless(), run_dir="long").fit()


def time_limit():
    slow = on_rank_one(lambda trainer: threading.Event().wait(0.3))
    return (
        make(callbacks=[slow], max_time="0.2 s", save_every="0.05 s", log_every="0.01 s")
        .fit()
        .steps
    )


def other_limits_on_each_rank():
    rank = int(os.environ["RANK"])
    options = {"max_steps": 4 + rank, "max_time": f"{1 + rank} h", "keep_last": 1 + rank}
    options |= dict.fromkeys(("log_every", "save_every", "validate_every"), f"{2 + rank} steps")
    result = make(valid=loader(), **options | strategy_options("ddp")).fit()
    return result.steps, [row["step"] for row in result.history]


def failed_write(strategy):
    def block(trainer):
        if trainer.world.is_main and trainer.state.step == 4:
            Path(trainer.config.run_dir, "checkpoints/step-00000004.pt").mkdir()

    options = {"run_dir": f"failed-{strategy}", "save_every": "2 steps", "max_steps": 10**6}
    make(callbacks=[hook(on_step_end=block)], **options | strategy_options(strategy)).fit()


def overflowing_shard():
    def overflow(trainer):
        trainer.model[0].bias.data.to_local().fill_(math.inf)

    options = {"run_dir": "overflowed", "save_every": "1 step"} | strategy_options("fsdp")
    make(callbacks=[on_rank_one(overflow, step=3)], **options).fit()


def diverged_replica():
    make(callbacks=[on_rank_one(lambda trainer: trainer.model[2].bias.data.add_(1e-12))]).fit()


def unsaveable_on_one_rank():
    make(callbacks=[on_rank_one(lambda trainer: trainer.state.extra.update(odd=object()))]).fit()


def sync_batchnorm():
    make(distributed={"sync_batchnorm": True}).fit()


def synced_norm_with_one_batch():
    model = torch.nn.Sequential(torch.nn.SyncBatchNorm(4), torch.nn.Linear(4, 1)).double()
    return make(model=model, train=loader(4), strategy="allreduce").fit().steps


def recomputed(strategy):
    class Recomputing(Regression):
        def train_step(self, batch):
            hidden = torch.utils.checkpoint.checkpoint(
                self.model[1:], self.model[0](batch[0]), use_reentrant=strategy != "fsdp"
            )
            return (hidden - batch[1]).square().mean()

    trainer = make(Recomputing, **strategy_options(strategy) if strategy else {"accumulate": 2})
    trainer.fit()
    return whole(trainer.model)


def unseeded_split():
    torch.manual_seed(int(os.environ["RANK"]))
    make(train=DataLoader(random_split(points(), [16, 4])[0], 4)).fit()


class OwnShardOnDisk(Dataset):
    """Nothing that it holds in memory tells the ranks' shards apart."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return points()[index + 8 * int(os.environ["RANK"])]


def own_shards_on_disk():
    make(train=DataLoader(OwnShardOnDisk(), 4)).fit()


def scorer_on_one_rank():
    def set_up(trainer):
        if trainer.world.is_main:
            trainer._scorer = mlp(noisy=True)

    return make(callbacks=[hook(on_fit_start=set_up)]).fit().steps


def wrapped():
    make(model=torch.nn.parallel.DistributedDataParallel(mlp()))


def thaw(strategy):
    model = mlp()
    model[0].requires_grad_(False)
    thawing = hook(on_epoch_end=lambda trainer: model.requires_grad_(True))
    options = strategy_options(strategy) if strategy else {"accumulate": 2}
    make(model=model, train=DataLoader(points(), 4), callbacks=[thawing], **options).fit()
    return whole(model)


FAULTS = [(f, s) for f in ("nan", "loss", "none", "late none", "stop") for s in STRATEGIES]
FAULTS += [("detached", strategy) for strategy in STRATEGIES]
MEMORY = [(where, action) for where in ("forward", "backward") for action in ("skip", "split")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def found(folder):
    cases = {key: (with_fault, *key) for key in FAULTS}
    cases |= {key: (with_fault, key[0], "auto", 1, key[1]) for key in MEMORY}
    for case in (short_data, signal_to_one_rank, failed_write, thaw, recomputed):
        cases |= {(case, strategy): (case, strategy) for strategy in STRATEGIES}
    singles = [odd_keys, stop_on_one_rank, signal_in_validation, time_limit, diverged_replica]
    singles += [unsaveable_on_one_rank, sync_batchnorm, wrapped, synced_norm_with_one_batch]
    singles += [other_limits_on_each_rank, own_shards_on_disk]
    singles += [unseeded_split, scorer_on_one_rank, *([overflowing_shard] if FSDP else [])]
    return run_cases(2, cases | {case: (case,) for case in singles}, folder)


@pytest.mark.parametrize(("fault", "strategy"), FAULTS)
def test_fault_on_one_rank_acts_as_in_one_process(found, fault, strategy):
    *counts, expected = with_fault(fault, None, scale=2)
    assert counts == [2 if fault == "stop" else 3, fault in ("nan", "loss")]
    for *theirs, their_weights in found[fault, strategy]:
        assert theirs == counts and distance(their_weights, expected) < 1e-9


@pytest.mark.parametrize(("where", "action"), MEMORY)
def test_out_of_memory_on_one_rank(found, where, action):
    *counts, expected = with_fault("nan" if action == "skip" else None, None, scale=2)
    for *theirs, their_weights in found[where, action]:
        assert theirs == counts and distance(their_weights, expected) < 1e-9


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rank_with_short_data_takes_part_with_weight_zero(found, strategy):
    batches = list(loader())
    joined = [torch.cat(parts) for parts in zip(batches[0], batches[4], strict=True)]
    trainer = make(train=[joined, *batches[1:4]], valid=batches, max_epochs=1)
    expected = trainer.fit().metrics["valid/loss"]
    for loss, theirs in found[short_data, strategy]:
        assert abs(loss - expected) < 1e-9 and distance(theirs, trainer.model) < 1e-9


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_parameters_may_be_thawed_during_a_run(found, strategy):
    assert distance(found[thaw, strategy][1], thaw(None)) < 1e-9


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_activation_checkpointing(found, strategy):
    assert distance(found[recomputed, strategy][1], recomputed(None)) < 1e-9


def test_synced_norm_does_not_wait_for_a_rank_without_data(found):
    assert found[synced_norm_with_one_batch] == [2, 2]


def test_private_module_may_be_on_one_rank_alone(found):
    assert found[scorer_on_one_rank] == [6, 6]


def test_metrics_are_matched_by_name(found):
    for metrics in found[odd_keys]:
        for kind in ("train", "valid"):
            assert [metrics[f"{kind}/{key}"] for key in ("only0", "only1", "both")] == [5, 5, 0.5]


@needs_fsdp
def test_shard_that_overflows_never_displaces_a_good_checkpoint(found, folder):
    for kind, message, _ in found[overflowing_shard]:
        assert kind == "DivergedError" and "not finite at step 3 (0.bias)" in message
    assert checkpoints(folder / "overflowed") == [1, 2]


def test_stop_and_time_are_joint(found):
    assert found[stop_on_one_rank] == [2, 2]
    assert found[time_limit][0] == found[time_limit][1] <= 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_signal_to_one_rank_saves_and_ends_all(found, folder, strategy):
    assert [outcome[:2] for outcome in found[signal_to_one_rank, strategy]] == [
        ("SystemExit", "143")
    ] * 2
    assert checkpoints(folder / f"signalled-{strategy}") == [2]


def test_signal_to_one_rank_ends_an_endless_validation(found, folder):
    assert [outcome[:2] for outcome in found[signal_in_validation]] == [("SystemExit", "138")] * 2
    assert checkpoints(folder / "long") == [3]


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        *[
            ((failed_write, strategy), "CheckpointError", "could not save")
            for strategy in STRATEGIES
        ],
        (diverged_replica, "TreadleError", "diverged from rank 0 in model.2.bias"),
        (unsaveable_on_one_rank, "CheckpointError", "extra.odd"),
        (unseeded_split, "ConfigError", "different datasets or splits for train_loader"),
        (own_shards_on_disk, "ConfigError", "different datasets or splits for train_loader"),
        (sync_batchnorm, "ConfigError", "needs CUDA"),
        (wrapped, "ConfigError", "already wrapped in DistributedDataParallel"),
    ],
)
def test_errors_are_raised_on_every_rank(found, case, kind, words):
    for their_kind, message, _ in found[case]:
        assert their_kind == kind and words in message


def test_rank_zeros_limits_and_intervals_hold_for_all(found):
    assert found[other_limits_on_each_rank] == [(4, [2, 4])] * 2
