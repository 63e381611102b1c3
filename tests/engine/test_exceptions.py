"""What is saved when the user's code raises."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    checkpoints,
    distance,
    final_state,
    hook,
    make,
    mlp,
    rows,
)


class Mine(Exception):
    pass


class Breaking(Augmented):
    """Raises when it is asked for a sample for the `at`-th time after those that ranks compare."""

    def __init__(self, at=None):
        super().__init__(24)
        self.at = at

    def __getitem__(self, index):
        identifying = 10 * ("RANK" in os.environ)
        if len(self.loaded) - identifying == self.at:
            raise Mine("no such file")
        return super().__getitem__(index)


class Counting(Regression):
    """`extra.fail` names a place, a step and the ranks that raise there."""

    def reach(self, place):
        where, step, ranks = self.config.extra.get("fail", (None, None, ()))
        if (where, step) == (place, self.state.step) and self.world.rank in ranks:
            raise Mine("a typo")

    def on_epoch_start(self):
        self.state.extra["epochs"] = self.state.extra.get("epochs", 0) + 1

    def on_valid_start(self):
        self.state.extra["rounds"] = self.state.extra.get("rounds", 0) + 1

    def train_step(self, batch):
        loss = super().train_step(batch) / self.state.extra["epochs"]
        self.reach("train" if self.model.training else "valid")
        return loss

    def on_step_end(self):
        self.reach("hook")


def job(run_dir="run", train_at=None, valid_at=None, fail=None, **options):
    train, valid = (
        DataLoader(Breaking(train_at), 4, shuffle=True),
        DataLoader(Breaking(valid_at), 4),
    )
    options |= {"extra": {"fail": fail}} if fail else {}
    options = {"run_dir": run_dir, "seed": 0, "max_epochs": 3, "log_every": "1 step"} | options
    return make(Counting, mlp(noisy=True), train, valid, **options)


def rescues(run_dir="run"):
    return sorted(Path(run_dir).glob("checkpoints/rescue-*.pt"))


@pytest.mark.parametrize(
    ("fault", "step", "note"),
    [
        ({"train_at": 33}, 8, "train_loader, for step 8, at batch 2 of epoch 1"),
        ({"train_at": 24}, 6, "train_loader, for step 6, at batch 0 of epoch 1"),
        ({"valid_at": 30}, 12, "validation set 'valid', after 1 batches, at step 12"),
        ({"fail": ("valid", 12, [0])}, 12, "on batch 0 of validation set 'valid', at step 12"),
    ],
)
def test_loader_or_validation_that_raises_loses_nothing(fault, step, note):
    with pytest.raises(Mine) as caught:
        job(**fault).fit()
    assert note in caught.value.__notes__[0] and len(caught.value.args) == 1
    assert checkpoints("run")[-1] == step and not rescues()
    job().fit()
    job("whole").fit()
    assert_identical(final_state("run"), final_state("whole"))
    assert rows("run") == rows("whole")


@pytest.mark.parametrize(
    ("place", "note"), [("train", "in step 8, on batch 2 of epoch 1"), ("hook", "in on_step_end")]
)
def test_step_or_hook_that_raises_leaves_a_rescue_that_is_used_only_by_name(place, note, caplog):
    with pytest.raises(Mine) as caught:
        (failed := job(fail=(place, 8, [0]))).fit()
    (path,) = rescues()
    assert note in caught.value.__notes__[0] and checkpoints("run") == [6]
    treadle.load_weights(model := mlp(1, noisy=True), path)
    assert distance(model, failed.model) == 0

    (unbroken := job("whole")).fit()
    starts = []
    note = hook(on_fit_start=lambda trainer: starts.append(trainer.state.step))
    job(callbacks=[note], max_steps=7).fit()
    (rescued := job(callbacks=[note], resume=str(path))).fit()
    assert starts == [6, 8] and distance(rescued.model, unbroken.model) == 0
    assert "To use a later rescue" in caplog.text


def test_failure_to_save_never_hides_the_first_error(monkeypatch, caplog):
    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full)
    for fault in ({"train_at": 9}, {"fail": ("train", 2, [0])}):
        with pytest.raises(Mine):
            job(**fault).fit()
    assert caplog.text.count("could not be saved after that error") == 2


def broken_then_mended(strategy, name, fault):
    run_dir, options = f"{strategy}-{name}", strategy_options(strategy)
    options["check_split"] = False  # The check would load samples of its own.
    on_rank_1 = fault if "fail" in fault or os.environ["RANK"] == "1" else {}
    with pytest.raises((Mine, treadle.TreadleError), match=r"a typo|no such file") as caught:
        job(run_dir, **on_rank_1, **options).fit()
    treadle.Trainer(mlp()).world.sum([0])
    saved = checkpoints(run_dir)[-1], len(rescues(run_dir))
    resume = str(rescues(run_dir)[0]) if saved[1] else True
    trainers = job(run_dir, resume=resume, **options), job(f"{strategy}-whole", **options)
    for trainer in trainers:
        trainer.fit()
    return caught.type, saved, distance(*(whole(trainer.model) for trainer in trainers))


FAULTS = {
    "loader": ({"train_at": 17}, (4, 0)),
    "first batch": ({"train_at": 12}, (3, 0)),
    "validation": ({"fail": ("valid", 6, [1])}, (6, 0)),
    "every step": ({"fail": ("train", 4, [0, 1])}, (3, 1)),
}


@pytest.mark.slow
def test_ranks_save_together_when_one_loader_or_validation_or_every_step_raises(tmp_path):
    cases = {
        (strategy, name): (broken_then_mended, strategy, name, fault)
        for strategy in STRATEGIES
        for name, (fault, _) in FAULTS.items()
    }
    for (_, name), (first, second) in run_cases(2, cases, tmp_path).items():
        assert second == (Mine, FAULTS[name][1], 0) and first[1:] == second[1:]


def failing_to_load_for_the_check():
    at = 9 if os.environ["RANK"] == "1" else None  # Past the two batches that are loaded by then.
    return job(train_at=at, max_steps=1, read_ahead=True).fit().steps


@pytest.mark.slow
def test_split_is_measured_though_one_rank_could_not_load_its_samples(tmp_path):
    assert run_cases(2, {"case": (failing_to_load_for_the_check,)}, tmp_path)["case"] == [1, 1]


def failing_alone():
    job(fail=("train", 4, [1]), **strategy_options("ddp")).fit()


@pytest.mark.slow
def test_one_rank_whose_step_raises_rescues_alone_and_hangs_no_other():
    with pytest.raises(treadle.TreadleError, match=r"(?s)rank 1 failed.*a typo"):
        treadle.launch(failing_alone, 2)
    assert [path.name for path in rescues()] == ["rescue-00000004.pt"]
    assert job(resume=str(rescues()[0])).fit().stop_reason == "max_epochs"
