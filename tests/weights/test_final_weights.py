import pytest

from tests.support import Regression, distance, hook, loader, make, mlp, rows, weights
from treadle import ConfigError, load_weights


class Worsening(Regression):
    def valid_step(self, batch):
        return {"loss": self.state.step, "error": self.train_step(batch)}

    def on_valid_end(self, metrics):
        if "valid/error" in metrics:
            metrics["valid/twice"] = 2 * metrics["valid/error"]


def run(**options):
    return make(Worsening, valid=loader(), ema={"decay": 0.5}, run_dir="run", **options)


def error_of(which):
    load_weights(model := mlp(), "run", which, ema=True)
    return make(model=model).validate(loader(12))["valid/loss"]


def test_the_best_checkpoint_is_scored_and_logged_and_nothing_else_changes():
    (trainer := run()).fit()
    before, validated = weights(trainer.model), trainer.validate()
    metrics = trainer.test(loader(12))
    assert metrics["test/error"] == error_of("best") != error_of("last")
    assert metrics["test/twice"] == 2 * metrics["test/error"]
    assert distance(trainer.model, before) == 0 and trainer.validate() == validated
    assert run().test({"hard": loader(12)}, "last")["test/hard/error"] == error_of("last")
    run(max_epochs=3).fit()
    (row,) = [row for row in rows("run") if row["step"] == 10]
    assert row.keys() >= {"test/error", "test/hard/error", "valid/error", "train/loss"}


def test_it_works_in_a_hook_and_needs_a_run():
    result = run(callbacks=[hook(on_fit_end=lambda t: t.test(loader(12)))]).fit()
    assert rows(result.run_dir)[-1]["test/error"] == error_of("best")
    with pytest.raises(ConfigError, match="set run_dir"):
        make().test(loader())


def test_eval_weights_lends_the_average_during_a_run_and_after_it():
    seen = []

    def look(trainer):
        with trainer.eval_weights():
            seen.append((weights(trainer.model), trainer.model.training, trainer.validate()))

    (trainer := run(callbacks=[hook(on_epoch_end=look)])).fit()
    look(trainer)
    look(trainer)
    load_weights(average := mlp(), "run", "last", ema=True)
    for lent, training, metrics in seen[1:]:
        assert (distance(lent, average), training, metrics) == (0, False, trainer.validate())
    (plain := make()).fit()
    assert distance(trainer.model, plain.model) == 0 < distance(trainer.model, average)
    assert trainer.model.training
