"""What is trained is in training mode, and nothing else is woken."""

import pytest
from torch import nn

from tests.support import Regression, hook, loader, make, mlp, stop_at


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(*mlp(noisy=True)).eval()


def counted(*callbacks, frozen=False, stop=None):
    """The steps that the backbone's and the head's BatchNorm have spent in training mode."""
    for more in ([stop_at(stop)], []) if stop else ([],):
        backbone = Pretrained.from_pretrained().requires_grad_(not frozen)
        model = nn.Sequential(backbone, nn.BatchNorm1d(1).double())
        options = {"max_epochs": 3, "run_dir": stop and "run"}
        make(model=model, valid=loader(), callbacks=[*callbacks, *more], **options).fit()
    return int(backbone[1].num_batches_tracked), int(model[1].num_batches_tracked)


def test_pretrained_part_is_woken_if_it_is_trained():
    assert counted() == (15, 15) and counted(frozen=True) == (0, 15)


@pytest.mark.parametrize("stop", [None, 3, 7])
@pytest.mark.parametrize("frozen", [False, True])
def test_it_follows_a_hook_that_freezes_and_thaws_it(frozen, stop):
    thaw = hook(on_epoch_start=lambda t: t.model[0].requires_grad_(t.state.epoch > 0))
    assert counted(thaw, frozen=frozen, stop=stop) == (10, 15)


@pytest.mark.parametrize("stop", [None, 7])
@pytest.mark.parametrize("name", ["on_fit_start", "on_epoch_start"])
def test_starting_hook_has_the_last_word(name, stop):
    callbacks = hook(**{name: lambda t: t.model[0].eval()}), hook(on_epoch_start=id)
    assert counted(*callbacks, stop=stop) == (0, 15)


@pytest.mark.parametrize("name", ["on_step_end", "on_epoch_end"])
def test_hook_that_leaves_the_whole_model_in_eval_mode_is_undone(name):
    assert counted(hook(**{name: lambda t: t.model.eval()}), frozen=True) == (0, 15)


def test_ending_hook_may_put_a_layer_into_eval_mode():
    assert counted(hook(on_epoch_end=lambda t: t.model[1].eval())) == (15, 5)


@pytest.mark.parametrize("name", ["on_epoch_start", "on_step_end"])
def test_module_that_a_hook_makes_is_validated_in_eval_mode(name):
    class Refined(Regression):
        def valid_step(self, batch):
            return float(self.refiner.training)

    add = hook(**{name: lambda t: setattr(t, "refiner", nn.Dropout())})
    assert make(Refined, valid=loader(), callbacks=[add]).fit().metrics["valid/loss"] == 0
