"""A checkpoint is scored with its own attributes, and the trainer then gets its own back."""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from tests.support import Regression, assert_identical, hook, loader, make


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


def test_records_that_a_hook_keeps_lose_no_entry_to_a_test():
    class Recording(Scaled):
        def on_fit_start(self):
            self.scores, self.recent = [], deque(maxlen=3)
            self.by_name, self.state.extra["scores"] = defaultdict(list), []
            self.distinct, self.ranked, self.joined, self.nested = set(), [], np.zeros(0), [[]]

        def on_epoch_start(self):
            self.scale = 10.0**self.state.epoch

        def on_valid_start(self):
            self.outputs = []

        def on_valid_end(self, metrics):
            records = self.scores, self.recent, self.by_name["loss"], self.state.extra["scores"]
            for record in (*records, self.outputs):
                record.append(metrics["valid/loss"])
            self.distinct.add(metrics["valid/loss"])
            self.ranked = sorted([*self.ranked, metrics["valid/loss"]])
            self.joined = np.append(self.joined, metrics["valid/loss"])
            self.nested[0].append(metrics["valid/loss"])

    (trainer := make(Recording, valid=loader(), run_dir="run", max_epochs=3)).fit()
    before, scores = list(trainer.scores), trainer.scores
    after = [*before, trainer.test(loader(8))["test/loss"]]
    assert len(before) == 3 and trainer.scores is scores
    assert trainer.scores == trainer.by_name["loss"] == trainer.state.extra["scores"] == after
    assert (list(trainer.recent), trainer.outputs) == (after[1:], after[3:])
    assert trainer.distinct == set(after) and trainer.ranked == sorted(after)
    assert trainer.joined.tolist() == trainer.nested[0] == after


class Worsening(Scaled):
    """Its first epoch is its best."""

    def on_epoch_start(self):
        self.scale = 10.0**self.state.epoch


def fitted(cls, **options):
    (trainer := make(cls, valid=loader(), run_dir="run", max_epochs=3, seed=0, **options)).fit()
    return trainer


def test_forward_hook_goes_on_filling_the_trainers_containers():
    class Tapped(Worsening):
        def on_fit_start(self):
            self.by_layer, self.listed = by_layer, listed
            self.model.register_forward_hook(tap)

        def valid_step(self, batch):
            self.listed.clear()
            loss = self.train_step(batch)
            errors = [(x - batch[1]).square().mean() for x in (by_layer["last"], self.listed[0])]
            assert self.by_layer["last"] is self.listed[0]
            return {"loss": loss, "tapped": sum(errors) / 2}

    def tap(layer, inputs, output):
        by_layer["last"], listed[:] = output.detach(), []
        listed.append(by_layer["last"])

    by_layer, listed = {}, []
    scores = (trainer := fitted(Tapped)).test(loader(8))
    assert scores["test/tapped"] == pytest.approx(scores["test/loss"])
    assert trainer.by_layer is by_layer and trainer.listed is listed


def test_outputs_that_are_collected_in_place_are_those_of_the_lent_weights():
    class Collecting(Worsening):
        def on_fit_start(self):
            self.losses, self.total = [], torch.zeros((), dtype=torch.float64)

        def on_valid_start(self):
            self.losses.clear()
            self.total.zero_()

        def valid_step(self, batch):
            self.losses.append(loss := self.train_step(batch))
            self.total += loss
            return loss

    best = (trainer := fitted(Collecting)).validate(weights="best")["valid/loss"]
    assert [sum(trainer.losses).item(), trainer.total.item()] == pytest.approx([5 * best] * 2)


def test_callbacks_sum_goes_on_from_its_latest_value():
    class Counting:
        total = 0.0

        def on_valid_end(self, trainer, metrics):
            self.total += 1

    fitted(Worsening, callbacks=[counting := Counting()]).test(loader())
    assert counting.total == 4


def test_test_within_a_fit_leaves_the_steps_state_alone():
    class Drifting(Worsening):
        def on_fit_start(self):
            self.mean, self.recent = torch.zeros(1, dtype=torch.float64), []

        def train_step(self, batch):
            self.mean.lerp_(batch[1].mean(0), 0.1)
            self.recent.append(1)
            return len(self.recent) * super().train_step([batch[0], batch[1] - self.mean])

    def run(run_dir, tests):
        testing = hook(on_epoch_end=lambda t: tests and t.state.epoch > 1 and t.test(loader()))
        options = {"run_dir": run_dir, "max_epochs": 4, "seed": 0}
        (trainer := make(Drifting, valid=loader(), callbacks=[testing], **options)).fit()
        return trainer.model.state_dict()

    assert_identical(run("tested", True), run("plain", False))


def test_thresholds_that_validation_tunes_are_lent():
    class Tuning(Worsening):
        def on_valid_end(self, metrics):
            self.thresholds = {"first": self.scale}

        def predict_step(self, batch):
            return torch.full([len(batch[0])], self.thresholds["first"])

    assert (trainer := fitted(Tuning)).predict(loader(), weights="best").unique().item() == 1
    assert trainer.thresholds == {"first": 100}


@pytest.mark.parametrize(
    ("chosen", "length"), [(lambda epoch: [epoch] * epoch, 1), (lambda epoch: [0] * (9 - epoch), 8)]
)
def test_value_that_validation_replaces_is_lent_whatever_its_length(chosen, length):
    class Selecting(Worsening):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.features = [0] * 9

        def on_valid_end(self, metrics):
            self.features = chosen(self.state.step // 5)

        def predict_step(self, batch):
            return torch.full([len(batch[0])], len(self.features))

    for trainer in (fitted(Selecting), make(Selecting, run_dir="run")):
        assert trainer.predict(loader(), weights="best").unique().item() == length


def test_curves_that_steps_and_validations_share_lose_no_entry():
    class Plotting(Worsening):
        def on_fit_start(self):
            self.curves = {"train": [], "valid": []}

        def on_step_end(self):
            self.curves["train"].append(self.state.step)

        def on_valid_end(self, metrics):
            self.curves["valid"].append(self.state.step)

    (trainer := fitted(Plotting)).test(loader())
    assert trainer.curves == {"train": [*range(1, 16)], "valid": [5, 10, 15, 15]}
