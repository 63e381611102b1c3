import pytest
import torch
from torch import nn

from tests.support import distance, make, newest
from treadle.optim.optimizer import is_fused


class Complex(nn.Module):
    def __init__(self, conjugate=torch.conj_physical):
        super().__init__()
        self.conjugate = conjugate
        torch.manual_seed(0)
        self.first = nn.Linear(4, 6, dtype=torch.float64)
        self.spectrum = nn.Parameter(torch.randn(3, 6, dtype=torch.cdouble).t())

    def forward(self, x):
        return (self.first(x).cdouble() @ self.conjugate(self.spectrum)).abs().mean(1, keepdim=True)


def fit(optimizer, **config):
    trainer = make(model=Complex(), optimizer=optimizer, **config)
    trainer.fit()
    return trainer


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True, "maximize": True}, {"groups": [{"match": "spectrum", "lr": 0.03}]}],
)
def test_fused_update_of_complex_parameters_is_torchs_own(name, options):
    section = {"class": name, "lr": 0.1, "betas": [0.8, 0.5], "weight_decay": 0.1, **options}
    ours, plain = fit(section), fit(section | {"fused": False})
    assert is_fused(ours.optimizer) and type(plain.optimizer) is getattr(torch.optim, name)
    assert distance(ours.model, plain.model) < 1e-12
    assert distance(ours.model, fit(section | {"weight_decay": 0}).model) > 1e-3


def test_lazily_conjugated_gradient_gives_the_same_update():
    make(model=(model := Complex(torch.conj))).fit()
    assert distance(model, fit("AdamW").model) < 1e-12


def test_complex_run_may_continue_with_or_without_fusing():
    expected = fit("AdamW", max_steps=9).model
    for steps, options in ((3, {}), (6, {"fused": False}), (9, {})):
        found = fit({"class": "AdamW", **options}, max_steps=steps, run_dir="run").model
    assert distance(found, expected) < 1e-12 < distance(found, Complex())


def test_torchs_own_class_steps_from_the_saved_state():
    model = fit("AdamW", run_dir="run").model
    optimizer = torch.optim.AdamW(model.parameters())
    (saved,) = newest("run")["optimizers"].values()
    optimizer.load_state_dict(saved["optimizer"])
    model(torch.ones(1, 4).double()).backward()
    optimizer.step()
    assert optimizer.state[model.spectrum]["step"] == 11


def test_a_groups_own_choice_of_kernel_is_left_alone():
    section = {"class": "AdamW", "groups": [{"match": "*bias", "foreach": True}]}
    trainer = make(optimizer=section)
    trainer.fit()
    assert not is_fused(trainer.optimizer)
