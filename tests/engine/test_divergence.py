import logging
import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import (
    Regression,
    assert_identical,
    checkpoints,
    distance,
    final_state,
    hook,
    loader,
    make,
    mlp,
    newest,
    points,
    rows,
    signal_at,
)
from treadle import ConfigError, DivergedError
from treadle.checkpoint.manager import Checkpointer

SGD = {"class": "SGD", "lr": 0.05}


def blowing_up(rate, callbacks=(), **options):
    def raise_rate(trainer):
        if trainer.state.step == 50:
            trainer.optimizer.param_groups[0]["lr"] = rate

    callbacks = [hook(on_step_end=raise_rate), *callbacks]
    model, data = nn.Linear(4, 1), loader(64, 8, torch.float32)
    options = {"max_steps": 900, "optimizer": SGD, "run_dir": "run"} | options
    return make(model=model, train=data, callbacks=callbacks, **options)


def sizes():
    paths = (f"run/checkpoints/step-{step:08d}.pt" for step in checkpoints("run"))
    return [torch.load(path)["model"]["weight"].abs().max().item() for path in paths]


@pytest.mark.parametrize(("rate", "every"), [(5.0, 5), (5.0, 1), (1.2, 1)])
def test_blow_up_leaves_a_healthy_checkpoint_and_an_older_spare(rate, every):
    with pytest.raises(DivergedError, match=r"last healthy checkpoint is .*step-0000005"):
        blowing_up(rate, save_every=f"{every} steps").fit()
    found = sizes()  # The one before the first skipped step is kept too, and may be the newest.
    assert len(found) == 3 + (rate == 1.2) and max(found[:2]) < 30 and min(found[2:]) > 1e6


def test_so_it_does_when_a_signal_or_the_limit_saves_the_blown_up_run():
    with pytest.raises(SystemExit):
        blowing_up(5.0, [signal_at(57)], save_every="25 steps").fit()
    assert checkpoints("run") == [25, 50, 57]
    blowing_up(5.0, max_steps=58, save_every="25 steps").fit()
    assert checkpoints("run") == [25, 50, 58]


def test_healthy_run_drops_its_spare_when_it_ends():
    with pytest.raises(SystemExit):
        make(callbacks=[signal_at(7)], save_every="2 steps", run_dir="run").fit()
    assert checkpoints("run") == [6, 7]
    make(save_every="2 steps", run_dir="run").fit()
    assert checkpoints("run") == [10]


def test_loss_that_creeps_up_for_good_leaves_the_spare_where_it_was_low():
    data = [
        (torch.ones(1, 4).double(), torch.ones(1, 1).double() * y) for y in [3] * 50 + [7] * 300
    ]
    options = {"save_every": "10 steps", "optimizer": {"lr": 0}, "max_epochs": 1, "run_dir": "run"}
    make(train=data, **options).fit()
    assert len(kept := checkpoints("run")) == 2 and kept[0] <= 120


def test_buffer_that_overflows_is_a_bad_step_though_the_loss_is_finite():
    x, y = points(20, dtype=torch.float32).tensors
    x[9, 0] = 9.97e36
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("mask", torch.tensor(-math.inf))
    assert make(model=model, train=DataLoader(TensorDataset(x, y), 4)).fit().skipped_steps == 2
    assert model[1].running_var.isfinite().all() and model[1].num_batches_tracked == 8


def spoilt(bad, leave_out=(), batches=30):
    """Batches of two samples, of which those numbered in `bad` are NaN."""
    x, y = (column.view(batches, 2, -1) for column in points(2 * batches).tensors)
    x[list(bad)] = math.nan
    kept = [number for number in range(batches) if number not in leave_out]
    return DataLoader(TensorDataset(x[kept].flatten(0, 1), y[kept].flatten(0, 1)), 2)


def rewinding(data, **options):
    usual = {"on_diverge": "rewind", "max_bad_steps": 2, "save_every": "4 steps", "max_epochs": 1}
    usual |= {"log_every": "1 step", "ema": True, "seed": 0, "run_dir": "run"}
    usual["scheduler"] = {"class": "ExponentialLR", "gamma": 0.9, "frequency": "step"}
    return make(train=data, **usual | options)


@pytest.mark.parametrize(
    ("bad", "passed_over"),
    [([10, 11], range(8, 12)), ([2, 3], range(4)), ([10, 11, 12, 13], range(8, 14))],
)
def test_rewind_ends_like_a_run_that_never_had_that_data(bad, passed_over, caplog):
    result = (rewound := rewinding(spoilt(bad), max_steps=30 - len(passed_over))).fit()
    (clean := rewinding(spoilt([], passed_over), run_dir="clean")).fit()
    assert distance(rewound.model, clean.model) == 0 and rows("run") == rows("clean")
    assert distance(newest("run")["ema"], newest("clean")["ema"]) == 0
    assert len(result.history) == result.steps == 30 - len(passed_over)
    assert f"to step {passed_over[0]}, and passing over" in caplog.text


