import math

import pytest

from tests.optim.test_factory import GROUPS
from tests.support import Regression, hook, loader, make
from treadle import ConfigError


def observed(read, **config):
    values = []
    make(
        callbacks=[hook(before_update=lambda trainer: values.append(read(trainer)))], **config
    ).fit()
    return values


@pytest.mark.parametrize("warmup", ["5 steps", "1 epoch", "20 samples", "25%"])
@pytest.mark.parametrize("decay", ["cosine", "linear", "constant"])
def test_warm_up_hold_and_decay(warmup, decay):
    shape = {
        "start": 0.01,
        "peak": 0.1,
        "end": 0.02,
        "warmup": warmup,
        "hold": "3 steps",
        "decay": decay,
    }
    left = {"cosine": lambda u: (1 + math.cos(math.pi * u)) / 2, "linear": lambda u: 1 - u}
    expected = [0.01 + 0.09 * t / 5 for t in range(5)] + [0.1] * 3
    expected += [0.02 + 0.08 * left.get(decay, lambda u: 1)(t / 12) for t in range(12)]
    found = observed(
        lambda t: t.optimizer.param_groups[0]["lr"], schedules={"lr": shape}, max_epochs=4
    )
    assert found == pytest.approx(expected, abs=1e-15)


def test_groups_keep_their_ratios_and_no_decay_stays_none():
    def read(trainer):
        return {
            g["name"]: (g["lr"], g["weight_decay"], g["betas"][0])
            for g in trainer.optimizer.param_groups
        }

    schedules = {
        "lr": {"warmup": "2 steps"},
        "weight_decay": {"start": 0.2, "peak": 0.4, "warmup": "2 steps"},
        "beta1": {"start": 0.5, "warmup": "2 steps"},
    }
    groups = observed(read, optimizer={"weight_decay": 0.1, "groups": GROUPS}, schedules=schedules)[
        1
    ]
    assert groups["default"] == pytest.approx((5e-4, 0.3, 0.7))
    assert groups["backbone+group1"] == pytest.approx((5e-5, 0, 0.7))


def test_named_scalar_is_read_from_scheduled():
    schedules = {"kl": {"peak": 1, "warmup": "4 steps", "decay": "constant"}}
    assert observed(lambda t: t.scheduled["kl"], schedules=schedules, max_steps=6) == [
        0,
        0.25,
        0.5,
        0.75,
        1,
        1,
    ]


def test_run_of_unknown_batches_is_counted_in_samples():
    schedules = {"kl": {"peak": 1, "warmup": "50%", "decay": "linear"}}
    found = observed(
        lambda t: t.scheduled["kl"], train=list(loader()), schedules=schedules, max_samples=16
    )
    assert found == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"schedules": {"lr": {"warmup": "3 epochs"}}}, "longer than the run"),
        ({"schedules": {"lr": {}}, "scheduler": "CosineAnnealingLR"}, "would both set lr"),
        ({"schedules": {"kl": {}}}, "needs a peak"),
        ({"schedules": {"momentum": {}}}, "AdamW has no setting 'momentum'"),
        ({"schedules": {"lr": {}}, "max_time": "1 h"}, "Set max_steps"),
    ],
)
def test_impossible_schedules_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        make(**config).fit()


def test_named_scalar_is_logged_and_is_there_without_training():
    class Weighted(Regression):
        def valid_step(self, batch):
            return self.scheduled["kl"]

    schedules = {"kl": {"peak": 2, "warmup": "20 steps", "decay": "constant"}}
    trainer = make(Weighted, schedules=schedules, max_steps=20, log_every="5 steps")
    assert trainer.validate(loader()) == {"valid/loss": 2}
    assert trainer.fit().history[0]["train/scheduled/kl"] == 0.5
    with pytest.raises(KeyError, match="has: kl"):
        trainer.scheduled["beta"]
