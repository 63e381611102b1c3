"""When batches are loaded, with `read_ahead` on and off."""

import pytest
import torch

from tests.distributed.ranks import run_cases
from tests.support import Regression, distance, hook, loader, make, mlp, rows


class Rollouts:
    """Five batches an epoch, whose targets are what the model says at the time."""

    def __init__(self, model):
        self.model = model

    def __iter__(self):
        for x, _ in loader():
            yield x, self.model(x).detach()


class Policy(Regression):
    def train_step(self, batch):
        output = self.model(batch[0])
        self.log("lag", (output - batch[1]).abs().max())
        return output.mean()


def on_policy(limits, **options):
    for steps in limits:
        model = mlp()
        result = make(Policy, model, Rollouts(model), max_steps=steps, seed=0, **options).fit()
    return model, result.metrics["train/lag"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_by_default_each_batch_comes_from_the_weights_that_train_on_it(accumulate):
    options = {"accumulate": accumulate}
    unbroken, lag = on_policy([12], **options)
    assert lag == 0 and on_policy([12], read_ahead=True, **options)[1] > 1e-5
    assert distance(on_policy([5, 7, 12], run_dir="run", **options)[0], unbroken) == 0


def epochs(read_ahead, count):
    ends = []
    note = hook(on_epoch_end=lambda trainer: ends.append(trainer.state.step))
    options = {"read_ahead": read_ahead, "valid": loader(), "callbacks": [note], "seed": 0}
    trainer = make(train=loader(count, shuffle=True), log_every="1 epoch", max_epochs=3, **options)
    result = trainer.fit()
    return ends, rows(result.run_dir), torch.cat([p.flatten() for p in trainer.model.parameters()])


def assert_alike(ahead, lazy):
    assert ahead[:2] == lazy[:2] and len(ahead[0]) == 3 and torch.equal(ahead[2], lazy[2])


def test_epochs_end_and_are_validated_as_with_it():
    assert_alike(epochs(True, 20), epochs(False, 20))


@pytest.mark.slow
def test_so_they_do_on_two_ranks(tmp_path):
    cases = {(on, count): (epochs, on, count) for on in (True, False) for count in (20, 24)}
    found = run_cases(2, cases, tmp_path)
    for count in (20, 24):
        assert_alike(found[True, count][0], found[False, count][0])
