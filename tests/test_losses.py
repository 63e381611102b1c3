import pytest
import torch

from treadle import ConfigError
from treadle.losses import H1Loss, LpLoss


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        (LpLoss(2), 0.17988949),
        (LpLoss(2, relative=False), 0.45092128),
        (H1Loss(2), 0.29247668),
        (H1Loss(2, relative=False), 1.42901365),
    ],
)
def test_reference_values(loss, value):
    g = torch.arange(20, dtype=torch.float64).view(1, 1, 4, 5)
    assert loss(g / 5, g**2 / 100 + 1).item() == pytest.approx(value, abs=1e-8)


def test_ends_of_an_axis_that_is_not_periodic_are_one_sided():
    u = torch.tensor([[[0.0, 1, 4, 9]]])
    slopes = torch.tensor([1, 2, 4, 5]) / 0.5
    expected = (0.5 * (u.square().sum() + slopes.square().sum())).sqrt()
    assert H1Loss(1, relative=False, measure=2, periodic=False)(u, 0 * u) == pytest.approx(
        expected.item()
    )


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("make", [LpLoss, H1Loss, lambda d: LpLoss(d, p=1), lambda d: LpLoss(d, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_real_mean_with_a_finite_gradient_at_an_exact_match(d, make, dtype):
    target = torch.randn(3, 2, *[4] * d, dtype=dtype)
    make(d)(prediction := target.clone().requires_grad_(), target).backward()
    assert prediction.grad.isfinite().all()
    assert make(d)(1.5 * target, target).item() == pytest.approx(0.5)


def test_shapes_are_never_broadcast():
    with pytest.raises(ConfigError, match=r"\(2, 1, 4\).*\(2, 4\)"):
        LpLoss(1)(torch.ones(2, 1, 4), torch.ones(2, 4))