def test_rewinds_are_limited_also_across_a_restart_and_the_last_goes_to_the_spare(caplog):
    for _ in range(2):
        with pytest.raises(DivergedError, match="2 updates in a row"):
            rewinding(spoilt(range(10, 30))).fit()
    assert newest("run")["rewinds"] == [8, 8, 4] and caplog.text.count("Rewinding") == 3


def test_weights_that_stop_being_finite_are_rewound_too():
    once = iter([math.inf])
    spoil = hook(
        on_step_end=lambda t: t.state.step == 8 and t.model[0].bias.data.mul_(next(once, 1))
    )
    (trainer := rewinding(spoilt([]), callbacks=[spoil])).fit()
    assert newest("run")["rewinds"] == [4] and trainer.model[0].bias.isfinite().all()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("saved", [False, True])
def test_kill_in_the_middle_of_a_rewind_changes_nothing(saved, monkeypatch):
    save = Checkpointer.save

    def dying(self):
        if not self.contents.rewinds or saved:
            save(self)
        if self.contents.rewinds:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpointer, "save", dying)
        rewinding(spoilt([10, 11])).fit()
    rewinding(spoilt([10, 11])).fit()
    rewinding(spoilt([10, 11]), run_dir="whole").fit()
    assert_identical(final_state("run"), final_state("whole"))


def test_rewind_needs_a_checkpoint_and_is_not_the_default():
    with pytest.raises(ConfigError, match="keep_last"):
        rewinding(spoilt([]), keep_last=0)
    with pytest.raises(DivergedError):
        make(train=spoilt([10, 11]), max_bad_steps=2).fit()


def on_ranks(strategy):
    """Only rank 1 gets the bad batches, in steps 5 and 6."""
    logging.disable()
    options = strategy_options(strategy) | {"model": None, "resume": False, "max_steps": 12}
    trainers = [
        rewinding(data, run_dir=f"{strategy}-{index}", **options | {"model": mlp()})
        for index, data in enumerate([spoilt([11, 13]), spoilt([], range(8, 14))])
    ]
    return [(trainer.fit().steps, whole(trainer.model)) for trainer in trainers]


@pytest.mark.slow
def test_ranks_rewind_together(tmp_path):
    cases = {strategy: (on_ranks, strategy) for strategy in STRATEGIES}
    for outcomes in run_cases(2, cases, tmp_path).values():
        for rewound, clean in outcomes:
            assert rewound[0] == clean[0] == 12 and distance(rewound[1], clean[1]) == 0


def unfreeze(trainer):
    if trainer.state.epoch == 1:
        trainer.model[0].requires_grad_(True)
        trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()})


def thaw(trainer):
    trainer.model[2].bias.requires_grad_(trainer.state.epoch > 0)


def wander(trainer):
    Path("elsewhere").mkdir(exist_ok=True)
    os.chdir("elsewhere")


@pytest.mark.usefixtures("toys_are_left_out")
@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("change", [unfreeze, thaw, wander])
def test_rewind_to_before_what_a_hook_has_changed(change, save_frozen, tmp_path):
    class Head(Regression):
        def build_optimizer(self):
            self.model[0].requires_grad_(False)
            return torch.optim.AdamW(self.model[2].parameters())

    def run(name, data):
        options = {"cls": Head, "callbacks": [hook(on_epoch_start=change)], "scheduler": None}
        options |= {"steps_per_epoch": 9, "max_epochs": None, "max_steps": 20}
        os.chdir(tmp_path)
        (trainer := rewinding(data, run_dir=name, save_frozen=save_frozen, **options)).fit()
        return trainer.model

    assert distance(run("run", spoilt([10, 11])), run("clean", spoilt([], range(8, 12)))) == 0


def test_rewind_passes_over_a_damaged_checkpoint(caplog):
    def damage(trainer):
        if trainer.state.step == 11 and "Rewinding" not in caplog.text:
            trainer._treadle_session.finish_saving()
            Path("run/checkpoints/step-00000008.pt").write_bytes(b"torn")

    result = rewinding(spoilt([10, 11]), callbacks=[hook(on_step_end=damage)]).fit()
    assert result.steps < 26 and "Rewinding" in caplog.text


def test_rewind_keeps_the_end_of_a_schedule():
    def last_rates(bad):
        options = {"scheduler": None, "schedules": {"lr": {"decay": "linear", "cooldown": "20%"}}}
        result = rewinding(spoilt(bad), run_dir=f"run{len(bad)}", **options).fit()
        return [row["train/lr"] for row in result.history[-8:]]

    assert last_rates([10, 11]) == pytest.approx(last_rates([]))


def test_loss_that_rose_and_then_stayed_level_is_healthy(caplog):
    class Rising(Regression):
        def train_step(self, batch):
            return 0 * super().train_step(batch) + min(0.001 + self.state.step / 20, 1)

    rewinding(spoilt([200, 201], batches=210), cls=Rising, log_every="50 steps").fit()
    assert "to step 200," in caplog.text
