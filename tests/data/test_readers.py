import itertools

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from tests.support import Augmented, assert_identical, distance, loader, make, newest, points
from treadle.data.loaders import make_reader
from treadle.distributed.world import World
from treadle.system import seeding


def read(data_loader, number=0, position=0, world=None):
    source = make_reader(data_loader, world or World(), 0, "loader")
    try:
        return [loaded.batch for loaded in source.batches(number, position)]
    finally:
        source.close()


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * part for part in super().__getitem__(index))


class Many(list):
    def __getitems__(self, indices):
        return [-index for index in indices]


class Negated(Subset):
    def __getitem__(self, index):
        return -super().__getitem__(index)[0]

    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize(
    "data_loader",
    [
        loader(10, 3),
        loader(10, 3, drop_last=True),
        loader(3, None),
        loader(10, 3, collate_fn=lambda rows: default_collate(rows)[0]),
        DataLoader(Subset(Subset(points(), range(19, 0, -2)), [4, 0, -1]), 2),
        DataLoader(Doubled(*points().tensors), 3),
        DataLoader(Subset(Doubled(*points().tensors), [3, 1]), 3),
        DataLoader(Negated(points(), [3, 1]), 3),
        DataLoader(Many(range(5)), 2),
        DataLoader(points(), batch_sampler=[[5, 1], [7]]),
        DataLoader({"a": 1, "b": 2}, sampler=["b", "a"]),
    ],
)
def test_loader_keeps_its_meaning(data_loader):
    assert_identical(read(data_loader), list(data_loader))


def test_tensor_dataset_is_fetched_with_one_gather(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: 1 / 0)
    assert len(read(DataLoader(Subset(points(), range(9)), 4))) == 3


def test_inherited_getitems_does_not_bypass_a_subclass():
    class Own(Many):
        def __getitem__(self, index):
            return 7

    assert read(DataLoader(Own(range(2)), 2))[0].tolist() == [7, 7]


class Marked(list):
    mark = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.mark + self.epoch


def mark(worker):
    get_worker_info().dataset.mark = 10


def test_workers_see_their_own_dataset_and_each_epoch():
    data_loader = DataLoader(
        Marked([0]), num_workers=1, worker_init_fn=mark, persistent_workers=True
    )
    source = make_reader(data_loader, World(), 0, "loader")
    assert [loaded.batch.item() for number in (0, 1) for loaded in source.batches(number)] == [
        10,
        11,
    ]
    source.close()


def test_each_epoch_has_its_own_order_and_ranks_are_dealt_whole_batches():
    data_loader = DataLoader(range(23), 3, shuffle=True)
    first = [batch.tolist() for batch in read(data_loader)]
    assert first != [batch.tolist() for batch in read(data_loader, 1)]
    for rank in range(3):
        assert [batch.tolist() for batch in read(data_loader, world=World(rank, 3))] == first[
            rank::3
        ]


def test_endless_sampler_is_drawn_lazily_and_repeatably():
    class Endless:
        def __iter__(self):
            return (int(torch.randint(20, ())) for _ in itertools.count())

    def run(run_dir, steps):
        train = DataLoader(Augmented(), 1000, sampler=Endless())
        make(train=train, steps_per_epoch=2, max_steps=steps, run_dir=run_dir, seed=0).fit()
        return newest(run_dir)["model"]

    run("run", 5)
    assert distance(run("run", 6), run("whole", 6)) == 0


def test_seeds_do_not_repeat_in_a_long_run():
    stream = seeding.derive(0, "step")
    assert len({seeding.nth(stream, step) for step in range(500_000)}) == 500_000


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("second", [torch.arange(9) > 4, list("abcdefghi")])
def test_stacked_dataset_gives_the_batches_of_torchs_own_loader(named, second):
    first = torch.rand(9, 2)
    stacked = StackDataset(x=first, y=second) if named else StackDataset(first, second)
    data = DataLoader(Subset(stacked, [8, 1, 5, 2, 0]), 2)
    ours = [loaded.batch for loaded in make_reader(data, World(), 0, "data").batches(0)]
    assert list(map(type, ours)) == list(map(type, data))
    assert_identical(ours, list(data))
