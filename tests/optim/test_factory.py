import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support import Regression, distance, hook, loader, make, mlp
from treadle import ConfigError


def rates(result, name="train/lr"):
    return [row[name] for row in result.history if name in row]


@pytest.mark.parametrize("name", ["sgd", "SGD", "torch.optim.sgd", torch.optim.SGD])
def test_names_are_free_in_case_and_built_fused(name):
    trainer = make(optimizer={"class": name, "LR": "1e-2"})
    trainer.fit()
    assert type(trainer.optimizer) is torch.optim.SGD
    assert trainer.optimizer.defaults["fused"] and trainer.optimizer.defaults["lr"] == 0.01


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_samples": 50}])
def test_one_cycle_ends_on_the_last_step(limit):
    scheduler = {"class": "onecyclelr", "max_lr": 0.1}
    result = make(scheduler=scheduler, accumulate=2, log_every="1 step", **limit).fit()
    assert rates(result)[-1] == pytest.approx(0.1 / 25 / 1e4)


def test_instances_and_hooks():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    given = {"optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}
    result = make(
        model=model, given=given, scheduler={"frequency": "epoch"}, log_every="1 epoch"
    ).fit()
    assert rates(result) == [1e-2, 5e-3]

    class Own(Regression):
        def build_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), 0.1)

        def build_scheduler(self, optimizer):
            return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / self.total_steps), "step"

    assert rates(make(Own).fit()) == pytest.approx([0.01])


def test_plateau_scheduler_gets_the_monitored_metric():
    class Rising(Regression):
        def valid_step(self, batch):
            return {"loss": 0.0, "score": min(self.state.epoch, 2)}

    scheduler = {"class": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    options = {"monitor": "valid/score", "mode": "max", "log_every": "1 epoch", "max_epochs": 5}
    result = make(Rising, valid=loader(), scheduler=scheduler, **options).fit()
    assert rates(result) == [1e-3, 1e-3, 1e-3, 5e-4, 2.5e-4]


GROUPS = [
    {"match": "0.*", "lr": 1e-4, "name": "backbone"},
    {"match": ["*.bias"], "weight_decay": 0},
]


def test_groups_by_pattern_combine():
    trainer = make(optimizer={"weight_decay": 0.1, "groups": GROUPS})
    metrics = trainer.fit().metrics
    names = {id(p): name for name, p in trainer.model.named_parameters()}
    found = {
        names[id(p)]: (group["lr"], group["weight_decay"])
        for group in trainer.optimizer.param_groups
        for p in group["params"]
    }
    assert found == {
        "0.weight": (1e-4, 0.1),
        "0.bias": (1e-4, 0),
        "2.weight": (1e-3, 0.1),
        "2.bias": (1e-3, 0),
    }
    assert metrics["train/lr/backbone"] == 1e-4 and metrics["train/lr/default"] == 1e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"groups": [{"match": "head.*"}]}}, r"'head\.\*'.*matches no parameter"),
        ({"optimizer": {"lr": -1}}, "bad settings in 'optimizer'"),
        ({"optimizer": {"lr": "fast"}}, r"optimizer\.lr"),
        ({"scheduler": "StepLR"}, "step_size"),
        ({"scheduler": "CosineAnnealingLR", "max_time": "1 h"}, r"scheduler\.T_max"),
        (
            {"optimizer": "sgd", "given": {"optimizer": torch.optim.SGD(mlp().parameters())}},
            "Keep one",
        ),
    ],
)
def test_bad_settings_are_named(config, message):
    with pytest.raises(ConfigError, match=message):
        make(**config).fit()


def test_fused_sgd_takes_a_parameter_that_is_thawed_later():
    def run(**options):
        model = mlp()
        model[0].requires_grad_(False)
        thaw = hook(on_epoch_end=lambda trainer: model.requires_grad_(True))
        make(
            model=model, callbacks=[thaw], optimizer={"class": "SGD", "momentum": 0.9, **options}
        ).fit()
        return model

    assert distance(run(), run(fused=False)) < 1e-12


def test_group_of_parameters_that_no_resume_could_find_is_refused():
    add = hook(on_epoch_end=lambda t: t.optimizer.add_param_group({"params": nn.Linear(1, 1).bias}))
    with pytest.raises(ConfigError, match="Make their module beforehand"):
        make(callbacks=[add]).fit()
