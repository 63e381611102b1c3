import math

import pytest
import torch

from tests.support import (
    Regression,
    assert_identical,
    checkpoints,
    distance,
    hook,
    loader,
    make,
    mlp,
    newest,
    stop_at,
)
from treadle import ConfigError, DivergedError, TreadleError


def poisoned(steps, how):
    class Poisoned(Regression):
        def train_step(self, batch):
            x, y = batch
            if self.state.step not in steps:
                return super().train_step(batch)
            if how == "input":
                return super().train_step((x * math.nan, y))
            loss = super().train_step(batch)
            if how == "gradient":
                return loss + (loss * 0).sqrt()
            return loss + math.inf if how == "loss" else loss * 1e4

    return Poisoned


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("how", ["input", "gradient", "loss"])
def test_bad_step_leaves_weights_buffers_optimiser_and_average_untouched(precision, how):
    trainer = make(
        poisoned({2}, how),
        mlp(dtype=torch.float32, noisy=True),
        loader(dtype=torch.float32),
        precision=precision,
        grad_scaler={"init_scale": 64},
        ema={"decay": 0.5},
        save_every="1 step",
        max_steps=2,
        run_dir="run",
    )
    trainer.fit()
    before = newest("run")
    trainer.config.max_steps = 3
    result = trainer.fit()
    for key in ("model", "ema", "optimizers"):
        assert_identical(before[key], newest("run")[key])
    assert before["loop"]["means"] == newest("run")["loop"]["means"]
    assert result.skipped_steps == result.metrics["train/skipped_steps"] == 1


def test_bad_steps_in_a_row_diverge_and_keep_the_last_good_checkpoint():
    trainer = make(
        poisoned(range(4, 99), "input"), max_bad_steps=3, save_every="1 step", run_dir="run"
    )
    with pytest.raises(DivergedError, match="3 updates in a row"):
        trainer.fit()
    assert checkpoints("run") == [3, 4]


def test_a_good_step_ends_the_run_of_bad_ones():
    assert make(poisoned({1, 2, 4, 5}, "input"), max_bad_steps=3).fit().skipped_steps == 4


def test_collapsed_loss_scale_diverges():
    model, train = mlp(dtype=torch.float32), loader(dtype=torch.float32)
    trainer = make(poisoned(range(99), "gradient"), model, train, precision="fp16", max_steps=99)
    with pytest.raises(DivergedError, match="loss scale collapsed"):
        trainer.fit()


def test_spike_guard_skips_spikes_and_its_history_resumes():
    options = {"spike_guard": {"factor": 20}, "max_steps": 15, "run_dir": "run"}
    make(poisoned({12}, "spike"), callbacks=[stop_at(11)], **options).fit()
    assert make(poisoned({12}, "spike"), **options).fit().skipped_steps == 1
    assert make(poisoned({12}, "spike"), max_steps=15).fit().skipped_steps == 0


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


def hungry(most, where="forward", from_step=0):
    class Hungry(Regression):
        def train_step(self, batch):
            hidden = self.model[:-1](batch[0])
            if len(hidden) > most and self.state.step >= from_step:
                self.state.extra["failures"] = self.state.extra.get("failures", 0) + 1
                if where == "forward" or not hidden.requires_grad:
                    exhaust()
                hidden.register_hook(lambda grad: exhaust())
            return (self.model[-1](hidden) - batch[1]).square().mean()

    return Hungry


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_split_redoes_the_step_exactly_and_remembers_the_size(where):
    options = {"train": loader(24, 8), "valid": loader(16, 8), "seed": 0}
    splitting = {"on_oom": "split", "run_dir": "run", **options}
    make(hungry(2, where), mlp(noisy=True), max_steps=1, **splitting).fit()
    trainer = make(hungry(2, where), mlp(noisy=True), **splitting)
    result = trainer.fit()
    sliced = make(model=mlp(noisy=True), micro_batch=2, **options)
    assert result.metrics["valid/loss"] == pytest.approx(
        sliced.fit().metrics["valid/loss"], abs=1e-12
    )
    assert distance(trainer.model, sliced.model) == 0
    assert newest("run")["loop"]["micro_batch"] == {"configured": None, "found": 2}


def test_skip_drops_the_step():
    result = make(hungry(3, from_step=2), train=loader(11), on_oom="skip", max_steps=5).fit()
    assert (result.steps, result.skipped_steps) == (5, 2)


def test_raise_mentions_the_options():
    with pytest.raises(RuntimeError, match=r"(?s)allocate.*on_oom: split"):
        make(hungry(1)).fit()


def test_one_sample_that_does_not_fit_is_an_error():
    with pytest.raises(TreadleError, match="cannot split any further"):
        make(hungry(0), on_oom="split").fit()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_strategies_that_cannot_recover_say_so(strategy):
    with pytest.raises(ConfigError, match=f"{strategy} cannot recover"):
        make(strategy=strategy, on_oom="split").fit()


@pytest.mark.parametrize("steps", [3, 9])
def test_weights_that_overflow_never_displace_a_good_checkpoint(steps):
    overflow = hook(on_step_end=lambda t: t.state.step == 3 and t.model[0].bias.data.mul_(math.inf))
    with pytest.raises(DivergedError, match=r"not finite at step 3 \(0\.bias\)"):
        make(callbacks=[overflow], run_dir="run", save_every="1 step", max_steps=steps).fit()
    assert checkpoints("run") == [1, 2]


@pytest.mark.parametrize(
    "frozen", [torch.ones(2).to(torch.float8_e4m3fn), torch.eye(2).to_sparse()]
)
def test_parameter_that_cannot_be_asked_whether_it_is_finite_is_saved(frozen):
    (model := mlp()).table = torch.nn.Parameter(frozen, requires_grad=False)
    assert checkpoints(make(model=model).fit().run_dir) == [10]


def test_parameter_that_was_infinite_from_the_start_is_saved():
    (model := mlp()).mask = torch.nn.Parameter(torch.tensor(-math.inf), requires_grad=False)
    assert checkpoints(make(model=model).fit().run_dir) == [10]


def test_attribute_that_overflows_never_displaces_a_good_checkpoint():
    overflow = hook(on_step_end=lambda t: t.state.step == 3 and t.head.bias.data.fill_(math.inf))
    trainer = make(callbacks=[overflow], run_dir="run", save_every="1 step")
    trainer.head = torch.nn.Linear(1, 1)
    with pytest.raises(DivergedError, match=r"step 3 \(self.head.bias\)"):
        trainer.fit()
    assert checkpoints("run") == [1, 2]
