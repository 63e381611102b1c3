"""Which random numbers the ranks share, and which they must not."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.distributed.ranks import run_cases, whole
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    distance,
    hook,
    loader,
    make,
    points,
)

pytestmark = pytest.mark.slow

GENERATORS = {
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "numpy": np.random.default_rng,
    "legacy numpy": np.random.RandomState,
    "python": random.Random,
}


def draw(generator):
    if generator is None or isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


class Drawing(IterableDataset):
    """Rank 1 draws more than rank 0."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        for _ in range(2 + int(os.environ["RANK"])):
            yield (
                torch.full((4,), draw(self.generator), dtype=torch.float64),
                torch.ones(1).double(),
            )


class Noting(Regression):
    def train_step(self, batch):
        self._seen.append(batch[0].flatten()[0].item())
        return super().train_step(batch)


def seen_in_two_runs(train):
    found = []
    for _ in range(2):
        (trainer := make(Noting, train=train, max_epochs=1, seed=0))._seen = []
        trainer.fit()
        found.append(trainer._seen[:2])
    return found


def own_generator(kind, apart):
    generator = GENERATORS[kind](int(os.environ["RANK"]) if apart else 0)
    return seen_in_two_runs(DataLoader(Drawing(generator)))


def pooled(dataset, workers, kind=DataLoader, **options):
    context = "fork" if workers else None
    return kind(dataset, num_workers=workers, multiprocessing_context=context, **options)


def global_generator(workers, seeded=False):
    generator = torch.Generator().manual_seed(0) if seeded else None
    return seen_in_two_runs(pooled(Drawing(None), workers, generator=generator))


def augmented_by_a_worker():
    return seen_in_two_runs(pooled(Augmented(2), 1, StatefulDataLoader))


class Shuffling(IterableDataset):
    def __iter__(self):
        rows = torch.randperm(16)[int(os.environ["RANK"]) :: 2].double()
        return iter([(row.expand(4), row[None]) for row in rows])


def shuffled_then_shared(workers):
    (trainer := make(Noting, train=pooled(Shuffling(), workers), max_epochs=1))._seen = []
    trainer.fit()
    return trainer._seen


class OwnShare:
    num_replicas = 2

    def __init__(self):
        self.generator = random.Random(os.environ["RANK"])

    def __iter__(self):
        return iter(self.generator.sample(range(1000), 2))


def own_sampler():
    return seen_in_two_runs(DataLoader(points(1000), sampler=OwnShare()))


class Langevin(torch.optim.SGD):
    def step(self):
        super().step()
        shake(self.param_groups[0]["params"][0])


def shake(tensor):
    tensor.data.add_(torch.randn_like(tensor), alpha=0.01 * random.random() * np.random.rand())


def noisy_weights(where, accumulate=1):
    def method(trainer, *_):
        shake(trainer.model[0].weight.grad if where == "before_update" else trainer.model[0].weight)

    options = {"callbacks": [hook(**{where: method})]}
    if where == "optimizer":
        options = {"optimizer": {"class": Langevin, "lr": 0.01}}
    (trainer := make(valid=loader(), accumulate=accumulate, seed=0, **options)).fit()
    return whole(trainer.model)


PLACES = ("before_update", "optimizer", "on_step_end", "on_valid_end", "on_fit_end")
APART = [(own_generator, kind, True) for kind in GENERATORS]
APART += [(global_generator, 0), (global_generator, 1), (global_generator, 1, True)]
APART += [(own_sampler,), (augmented_by_a_worker,)]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    cases = APART + [(own_generator, kind, False) for kind in GENERATORS]
    cases += [(noisy_weights, where) for where in PLACES]
    cases += [(shuffled_then_shared, workers) for workers in (0, 1)]
    return run_cases(2, {case: case for case in cases}, tmp_path_factory.mktemp("randomness"))


@pytest.mark.parametrize("case", APART)
def test_ranks_that_make_their_own_data_get_different_data(found, case):
    (first, again), (other, _) = found[case]
    assert first == again and not set(first) & set(other)


@pytest.mark.parametrize("kind", GENERATORS)
def test_generator_that_was_seeded_alike_stays_alike(found, kind):
    (first, again), other = found[own_generator, kind, False]
    assert first == again and other == [first, again]


@pytest.mark.parametrize("where", PLACES)
def test_noise_outside_the_step_keeps_the_replicas_equal(found, where):
    first, second = found[noisy_weights, where]
    assert isinstance(first, dict), first
    assert_identical(first, second)
    assert distance(first, noisy_weights(where, accumulate=2)) < 1e-9


@pytest.mark.parametrize("workers", [0, 1])
def test_stream_that_shuffles_and_then_takes_its_share_loses_nothing(found, workers):
    first, second = found[shuffled_then_shared, workers]
    assert sorted(first + second) == list(range(16))
