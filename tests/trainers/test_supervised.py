import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import distance, loader, make, mlp, newest
from treadle import ConfigError, SupervisedTrainer


def trained(train=None, model=None, config=None, **given):
    trainer = make(SupervisedTrainer, model, train, given=given, **config or {})
    trainer.fit()
    return trainer.model


def as_dicts(x_key, y_key, **more):
    return [{x_key: x, y_key: y, **more} for x, y in loader()]


@pytest.fixture
def reference():
    trainer = make()
    trainer.fit()
    return trainer.model


def test_pairs_and_dicts_equal_a_plain_subclass(reference):
    keys = {"input_keys": "image", "target_key": "depth"}
    assert distance(trained(loss=F.mse_loss), reference) == 0
    assert distance(trained(as_dicts("image", "label"), loss=F.mse_loss), reference) == 0
    assert (
        distance(
            trained(as_dicts("image", "depth", name="a"), config=keys, loss=nn.MSELoss()), reference
        )
        == 0
    )


def test_model_that_returns_its_own_loss(reference):
    class OwnLoss(nn.Sequential):
        def forward(self, features, labels):
            return {"loss": F.mse_loss(super().forward(features), labels)}

    for train in (as_dicts("features", "labels"), loader()):
        assert distance(trained(train, OwnLoss(*mlp())), reference) == 0


def test_hugging_face_model():
    import transformers

    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 9, "n_positions": 6}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    ids = torch.arange(6).repeat(2, 1)
    batch = transformers.BatchEncoding({"input_ids": ids, "labels": ids})
    trainer = make(
        SupervisedTrainer, model, [batch], [batch], optimizer={"lr": 0.05}, max_epochs=20
    )
    assert trainer.fit().metrics["valid/loss"] < 1
    assert trainer.predict([batch]).shape == (2, 6, 9)


def test_named_weighted_losses_are_each_logged():
    given = {"loss": {"l2": (F.mse_loss, 2), "l1": F.l1_loss}}
    metrics = (
        make(SupervisedTrainer, valid=loader(), given=given, loss_weights={"l1": 0.5}).fit().metrics
    )
    for kind in ("train", "valid"):
        assert metrics[f"{kind}/loss"] == pytest.approx(
            2 * metrics[f"{kind}/l2"] + 0.5 * metrics[f"{kind}/l1"]
        )


def test_a_loss_with_parameters_is_trained_and_saved():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()).double())

        def forward(self, output, target):
            return F.mse_loss(output * self.scale, target)

    trained(loss=(loss := Tempered()), config={"run_dir": "run"})
    assert newest("run")["self.losses.loss"]["scale"] == loss.scale != 1


def test_metrics_are_over_each_whole_set():
    x = torch.randn(30, 4)
    model, data = nn.Linear(4, 4), TensorDataset(x, x.argmax(1))
    f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    expected = {n: f1.clone()(model(x[:n]), x[:n].argmax(1)).item() for n in (30, 9)}
    metrics = {"f1": f1, "accuracy": lambda output, y: (output.argmax(1) == y).float().mean()}
    sets = {"all": DataLoader(data, 7), "few": DataLoader(TensorDataset(*data[:9]), 2)}
    found = SupervisedTrainer(model, loss=F.cross_entropy, metrics=metrics).validate(sets)
    assert (found["all/f1"], found["few/f1"]) == pytest.approx((expected[30], expected[9]))
    assert found["all/accuracy"] == pytest.approx(
        (model(x).argmax(1) == x.argmax(1)).float().mean().item()
    )
    collection = torchmetrics.MetricCollection({"f1": f1})
    found = SupervisedTrainer(model, loss=F.cross_entropy, metrics=collection).validate(sets["all"])
    assert found["valid/f1"] == pytest.approx(expected[30])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no loss was passed"),
        ({"loss": nn.MSELoss}, "function or an instance"),
        ({"loss": F.mse_loss, "train": as_dicts("a", "b")}, "no key 'y'.*a, b.*target_key"),
        ({"loss": F.mse_loss, "train": as_dicts("a", "y", b=1)}, "input_keys"),
        (
            {"loss": {"mse": F.mse_loss}, "config": {"loss_weights": {"msee": 1}}},
            "Did you mean 'mse'",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ConfigError, match=message):
        trained(**options)


def test_an_optional_argument_never_takes_the_inputs_place(reference):
    class Masked(nn.Sequential):
        def forward(self, x, mask=None):
            return super().forward(x)

    train = as_dicts("image", "y", mask=torch.ones(4, 4).double())
    assert distance(trained(train, Masked(*mlp()), loss=F.mse_loss), reference) == 0
