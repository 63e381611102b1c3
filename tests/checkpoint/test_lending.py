"""A checkpoint is scored with its own attributes, and the trainer then gets its own back."""

from collections import defaultdict, deque

import pytest

from tests.support import Regression, hook, loader, make


class Scaled(Regression):
    scale = 1.0

    def train_step(self, batch):
        return self.scale * super().train_step(batch)


def test_best_weights_are_scored_with_their_own_epochs_attribute():
    class Growing(Scaled):
        def on_epoch_start(self):
            self.scale = 2.0 ** (1 + self.state.epoch)

    def build():
        return make(Growing, valid=loader(), run_dir="run", max_epochs=3, seed=0)

    result = (trainer := build()).fit()
    assert result.best_metric < result.metrics["valid/loss"]
    for one in (trainer, build()):
        assert one.test(loader())["test/loss"] == pytest.approx(result.best_metric)
    assert trainer.scale == 8
    scores = []
    for trainer.scale in (1.0, 3.0):
        scores.append(trainer.test(loader())["test/loss"])
    assert scores[1] == pytest.approx(3 * scores[0])


def switch(trainer):
    trainer.scale = 1.0 if trainer.state.step < 7 else 100


def switch_in_model(trainer):
    trainer.model.scale = 1.0 if trainer.state.step < 7 else 100


class ScaledByModel(Regression):
    def on_fit_start(self):
        self.model.scale = 1.0

    def train_step(self, batch):
        return self.model.scale * super().train_step(batch)


@pytest.mark.parametrize("name", ["on_epoch_start", "on_epoch_end", "on_step_start"])
@pytest.mark.parametrize(("cls", "change"), [(Scaled, switch), (ScaledByModel, switch_in_model)])
def test_attribute_that_changes_only_after_the_best_checkpoint(cls, change, name):
    for _ in range(2):  # The second job finds the run finished.
        options = {"run_dir": "run", "max_epochs": 3, "steps_per_epoch": 5, "seed": 0}
        options["optimizer"] = {"lr": 0.0}  # Of two equal scores, the earlier is the best.
        trainer = make(cls, valid=loader(), callbacks=[hook(**{name: change})], **options)
        result = trainer.fit()
        assert result.metrics["valid/loss"] > 10 * result.best_metric
        assert trainer.test(loader())["test/loss"] == pytest.approx(result.best_metric)
        assert trainer.validate()["valid/loss"] == pytest.approx(result.metrics["valid/loss"])


def test_best_weights_are_scored_with_a_callbacks_temperature():
    class Heating:
        temperature = 1.0

        def on_epoch_start(self, trainer):
            self.temperature *= 10

    class Heated(Regression):
        def train_step(self, batch):
            return self.callbacks[0].temperature * super().train_step(batch)

    trainer = make(Heated, valid=loader(), callbacks=[Heating()], run_dir="run", max_epochs=3)
    best = trainer.fit().best_metric
    assert trainer.test(loader())["test/loss"] == pytest.approx(best)
    assert trainer.callbacks[0].temperature == 1000


def test_attribute_that_cannot_be_lent_without_its_cache_is_named(caplog):
    class Caching(ScaledByModel):
        def on_epoch_start(self):
            self.model.scale, self.model._cache = 10.0 ** (1 + self.state.epoch), []

    (trainer := make(Caching, valid=loader(), run_dir="run", max_epochs=3)).fit()
    assert "self.model.scale" not in caplog.text
    trainer.test(loader())
    assert "Checkpoints will not restore self.model.scale" in caplog.text


def test_records_that_a_hook_keeps_lose_no_entry_to_a_test():
    class Recording(Scaled):
        def on_fit_start(self):
            self.scores, self.recent = [], deque(maxlen=3)
            self.by_name, self.state.extra["scores"] = defaultdict(list), []

        def on_epoch_start(self):
            self.scale = 10.0**self.state.epoch

        def on_valid_start(self):
            self.outputs = []

        def on_valid_end(self, metrics):
            records = self.scores, self.recent, self.by_name["loss"], self.state.extra["scores"]
            for record in (*records, self.outputs):
                record.append(metrics["valid/loss"])

    (trainer := make(Recording, valid=loader(), run_dir="run", max_epochs=3)).fit()
    before, scores = list(trainer.scores), trainer.scores
    after = [*before, trainer.test(loader(8))["test/loss"]]
    assert len(before) == 3 and trainer.scores is scores
    assert trainer.scores == trainer.by_name["loss"] == trainer.state.extra["scores"] == after
    assert (list(trainer.recent), trainer.outputs) == (after[1:], after[3:])
