"""What a subclass may name and assign, and what it is told when it may not."""

import ast
import re

import pytest
import torch
from torch import nn

from tests.support import ROOT, Regression, distance, hook, loader, make, mlp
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
    assert len(trainers) == 4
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
    return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3)}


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
        ("scheduler", NoiseScheduler(), "NoiseScheduler.*another name"),
        ("optimizer", torch.optim.SGD(mlp().parameters()), "in the config and another given"),
    ],
)
def test_overwritten_attribute_is_named(name, value, message):
    trainer = make(optimizer={"lr": 0.5})
    setattr(trainer, name, value)
    with pytest.raises(ConfigError, match=message):
        trainer.fit()


def test_edited_device_is_refused_rather_than_ignored():
    trainer = make()
    trainer.config.device = "meta"
    with pytest.raises(ConfigError, match="'device' cannot change"):
        trainer.fit()


@pytest.mark.parametrize("when", ["on_fit_start", "on_epoch_start", "on_step_end"])
@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler"])
def test_part_replaced_during_the_run_is_refused_rather_than_ignored(name, when):
    others = {"model": nn.Sequential(mlp()), **sgd_with_schedule(mlp())}
    replace = hook(**{when: lambda trainer: setattr(trainer, name, others[name])})
    with pytest.raises(ConfigError, match=f"self.{name} was replaced during the run"):
        make(callbacks=[replace]).fit()
