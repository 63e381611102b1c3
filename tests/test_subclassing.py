"""What a subclass may name and assign, and what it is told when it may not."""

import ast
import re

import pytest
import torch
from torch import nn

from tests.support import ROOT, Regression, distance, hook, loader, make, mlp
from tests.trainers.test_gan import gan
from treadle import ConfigError

SOURCE = ROOT / "src/treadle"


def private_names(cls):
    for node in ast.walk(cls):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node.attr
    yield from (node.name for node in cls.body if isinstance(node, ast.FunctionDef))


def test_no_trainer_takes_a_private_name_that_a_subclass_might_use():
    files = [SOURCE / "trainer.py", *(SOURCE / "trainers").glob("*.py")]
    found = [node for path in files for node in ast.parse(path.read_text()).body]
    trainers = [n for n in found if isinstance(n, ast.ClassDef) and n.name.endswith("Trainer")]
    assert len(trainers) == 6
    names = {name for cls in trainers for name in private_names(cls)}
    assert {name for name in names if re.match("_(?!_|treadle)", name)} == set()


def test_helper_named_step_is_the_users_own():
    class Shared(Regression):
        _hooks = _trial = _session = None

        def _step(self, batch):
            return super().train_step(batch)

        def train_step(self, batch):
            return self._step(batch)

    ours, plain = make(Shared, valid=loader()), make(valid=loader())
    assert ours.fit().metrics["valid/loss"] == plain.fit().metrics["valid/loss"]


def sgd_with_schedule(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return {"optimizer": optimizer, "scheduler": (scheduler, "step")}


def test_assigned_optimizer_and_scheduler_count_as_passed():
    assigned, default = make(), make()
    vars(assigned).update(sgd_with_schedule(assigned.model))
    passed = make(model=(model := mlp()), given=sgd_with_schedule(model))
    assigned.benchmark(steps=1, warmup=0)
    for trainer in (assigned, passed, default):
        trainer.fit()
    assert distance(assigned.model, passed.model) == 0 < distance(assigned.model, default.model)


def test_optimizer_that_fit_built_is_built_again_from_the_edited_config():
    trainer = make(max_steps=2)
    trainer.fit()
    trainer.config.optimizer["lr"], trainer.config.max_steps = 0.5, 4
    assert trainer.fit().metrics["train/lr"] == 0.5


class NoiseScheduler:
    def step(self, output, timestep): ...


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("config", {"lr": 1}, "self.config .* replaced by a dict"),
        ("state", [], "self.state .* another name"),
        ("device", "cpu", "self.device .* replaced by a str"),
        ("phases", 2, "self.phases hides"),
        ("save", True, "self.save hides"),
        ("scheduler", NoiseScheduler(), "NoiseScheduler.*another name"),
        ("optimizer", torch.optim.SGD(mlp().parameters()), "in the config and another given"),
    ],
)
def test_overwritten_attribute_is_named(name, value, message):
    trainer = make(optimizer={"lr": 0.5})
    setattr(trainer, name, value)
    with pytest.raises(ConfigError, match=message):
        trainer.fit()


@pytest.mark.parametrize(("option", "value"), [("device", "meta"), ("init_from", "other")])
def test_option_that_has_had_its_effect_is_refused_rather_than_ignored(option, value):
    (trainer := make()).validate(loader())
    setattr(trainer.config, option, value)
    with pytest.raises(ConfigError, match=f"'{option}' cannot change"):
        trainer.fit()


def test_scheduler_assigned_in_build_optimizer_is_stepped():
    class Both(Regression):
        def build_optimizer(self):
            self.optimizer = super().build_optimizer()
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3), "step"
            return self.optimizer

    trainer = make(Both, max_steps=4, optimizer={"lr": 0.1})
    assert trainer.fit().metrics["train/lr"] == pytest.approx(0.01)
    trainer.config.max_steps = 7
    assert trainer.fit().metrics["train/lr"] == pytest.approx(0.001)


def test_scheduler_of_an_unused_optimizer_is_refused():
    trainer = make(model=(model := mlp()), given=sgd_with_schedule(model))
    trainer.optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ConfigError, match="optimiser that the run does not use"):
        trainer.fit()


def test_rate_that_is_edited_between_two_fits_holds():
    (trainer := make(max_steps=2)).fit()
    trainer.optimizer.param_groups[0]["lr"] = 0.5
    for trainer.config.max_steps in (4, 6):
        assert trainer.fit().metrics["train/lr"] == 0.5
    trainer.config.optimizer["lr"], trainer.config.max_steps = 0.25, 8
    assert trainer.fit().metrics["train/lr"] == 0.25


def test_module_made_at_the_start_of_fit_is_managed_like_any_other():
    class Late(Regression):
        def on_fit_start(self):
            self.teacher = mlp(noisy=True).requires_grad_(False)

        def valid_step(self, batch):
            modes.append((self.teacher.training, self.teacher[0].weight.device.type))
            return 0

    modes = []
    make(Late, valid=loader(4), device="meta").fit()
    assert modes == [(False, "meta")] * 2


def test_replaced_generator_is_refused():
    (trainer := gan()).generator = nn.Linear(3, 4)
    replace = hook(on_step_end=lambda t: setattr(t, "generator", nn.Linear(3, 4).double()))
    for attempt in (trainer, gan(callbacks=[replace])):
        with pytest.raises(ConfigError, match=r"self\.generator was replaced"):
            attempt.fit()


@pytest.mark.parametrize("when", ["on_fit_start", "on_epoch_start", "on_step_end"])
@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler", "valid_loader"])
def test_part_replaced_during_the_run_is_refused_rather_than_ignored(name, when):
    others = {"model": nn.Sequential(mlp()), "valid_loader": loader(), **sgd_with_schedule(mlp())}
    replace = hook(**{when: lambda trainer: setattr(trainer, name, others[name])})
    with pytest.raises(ConfigError, match=f"self.{name} was replaced during the run"):
        make(callbacks=[replace]).fit()
