import collections
import itertools
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.distributed.ranks import FSDP, STRATEGIES, needs_fsdp, run_cases, strategy_options, whole
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    distance,
    loader,
    make,
    mlp,
    newest,
    points,
    stop_at,
)
from treadle import CheckpointError, load_weights

pytestmark = pytest.mark.slow


class OwnState(Regression):
    def train_step(self, batch):
        total = self.state.extra.get("total", 0.0)
        if self.model.training:
            self.state.extra["total"] = total + batch[0].sum().item()
        return {
            "loss": super().train_step(batch) * (2 + torch.tensor(total).sin()),
            "rank": self.world.rank,
        }


def stop_and_continue(strategy):
    def run(name, *callbacks):
        options = strategy_options(strategy) | {
            "ema": True,
            "seed": 0,
            "run_dir": f"{strategy}-{name}",
        }
        train = DataLoader(Augmented(26), 4, shuffle=True)
        trainer = make(
            OwnState, mlp(noisy=True), train, loader(), callbacks, log_every="3 steps", **options
        )
        metrics = trainer.fit().metrics
        return whole(trainer.model), [
            metrics[k] for k in ("valid/loss", "train/loss", "train/rank")
        ]

    # Seven batches leave a rank without data in the window after step 3 on two ranks.
    for step in (2, 3, 4):
        run("broken", stop_at(step))
    return run("broken"), run("whole")


class Noting(Regression):
    def train_step(self, batch):
        self._seen += batch[2].tolist()
        return super().train_step(batch[:2])


def part_of_an_epoch(run_dir, strategy, batch_size, **limit):
    data = TensorDataset(*points(41).tensors, torch.arange(41))
    options = strategy_options(strategy) if strategy else {}
    trainer = make(
        Noting,
        train=DataLoader(data, batch_size, shuffle=True),
        run_dir=run_dir,
        ema=True,
        seed=0,
        **options | limit,
    )
    trainer._seen = []
    trainer.fit()
    return trainer._seen, whole(trainer.model)


def begin(run_dir, strategy):
    return part_of_an_epoch(run_dir, strategy, 3, max_steps=3)


def finish(run_dir, strategy, batch_size):
    return part_of_an_epoch(run_dir, strategy, batch_size, max_epochs=1)


def uneven_stateful_shares():
    def run(name, *callbacks):
        rank = int(os.environ["RANK"])
        train = StatefulDataLoader(points(8 + 12 * rank, seed=rank), 4, shuffle=True)
        trainer = make(train=train, callbacks=callbacks, run_dir=f"uneven-{name}", seed=0)
        trainer.fit()
        return whole(trainer.model), trainer.state.samples

    for step in (2, 3, 4, 5, 8):
        run("broken", stop_at(step))
    return run("broken"), run("whole")


def several_checkpoints():
    options = {"save_every": "1 step", "keep_last": 2, "run_dir": "several", "max_steps": 4}
    make(**options | strategy_options("fsdp")).fit()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    on_two = {name: (stop_and_continue, name) for name in STRATEGIES}
    on_two |= {f"begin {name}": (begin, name, name) for name in ("ddp", *FSDP)}
    on_two |= {"several": (several_checkpoints,), "uneven": (uneven_stateful_shares,)}
    two = run_cases(2, on_two, folder)
    moves = list(itertools.product(("ddp", *FSDP), repeat=2))
    for before, after in moves:
        shutil.copytree(folder / before, folder / f"{before}-to-{after}")
    on_three = {name: (stop_and_continue, name) for name in STRATEGIES}
    for name in STRATEGIES:
        for kind in ("broken", "whole"):
            shutil.rmtree(folder / f"{name}-{kind}")
    on_three |= {move: (finish, "-to-".join(move), move[1], 2) for move in moves}
    return folder, two, run_cases(3, on_three, folder)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resume_is_bit_exact_on_two_and_three_ranks(runs, strategy):
    for broken, unbroken in runs[1][strategy] + runs[2][strategy]:
        assert_identical(broken, unbroken)


def test_share_that_was_used_up_is_not_read_again(runs):
    for broken, unbroken in runs[1]["uneven"]:
        assert_identical(broken, unbroken)
        assert broken[1] == 2 * (8 + 20)


@pytest.mark.parametrize("before", ["ddp", *FSDP])
@pytest.mark.parametrize("after", [None, "ddp", *FSDP])
def test_two_ranks_continue_on_one_and_three(runs, before, after, caplog):
    folder, two, three = runs
    if after is None:
        shutil.copytree(folder / before, "run")
        rest = [finish("run", None, 6)]
        assert "world_size: 2 -> 1" in caplog.text
    else:
        rest = three[before, after]
    seen = [index for theirs, _ in two[f"begin {before}"] + rest for index in theirs]
    assert sorted(seen) == list(range(41))
    # The global batch is 6 throughout, so even the weights must agree.
    assert distance(rest[0][1], finish("alone", None, 6)[1]) < 1e-9


def test_changed_global_batch_is_reported(runs, caplog):
    shutil.copytree(runs[0] / "ddp", "run")
    finish("run", None, 3)
    assert "global_batch: 6 -> 3" in caplog.text


@needs_fsdp
def test_sharded_checkpoints_are_pruned_and_damage_is_passed_over(runs, caplog):
    shutil.copytree(runs[0] / "several", "run")
    shards = sorted(Path("run/checkpoints").glob("*.shards"))
    assert [folder.name[:13] for folder in shards] == ["step-00000003", "step-00000004"]
    victim = next(shards[1].glob("__1_*"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"!")
    load_weights(model := mlp(seed=3), "run", "last")
    assert "wrong checksum" in caplog.text
    alone = make(accumulate=2, max_steps=3)
    alone.fit()
    assert distance(model, alone.model) < 1e-9


@needs_fsdp
def test_shards_index_may_not_hold_other_objects(runs):
    import zlib

    shutil.copytree(runs[0] / "fsdp", "run")
    saved = newest("run")
    payload = pickle.dumps(collections.ChainMap())
    Path("run/checkpoints", saved["shards"]["folder"], ".metadata").write_bytes(payload)
    saved["shards"]["crc32"][".metadata"] = zlib.crc32(payload)
    torch.save(saved, "run/checkpoints/step-00000003.pt")
    with pytest.raises(CheckpointError, match="ChainMap has no place"):
        load_weights(mlp(), "run", "last")
