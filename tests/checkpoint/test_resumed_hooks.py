"""A resumed run calls some hooks again. What they set up is redone; what they change is not."""

import itertools
import os
import random
import signal
import time
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import (
    Regression,
    assert_identical,
    final_state,
    hook,
    loader,
    make,
    mlp,
    newest,
    points,
)


class Curriculum(Regression):
    def on_epoch_start(self):
        self.train_loader = DataLoader(points(20, self.state.epoch), 4 + self.state.epoch, True)
        self.gain = 1 + self.state.step + random.random()
        self.state.extra["epochs"] = self.state.extra.get("epochs", 0) + 1
        self.optimizer.param_groups[0]["lr"] *= 0.5
        self.model[0].bias.data.mul_(0.5)
        self.log("gain", self.gain)

    def train_step(self, batch):
        return super().train_step(batch) * self.gain


class FineTuning(Regression):
    def on_fit_start(self):
        self.model[0].requires_grad_(False)

    def on_epoch_start(self):
        if self.state.epoch == 1:
            self.model[0].requires_grad_(True)


class Initialising(Regression):
    def on_fit_start(self):
        torch.nn.init.normal_(self.model[0].weight)
        self.optimizer.param_groups[0]["lr"] *= 2
        self.train_loader = DataLoader(points(24, seed=5), 4, shuffle=True)
        self.steps = self.state.extra["steps"] = []
        self.log("started", 1)

    def on_step_end(self):
        self.steps.append(self.state.step)


class Forgetting(Regression):
    def on_epoch_start(self):
        for moments in self.optimizer.state.values():
            moments["exp_avg"].zero_()


class Distilling(Regression):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._teacher = mlp(seed=1)

    def on_fit_start(self):
        self._teacher.load_state_dict(mlp(seed=2).state_dict())

    def train_step(self, batch):
        return super().train_step((batch[0], self._teacher(batch[0]).detach()))


class Aliasing(Regression):
    def on_fit_start(self):
        extra = self.state.extra
        self.centre = extra["centre"] = torch.zeros(1)
        self.steps = extra.setdefault("history", {}).setdefault("steps", [])
        extra["first"] = extra["last"] = torch.zeros(1)
        extra["warming"] = True

    def on_step_end(self):
        self.centre += self.state.extra.pop("warming", False) + 1
        self.steps.append(self.state.step)
        self.state.extra["last"] = self.centre * 2


class Annealing(Regression):
    def on_epoch_start(self):
        self.gain = self.scheduled.get("gain", 1) + self.state.samples / 100

    def train_step(self, batch):
        return super().train_step(batch) * self.gain

    def on_epoch_end(self):
        self.state.extra["gain"] = self.gain


class Staged(Regression):
    def on_fit_start(self):
        self._stages = [DataLoader(points(28, seed), 4, shuffle=True) for seed in range(3)]

    def on_epoch_start(self):
        self.train_loader = self._stages[self.state.epoch // 2]


class Paired(Regression):
    def on_epoch_start(self):
        self.handle = self.model.register_forward_hook(lambda _, __, output: 2 * output)

    def on_epoch_end(self):
        self.handle.remove()


class Endless:
    def __iter__(self):
        return (random.randrange(20) for _ in itertools.count())


class Streaming(Regression):
    def on_epoch_start(self):
        if self.state.epoch:
            self.train_loader = DataLoader(points(), 4, sampler=Endless())


class Counting:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + 8))


class Remembering(Regression):
    def on_fit_start(self):
        self._later = DataLoader(points(), 4, sampler=Counting())

    def on_epoch_start(self):
        if self.state.epoch:
            self.train_loader = self._later


HOOKED = [FineTuning, Initialising, Forgetting, Distilling, Aliasing, Annealing, Paired]
HOOKED += [Curriculum, Staged, Streaming, Remembering]


@pytest.mark.parametrize("cls", HOOKED)
@pytest.mark.parametrize("per_epoch", [None, 3])
@pytest.mark.parametrize("step", [2, 3, 5, 7])
def test_resumed_run_equals_an_unbroken_one(cls, step, per_epoch):
    def run(run_dir, steps):
        make(cls, run_dir=run_dir, max_steps=steps, steps_per_epoch=per_epoch, seed=0).fit()
        return final_state(run_dir)

    run("run", step)
    assert_identical(run("run", 13), run("whole", 13))


