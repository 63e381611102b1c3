"""Whatever reads a run gets the weights that the run scored."""

import pytest
import torch
from torch import nn

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options
from tests.support import (
    Regression,
    distance,
    hook,
    loader,
    make,
    mlp,
    weights,
)
from treadle import ConfigError, load_weights
from treadle.cli import main


class Headed(Regression):
    """Its loss depends on a trained module beside the model, and on a value that a hook changes."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.head, self.shift = nn.Linear(1, 1, dtype=torch.float64), 0.0

    def build_optimizer(self):
        return torch.optim.SGD([*self.model.parameters(), *self.head.parameters()], 0.05)

    def on_step_end(self):
        self.shift += 0.01

    def train_step(self, batch):
        return (self.head(self.model(batch[0])) + self.shift - batch[1]).square().mean()


def job(cls=Headed, **options):
    """Its best checkpoint is its first, since the highest loss counts."""
    usual = {"run_dir": "run", "ema": True, "mode": "max", "max_epochs": 3, "valid": loader(8)}
    return make(cls, **usual | options)


def score(trainer, **options):
    return trainer.validate(**options)["valid/loss"]


def test_new_trainer_on_a_run_gives_the_best_score():
    result = job().fit()
    assert result.best_metric > result.metrics["valid/loss"]
    assert score(job()) == job().test(loader(8))["test/loss"] == result.best_metric


def test_weights_chooses_for_one_call():
    result = (trainer := job(top_k=2)).fit()
    scores = [row["valid/loss"] for row in result.history if "valid/loss" in row]
    assert score(trainer, weights="best") == scores[0]
    assert score(trainer, weights=result.best_checkpoints[1]) == scores[1]
    assert score(trainer, weights="last") == score(trainer) == scores[2]
    assert trainer.test(loader(8), weights="last")["test/loss"] == scores[2]
    assert score(job(), weights="current") == score(job(run_dir=None)) != scores[0]


def test_best_weights_need_a_run():
    with pytest.raises(ConfigError, match="Call fit first"):
        score(job(run_dir=None), weights="best")


def test_every_way_to_the_weights_gives_the_best_ema():
    result = (trainer := job(Regression)).fit()
    best = torch.load(result.best_checkpoint)
    assert distance(best["ema"], best["model"]) > 0
    load_weights(loaded := mlp(1), "run")
    (started := make(model=mlp(1), init_from="run")).validate(loader())
    assert main(["export", "run", "out.pt"]) == 0
    with trainer.eval_weights("best"):
        lent = trainer.model.state_dict()
    for found in (loaded, started.model, torch.load("out.pt"), lent):
        assert distance(found, best["ema"]) == 0
    x = loader().dataset.tensors[0]
    assert torch.equal(job(Regression).predict([x]), loaded(x))


@pytest.mark.parametrize("by_config", [True, False], ids=["init_from", "load_weights"])
def test_module_that_the_run_trained_comes_with_the_model(by_config):
    best = torch.load(job().fit().best_checkpoint)
    trainer = job(run_dir="next", init_from="run" if by_config else None)
    if not by_config:
        load_weights(trainer.model, "run")
    trainer.validate()
    assert distance(trainer.head, best["self.head"]) == 0


def test_weights_that_the_user_has_edited_are_scored_as_they_stand():
    (fitted := job(Regression)).fit()
    for trainer in (fitted, job(Regression)):
        for param in trainer.model.parameters():
            nn.init.zeros_(param)
        assert score(trainer) == pytest.approx(loader(8).dataset.tensors[1].square().mean())


def test_forward_after_a_fit_does_not_drop_the_ema():
    (trainer := job(Regression, model=mlp(noisy=True))).fit()
    before = score(trainer)
    trainer.model(next(iter(loader()))[0])
    assert score(trainer) == before


def wipe(trainer):
    nn.init.zeros_(trainer.model[0].weight)
    trainer.save()


@pytest.mark.parametrize("name", ["on_epoch_end", "on_fit_end"])
def test_hook_that_changes_the_weights_leaves_the_best_checkpoint_alone(name):
    result = job(Regression, callbacks=[hook(**{name: wipe})], max_epochs=1, ema=None).fit()
    assert score(job(Regression, ema=None), weights="best") == result.best_metric
    load_weights(last := mlp(), "run", "last")
    assert not last[0].weight.any()


def test_kill_between_the_best_checkpoint_and_the_next_repeats_the_hook():
    def run(run_dir, **options):
        halve = hook(on_epoch_end=lambda t: t.model[0].weight.data.mul_(0.5))
        options |= {"monitor": "train/loss", "callbacks": [halve], "run_dir": run_dir}
        return job(Regression, keep_last="all", **options).fit()

    whole = run("whole")
    resumed = run("run", resume=whole.best_checkpoint)
    assert distance(*(torch.load(one.last_checkpoint)["model"] for one in (whole, resumed))) == 0


def test_score_from_part_of_a_set_never_outranks_one_from_all_of_it():
    dry = job(Regression, max_epochs=1, validation={"valid": {"max_batches": 1}}).fit()
    full = job(Regression).fit()
    assert full.best_metric < dry.best_metric and full.best_checkpoint != dry.best_checkpoint


def test_ema_of_a_short_run_has_left_the_initial_weights():
    initial = weights(mlp())
    (trainer := make(ema=True, max_steps=40)).fit()
    moved = distance(trainer.model, initial)
    with trainer.eval_weights():
        assert distance(trainer.model, initial) > 0.7 * moved


def on_ranks(strategy):
    def build():
        return job(Regression, run_dir=strategy, **strategy_options(strategy))

    result = (trainer := build()).fit()
    last = result.metrics["valid/loss"]
    return [result.best_metric, last], [score(build()), score(trainer, weights="last")]


@pytest.mark.slow
def test_ranks_get_the_scored_weights(tmp_path):
    for outcomes in run_cases(2, {s: (on_ranks, s) for s in STRATEGIES}, tmp_path).values():
        assert all(scored == found for scored, found in outcomes)
