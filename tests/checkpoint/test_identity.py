"""A folder continues only the run that made it, and each refusal's advice works."""

import copy
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.distributed.ranks import run_cases
from tests.support import (
    QUIET,
    Augmented,
    Regression,
    distance,
    hook,
    loader,
    make,
    mlp,
    points,
    stop_at,
)
from treadle import ConfigError, SupervisedTrainer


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
    "first step's loss is 0.": lambda: {"cls": Absolute},
    "where that run's was": lambda: {"model": rectified()},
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
    harder = DataLoader(TensorDataset(x, y + 9), 4)
    result = job(valid=harder, resume="run", max_steps=15).fit()
    assert result.best_metric > 50 and result.best_checkpoint != old and old.exists()


EDITS_OF_WEIGHTS = {
    "zeroed": lambda layer: layer.weight.data[0].zero_(),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS_OF_WEIGHTS)
@pytest.mark.parametrize("ema", [False, True])
def test_second_fit_goes_on_from_the_live_weights_as_a_plain_loop_does(edit, ema):
    trainer, model = job(max_steps=5, ema=ema, optimizer={"class": "Adam", "lr": 0.01}), mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for steps in (5, 10, 15):
        trainer.config.max_steps = steps
        trainer.fit()
        for x, y in loader():
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        assert distance(trainer.model, model) < 1e-12
        for one in (trainer.model, model):
            EDITS_OF_WEIGHTS[edit](one[0])


@pytest.mark.parametrize("resume", [True, "own folder"])
def test_script_that_edits_between_two_fits_can_be_requeued_and_run_again(resume):
    def script(run_dir, *callbacks):
        trainer = job(run_dir=run_dir, max_steps=5, resume=resume is True or run_dir)
        trainer.fit()
        trainer.model[0].weight.data.mul_(0.5)
        trainer.config.max_steps, trainer.callbacks = 15, list(callbacks)
        trainer.fit()
        return trainer.model

    script("run", stop_at(10))
    whole = script("whole")
    assert distance(script("run"), whole) == distance(script("run"), whole) == 0
    (unedited := job(run_dir="unedited", max_steps=15)).fit()
    assert distance(unedited.model, whole) > 0.01


def test_edited_weights_are_not_dropped_for_those_of_another_folder():
    job(run_dir="other", max_steps=5).fit()
    (trainer := job()).fit()
    nn.init.zeros_(trainer.model[0].weight)
    trainer.config.run_dir = "other"
    assert "changed since the last fit" in refusal(trainer)


def scaled(factor, **options):
    class Scaled(Regression):
        def train_step(self, batch):
            print("A line that only this script prints." * (factor == 1.0 and "valid" in options))
            return factor * super().train_step(batch)

    return job(
        cls=Scaled, **{"model": mlp(noisy=True), "train": DataLoader(Augmented(), 4)} | options
    )


def test_finished_run_says_so_and_an_edit_that_changes_no_loss_is_not_refused(caplog):
    first = scaled(1.0).fit()
    assert "nothing was trained" not in caplog.text
    assert scaled(1.0, valid=loader(8)).fit() == first and "nothing was trained" in caplog.text
    assert "first step's loss" in refusal(scaled(1.01))


@pytest.mark.parametrize("options", [{}, {"patience": 99, "ema": True}], ids=["plain", "ema"])
def test_run_of_several_jobs_tells_an_edit_by_its_last_validation(options):
    scaled(1.0, callbacks=[stop_at(3)], **options).fit()
    result = scaled(2.0, **options).fit()
    assert scaled(2.0, **options).fit() == result
    with pytest.raises(ConfigError, match="last validation's first loss"):
        scaled(1.0, **options).fit()


def test_edited_loss_of_a_built_in_trainer_is_refused_though_its_model_has_no_seed():
    def script(loss):
        model, config = nn.Linear(4, 1).double(), QUIET | {"run_dir": "run", "max_epochs": 2}
        return SupervisedTrainer(model, loader(), loader(), config, loss=loss).fit()

    assert script(nn.MSELoss()) == script(nn.MSELoss())
    with pytest.raises(ConfigError, match="last validation's first loss"):
        script(nn.L1Loss())


def unseeded(trainer):
    trainer.model.register_forward_hook(lambda _, __, y: y * np.random.default_rng().random())


def anneal(trainer):
    trainer.model[1].forward = lambda x, epoch=trainer.state.epoch: x * (1 + epoch)


#: Hooks under which an unedited script cannot compute its losses again.
UNREPEATABLE = {
    "noise without a seed": {"on_fit_start": unseeded},
    "a later change of weights": {"on_epoch_end": lambda t: t.model[0].bias.data.add_(1)},
    "an epoch's set-up": {"on_epoch_start": anneal},
    "changed data": {"on_epoch_end": lambda t: t.valid_loader.dataset.tensors[1].add_(1)},
}


@pytest.mark.parametrize("what", UNREPEATABLE)
def test_unedited_script_is_not_refused_for_a_loss_that_cannot_be_repeated(what):
    results = [job(callbacks=[hook(**UNREPEATABLE[what])]).fit() for _ in range(2)]
    assert results[0] == results[1]


class Averager:
    def __init__(self, model):
        self.copy = copy.deepcopy(model)


#: Each gives an attribute's name and value, how a step changes it, and a factor for the loss.
UNSEEN_INPUTS = {
    "generator": ("rng", lambda _: np.random.default_rng(), id, lambda rng: rng.random()),
    "drawn tensor": ("gain", lambda _: torch.tensor(random.SystemRandom().random()), id, float),
    "private tensor": ("_sum", lambda _: torch.ones(()), lambda x: x.add_(1), float),
    "helper's module": (
        "averager",
        Averager,
        lambda x: x.copy[0].bias.data.add_(1),
        lambda x: x.copy[0].bias[0].item(),
    ),
}


@pytest.mark.parametrize("what", UNSEEN_INPUTS)
def test_unedited_script_is_not_refused_for_an_input_that_it_cannot_restore(what):
    name, build, change, factor = UNSEEN_INPUTS[what]

    class Reading(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * factor(getattr(self, name))

        def on_step_end(self):
            change(getattr(self, name))

    def script():
        setattr(trainer := job(cls=Reading), name, build(trainer.model))
        return trainer.fit()

    assert script() == script()


def test_computing_the_losses_again_leaves_private_scratch_as_it_was():
    class Collecting(Regression):
        def train_step(self, batch):
            self._seen.append(len(batch[0]))
            return super().train_step(batch)

    for _ in range(2):
        (trainer := job(cls=Collecting))._seen = []
        trainer.fit()
    assert not trainer._seen


@pytest.mark.parametrize("home", ["run", "file://{}/run"], ids=["folder", "url"])
def test_restart_sets_the_run_aside_and_trains_anew(home):
    options = {"run_dir": home.format(Path.cwd()), "resume": "restart"}
    first = job(**options).fit()
    Path("run/notes.yaml").write_text("mine")
    before = {
        path.relative_to("run"): data for path, data in folder().items() if path.name[0] != "."
    }
    second = job(cls=Absolute, **options).fit()
    assert second.history[-1] != first.history[-1] and len(second.history) == len(first.history)
    for path, data in before.items():
        assert (
            Path("run", "" if path.name == "notes.yaml" else "earlier-0", path).read_bytes() == data
        )
    assert job(run_dir="run/earlier-0").fit().metrics == first.metrics


def test_resume_may_name_the_runs_own_folder_from_the_start():
    assert job(resume="run", max_steps=3).fit().steps == 3
    assert job(resume="run", train=loader(28)).fit().steps == 10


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
