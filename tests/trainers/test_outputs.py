"""What SupervisedTrainer and GANTrainer make of outputs and targets of other forms."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import QUIET, distance, loader, make, mlp, points
from treadle import ConfigError, GANTrainer, SupervisedTrainer

X, Y = points().tensors


def fitted(model, loss, targets=Y, metrics=None, **options):
    data, given = DataLoader(TensorDataset(X, targets), 4), {"loss": loss, "metrics": metrics}
    return make(SupervisedTrainer, model, data, data, given=given, **options).fit().metrics


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        nn.MSELoss(),
        lambda output, target: (output - target).square().mean(),
        lambda output, target: F.mse_loss(output.squeeze(1), target),
        lambda output, target: (2 * target.double() - 2 * output).square().mean() / 4,
        lambda output, target: F.mse_loss(output, target[:, None]),
        lambda output, target: (output - target.type_as(output)).square().mean(),
        lambda output, target: F.mse_loss(output[target < 9], target[target < 9].to(output)),
        lambda output, target: F.mse_loss(input=output, target=target * torch.ones(1)),
        lambda output, target: F.mse_loss(output, torch.where(target.isnan(), 0, target)),
        lambda output, target: (
            (torch.maximum(output, target) - output.minimum(target)).pow(2).mean()
        ),
        lambda output, target: (
            -torch.distributions.Normal(output, 0.5**0.5).log_prob(target).mean()
            - math.log(math.pi) / 2
        ),
    ],
)
def test_target_never_broadcasts(loss):
    found = fitted(model := mlp(), loss, Y[:, 0], {"again": loss})
    wanted = fitted(right := mlp(), F.mse_loss)
    assert distance(model, right) < 1e-12
    assert found["valid/again"] == pytest.approx(wanted["valid/loss"], abs=1e-12)


class Heads(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = mlp(), wrap

    def forward(self, x):
        return self.wrap(self.net(x))


@pytest.mark.parametrize(
    ("wrap", "key"), [(lambda y: {"aux": -y, "out": y}, "out"), (lambda y: (-y, y), 1)]
)
def test_output_key(wrap, key):
    fitted(model := Heads(wrap), F.mse_loss, output_key=key), fitted(right := mlp(), F.mse_loss)
    assert distance(model.net, right) == 0
    with pytest.raises(ConfigError, match="output_key is 'logit'"):
        fitted(Heads(wrap), F.mse_loss, output_key="logit")


def terms(output, target):
    return {"square": F.mse_loss(output, target), "absolute": F.l1_loss(output, target)}


class Detector(Heads):
    def forward(self, x, targets=None):
        return terms(self.net(x), targets) if self.training else self.net(x)


def test_terms_without_a_total_are_summed_under_their_weights():
    options = {"loss_weights": {"absolute": 0.25}, "monitor": "valid/mse", "accumulate": 2}
    options["metrics"] = {"mse": F.mse_loss}
    wanted = fitted(right := mlp(), {"square": F.mse_loss, "absolute": F.l1_loss}, **options)
    for model, loss in ((Heads(torch.clone), terms), (Detector(None), None)):
        found = fitted(model, loss, **options)
        assert distance(model.net, right) == 0
        assert all(
            found[key] == wanted[key] for key in ("train/absolute", "train/loss", "valid/mse")
        )
    with pytest.raises(ConfigError, match="Did you mean 'absolute'"):
        fitted(mlp(), terms, loss_weights={"absolut": 1})


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Sequential(nn.Sigmoid(), nn.Flatten(0))])
def test_discriminator_that_gives_probabilities_is_refused(last):
    def trainer(**options):
        networks = nn.Linear(2, 4).double(), nn.Sequential(mlp(), last)
        return GANTrainer(
            *networks, loader(), None, QUIET | {"latent_dim": 2, "max_steps": 2} | options
        )

    with pytest.raises(ConfigError, match="sigmoid"):
        trainer().fit()
    assert trainer(loss="least_squares").fit().steps == 2
