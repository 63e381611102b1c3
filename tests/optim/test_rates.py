"""Schedulers' units, lists of schedulers, and edits to the rates."""

import functools
import math
import signal

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as torchs

from tests.support import Regression, hook, loader, make, mlp, stop_at
from treadle import ConfigError
from treadle.testing import check_trainer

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
        lambda o: torchs.MultiStepLR(o, [100, 150]),
        lambda o: torchs.CosineAnnealingLR(o, 20),
        lambda o: torchs.ExponentialLR(o, 0.9999),
        lambda o: torchs.LambdaLR(o, lambda step: min(1, step / 3)),
        lambda o: torchs.SequentialLR(
            o, [torchs.LinearLR(o, 0.1, 1, 1), torchs.CosineAnnealingLR(o, 3)], [1]
        ),
    ],
)
def test_run_in_epochs_needs_the_frequency_whatever_the_numbers(build):
    with pytest.raises(ConfigError, match=r"scheduler\.frequency"):
        rates(build)
    assert rates(build, section={"frequency": "epoch"}) == plain(build, 5)
    assert rates((build, "step")) == plain(build, 1)
    assert rates(build, max_epochs=None, max_steps=20) == plain(build, 1)


def test_class_or_a_length_that_treadle_fills_in_settles_the_frequency():
    for build in (
        lambda o: torchs.OneCycleLR(o, 0.1, epochs=4, steps_per_epoch=5),
        lambda o: torchs.CyclicLR(o, 0.01, 0.1, 2),
    ):
        assert rates(build) == plain(build, 1)
    cosine = {"class": "CosineAnnealingLR"}
    assert rates(section=cosine) == plain(lambda o: torchs.CosineAnnealingLR(o, 20), 1)
    with pytest.raises(ConfigError, match=r"scheduler\.frequency"):
        rates(section=cosine | {"T_max": 20})


def test_resumed_run_is_not_asked_for_the_frequency_that_it_has():
    rates((warm_up, "step"), stop_at(7), run_dir="run")
    assert rates(warm_up, run_dir="run") == plain(warm_up, 1)


@pytest.mark.parametrize(("total", "accumulate"), [(20, 2), (4, 1), (1000, 1)])
def test_cycle_of_another_length_than_the_runs_is_refused(total, accumulate):
    with pytest.raises(ConfigError, match=r"self\.total_steps"):
        rates(lambda o: torchs.OneCycleLR(o, 0.1, total), accumulate=accumulate)


def test_cycle_may_count_epochs_and_is_no_obstacle_to_check_trainer():
    def build(optimizer):
        return torchs.OneCycleLR(optimizer, 0.1, 4)

    assert rates((build, "epoch")) == plain(build, 5)
    assert check_trainer(lambda: make(given={"scheduler": (build, "epoch")}, max_epochs=4))


def rounds(*callbacks, trial=False):
    """The rate after each of three runs that share an optimiser and a scheduler."""
    optimizer, after = optim.Adam((model := mlp()).parameters(), 0.08), []
    given = {"optimizer": optimizer, "scheduler": (torchs.ExponentialLR(optimizer, 0.5), "epoch")}
    for number in range(3):
        trainer = make(model=model, given=given, run_dir=f"{trial}{number}", callbacks=callbacks)
        if trial:
            trainer.benchmark(2, 0)
        trainer.fit()
        after.append(optimizer.param_groups[0]["lr"])
    return after


@pytest.mark.parametrize("trial", [False, True])
def test_shared_scheduler_goes_on_in_a_new_run(trial):
    assert rounds(trial=trial) == [0.02, 0.005, 0.00125]


def test_shared_scheduler_that_is_told_its_count_goes_on_too():
    class Told:
        def step_update(self, count, metric):
            raise AssertionError

        def step(self, count, metric):
            counts.append(count)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    counts, model = [], mlp()
    given = {"optimizer": optim.SGD(model.parameters(), 0.1), "scheduler": Told()}
    for name in "ab":
        make(model=model, given=given, run_dir=name).fit()
    assert counts == [1, 2, 3, 4]


def test_spent_cycle_is_refused_in_a_new_run():
    optimizer = optim.SGD((model := mlp()).parameters(), 0.1)
    given = {"optimizer": optimizer, "scheduler": torchs.OneCycleLR(optimizer, 0.1, 10)}
    make(model=model, given=given, run_dir="a").fit()
    with pytest.raises(ConfigError, match="has 0 steps to go"):
        make(model=model, given=given, run_dir="b").fit()


def test_shared_scheduler_goes_on_after_a_kill_in_a_later_round():
    def kill(trainer):
        if trainer.config.run_dir == "False1" and trainer.state.step == 7:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        rounds(hook(on_step_end=kill))
    assert rounds() == [0.02, 0.005, 0.00125]


@pytest.mark.parametrize("valid", [None, loader()])
def test_plateau_scheduler_may_follow_the_training_loss_beside_another_monitor(valid):
    class Stuck(Noting):
        def train_step(self, batch):
            return super().train_step(batch) * 0 + 1

        def valid_step(self, batch):
            return 1 / self.state.step

    def fitted(metric, **options):
        plateau = {"class": "ReduceLROnPlateau", "monitor": metric, "patience": 0}
        return make(
            Stuck, valid=valid, scheduler=plateau, optimizer=SGD, max_epochs=4, **options
        ).fit()

    result = fitted("train/loss")
    assert result.metrics["train/lr"] == pytest.approx(0.001)
    assert result.best_metric == (valid and 1 / 20)
    with pytest.raises(ConfigError, match="'train/val_loss' was neither logged"):
        fitted("train/val_loss", validate_every="3 epochs")


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 3}])
def test_schedule_that_nothing_reads_is_reported_once(limit, caplog):
    class Reading(Regression):
        def train_step(self, batch):
            return super().train_step(batch) * self.scheduled["kl"]

        def on_epoch_start(self):
            self.scheduled.get("noise")

    names = ("lr", "learning_rate", "kl", "noise")
    make(
        Reading, schedules={name: {"peak": 0.1} for name in names}, log_every="1 step", **limit
    ).fit()
    (message,) = caplog.messages
    assert "Nothing has read the schedule 'learning_rate'" in message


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
        [(warm_up, "step"), (milestones, "epoch")],
        [{"scheduler": milestones, "frequency": "epoch"}, (warm_up, "step")],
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
        (warm_up, "step"),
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
    "function": ((lambda o: torchs.LambdaLR(o, lambda step: 1 - step / 20), "step"), {}),
    "one cycle": (lambda o: torchs.OneCycleLR(o, 0.1, 20), {}),
    "cosine": ((lambda o: torchs.CosineAnnealingLR(o, 20), "step"), {}),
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
