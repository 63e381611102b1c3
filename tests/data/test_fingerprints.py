"""A resume is exact, or refuses other data; and what else keeps it exact."""

import io
import logging
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from tests.distributed.ranks import run_cases
from tests.support import Augmented, Regression, distance, hook, loader, make, mlp, points
from treadle import ConfigError


class Hidden(Augmented):
    """Nothing that it holds tells of `shift`."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def __getitem__(self, index):
        return super().__getitem__((index + self.shift) % len(self))


class Stream:
    def __init__(self, shift):
        self.shift = shift

    def __iter__(self):
        return iter(DataLoader(Hidden(self.shift), 4))


DATA = {
    "fold": lambda k: DataLoader(Subset(points(24), [n for n in range(24) if n % 6 != k]), 4),
    "tensors": lambda k: DataLoader(points(seed=k), 4, shuffle=True),
    "repacked": lambda k: DataLoader(Hidden(k), 4, shuffle=True),
    "stream": Stream,
}


def run_on(train, steps, **options):
    return make(train=train, max_steps=steps, run_dir="run", **options).fit()


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("limits", [(7, 9), (10, 10)], ids=["continued", "finished"])
def test_other_data_are_refused_if_that_is_certain_and_the_same_are_not(kind, limits, caplog):
    run_on(DATA[kind](0), limits[0])
    is_in_memory = kind in ("fold", "tensors")
    if is_in_memory or limits[0] == limits[1]:
        with pytest.raises(ConfigError, match="other training data" if is_in_memory else "loss is"):
            run_on(DATA[kind](1), limits[1])
        assert run_on(DATA[kind](0), limits[1]).steps == limits[1]
    assert run_on(DATA[kind](1), 12, resume="run" if is_in_memory else True).steps == 12
    assert is_in_memory or limits[0] == 10 or "not the one that was about to come" in caplog.text


class Files(Dataset):
    def __init__(self, node, rows):
        self.paths = [f"/{node}/{n}.pt" for n in range(rows)]
        random.Random(node).shuffle(self.paths)
        self.labels = [int(Path(path).stem) % 3 for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return points(1, seed=int(Path(self.paths[index]).stem))[0]


class Redrawn(Augmented):
    def __init__(self, rows):
        super().__init__(rows)
        self.set_epoch(None)

    def set_epoch(self, epoch):
        self.partners = np.random.default_rng(epoch).integers(len(self), size=len(self))


def rounded(node, rows):
    return TensorDataset(*(x * (1 + 1e-7 * node) for x in points(rows).tensors))


SAME_DATA = {
    "rounding": rounded,
    "order of files": Files,
    "order of rows": lambda node, rows: [points(rows)[n] for n in range(rows)[:: 2 * node - 3]],
    "order of a split": lambda node, rows: Subset(points(rows), range(4, rows)[:: 2 * node - 3]),
    "set_epoch": lambda node, rows: Redrawn(rows),
}


@pytest.mark.parametrize("rows", [20, 2000])
@pytest.mark.parametrize("kind", SAME_DATA)
@pytest.mark.parametrize("limits", [(3, 6), (6, 6)], ids=["continued", "finished"])
def test_same_data_on_another_machine_are_never_refused(kind, limits, rows):
    for node, steps in zip((1, 2), limits, strict=True):
        assert run_on(DataLoader(SAME_DATA[kind](node, rows), 4), steps).steps == steps


def test_tokens_that_are_joined_in_another_order_are_the_same_data():
    documents = torch.randint(9, (2, 3 * 10**6 + 2)).double() * torch.tensor([[1], [5]])
    documents[0, ::2] = 0
    for order, steps in (([0, 1], 2), ([1, 0], 4)):
        rows = documents[order].flatten()[1:-3].view(-1, 4) / 50
        assert run_on(DataLoader(TensorDataset(rows, rows[:, :1] * 0), 4), steps).steps == steps


def test_second_fit_on_the_same_dataset_compares_only_its_length():
    data = points()
    run_on(DataLoader(data, 4), 3)
    data.tensors[1].add_(1)
    assert run_on(DataLoader(data, 4), 6).steps == 6
    data.tensors = tuple(x[:16] for x in data.tensors)
    with pytest.raises(ConfigError, match="other training data"):
        run_on(DataLoader(data, 4), 9)


def test_another_batch_size_is_not_other_data():
    for steps, size in ((3, 4), (6, 3)):
        result = make(train=DataLoader(Augmented(), size), max_steps=steps, run_dir="run").fit()
    assert result.steps == 6


def told(own_half):
    logging.getLogger("treadle").addHandler(logging.StreamHandler(said := io.StringIO()))
    start = int(os.environ["RANK"]) if own_half else 0
    make(train=DataLoader(list(points(40))[start::2], 4)).fit()
    return "ranks' datasets differ" in said.getvalue()


@pytest.mark.slow
def test_ranks_whose_datasets_differ_are_told(tmp_path):
    found = run_cases(2, {on: (told, on) for on in (False, True)}, tmp_path)
    assert found[True][0] and not found[False][0]


class Stamped(Augmented):
    epoch = -1

    def __getitem__(self, index):
        return self.points[index][0], torch.tensor([float(self.epoch)], dtype=torch.float64)


class Listening(Stamped):
    def set_epoch(self, epoch):
        self.epoch = epoch


def stamps(train, valid=None, callbacks=(), **options):
    class Noting(Regression):
        def train_step(self, batch):
            found.extend(batch[1].unique().tolist() if self.model.training else [])
            return super().train_step(batch)

    found = []
    make(Noting, train=train, valid=valid, callbacks=callbacks, max_epochs=3, **options).fit()
    return found


def test_set_epoch_reaches_nested_datasets_also_one_that_validation_shares():
    shared = Listening(12)
    train = DataLoader(ConcatDataset([Subset(shared, range(8)), Listening(4)]), 4)
    valid = DataLoader(Subset(shared, range(8, 12)), 4)
    assert stamps(train, valid, validate_every="1 step") == [0] * 3 + [1] * 3 + [2] * 3


def test_persistent_workers_see_what_on_epoch_start_changes():
    train = DataLoader(Stamped(4), 4, num_workers=1, persistent_workers=True)
    stamp = hook(on_epoch_start=lambda t: setattr(train.dataset, "epoch", t.state.epoch))
    assert stamps(train, callbacks=[stamp]) == [0, 1, 2]


class Positioned(IterableDataset):
    def __init__(self, dress=int):
        self.position, self.loaded, self.dress = 0, 0, dress

    def __iter__(self):
        while self.position < 30:
            self.position, self.loaded = self.position + 1, self.loaded + 1
            yield points(30)[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.dress(self.position)}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("stop", [5, 8])
@pytest.mark.parametrize("dress", [int, np.int64], ids=["savable", "not savable"])
def test_datasets_own_state_is_used_if_it_can_be_saved(stop, dress):
    models = []
    for run_dir, steps in (("whole", 12), ("run", stop), ("run", 12)):
        data = Positioned(dress)
        make(
            model=(model := mlp()), train=DataLoader(data, 4), max_steps=steps, run_dir=run_dir
        ).fit()
        models.append(model)
    assert distance(models[0], models[2]) == 0
    assert (data.loaded <= 4 * (13 - stop)) == (dress is int or stop == 8)


def test_sampler_of_index_lists_counts_its_samples():
    data = points(24)
    lists = BatchSampler(SequentialSampler(data), 8, False)
    trainer = make(
        train=DataLoader(data, sampler=lists, collate_fn=lambda one: one[0]), max_samples=40
    )
    assert trainer.fit().steps == 5 and trainer.state.samples == 40


def test_torchmetrics_state_survives_a_resume_and_a_repeated_reset():
    class Counting(Regression):
        def on_epoch_start(self):
            self.seen.reset()

        def train_step(self, batch):
            self.seen.update(batch[1])
            return super().train_step(batch)

    for steps in (2, 4):
        trainer = make(Counting, max_steps=steps, run_dir="run")
        trainer.seen = torchmetrics.MetricCollection({"all": torchmetrics.CatMetric()})
        trainer.fit()
    assert len(trainer.seen.compute()["all"]) == 16


def test_validation_leaves_buffers_as_it_found_them_but_its_hooks_may_set_them():
    class Centred(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(4, 1, dtype=torch.float64)
            self.register_buffer("centre", torch.zeros(1, dtype=torch.float64))
            self.register_buffer("rounds", torch.tensor(0))

        def forward(self, x):
            centred = (output := super().forward(x)) - self.centre
            self.centre.lerp_(output.detach().mean(0), 0.1)
            return centred

    count = hook(on_valid_end=lambda trainer, metrics: trainer.model.rounds.add_(1))
    make(model=(plain := Centred())).fit()
    make(model=(validated := Centred()), valid=loader(), callbacks=[count]).fit()
    assert torch.equal(plain.weight, validated.weight) and validated.rounds == 2
