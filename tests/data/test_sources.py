"""Any batch can be counted and sliced, and any kind of data gives each sample once."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
    get_worker_info,
)

from tests.distributed.ranks import run_cases
from tests.support import hook, make, stop_at
from treadle import ConfigError, Trainer
from treadle.metrics import Gathered
from treadle.system import trees

ROWS = torch.arange(1.0, 25)[:, None]
ALL = ROWS.flatten().tolist()


class Noting(Trainer):
    def on_fit_start(self):
        self.state.extra["seen"] = []

    def train_step(self, batch):
        self.state.extra["seen"].append(trees.map_tensors(lambda x: x.flatten().tolist(), batch))
        return self.model(torch.rand(1)).mean()


def seen(build, *callbacks, stops=(), cls=Noting, **options):
    """The batches that the steps get. After each of `stops`, the run is resumed with new data."""
    options = ({} if "max_steps" in options else {"max_epochs": 1}) | {"seed": 0} | options
    options["run_dir"] = options.get("run_dir") or (f"run{stops}" if stops else None)
    for more in [*([stop_at(step)] for step in stops), []]:
        trainer = make(cls, nn.Linear(1, 1), callbacks=[*callbacks, *more], **options)
        trainer.train_loader = build()
        trainer.fit()
    return trainer.state.extra["seen"]


def flat(batches):
    return [x for batch in batches for x in batch]


class Stream(IterableDataset):
    def __init__(self, rows=ROWS, by_worker=False):
        self.rows, self.by_worker = rows, by_worker

    def __iter__(self):
        worker = get_worker_info()
        yield from self.rows[worker.id :: worker.num_workers] if self.by_worker else self.rows


# Batches

IMAGES = [
    (torch.full((3, 2 + n, 1), float(n)), {"id": n, "camera": torch.eye(3)}) for n in range(5)
]


@pytest.mark.parametrize("collate", [list, lambda pairs: tuple(zip(*pairs, strict=True))])
def test_lists_of_samples_are_counted_and_sliced(collate):
    class Ids(Noting):
        def train_step(self, batch):
            about = [one for _, one in batch] if isinstance(batch, list) else batch[1]
            return super().train_step([one["id"] for one in about])

        def valid_step(self, batch):
            return len(batch if isinstance(batch, list) else batch[0])

    data = DataLoader(IMAGES, 4, collate_fn=collate)
    assert seen(lambda: data, cls=Ids, micro_batch=3) == [[0, 1], [2, 3], [4]]
    assert make(Ids).validate(data)["valid/loss"] == (4 * 4 + 1) / 5


@pytest.mark.parametrize(
    ("shape", "collate"),
    [
        ((7, 1), nn.utils.rnn.pad_sequence),
        ((2, 1), lambda pairs: torch.stack(pairs, 1).flatten(0, 1)),
        ((3, 2, 2), lambda images: {"images": images}),
    ],
    ids=["time first", "halves of pairs", "as many channels as images"],
)
def test_batch_is_never_cut_along_anything_but_its_samples(shape, collate):
    data = DataLoader(list(torch.zeros(3, *shape)), 3, collate_fn=collate)
    with pytest.raises(ConfigError, match="split_batch"):
        seen(lambda: data, micro_batch=2)


def test_split_batch_can_be_overridden():
    class TimeFirst(Noting):
        def split_batch(self, batch, size):
            return batch.split(size, 1)

        def train_step(self, batch):
            return super().train_step(batch) * 0 + self.model(batch).mean()

    def weight(**options):
        data = DataLoader(list(ROWS.view(3, 8, 1)), 3, collate_fn=nn.utils.rnn.pad_sequence)
        (trainer := make(TimeFirst, nn.Linear(1, 1), data, optimizer="SGD", **options)).fit()
        return trainer.fit().metrics["train/grad_norm"], trainer.state.samples

    assert weight(micro_batch=2) == pytest.approx(weight())


def test_none_is_skipped_and_dropped_samples_do_not_count():
    def collate(rows):
        good = [row for row in rows if row not in (3, 5, 6)]
        return default_collate(good) if good else None

    data = DataLoader(ROWS[:8], 2, collate_fn=collate)
    assert seen(lambda: data) == [[1, 2], [4], [7, 8]]
    trainer = make(Noting, nn.Linear(1, 1))
    trainer.valid_step = lambda x: x.mean()
    assert trainer.validate(data)["valid/loss"] == pytest.approx(22 / 5)
    assert len(trainer.predict(data)) == 5


def test_predict_keeps_a_listed_order():
    trainer = make(Noting)
    trainer.predict_step = lambda x: x
    assert trainer.predict(DataLoader(ROWS, 2, sampler=[7, 2, 5])).flatten().tolist() == [8, 3, 6]


# Kinds of train_loader


def test_function_is_seeded_by_position_and_resumes_without_replay():
    calls = []

    def get_batch():
        calls.append(1)
        return torch.rand(2) + random.random()

    whole = seen(lambda: get_batch, max_steps=6)
    assert seen(lambda: get_batch, stops=[4], max_steps=6) == whole and len(calls) == 12
    assert len(set(flat(whole))) == 12


def test_without_a_loader_the_step_gets_none():
    assert seen(lambda: None, stops=[2], max_epochs=2, steps_per_epoch=2) == [None] * 4
    with pytest.raises(ConfigError, match="max_epochs would never be reached"):
        seen(lambda: None)


SHORT = {
    "loader": lambda: DataLoader(-ROWS[:5], 2, shuffle=True),
    "list": lambda: list((-ROWS[:5]).split(2)),
}


@pytest.mark.parametrize("kind", ["loader", "list"])
def test_dict_of_loaders_runs_for_the_longest_and_cycles_the_others(kind):
    def build():
        return {"short": SHORT[kind](), "long": DataLoader(ROWS, 3, shuffle=True)}

    whole = seen(build, max_epochs=2)
    assert len(whole) == 16 and sorted(flat(one["long"] for one in whole[:8])) == ALL
    assert sorted(flat(one["short"] for one in whole[:6])) == sorted([-1, -2, -3, -4, -5] * 2)
    assert seen(build, stops=[2, 4, 8, 11], max_epochs=2) == whole


def test_dict_may_hold_a_stream_and_a_function():
    def build():
        return {"noise": lambda: torch.rand(1), "rows": DataLoader(Stream(), 6)}

    whole = seen(build, max_epochs=2)
    assert flat(one["rows"] for one in whole) == ALL * 2
    assert seen(build, stops=[3, 5], max_epochs=2) == whole


# Each sample once


def test_workers_that_repeat_each_other_are_refused():
    with pytest.raises(ConfigError, match="get_worker_info"):
        seen(lambda: DataLoader(Stream(), 4, num_workers=2))
    assert sorted(flat(seen(lambda: DataLoader(Stream(by_worker=True), 4, num_workers=2)))) == ALL


def rank():
    return int(os.environ["RANK"])


class Share:
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(rank(), 24, 2))


def own_half():
    return ROWS[rank() :: 2]


ON_RANKS = {
    "one stream": lambda: DataLoader(Stream(), 5),
    "one list": lambda: list(ROWS.split(5)),
    "own stream": lambda: DataLoader(Stream(own_half()), 4),
    "own list": lambda: list(own_half().split(4)),
    "own sampler": lambda: DataLoader(ROWS, 4, sampler=Share()),
    "own subset": lambda: DataLoader(ROWS, 4, sampler=SubsetRandomSampler(range(rank(), 24, 2))),
    "own dataset": lambda: DataLoader(own_half(), 4, sampler=DistributedSampler(own_half(), 1, 0)),
}


def once(kind):
    trained = seen(ON_RANKS[kind], stops=[1, 2], run_dir=kind)
    trainer = make(Noting)
    trainer.valid_step = (rows := Gathered(torch.Tensor.flatten)).update
    trainer.valid_metrics = lambda: {"row": rows}
    return flat(trained), sorted(trainer.validate(ON_RANKS[kind]()).values())


def joint():
    found = seen(
        lambda: {"a": DataLoader(ROWS, 5), "b": SHORT["loader"]()}, stops=[1], run_dir="dict"
    )
    return flat(one["a"] for one in found), ALL


def called():
    return seen(lambda: lambda: torch.rand(1), max_steps=3)


class Files(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return own_half()[index]


def refusal(kind):
    sized = type("Sized", (Stream,), {"__len__": lambda self: 24})
    data = {"tensor": own_half(), "files": Files(), "sized": sized()}[kind]
    with pytest.raises(ConfigError) as caught:
        seen(lambda: DataLoader(data, 4))
    return str(caught.value)


@pytest.mark.slow
def test_each_sample_comes_once_on_ranks(tmp_path):
    cases = {kind: (once, kind) for kind in ON_RANKS} | {"dict": (joint,), "function": (called,)}
    cases |= {kind: (refusal, kind) for kind in ("tensor", "files", "sized")}
    found = run_cases(2, cases, tmp_path)
    for kind in [*ON_RANKS, "dict"]:
        (first, validated), (second, _) = found[kind]
        assert sorted(first + second) == validated == ALL, kind
    alone = seen(lambda: lambda: torch.rand(1), max_steps=6)
    assert found["function"] == [alone[0::2], alone[1::2]]
    assert all("num_replicas=1" in text for text in found["tensor"] + found["files"])
    assert all("every rank the same batches" in text for text in found["sized"])


class Median:
    def reset(self):
        self.values = []

    def update(self, x):
        self.values += x.flatten().tolist()

    def compute(self):
        return float(np.median(self.values))


def own_metric(in_hook):
    median, trainer = Median(), make(Noting)
    trainer.valid_step = lambda x: median.update(x)
    if in_hook:
        trainer.on_valid_start = median.reset
        trainer.on_valid_end = lambda metrics: metrics.update({"valid/median": median.compute()})
    else:
        trainer.valid_metrics = lambda: {"median": median}
    try:
        return trainer.validate(DataLoader(ROWS, 9))["valid/median"]
    except ConfigError as error:
        return str(error)


def with_collective(batches, **options):
    class Reducing(Trainer):
        def train_step(self, x):
            dist.all_reduce(count := torch.tensor(float(len(x))))
            return self.model(x).mean() * len(x) / count

    data = DataLoader(ROWS[: 4 * batches], 4)
    valid = data if options.pop("validates", False) else None
    try:
        return make(Reducing, nn.Linear(1, 1), data, valid, max_epochs=1, **options).fit().steps
    except ConfigError as error:
        return str(error)


def collectives():
    dropping = {"drop_last_step": True}
    return [
        with_collective(1),
        with_collective(3),
        with_collective(3, **dropping),
        with_collective(4, validates=True, **dropping),
        with_collective(5, validates=True, **dropping),
    ]


def generations():
    texts, tokens = Gathered(lambda rows: rows), Gathered(lambda rows: rows)

    def step(x):
        texts.update([f"row {int(n)}" for n in x])
        tokens.update(x.expand(-1, int(x[0])))

    trainer = make(Noting)
    trainer.valid_step = step
    trainer.validate(DataLoader(ROWS[:7], 2, shuffle=True))
    return texts.compute(), [int(row[0]) for row in tokens.compute()]


@pytest.mark.slow
def test_metrics_and_collectives_of_the_users_own_on_ranks(tmp_path):
    cases = {
        "object": (own_metric, False),
        "hook": (own_metric, True),
        "collectives": (collectives,),
    }
    found = run_cases(2, cases | {"generations": (generations,)}, tmp_path)
    assert found["object"] == [12.5] * 2 and all("Gathered" in text for text in found["hook"])
    for alone, short, dropped, even, uneven in found["collectives"]:
        assert "drop_last_step" in alone and "drop_last_step" in short and (dropped, even) == (1, 2)
        assert "calls a collective" in uneven
    wanted = [f"row {n}" for n in range(1, 8)], list(range(1, 8))
    assert [*found["generations"], generations()] == [wanted] * 3


# Resume


@pytest.mark.parametrize("size", [2, 5, 8, 30])
def test_stream_at_another_batch_size_neither_repeats_nor_skips(size):
    sizes = iter([4, size, 3])
    assert (
        flat(seen(lambda: DataLoader(Stream(), next(sizes)), stops=[3, 4], max_epochs=2)) == ALL * 2
    )


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, x):
        return x + self.rng.random()


class Transformed(Dataset):
    level = 0

    def __init__(self):
        self.transforms = [Jitter()]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transforms[0](torch.tensor([float(self.level)]))


def test_transforms_own_generator_is_fresh_exact_and_blind_to_workers():
    def build(workers):
        return lambda: DataLoader(Transformed(), 4, num_workers=workers)

    whole = seen(build(0), max_epochs=2)
    assert len(set(flat(whole))) == 24 and seen(build(2), stops=[2, 3], max_epochs=2) == whole


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_what_a_hook_changes_within_a_pass(persistent):
    def run(**options):
        level = hook(
            on_epoch_start=lambda t: setattr(t.train_loader.dataset, "level", t.state.epoch)
        )
        data = DataLoader(Transformed(), 2, **options)
        return seen(lambda: data, level, max_epochs=4, steps_per_epoch=2)

    found = run(num_workers=1, persistent_workers=persistent)
    assert found == run() and [int(batch[0]) for batch in found] == [0, 0, 1, 1, 2, 2, 3, 3]


class Experience(IterableDataset):
    def __init__(self, model):
        self.model = model

    def __iter__(self):
        while True:
            yield self.model.bias.detach().clone()


def test_stream_that_holds_the_model_is_not_read_ahead_by_a_dataloader():
    model, weights = nn.Linear(1, 1), []
    note = hook(on_step_start=lambda t: weights.append([t.model.bias.item()]))
    (trainer := make(Noting, model, DataLoader(Experience(model)), None, [note], max_steps=4)).fit()
    assert trainer.state.extra["seen"] == weights


def test_drop_last_step_drops_a_streams_short_batch_and_no_batch_that_collate_has_thinned():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(10.0).double().view(-1, 1, 1).expand(-1, 2, 4))

    def without_three(rows):
        return torch.stack([row for row in rows if row[0, 0] != 3])

    class Plain(Trainer):
        def train_step(self, batch):
            return self.model(batch).mean()

    for train, samples in [
        (DataLoader(Numbers(), 4), 8),
        (DataLoader(list(Numbers()), 4, collate_fn=without_three), 7),
    ]:
        result = make(Plain, train=train, drop_last_step=True, max_epochs=1).fit()
        assert (result.steps, result.metrics["train/samples"]) == (2, samples)