@pytest.mark.parametrize("step", [5, 8, 10])
def test_epoch_keeps_its_set_up_when_its_validation_is_interrupted(step):
    def interrupt(trainer):
        if trainer.state.step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    def run(run_dir, *callbacks):
        options = {"schedules": {"gain": {"peak": 2, "decay": "linear"}}, "seed": 0}
        options |= {"validate_every": "1 step", "run_dir": run_dir}
        make(Annealing, valid=loader(), callbacks=callbacks, **options).fit()
        return final_state(run_dir)

    with pytest.raises(SystemExit):
        run("run", hook(on_valid_start=interrupt))
    assert_identical(run("run"), run("whole"))


@pytest.mark.parametrize("steps", [3, 5])
def test_finished_run_begins_no_epoch(steps):
    def on_epoch_start(trainer):
        began.append(None)
        trainer.factor = 0.5

    began = []
    for _ in range(2):
        callbacks = [hook(on_epoch_start=on_epoch_start)]
        (trainer := make(valid=loader(), callbacks=callbacks, run_dir="run", max_steps=steps)).fit()
        assert trainer.factor == 0.5
    assert len(began) == 1


def test_loader_of_another_kind_than_its_placeholder_resumes_exactly():
    def run(run_dir, steps):
        make(Initialising, train=list(loader(4)), run_dir=run_dir, max_steps=steps, seed=0).fit()
        return final_state(run_dir)

    run("run", 2)
    assert_identical(run("run", 9), run("whole", 9))


def test_what_new_code_sets_up_is_kept():
    def set_up(trainer):
        trainer.state.extra.setdefault("count", 0)
        torch.nn.init.ones_(trainer.probe.weight)

    make(run_dir="run").fit()
    trainer = make(run_dir="run", callbacks=[hook(on_fit_start=set_up)])
    trainer.probe = torch.nn.Linear(1, 1)
    trainer.fit()
    assert trainer.state.extra == {"count": 0} and trainer.probe.weight == 1


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_tensors_of_extra_return_to_where_they_were():
    (trainer := make(run_dir="run")).state.extra.update(host=torch.ones(1), moved=[torch.ones(1)])
    path = trainer.fit().last_checkpoint
    saved = newest("run")
    assert saved["loop"]["extra_on_device"] == []
    saved["loop"]["extra_on_device"] = [1]  # As an accelerator would write it.
    torch.save(saved, path)
    (resumed := make(run_dir="run", device="meta")).fit()
    assert resumed.state.extra["host"].is_cpu and resumed.state.extra["moved"][0].is_meta


