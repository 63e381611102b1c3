"""Schedulers' units, lists of schedulers, and edits to the rates."""

import functools
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as torchs

from tests.support import Regression, hook, loader, make, mlp, stop_at
from treadle import ConfigError

SGD = {"class": "SGD", "lr": 0.1}


class Noting(Regression):
    def on_fit_start(self):
        self.state.extra["rates"] = []
        self._noting = self.optimizer.register_step_pre_hook(
            lambda own, *_: self.state.extra["rates"].append(own.param_groups[-1]["lr"])
        )

    def on_fit_end(self):
        self._noting.remove()


def rates(scheduler=None, *callbacks, stop=None, **options):
    """Of each update in 4 epochs of 5 steps. With `stop`, the run is resumed after that step."""
    options = {"max_epochs": 4, "optimizer": SGD, "run_dir": stop and f"run{stop}"} | options
    options |= {"scheduler": options.pop("section", None), "given": {"scheduler": scheduler}}
    for more in ([stop_at(stop)], []) if stop else ([],):
        (trainer := make(Noting, callbacks=[*callbacks, *more], **options)).fit()
    return trainer.state.extra["rates"]


def plain(build, every):
    scheduler, found = build(optim.SGD(mlp().parameters(), 0.1)), []
    for _ in range(20 // every):
        found += scheduler.get_last_lr() * every
        scheduler.optimizer.step(), scheduler.step()
    return found


@pytest.mark.parametrize(
    "build",
    [
        lambda o: torchs.StepLR(o, 2),
        lambda o: torchs.MultiStepLR(o, [1, 3]),
        lambda o: torchs.CosineAnnealingLR(o, 4),
        lambda o: torchs.CosineAnnealingWarmRestarts(o, 2),
        lambda o: torchs.ExponentialLR(o, 0.9),
        lambda o: torchs.LambdaLR(o, lambda epoch: 0.5**epoch),
        lambda o: torchs.LambdaLR(o, lambda x: 1 - x / 4),
        lambda o: torchs.SequentialLR(
            o, [torchs.LinearLR(o, 0.1, 1, 1), torchs.CosineAnnealingLR(o, 3)], [1]
        ),
    ],
)
def test_numbers_that_could_be_epochs_need_a_frequency(build):
    with pytest.raises(ConfigError, match="counts steps or epochs"):
        rates(build)
    assert rates(build, section={"frequency": "epoch"}) == plain(build, 5)
    assert rates(build, max_epochs=None, max_steps=20) == plain(build, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda o: torchs.StepLR(o, 7),
        lambda o: torchs.MultiStepLR(o, [12, 17]),
        lambda o: torchs.CosineAnnealingLR(o, 20),
        lambda o: torchs.OneCycleLR(o, 0.1, epochs=4, steps_per_epoch=5),
        lambda o: torchs.CyclicLR(o, 0.01, 0.1, 2),
        lambda o: torchs.LambdaLR(o, lambda step: min(1, step / 3)),
        lambda o: torchs.LambdaLR(o, lambda x: 1 - x / 20),
    ],
)
def test_numbers_that_are_plainly_steps_need_none(build):
    assert rates(build) == plain(build, 1)


def test_length_that_counts_the_loaders_batches_is_refused_under_accumulation():
    with pytest.raises(ConfigError, match=r"self\.total_steps"):
        rates(lambda o: torchs.OneCycleLR(o, 0.1, epochs=4, steps_per_epoch=5), accumulate=2)


@pytest.mark.parametrize("stop", [None, 7])
@pytest.mark.parametrize("options", [{"section": "CosineAnnealingLR"}, {"schedules": {"lr": {}}}])
def test_schedule_ends_with_a_run_whose_epochs_grow(options, stop):
    grow = hook(
        on_epoch_start=lambda t: setattr(t, "train_loader", loader(40 if t.state.epoch else 20))
    )
    found = rates(None, grow, stop=stop, **options)
    assert len(found) == 35 and found[15] == pytest.approx(0.05)
    assert found == sorted(found, reverse=True) and found[-1] < 0.001 < found[-4]


def warm_up(optimizer):
    return torchs.LambdaLR(optimizer, lambda step: min(1, step / 8))


def milestones(optimizer):
    return torchs.MultiStepLR(optimizer, [1, 3], 0.5)


def halving(optimizer):
    return torchs.LambdaLR(optimizer, lambda epoch: 0.5 ** ((epoch >= 1) + (epoch >= 3)))


@pytest.mark.parametrize("stop", [None, 3, 10])
@pytest.mark.parametrize(
    "given",
    [
        [warm_up, (milestones, "epoch")],
        [{"scheduler": milestones, "frequency": "epoch"}, warm_up],
        [(halving, "epoch"), (warm_up, "step")],
    ],
)
def test_schedulers_in_a_list_multiply(given, stop):
    pairs = zip(plain(warm_up, 1), plain(milestones, 5), strict=True)
    assert rates(given, stop=stop) == pytest.approx([a * b / 0.1 for a, b in pairs], abs=1e-15)


