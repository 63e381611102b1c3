import random

import pytest
import torch

from tests.support import Regression, loader, make, mlp
from tests.trainers.test_gan import gan
from treadle import ConfigError
from treadle.testing import check_trainer


def test_sound_trainer_passes_even_with_dropout():
    def build():
        model = torch.nn.Sequential(torch.nn.Dropout(), mlp())
        return make(model=model, valid=loader(), schedules={"lr": {"warmup": "8 steps"}})

    report = check_trainer(build)
    assert report and report.resume_exact and report.split_exact


def test_counter_in_a_private_attribute_is_named():
    class Counting(Regression):
        _calls = 0

        def train_step(self, batch):
            self._calls += 1
            return super().train_step(batch) * self._calls

    report = check_trainer(lambda: make(Counting))
    assert not report and report.resume_differences[0] == "self._calls"
    assert "self._calls" in str(report)


def test_private_module_that_changes_is_named():
    class Drifting(Regression):
        def on_step_end(self):
            self._teacher.bias.data += 1

    def build():
        (trainer := make(Drifting))._teacher = torch.nn.Linear(1, 1)
        return trainer

    assert check_trainer(build).resume_differences == ["self._teacher.bias"]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
def test_sum_in_place_of_a_mean_is_named_whether_or_not_the_config_splits(options):
    class Summing(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * len(batch[0])

    report = check_trainer(lambda: make(Summing, **options))
    assert report.resume_exact and report.split_exact is False and not report
    assert "treadle.Sum(loss)" in report.split_detail


def test_batch_weight_that_is_wrong_is_found():
    wrong = type("Wrong", (Regression,), {"batch_weight": lambda self, b: b[0].abs().sum()})
    assert check_trainer(lambda: make(wrong)).split_exact is False


def test_batchnorm_and_noise_are_not_blamed():
    assert check_trainer(lambda: make(model=mlp(noisy=True), train=loader(24, 8))).split_exact
    assert check_trainer(gan).split_exact


def test_shared_model_is_refused():
    model = mlp()
    with pytest.raises(ConfigError, match="new model"):
        check_trainer(lambda: make(model=model))


def test_what_an_epochs_hook_loses_is_named():
    class Annealing(Regression):
        _weight = 1.0

        def on_epoch_end(self):
            self._weight /= 2

    assert check_trainer(lambda: make(Annealing, train=loader(80))).resume_differences == [
        "self._weight"
    ]


@pytest.mark.parametrize(("noise", "exact"), [(1e-9, True), (1.0, False)])
def test_rounding_noise_is_told_from_lost_state(noise, exact):
    class Rounding(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * (1 + noise * random.SystemRandom().random())

    assert check_trainer(lambda: make(Rounding, optimizer="SGD")).resume_exact == exact
