import collections
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    checkpoints,
    distance,
    events,
    final_state,
    hook,
    loader,
    make,
    mlp,
    newest,
    points,
    rows,
    signal_at,
    stop_at,
)
from treadle import CheckpointError, ConfigError
from treadle.samplers import BudgetBatchSampler


class Tally:
    def __init__(self):
        self.total = 0.0

    def on_epoch_start(self, trainer):
        self.total += random.random()

    def on_epoch_end(self, trainer):
        self.total += np.random.rand()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Busy(Regression):
    """Has every kind of state."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.norm = nn.BatchNorm1d(4, affine=False).double()

    def on_fit_start(self):
        self.late = Tally()

    def train_step(self, batch):
        x, y = batch
        if self.model.training:
            self.late.total += 1
            self.state.extra["seen"] = self.state.extra.get("seen", 0) + len(x)
        loss = super().train_step((self.norm(x), y + random.random() * self.scheduled["noise"]))
        return {"loss": loss, "size": x.abs().mean()}

    def on_step_end(self):
        if self.state.step == 2:
            self.model[0].bias.requires_grad_(False)


def busy(run_dir, *callbacks, **config):
    config = {
        "accumulate": 2,
        "max_epochs": 3,
        "log_every": "4 steps",
        "validate_every": "2 steps",
        "patience": 9,
        "top_k": 2,
        "ema": {"decay": 0.8},
        "spike_guard": True,
        "scheduler": {"class": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5},
        "schedules": {"noise": {"peak": 1, "warmup": "3 steps"}},
        "loggers": ["jsonl", "tensorboard"],
        "seed": 3,
    } | config
    train, valid = DataLoader(Augmented(), 4, shuffle=True), DataLoader(Augmented(8), 4)
    return make(
        Busy, mlp(noisy=True), train, valid, [Tally(), *callbacks], run_dir=run_dir, **config
    )


@pytest.mark.parametrize("step", range(1, 10))
def test_interrupted_at_any_step_ends_identical(step):
    whole = busy("whole").fit()
    with pytest.raises(SystemExit):
        busy("run", signal_at(step)).fit()
    assert checkpoints("run")[-1] == step
    result = busy("run").fit()
    assert_identical(final_state("run"), final_state("whole"))
    assert rows("run") == rows("whole")
    assert [row["step"] for row in result.history] == [row["step"] for row in whole.history]


@pytest.mark.parametrize("step", range(1, 9))
def test_stopped_at_any_step_continues_as_if_unbroken(step):
    busy("whole").fit()
    busy("run", stop_at(step)).fit()
    busy("run").fit()
    ours, theirs = final_state("run"), final_state("whole")
    # The closing validation may have entered the ranking, but must have touched nothing else.
    for state in (ours, theirs):
        del state["best"], state["monitor"]["best"]
    assert_identical(ours, theirs)


def test_control_another_seed_ends_elsewhere():
    assert (
        distance(
            newest(busy("a").fit().run_dir)["model"],
            newest(busy("b", seed=4).fit().run_dir)["model"],
        )
        > 0
    )


def test_logs_show_each_step_once_after_a_crash():
    def crash(trainer):
        assert trainer.state.step != 8

    options = {"log_every": "1 step", "save_every": "5 steps", "top_k": 0}
    with pytest.raises(AssertionError):
        busy("run", hook(on_step_end=crash), **options).fit()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train/lo')
    busy("run", **options).fit()
    busy("whole", **options).fit()
    assert rows("run") == rows("whole")
    assert [event.step for event in events("run").Scalars("train/loss")] == list(range(1, 10))


def test_logging_validating_and_saving_more_often_changes_nothing():
    often = dict.fromkeys(("log_every", "validate_every", "save_every"), "1 step")
    busy("often", scheduler=None, **often).fit()
    busy("seldom", scheduler=None, **dict.fromkeys(often, "never")).fit()
    for key in ("model", "ema", "self.norm"):
        assert_identical(newest("often")[key], newest("seldom")[key])


def test_validation_draws_the_same_numbers_each_time():
    class Noise(Regression):
        def valid_step(self, batch):
            return torch.rand(()) + random.random() + np.random.rand() + batch[0].mean()

    result = make(Noise, valid=DataLoader(Augmented(), 4, shuffle=True), max_epochs=3).fit()
    assert len({row["valid/loss"] for row in result.history}) == 1


class Remembering:
    """Shuffles in place with a generator of its own, and counts its passes."""

    def __init__(self):
        self.order, self.passes, self.generator = list(range(20)), 0, np.random.default_rng(0)

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.order)
        for index in self.order:
            yield (index + self.passes + random.randrange(3)) % 20


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented(12)
        return (data[int(index)] for index in torch.randperm(12))


class Counting:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield points(4, seed=self.at).tensors
            if self.at % 5 == 0:
                return

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "own generator": lambda: DataLoader(
        Augmented(), 4, True, generator=torch.Generator().manual_seed(1)
    ),
    "weighted": lambda: DataLoader(Augmented(), 4, sampler=WeightedRandomSampler(range(1, 21), 20)),
    "custom": lambda: DataLoader(Augmented(), 4, sampler=Remembering()),
    "budget": lambda: DataLoader(Augmented(), batch_sampler=BudgetBatchSampler(range(20), 50)),
    "iterable": lambda: DataLoader(Stream(), 4),
    "iterable with workers": lambda: DataLoader(
        Stream(), 4, num_workers=2, persistent_workers=True
    ),
    "stateful": lambda: StatefulDataLoader(Augmented(), 4, shuffle=True),
    "stateful with workers": lambda: StatefulDataLoader(points(), 4, shuffle=True, num_workers=1),
    "own state": Counting,
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("step", [2, 5, 7])
def test_every_kind_of_loader_resumes_exactly(kind, step):
    def run(run_dir, steps):
        make(
            model=mlp(noisy=False), train=LOADERS[kind](), run_dir=run_dir, max_steps=steps, seed=1
        ).fit()
        return newest(run_dir)["model"]

    run("run", step)
    assert distance(run("run", 13), run("whole", 13)) == 0


def test_replay_is_announced(caplog):
    for steps in (2, 3):
        make(train=collections.deque(loader()), run_dir="run", max_steps=steps).fit()
    assert "replays 2 batches" in caplog.text


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_the_number_of_workers_may_change(workers):
    def run(run_dir, steps, **options):
        make(
            train=DataLoader(Augmented(), 4, True, **options),
            run_dir=run_dir,
            max_steps=steps,
            seed=1,
        ).fit()
        return newest(run_dir)["model"]

    run("run", 3)
    assert distance(run("run", 12, **workers), run("whole", 12)) == 0


def test_no_consumed_sample_is_loaded_again_even_at_another_batch_size():
    first, second = Augmented(), Augmented()
    make(train=DataLoader(first, 4, True), run_dir="run", max_steps=2).fit()
    make(train=DataLoader(second, 5, True), run_dir="run", max_epochs=1).fit()
    assert sorted(first.loaded[:8] + second.loaded) == list(range(20))


def test_finished_run_returns_its_result_and_a_raised_limit_continues_it():
    first = make(valid=loader(), run_dir="run").fit()
    written = first.last_checkpoint.stat().st_mtime_ns
    trainer = make(valid=loader(), run_dir="run")
    trainer.model.register_forward_hook(lambda *_: 1 / 0)
    assert trainer.fit() == first
    assert first.last_checkpoint.stat().st_mtime_ns == written
    assert distance(trainer.model, newest("run")["model"]) == 0
    assert make(valid=loader(), run_dir="run", max_epochs=3).fit().steps == 15


@pytest.mark.parametrize(
    ("scheduler", "factor"),
    [
        (None, 1),
        ({"class": "StepLR", "step_size": 4, "gamma": 0.5}, 0.25),
        ({"class": "ReduceLROnPlateau"}, 1),
    ],
)
def test_new_learning_rate_takes_effect_and_is_reported(scheduler, factor, caplog):
    options = {"valid": loader(), "run_dir": "run", "scheduler": scheduler}
    make(max_steps=6, **options).fit()
    result = make(max_steps=9, optimizer={"lr": 0.5}, **options).fit()
    assert result.metrics["train/lr"] == 0.5 * factor
    assert "optimizer.lr: 0.001 -> 0.5" in caplog.text and "max_steps: 6 -> 9" in caplog.text


def test_raised_limit_stretches_a_scheduler_that_took_the_runs_length():
    options = {"scheduler": {"class": "OneCycleLR", "max_lr": 0.1}, "run_dir": "run"}
    make(max_steps=6, **options).fit()
    assert make(max_steps=12, **options).fit().metrics["train/lr"] == pytest.approx(0.1 / 25 / 1e4)


def test_second_fit_with_instances_continues_exactly(caplog):
    def build(steps):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
        return make(
            model=model, given={"optimizer": optimizer, "scheduler": schedule}, max_steps=steps
        )

    whole, trainer = build(8), build(4)
    whole.fit(), trainer.fit()
    trainer.config.max_steps = 8
    trainer.fit()
    assert distance(trainer.model, whole.model) == 0
    assert "optimiser's" not in caplog.text
    trainer.optimizer.param_groups[0]["lr"] = trainer.config.max_steps = 9
    assert trainer.fit().metrics["train/lr"] > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "'seed' cannot change"),
        ({"optimizer": "SGD"}, "'optimizer.class' cannot change"),
        ({"mode": "max"}, "'mode' cannot change"),
        ({"monitor": "valid/error"}, "'monitor' cannot change"),
        ({"resume": False}, "already holds a run"),
        (
            {"model": nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1))},
            r"missing: 1.weight.*unexpected: 2.weight.*0.weight \(saved \(8, 4\), now \(9, 4\)\)",
        ),
    ],
)
def test_what_cannot_change_is_refused_and_the_folder_is_untouched(change, message):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    options = {"valid": loader(), "run_dir": "run", "seed": 1}
    make(**options).fit()
    before = contents()
    with pytest.raises((ConfigError, CheckpointError), match=message):
        make(**options | change).fit()
    assert contents() == before


def test_named_checkpoint_starts_a_branch_that_then_continues_itself():
    options = {"save_every": "3 steps", "keep_last": "all"}
    make(run_dir="trunk", **options).fit()
    branch = {"run_dir": "branch", "resume": "trunk/checkpoints/step-00000003.pt", **options}
    make(callbacks=[stop_at(7)], **branch).fit()
    make(callbacks=[hook(on_fit_start=lambda t: t.state.step == 7 or 1 / 0)], **branch).fit()
    assert distance(newest("branch")["model"], newest("trunk")["model"]) == 0
    assert checkpoints("trunk") == [3, 6, 9, 10]


def test_going_back_within_a_run_sets_later_checkpoints_aside():
    options = {"run_dir": "run", "save_every": "3 steps", "keep_last": "all"}
    make(**options).fit()
    make(resume="run/checkpoints/step-00000003.pt", max_steps=5, **options).fit()
    assert checkpoints("run") == [3, 5]
    assert len(list(Path("run/checkpoints/set-aside-0").iterdir())) == 3


def test_folder_can_be_moved():
    make(valid=loader(), run_dir="run").fit()
    shutil.move("run", "moved")
    result = make(valid=loader(), run_dir="moved", max_epochs=3).fit()
    assert result.best_checkpoint.exists() and result.history[0]["step"] == 5


@pytest.mark.parametrize("optimizer", ["AdamW", {"class": "SGD", "lr": 0.1, "momentum": 0.9}])
def test_channels_last_resumes_exactly(optimizer):
    def run(run_dir, steps):
        torch.manual_seed(0)
        batches = [(torch.rand(2, 3, 5, 5), torch.rand(2, 2, 3, 3))]
        options = {"channels_last": True, "optimizer": optimizer, "ema": True, "max_steps": steps}
        make(model=nn.Conv2d(3, 2, 3), train=batches, run_dir=run_dir, **options).fit()
        return final_state(run_dir)

    run("run", 2)
    assert_identical(run("run", 4), run("whole", 4))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS])
def test_moments_follow_their_parameters_into_another_order(kind):
    def run(run_dir, steps, order):
        optimizer = kind(list((model := mlp()).parameters())[::order], lr=0.1)
        make(model=model, given={"optimizer": optimizer}, run_dir=run_dir, max_steps=steps).fit()
        return model

    run("run", 3, 1)
    if kind is torch.optim.LBFGS:
        with pytest.raises(CheckpointError, match="order of LBFGS"):
            run("run", 8, -1)
    else:
        assert distance(run("run", 8, -1), run("whole", 8, 1)) == 0


def test_activation_checkpointing_may_be_turned_on():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    make(run_dir="run", max_steps=3).fit()
    model = mlp()
    model[0] = checkpoint_wrapper(model[0])
    make(model=model, run_dir="run").fit()
    assert distance(model, newest(make().fit().run_dir)["model"]) == 0


def test_parameters_that_changed_groups_are_refused_by_name():
    def run(pattern):
        make(run_dir="run", optimizer={"groups": [{"match": pattern, "lr": 0.1}]}).fit()

    run("0.*")
    with pytest.raises(CheckpointError, match=r"optimizer\.groups.*model\.0\.bias"):
        run("2.*")


def test_validation_on_the_training_dataset_leaves_its_epoch_alone():
    class Shifting(Augmented):
        def set_epoch(self, epoch):
            self.shift = epoch

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.shift, y

    def run(every):
        data = DataLoader(Shifting(), 4)
        (trainer := make(train=data, valid=data, validate_every=every, seed=0)).fit()
        return trainer.model

    assert distance(run("2 steps"), run("never")) == 0


def test_setting_returns_to_its_own_value_when_its_schedule_is_dropped():
    make(run_dir="run", schedules={"lr": {}}).fit()
    assert make(run_dir="run", max_epochs=3).fit().metrics["train/lr"] == 1e-3


def test_fits_in_one_process_and_then_in_another_lose_nothing():
    trainer = busy("run", stop_at(3), stop_at(6))
    assert [trainer.fit().steps for _ in range(2)] == [3, 6]
    busy("run").fit()
    busy("whole").fit()
    for key in ("model", "self.late"):
        assert_identical(newest("run")[key], newest("whole")[key])
