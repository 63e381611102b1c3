import pytest
import torch

from tests.support import Regression, checkpoints, distance, hook, loader, make, mlp, newest, points
from treadle import load_weights


class PerSet(Regression):
    def valid_step(self, batch):
        self.log("first", batch[0][0, 0])
        return {"loss": -self.state.step, "score": -abs(self.state.step - 6)}


def test_each_set_has_its_own_interval_limit_start_and_best():
    rounds = []
    watch = hook(
        on_valid_end=lambda t, metrics: rounds.append(
            (t.state.step, {k.split("/")[0] for k in metrics})
        )
    )
    own = {
        "every": "3 steps",
        "at_start": True,
        "max_batches": 1,
        "monitor": "score",
        "mode": "max",
        "top_k": 2,
    }
    sets = {"full": loader(), "quick": loader()}
    result = make(
        PerSet, valid=sets, callbacks=[watch], validation={"quick": own}, validate_every="6 steps"
    ).fit()
    both = {"full", "quick"}
    assert rounds == [(0, {"quick"}), (3, {"quick"}), (6, both), (9, {"quick"}), (10, both)]
    assert (
        result.metrics["quick/first"] == points().tensors[0][0, 0] != result.metrics["full/first"]
    )
    assert checkpoints(result.run_dir) == [3, 6, 10] and result.best_checkpoint.name.endswith(
        "10.pt"
    )
    load_weights(model := mlp(), result.run_dir, "quick")
    assert (
        distance(model, torch.load(result.run_dir / "checkpoints/step-00000006.pt")["model"]) == 0
    )


def test_metric_added_by_a_hook_or_the_mean_of_sets_can_be_monitored():
    add = hook(
        on_valid_end=lambda t, metrics: metrics.update(gap=torch.tensor(2.0 - t.state.epoch))
    )
    options = {
        "valid": {"a": loader(4), "b": loader(9)},
        "callbacks": [add],
        "mean_over_sets": ["loss"],
    }
    assert make(monitor="gap", mode="min", **options).fit().best_metric == 0
    result = make(monitor="mean/loss", **options).fit()
    assert result.best_metric == (result.metrics["a/loss"] + result.metrics["b/loss"]) / 2


def test_pictures_come_from_the_chosen_batches():
    drawn = []

    class Drawing(Regression):
        def log_pictures(self, batch, name):
            assert not self.model.training
            drawn.append((self.state.step, name, batch[0][0, 0].item()))

    make(
        Drawing,
        valid=loader(),
        pictures={"batches": [1, 3], "train_every": "3 steps"},
        max_epochs=1,
    ).fit()
    x = points().tensors[0][:, 0].tolist()
    assert drawn == [
        (3, "train", x[8]),
        (5, "valid/batch1", x[4]),
        (5, "valid/batch3", x[12]),
        (5, "train", x[16]),
    ]


def test_validate_may_be_called_from_a_hook_without_changing_the_run():
    def run(*callbacks):
        trainer = make(model=mlp(noisy=True), callbacks=callbacks, seed=0)
        return trainer.fit().metrics["train/loss"], trainer.model

    peeking, plain = run(hook(on_step_end=lambda trainer: trainer.validate(loader()))), run()
    assert peeking[0] == pytest.approx(plain[0], abs=0) and distance(peeking[1], plain[1]) == 0


def test_each_metric_has_its_own_mode():
    own = {"a": {"monitor": "score", "mode": "max"}, "b": {"top_k": 1}}
    options = {"valid": {"a": loader(), "b": loader()}, "scheduler": "ReduceLROnPlateau"}
    for chosen in (
        {"validation": own},
        {"validation": {"b": own["b"]}, "monitor": "a/score", "mode": "max"},
    ):
        trainer = make(PerSet, **options, **chosen)
        best = newest(trainer.fit().run_dir)["ledger"]["best"]
        assert (best["a/score"][0]["step"], best["b/loss"][0]["step"]) == (5, 10)
        assert trainer.scheduler.mode == "max"


def test_module_with_two_parents_keeps_its_mode():
    trainer = make(valid=loader())
    trainer.teacher = mlp(noisy=True)
    trainer.criterion = torch.nn.Sequential(trainer.teacher)
    trainer.teacher.eval()[0].train()
    modes = [module.training for module in trainer.criterion.modules()]
    trainer.fit()
    assert [module.training for module in trainer.criterion.modules()] == modes


def test_logged_value_is_not_mixed_into_a_returned_one():
    class Logging(Regression):
        def train_step(self, batch):
            self.log("loss", 100.0)
            return super().train_step(batch)

    ours, plain = (make(cls, valid=loader()).fit().metrics for cls in (Logging, Regression))
    assert (ours["train/loss"], ours["valid/loss"]) == (plain["train/loss"], plain["valid/loss"])
