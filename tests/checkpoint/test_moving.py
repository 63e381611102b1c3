"""Runs that go on with another batch, other ranks or other data."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.distributed.ranks import run_cases, whole
from tests.support import Augmented, distance, hook, loader, make, mlp, points, stop_at
from treadle import ConfigError


def fixed(stop, run_dir="run", noisy=False):
    options = {"global_batch": 10, "max_epochs": 4, "seed": 0, "run_dir": run_dir}
    options["schedules"] = {"lr": {"warmup": "3 steps"}}
    model = torch.nn.Sequential(mlp(), torch.nn.Dropout(0.2 * noisy))
    train = DataLoader(Augmented(37), 2, shuffle=True)
    trainer = make(model=model, train=train, callbacks=[stop_at(stop)], **options)
    return trainer.fit().steps, whole(model)


def fewer_batches_than_ranks():
    (trainer := make(train=loader(18), global_batch=8, seed=0)).fit()
    return whole(trainer.model)


@pytest.mark.slow
def test_global_batch_moves_from_two_ranks_to_three_to_one(tmp_path):
    cases = {"first": (fixed, 5), "stopped": (fixed, 2, "noisy", True)}
    cases |= {"resumed": (fixed, 0, "noisy", True), "unbroken": (fixed, 0, "other", True)}
    two = run_cases(2, cases, tmp_path)
    assert distance(two["resumed"][0][1], two["unbroken"][0][1]) == 0
    three = run_cases(3, {"next": (fixed, 10), "few": (fewer_batches_than_ranks,)}, tmp_path)
    assert three["next"][0][0] == 10
    (steps, moved), (_, alone) = fixed(0), fixed(0, "alone")
    assert steps == 16 and distance(moved, alone) < 1e-9 < distance(moved, three["next"][0][1])
    assert distance(three["few"][2], fewer_batches_than_ranks()) < 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 10}, "multiple of train_loader's batch_size, which is 4"),
        ({"global_batch": 8, "accumulate": 2}, "Keep one"),
        ({"accumulate": 6, "drop_last_step": True}, "too little data"),
        ({"schedules": {"lr": {"hold": "1 step", "cooldown": "1 step"}}}, "hold or cooldown"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make(**options).fit()


def rates(*callbacks, train=None, **options):
    found = []
    note = hook(before_update=lambda t: found.append(t.optimizer.param_groups[0]["lr"]))
    options = {"optimizer": {"lr": 1.0, "eps": 1e9}, "run_dir": "run", "seed": 0} | options
    make(train=train or loader(80), callbacks=[note, *callbacks], **options).fit()
    return found


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_samples": 160}])
@pytest.mark.parametrize(
    "shape",
    [
        {"schedules": {"lr": {"warmup": "4 steps", "decay": "linear"}}},
        {"schedules": {"lr": {"cooldown": "25%", "decay": "sqrt"}}},
        {"scheduler": "CosineAnnealingLR"},
    ],
)
def test_schedule_follows_the_share_of_the_run_through_changes_of_the_batch(limit, shape):
    unbroken = rates(run_dir="whole", **limit | shape)
    rates(stop_at(12), **limit | shape)
    doubled = rates(stop_at(16), accumulate=2, **limit | shape)
    doubled += rates(stop_at(21), accumulate=2, **limit | shape)
    assert doubled == pytest.approx(unbroken[12:30:2], abs=1e-9)
    assert rates(**limit | shape) == pytest.approx(unbroken[30:], abs=1e-9)


def test_cooldown_holds_the_peak_and_then_falls_by_the_root():
    found = rates(max_steps=10, schedules={"lr": {"cooldown": "4 steps", "decay": "sqrt"}})
    assert found == pytest.approx([1] * 6 + [1 - (n / 4) ** 0.5 for n in range(4)])


@pytest.mark.parametrize(
    ("limit", "cooldown"), [({"max_steps": 15}, "5 steps"), ({"max_epochs": 1}, "100%")]
)
def test_cooldown_branches_onto_new_data_from_their_start(limit, cooldown, caplog):
    rates(stop_at(10), max_steps=99, schedules={"lr": {"decay": "constant"}})
    seen, new = [], DataLoader(points(20, seed=5), 4)
    note = hook(on_step_end=lambda t: seen.extend(t._treadle_session.run.data.latest[0].indices))
    options = {"resume": "run", "schedules": {"lr": {"cooldown": cooldown, "decay": "linear"}}}
    found = rates(note, train=new, run_dir="branch", **limit | options)
    assert found == pytest.approx([1, 0.8, 0.6, 0.4, 0.2]) and seen == list(range(20))
    assert "the data of train_loader" in caplog.text


def test_function_of_the_total_steps_follows_a_raised_limit():
    def build(trainer, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / trainer.total_steps)

    cls = type("Linear", (type(make()),), {"build_scheduler": build})
    rates(cls=cls, max_steps=6)
    assert rates(cls=cls, max_steps=12)[0] == 0.5
