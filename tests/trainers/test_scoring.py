"""Losses are called as they expect, and give a mean over the samples."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from neuralop import losses as theirs
from neuralop.losses.data_losses import MSELoss
from torch import nn

from tests.trainers.test_operator import fields, operator
from treadle import ConfigError
from treadle.losses import LpLoss
from treadle.testing import check_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*received unexpected keyword arguments")
WHOLE = next(iter(fields(shape=(6, 6), batch_size=13)))
X, Y = WHOLE["x"], WHOLE["y"]


def model():
    torch.manual_seed(0)
    return nn.Conv2d(1, 1, 3, padding=1).double()


def scored(loss, **config):
    trainer = operator(model(), config=config, loss=loss, metrics={})
    return trainer.validate(fields(shape=(6, 6)))["valid/loss"]


CASES = {
    "MSELoss": (MSELoss(), lambda u: F.mse_loss(u, Y)),
    "a method": (theirs.LpLoss(2).abs, lambda u: LpLoss(2, relative=False)(u, Y)),
    "a partial": (partial(F.l1_loss, reduction="sum"), lambda u: 36 * F.l1_loss(u, Y)),
    "a partial of a method": (partial(theirs.LpLoss(2).rel), lambda u: LpLoss(2)(u, Y)),
    "ICLoss": (theirs.ICLoss(), lambda u: F.mse_loss(u[:, 0, 0], X[:, 0, 0])),
    "BurgersEqnLoss": (theirs.BurgersEqnLoss(), theirs.BurgersEqnLoss()),
    "WeightedSumLoss": (
        theirs.WeightedSumLoss([theirs.LpLoss(2), theirs.ICLoss()], [2, 3]),
        lambda u: 2 * LpLoss(2)(u, Y) + 3 * theirs.ICLoss()(u, X),
    ),
    "the target last": (lambda u, x, y: (u + x - y).mean(), lambda u: (u + X - Y).mean()),
    "the whole batch": (lambda u, **b: (b["x"] - b["y"]).mean(), lambda u: (X - Y).mean()),
    "no target": (lambda u: u.mean(), torch.mean),
    "names x and y": (lambda x, y: (x - y).mean(), lambda u: (u - Y).mean()),
    "names y and x": (lambda y, x: (y - x).mean(), lambda u: (u - Y).mean()),
    "no names": (lambda *both, **more: F.mse_loss(*both, **more), lambda u: F.mse_loss(u, Y)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("micro_batch", [None, 3])
def test_figure_is_that_of_the_whole_set(name, micro_batch):
    loss, by_hand = CASES[name]
    expected = by_hand(model()(X)).item()
    assert scored(loss, micro_batch=micro_batch) == pytest.approx(expected, rel=1e-9)


def test_sum_that_is_hidden_in_a_function_is_found_by_check_trainer():
    def splits_exactly(loss):
        return check_trainer(lambda: operator(loss=loss)).split_exact

    assert splits_exactly(theirs.LpLoss(1))
    assert splits_exactly(lambda u, y: theirs.LpLoss(1)(u, y)) is False


def test_coordinate_named_y_is_not_taken_for_the_target():
    config = {"target_key": "u", "input_keys": ["x"]}
    trainer = operator(model(), config=config, loss=theirs.LpLoss(2), metrics={})
    found = trainer.validate([{"x": X, "y": -X, "u": Y}])["valid/loss"]
    assert found == pytest.approx(LpLoss(2)(model()(X), Y).item())


def test_parameter_that_could_be_the_target_or_a_key_is_refused():
    with pytest.raises(ConfigError, match="'x', could mean the target"):
        scored(lambda u, x: (u - x).mean())


def test_inputs_within_a_dict_take_gradients():
    class Querying(nn.Linear):
        def forward(self, queries):
            return super().forward(queries["inner"])

    def slope(output, *, queries):
        return torch.autograd.grad(output.sum(), queries["inner"], create_graph=True)[0].mean()

    batches = [{"queries": {"inner": torch.rand(5, 1)}, "y": torch.zeros(5, 1)}]
    trainer = operator(Querying(1, 1), config={"input_gradients": True}, loss=slope, metrics={})
    assert trainer.validate(batches)["valid/loss"] == pytest.approx(trainer.model.weight.item())
