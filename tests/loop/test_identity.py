"""A folder continues only the run that made it, and each refusal's advice works."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

from tests.distributed.ranks import run_cases
from tests.support import Augmented, Regression, distance, hook, loader, make, mlp, points, stop_at
from treadle import ConfigError


class Absolute(Regression):
    def train_step(self, batch):
        return F.l1_loss(self.model(batch[0]), batch[1])


def rectified():
    model = mlp()
    model[1] = nn.ReLU()
    return model


def job(**changes):
    return make(**{"valid": loader(8), "run_dir": "run", "max_steps": 10} | changes)


def folder():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def refusal(trainer):
    """Its message. It must leave the folder and the model as they were."""
    files, weights = folder(), [param.clone() for param in trainer.model.parameters()]
    with pytest.raises(ConfigError) as caught:
        trainer.fit()
    assert folder() == files and all(map(torch.equal, weights, trainer.model.parameters()))
    return str(caught.value)


def advised_checkpoint(message):
    return re.search(r"resume(?::| to) (\S+)$", message)[1]


#: Each gives the changes, and comes with what the refusal says of them.
OTHER_RUNS = {
    "other training data": lambda: {"train": DataLoader(Subset(points(24), range(20)), 4)},
    "other data in the set 'valid'": lambda: {"valid": DataLoader(points(8, seed=2), 4)},
    "init_from: None -> ": lambda: {"init_from": make(run_dir="base").fit().last_checkpoint},
}
EDITS = {
    "optimizer.lr": lambda: {"optimizer": {"lr": 0.5}},
    "batch_size: 4 -> 2": lambda: {"train": loader(batch_size=2)},
    "train_step": lambda: {"cls": Absolute},
    "model": lambda: {"model": rectified()},
    "torch.manual_seed(0), and not 1": lambda: {"model": mlp(seed=1)},
}


@pytest.mark.parametrize("what", OTHER_RUNS)
@pytest.mark.parametrize("steps", [10, 12], ids=["finished", "extended"])
def test_another_run_is_refused_and_both_remedies_work(what, steps):
    job(train=DataLoader(Subset(points(24), range(4, 24)), 4) if "train" in what else None).fit()
    message = refusal(job(max_steps=steps, **OTHER_RUNS[what]()))
    assert what in message and "raise the limit" not in message
    assert job(run_dir="new", **OTHER_RUNS[what]()).fit().steps == 10
    chosen = job(max_steps=12, resume=advised_checkpoint(message), **OTHER_RUNS[what]())
    assert chosen.fit().steps == 12


@pytest.mark.parametrize("what", EDITS)
def test_an_edit_is_refused_only_where_no_step_is_left(what):
    job().fit()
    message = refusal(job(**EDITS[what]()))
    assert what in message and "raise the limit" in message
    assert job(resume=advised_checkpoint(message), **EDITS[what]()).fit().steps == 10
    assert job(max_steps=12, **EDITS[what]()).fit().steps == 12


def test_logging_saving_and_the_folders_place_are_no_edit():
    first = job().fit()
    shutil.move("run", "moved")
    again = job(run_dir="moved", log_every="3 steps", keep_last=2, save_every="2 steps").fit()
    assert again.metrics["valid/loss"] == first.metrics["valid/loss"]


def test_script_of_two_stages_can_be_requeued():
    def script():
        job(max_steps=5).fit()
        (second := job(optimizer={"lr": 0.01})).fit()
        return second.model

    assert distance(script(), script()) == 0


def test_augmented_data_that_a_hook_grows_are_the_same_when_the_job_is_requeued():
    def grow(trainer):
        trainer.train_loader = DataLoader(Augmented(8 + 4 * trainer.state.epoch), 4)

    def run(run_dir, *more):
        callbacks = [hook(on_epoch_start=grow), *more]
        trainer = job(train=DataLoader(Augmented(8), 4), callbacks=callbacks, run_dir=run_dir)
        trainer.fit()
        return trainer.model

    run("run", stop_at(4))
    assert distance(run("run"), run("whole")) == 0


def test_more_training_on_grown_data_begins_a_pass_over_them():
    (trainer := make(run_dir="run", max_epochs=1)).fit()
    trainer.train_loader, trainer.config.max_epochs = loader(28), 2
    trainer.config.resume = advised_checkpoint(refusal(trainer))
    assert trainer.fit().steps == 5 + 7


def test_scores_on_another_set_start_anew_and_the_old_best_stays():
    old = job().fit().best_checkpoint
    x, y = points(8).tensors
    harder = DataLoader(list(zip(x, y + 9, strict=True)), 4)
    result = job(valid=harder, resume="run", max_steps=15).fit()
    assert result.best_metric > 50 and result.best_checkpoint != old and old.exists()


def test_weights_that_were_edited_between_two_fits_are_not_dropped_in_silence():
    (trainer := job()).fit()
    nn.init.zeros_(trainer.model[0].weight)
    trainer.config.max_steps = 11
    assert "changed since the last fit" in refusal(trainer)
    trainer.config.run_dir = "new"
    assert trainer.fit().steps == 11 and trainer.model[0].weight.abs().max() < 0.05


def test_fit_that_failed_before_any_save_does_not_start_again_from_its_weights():
    trainer = job(callbacks=[hook(on_step_end=lambda t: 1 / (3 - t.state.step))])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.callbacks.clear()
    assert "failed after 3 steps" in refusal(trainer)
    (trainer.config.resume,) = map(str, Path("run/checkpoints").glob("rescue*"))
    trainer.fit()
    (whole := job(run_dir="whole")).fit()
    assert distance(trainer.model, whole.model) == 0


def test_saved_state_that_has_lost_its_owner_is_refused():
    def named(name, **options):
        setattr(trainer := job(**options), name, nn.Linear(1, 1).requires_grad_(False))
        return trainer

    named("teacher", max_steps=5).fit()
    with pytest.raises(ConfigError, match=r"self\.teacher has no owner") as caught:
        named("tutor").fit()
    shutil.copytree("run", "copy")
    assert named("teacher", run_dir="copy").fit().steps == 10
    assert named("tutor", resume=advised_checkpoint(str(caught.value))).fit().steps == 10


def fold(number, steps):
    try:
        return job(train=DataLoader(points(seed=number), 2), max_steps=steps).fit().steps
    except ConfigError as error:
        return str(error)


@pytest.mark.slow
def test_ranks_refuse_together_and_take_over_the_run_of_one_process(tmp_path):
    fold(0, 4)
    found = run_cases(2, {"other": (fold, 1, 6), "same": (fold, 0, 6)}, tmp_path)
    assert all("other training data" in one for one in found["other"]) and found["same"] == [6, 6]
