import os
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from tests.distributed.ranks import run_cases
from tests.support import QUIET, assert_identical, succeed
from treadle import ConfigError, SupervisedTrainer, Trainer
from treadle.metrics import Gathered

Pair = namedtuple("Pair", "x y")
ROWS = torch.arange(36.0).reshape(9, 4)
NAMES = np.array(["ox", "cat", "heron"])


def predict(step, batch_size=4, data=ROWS, config=(), **options):
    trainer = Trainer(nn.Linear(4, 1), config=QUIET | dict(config))
    trainer.predict_step = step
    return trainer.predict(DataLoader(data, batch_size, **options))


def everything(x):
    names = [str(NAMES[int(row[0]) % 3]) for row in x]
    return {
        "heads": [x * 2, x[:, 0].bfloat16()],
        "pair": Pair(x.T.T[:, ::2], names),
        "array": x.numpy() > 7,
        "strings": np.array(names),
        "objects": np.array(names, dtype=object),
        "nothing": None,
    }


def listed(output):
    return {
        k: (v.dtype.kind, v.tolist()) if isinstance(v, np.ndarray) else v for k, v in output.items()
    }


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_output_is_that_of_one_big_batch(batch_size, shuffle):
    got = predict(everything, batch_size, shuffle=shuffle)
    assert_identical(listed(got), listed(everything(ROWS)))
    assert type(got["pair"]) is Pair and type(got["heads"]) is list


def test_ranks_give_the_same(tmp_path):
    for got in run_cases(2, {0: (predict, everything, 2)}, tmp_path)[0]:
        assert_identical(listed(got), listed(everything(ROWS)))


def test_ragged_rows_and_entries_for_each_sample_become_lists():
    assert [len(row) for row in predict(lambda x: x[:, : len(x)])] == [4] * 8 + [1]
    assert_identical(predict(lambda x: [{"row": row} for row in x]), [{"row": r} for r in ROWS])
    assert predict(lambda x: x.sum()).shape == (3,)


@pytest.mark.parametrize("step", [lambda x: [x, -x, x, -x], list])
def test_a_list_that_may_be_of_heads_or_of_samples_is_refused_without_another_call(step):
    calls = []
    with pytest.raises(ConfigError, match="Have predict_step return heads as a tuple"):
        predict(lambda x: calls.append(x) or step(x), 4, ROWS[:8])
    assert len(calls) == 2


def test_output_without_a_row_for_each_sample_is_in_dataset_order_or_refused():
    trainer = Trainer(nn.Linear(4, 1), config=QUIET)
    trainer.predict_step = lambda x: x.flatten()
    assert torch.equal(trainer.predict(DataLoader(ROWS, 4, shuffle=True)), ROWS.flatten())
    with pytest.raises(ConfigError, match="dataset order"):
        trainer.predict(DataLoader(ROWS, 4, sampler=SubsetRandomSampler(range(9))))


def test_an_output_that_the_next_batch_overwrites_is_copied():
    reused = torch.empty(3, 4)
    assert torch.equal(predict(lambda x: reused.copy_(x), 3), ROWS)


def test_another_structure_is_refused_at_its_batch():
    seen = []

    def step(x):
        seen.append(x)
        return {"a": {"b": x} if len(seen) == 1 else {"c": x}}

    with pytest.raises(ConfigError, match=r"batch 1: its output\['a'\] has entries c"):
        predict(step, 1)
    assert len(seen) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_from_workers_hold_no_file_descriptors():
    counts = []
    predict(
        lambda x: counts.append(len(os.listdir("/proc/self/fd"))) or x,  # noqa: PTH208
        1,
        torch.ones(80, 4),
        num_workers=1,
    )
    assert max(counts) - counts[0] < 10


MEMORY = """
import torch, treadle
from treadle.system.devices import peak_process_memory_mb as peak
trainer = treadle.Trainer(torch.nn.Linear(1, 1), config={"device": "cpu"})
trainer.predict_step = lambda x: torch.ones(len(x), 4, 250_000)[:, 0]
trainer.predict([torch.ones(2)] * 2)
before = peak()
print(trainer.predict([torch.ones(2)] * 150).nbytes / 1e6, peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="goes by glibc's realloc")
def test_memory_is_the_result_and_little_more():
    result, grown = map(float, succeed("-c", MEMORY).stdout.split())
    assert result == 300 and grown < 1.4 * result


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class Needy(Masked):
    def forward(self, x, mask):
        return super().forward(x, mask)


def test_an_unlabelled_batch_loses_no_input():
    mask, target = torch.zeros(9, 4), ROWS[:, :1]

    def supervised(model):
        config = QUIET | {"max_steps": 1}
        return SupervisedTrainer(model, [(ROWS, mask, target)], None, config, loss=F.mse_loss)

    (trained := supervised(Masked(4, 1))).fit()
    untrained = [
        supervised(Masked(4, 1)),
        supervised(Needy(4, 1)),
        Trainer(Needy(4, 1), config=QUIET),
    ]
    for trainer in (trained, *untrained):
        for batch in ((ROWS, mask), (ROWS, mask, target)):
            assert torch.equal(trainer.predict([batch]), trainer.model(ROWS, mask))


@pytest.mark.parametrize("cls", [Trainer, SupervisedTrainer])
def test_entry_that_may_be_a_target_or_an_input_is_refused(cls):
    with pytest.raises(ConfigError, match="model's 'mask'"):
        cls(Masked(4, 1), config=QUIET).predict([(ROWS, ROWS)])


def test_gathered_in_a_prediction_has_the_datasets_order():
    seen = Gathered(lambda rows: rows)
    trainer = Trainer(nn.Linear(4, 1), config=QUIET)
    trainer.predict_step = lambda batch: seen.update(batch) or batch
    batches = torch.utils.data.BatchSampler(SubsetRandomSampler(range(9)), 2, False)
    predicted = trainer.predict(DataLoader(ROWS, batch_sampler=batches))
    assert torch.equal(predicted, ROWS) and torch.equal(seen.compute(), ROWS)
