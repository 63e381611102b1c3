"""Validation repeats its random numbers, and prediction does not."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import Augmented, Regression, assert_identical, final_state, hook, loader, make


class Sampling(Regression):
    def valid_step(self, batch):
        return {"loss": batch[0].mean()}

    def predict_step(self, batch):
        return torch.rand(len(batch[0]))


def test_runs_with_other_seeds_are_scored_on_the_same_data():
    def score(seed, data):
        return make(Sampling, valid=DataLoader(data, 4), seed=seed).validate()

    data = Augmented()
    assert score(0, data) == score(1, data) != score(0, data.points)


@pytest.mark.parametrize("seed", [None, 3])
def test_each_prediction_draws_anew_and_the_program_repeats(seed):
    def program(torch_seed):
        trainer = make(Sampling, seed=seed)
        torch.manual_seed(torch_seed)
        named = trainer.predict({"a": loader(), "b": loader()})
        return torch.stack([trainer.predict(loader()), trainer.predict(loader()), *named.values()])

    assert program(0).unique().numel() == 80
    assert torch.equal(program(0), program(0))
    assert torch.equal(program(0), program(1)) == (seed is not None)


def test_each_prediction_augments_anew():
    trainer, data = make(seed=0), DataLoader(Augmented(), 4)
    assert not torch.equal(trainer.predict(data), trainer.predict(data))


@pytest.mark.parametrize("name", ["on_step_end", "on_valid_end"])
def test_predictions_in_a_hook_differ_and_resume_exactly(name):
    def note(trainer, *_):
        before = torch.get_rng_state()
        draws = [trainer.predict(loader()) for _ in range(2)]
        trainer.state.extra.setdefault("draws", []).extend(draws)
        assert torch.equal(before, torch.get_rng_state())

    def run(run_dir, steps):
        options = {"callbacks": [hook(**{name: note})], "validate_every": "1 step"}
        make(Sampling, valid=loader(), **options, run_dir=run_dir, max_steps=steps, seed=0).fit()
        return final_state(run_dir)

    run("run", 2)
    assert_identical(resumed := run("run", 3), run("whole", 3))
    assert torch.cat(resumed["extra"]["draws"]).unique().numel() == 120