class Collecting(Regression):
    """Only `on_epoch_start` writes its attributes: from their own values, and from the weights."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.factor, self.returns, self.table, self.stage = 8.0, [], np.zeros(6), None
        self.rows = self.table[:]

    def on_epoch_start(self):
        self.factor /= 2
        self.returns.append(next(self.model.parameters()).sum().item())
        self.table[self.state.epoch] = 1
        if self.stage != self.state.epoch // 2:  # A new job must not take this for done.
            self.stage = self.state.epoch // 2
            self._gain = 1 + self.stage

    def train_step(self, batch):
        weight = self.factor * self._gain * self.rows.sum() + 0.1 * sum(self.returns)
        return weight * super().train_step(batch)


@pytest.mark.parametrize("stops", [(2,), (3,), (4,), (6,), (7,), (9,), (4, 6, 10)])
def test_what_only_on_epoch_start_changes_survives_a_resume(stops):
    def run(run_dir, steps):
        options = {"steps_per_epoch": 3, "optimizer": "SGD", "seed": 0}
        (trainer := make(Collecting, run_dir=run_dir, max_steps=steps, **options)).fit()
        return trainer

    for step in stops:
        run("run", step)
    resumed, whole = run("run", 13), run("whole", 13)
    assert (resumed.factor, resumed.returns) == (0.25, whole.returns)
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    finished = run("run", 13)
    assert finished.factor == 0.25
    finished.config.max_steps = 14
    assert finished.fit().steps == 14 and finished.factor == 0.25
    assert_identical(finished.model.state_dict(), run("longer", 14).model.state_dict())


class Scaled(Regression):
    scale = 1.0

    def train_step(self, batch):
        return self.scale * super().train_step(batch)


class EveryThird(Scaled):
    def on_epoch_start(self):
        if self.state.epoch % 3 == 0:
            self.scale *= 0.5


class Anchored(Regression):
    def on_epoch_start(self):
        if not self.state.epoch:
            self.anchor = self.model[0].weight.detach().clone()

    def train_step(self, batch):
        return super().train_step(batch) + (self.model[0].weight - self.anchor).square().sum()


class Deciding(Scaled):
    """Its flag and its list agree only if both are of one moment."""

    def on_fit_start(self):
        self.has_sizes, self.sizes = False, []

    def on_epoch_start(self):
        if self.has_sizes:
            self.scale = 1 / max(self.sizes)
        self.has_sizes, self.sizes = False, []

    def on_epoch_end(self):
        self.has_sizes, self.sizes = True, [self.state.step]


class Tallying(Scaled):
    def on_epoch_start(self):
        self.counts = defaultdict(int, start=self.state.step)

    def on_step_end(self):
        if self.state.step % 3 == 0:
            self.counts["rare"] += 1


class PairedAndScaled(Scaled, Paired):
    def on_epoch_start(self):
        super().on_epoch_start()
        self.scale = 1 / (2 + self.state.epoch)


class Halving:
    scale = 1.0

    def on_epoch_start(self, trainer):
        self.scale, self._losses = self.scale / 2, []


class WithCallback(Regression):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, callbacks=[Halving()])

    def train_step(self, batch):
        return self.callbacks[0].scale * super().train_step(batch)


class Smoothing(Scaled):
    def on_epoch_start(self):
        self.scale *= 0.5
        self.loss = torch.nn.HuberLoss(delta=self.scale)

    def train_step(self, batch):
        return self.loss(self.model(batch[0]), batch[1])


KEEPING_STATE = [EveryThird, Anchored, Deciding, Tallying, PairedAndScaled, WithCallback]


@pytest.mark.parametrize("cls", [*KEEPING_STATE, Smoothing])
@pytest.mark.parametrize("step", [2, 3, 4, 6, 8])
def test_hook_that_keeps_state_resumes_exactly(cls, step, caplog):
    def run(run_dir, steps):
        make(cls, run_dir=run_dir, max_steps=steps, steps_per_epoch=3, seed=0).fit()
        return newest(run_dir)["model"]

    run("run", step)
    assert_identical(run("run", 13), run("whole", 13))
    assert "resume" not in caplog.text


def test_object_that_may_come_from_a_restored_number_is_named(caplog):
    class Rebuilding(Scaled):
        def on_epoch_start(self):
            self.scale *= 0.5
            self._weights = torch.full((1,), self.scale)

    for steps in (2, 5, 7):
        assert "self._weights" not in caplog.text
        make(Rebuilding, run_dir="run", max_steps=steps, steps_per_epoch=3).fit()
    assert "gave self.scale the value 0.5" in caplog.text and "self._weights" in caplog.text


def test_decision_that_only_the_repeated_hook_takes_is_named(caplog):
    class Advancing(Scaled):
        def on_fit_start(self):
            self.scale, self.seen = 1.0, 0

        def on_epoch_start(self):
            self.scale /= 1 + (self.seen > 3)

        def on_step_end(self):
            self.seen += 1

    for steps in (2, 5, 7):
        assert "self.scale" not in caplog.text
        make(Advancing, run_dir="run", max_steps=steps, steps_per_epoch=3).fit()
    assert "changed self.scale. The run's own calls had not" in caplog.text


class SettingUp(Regression):
    """Its `on_epoch_start` writes what each job has to write for itself."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lists, self.is_ready = [[1.0], [2.0]], False
        self.current = self.lists[0]

    def on_epoch_start(self):
        self.deadline, self.scale = (
            time.time() + self.config.extra["time"],
            self.config.extra["scale"],
        )
        if self.state.epoch == 1:
            self.current = self.lists[1]
            self.is_ready, self._table = True, torch.ones(1)

    def train_step(self, batch):
        self.log("scale", self.scale * (self._table.item() if self.is_ready else 1))
        assert time.time() < self.deadline
        return self.current[0] * super().train_step(batch)


def test_what_on_epoch_start_sets_up_is_left_to_it():
    def run(steps, **extra):
        trainer = make(SettingUp, run_dir="run", max_steps=steps, steps_per_epoch=3, extra=extra)
        return trainer, trainer.fit()

    run(7, time=100, scale=1)
    trainer, result = run(8, time=1000, scale=5)
    assert result.steps == 8 and trainer.scale == 5 and trainer.deadline > time.time() + 500
    assert (trainer.lists, trainer.current) == ([[1.0], [2.0]], [2.0])


def test_first_epochs_set_up_is_each_jobs_own():
    class Unpacking(Regression):
        def on_epoch_start(self):
            if not self.state.epoch:
                self.shards, self.total = [f"job {len(jobs)}"], self.config.max_steps

    jobs = []
    for steps in (2, 4):
        (trainer := make(Unpacking, run_dir="run", max_steps=steps)).fit()
        jobs.append(trainer)
    assert (trainer.shards, trainer.total) == (["job 1"], 4)