class Worsening(Noting):
    def valid_step(self, batch):
        return {"loss": self.state.step, "accuracy": self.state.step}


def test_plateau_scheduler_has_the_mode_of_its_metric_which_may_be_its_own():
    def last(*sections, epochs=4, **given):
        options = {"valid": loader(), "monitor": "valid/accuracy", "max_epochs": epochs}
        options |= {"scheduler": list(sections), "optimizer": SGD, "run_dir": given.pop("at", None)}
        return make(Worsening, given=given, **options).fit().metrics["train/lr"]

    plateau = {"class": "ReduceLROnPlateau", "patience": 0}
    assert last(plateau) == 0.1
    assert last(plateau | {"monitor": "valid/loss"}) == pytest.approx(0.001)
    with pytest.raises(ConfigError, match="Give it mode max"):
        last(scheduler=torchs.ReduceLROnPlateau)
    both = [
        warm_up,
        {
            "scheduler": functools.partial(torchs.ReduceLROnPlateau, patience=0),
            "monitor": "valid/loss",
        },
    ]
    assert last(scheduler=both, epochs=3, at="run") == pytest.approx(0.01)
    assert last(scheduler=both, at="run") == pytest.approx(0.001)


def multiply(factor):
    def edit(trainer):
        trainer.optimizer.param_groups[0]["lr"] *= factor(trainer.state)

    return edit


WAYS = {
    "schedule": (None, {"schedules": {"lr": {}}}),
    "function": (lambda o: torchs.LambdaLR(o, lambda step: 1 - step / 20), {}),
    "one cycle": (lambda o: torchs.OneCycleLR(o, 0.1, 20), {}),
    "cosine": (lambda o: torchs.CosineAnnealingLR(o, 20), {}),
}


@pytest.mark.parametrize("stop", [None, 5, 7])
@pytest.mark.parametrize("name", ["on_epoch_start", "on_epoch_end", "on_step_end"])
@pytest.mark.parametrize("way", WAYS)
def test_rate_that_a_hook_cuts_stays_cut(way, name, stop):
    build, options = WAYS[way]
    cut = hook(**{name: multiply(lambda state: 0.1 if state.step == 5 else 1)})
    wanted = [rate * (0.1 if n >= 5 else 1) for n, rate in enumerate(rates(build, **options))]
    found = rates(build, cut, stop=stop, **options)
    assert found == pytest.approx(wanted) and found == rates(build, cut, **options)


@pytest.mark.parametrize("name", ["on_step_start", "before_update"])
@pytest.mark.parametrize("way", WAYS)
def test_edit_within_a_step_lasts_for_that_step(way, name):
    build, options = WAYS[way]
    halved = rates(build, hook(**{name: multiply(lambda state: 0.5)}), **options)
    assert halved == [rate / 2 for rate in rates(build, **options)]


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("way", [None, *WAYS])
def test_lr_scale_applies_once(way, is_applied):
    build, options = WAYS.get(way, (None, {}))
    if is_applied and way == "one cycle":
        build = lambda o: torchs.OneCycleLR(o, [0.1, 0.025], 20)  # noqa: E731
    model = mlp()
    scaled = {"params": model[0].parameters(), "lr_scale": 0.25, "lr": 0.025 if is_applied else 0.1}
    given = {"optimizer": optim.SGD([{"params": model[2].parameters()}, scaled], 0.1)}
    trainer = make(Noting, model, given=given | {"scheduler": build}, max_epochs=4, **options)
    for trainer.config.run_dir in ("first", "second"):
        trainer.fit()
        wanted = [rate / 4 for rate in rates(WAYS.get(way, [None])[0], **options)]
        assert trainer.state.extra["rates"][-20:] == pytest.approx(wanted)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="needs Muon")
@pytest.mark.parametrize("muon_first", [True, False])
def test_one_cycle_moves_the_momentum_of_muon_and_of_adamw(muon_first):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    muon = optim.Muon([model[0].weight])
    adam = optim.AdamW([p for p in model.parameters() if p is not model[0].weight])
    given = {"optimizer": [muon, adam] if muon_first else [adam, muon]}
    options = {"scheduler": {"class": "OneCycleLR", "max_lr": 0.02}, "callbacks": [stop_at(2)]}
    make(model=model, train=loader(dtype=torch.float32), given=given, **options).fit()
    momenta = muon.param_groups[0]["momentum"], adam.param_groups[0]["betas"][0]
    assert all(math.isclose(momentum, 0.85) for momentum in momenta)
