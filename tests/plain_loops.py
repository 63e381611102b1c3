"""Holds a way of training to its plain loop: whole, accumulated, resumed and on two ranks."""

import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.distributed.ranks import run_cases, strategy_options, whole
from tests.support import QUIET, Regression, distance, mlp, points, stop_at

EPOCHS, STEPS = 4, 12


class Recipe(Regression):
    """A subclass has its `options`, what it is `given`, and the same as a `plain` loop."""

    options = {}  # noqa: RUF012
    strategies = ("ddp", "allreduce")
    new_model = staticmethod(mlp)
    data = staticmethod(lambda: points(24))

    @staticmethod
    def given(model):
        return {}

    @classmethod
    def build(cls, loader, config, callbacks):
        model = cls.new_model()
        return cls(model, loader, None, config, callbacks=callbacks, **cls.given(model))


def backward(model, batch):
    model.zero_grad()
    loss = F.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    return loss.item()


def train(recipe, batch_size=8, callbacks=(), **options):
    config = QUIET | {"max_epochs": EPOCHS, "seed": 0} | recipe.options | options
    trainer = recipe.build(DataLoader(recipe.data(), batch_size), config, callbacks)
    trainer.fit()
    return whole(trainer.model)


def expected(recipe):
    model = recipe.new_model()
    recipe.plain(model, DataLoader(recipe.data(), 8))
    return model.state_dict()


def resumed(recipe, folder, batch_size=8, **options):
    for step in (2, 3, 7):
        train(recipe, batch_size, [stop_at(step)], run_dir=folder, **options)
    return train(recipe, batch_size, run_dir=folder, **options)


def check_alone(recipe):
    wanted, got = expected(recipe), train(recipe)
    assert distance(got, wanted) < 1e-9
    assert distance(train(recipe, 4, accumulate=2), wanted) < 1e-9
    assert distance(resumed(recipe, "resumed"), got) == 0
    assert distance(train(recipe, 4), wanted) > 1e-6


def _on_a_rank(recipe, strategy):
    options = strategy_options(strategy)
    got = train(recipe, 4, **options)
    again = resumed(recipe, f"{recipe.__name__}-{strategy}", 4, **options)
    return distance(got, expected(recipe)), distance(got, again)


def check_on_ranks(recipes, folder):
    cases = {(r.__name__, s): (_on_a_rank, r, s) for r in recipes for s in r.strategies}
    for key, outcomes in run_cases(2, cases, folder).items():
        assert all(len(x) == 2 and x[0] < 1e-9 and x[1] == 0 for x in outcomes), (key, outcomes)
