import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import (
    Regression,
    Tokens,
    distance,
    hook,
    loader,
    make,
    mlp,
    points,
    token_loss,
    token_points,
    weights,
)
from treadle import ConfigError, Phase

SGD = {"class": "SGD", "lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}


def big_batches(data, size, clip=None, epochs=2):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    for _ in range(epochs):
        for batch in DataLoader(data, size):
            if batch[2].sum():
                optimizer.zero_grad()
                token_loss(model, *batch).backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
    return model


@given(
    count=st.integers(7, 40),
    batch_size=st.integers(1, 9),
    accumulate=st.integers(1, 5),
    micro_batch=st.none() | st.integers(1, 6),
    clip=st.sampled_from([None, 0.2]),
    seed=st.integers(0, 99),
)
def test_any_split_equals_one_big_batch(count, batch_size, accumulate, micro_batch, clip, seed):
    data = token_points(count, seed)
    options = {"accumulate": accumulate, "micro_batch": micro_batch, "grad_clip": clip}
    trainer = make(Tokens, train=DataLoader(data, batch_size), optimizer=SGD, **options)
    trainer.fit()
    assert distance(trainer.model, big_batches(data, batch_size * accumulate, clip)) < 1e-9


def test_control_weighing_by_samples_does_not_equal_one_big_batch():
    class BySamples(Tokens):
        def batch_weight(self, batch):
            return len(batch[0]) * bool(batch[2].sum())

    data = token_points(23)
    trainer = make(BySamples, train=DataLoader(data, 4), optimizer=SGD, accumulate=3)
    trainer.fit()
    assert distance(trainer.model, big_batches(data, 12)) > 1e-4


def test_batch_left_out_has_weight_zero():
    class Leaving(Tokens):
        def train_step(self, batch):
            return super().train_step(batch) if batch[2].sum() else None

        def batch_weight(self, batch):
            return batch[2].sum() or 7

    data = token_points(12)
    trainer = make(Leaving, train=DataLoader(data, 2), optimizer=SGD, accumulate=3)
    trainer.fit()
    assert distance(trainer.model, big_batches(data, 6)) < 1e-9


def test_before_update_sees_the_unscaled_unclipped_mean_gradient():
    model, seen = mlp(dtype=torch.float32), []
    x, y = points(8, dtype=torch.float32).tensors
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), model[0].weight)
    watch = hook(before_update=lambda t: seen.append(t.model[0].weight.grad.clone()))
    options = {"precision": "fp16", "grad_scaler": {"init_scale": 128}, "grad_clip": 1e-3}
    train = loader(8, 3, torch.float32)
    make(model=model, train=train, callbacks=[watch], accumulate=3, max_steps=1, **options).fit()
    torch.testing.assert_close(seen[0], expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_mixed_precision_equals_a_hand_written_amp_loop(precision, dtype):
    model, train = mlp(dtype=torch.float32), loader(dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"init_scale": 2.0**19, "growth_interval": 3}
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16", **settings)
    for x, y in [*train] * 4:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def run(precision):
        options = {"precision": precision, "grad_scaler": settings, "max_bad_steps": 1}
        plain = {"class": "SGD", "lr": 0.1, "fused": False}
        trainer = make(
            model=mlp(dtype=torch.float32), train=train, optimizer=plain, max_epochs=4, **options
        )
        return trainer.fit(), trainer.model

    result, trained = run(precision)
    assert distance(trained, model) == 0 < distance(run("fp32")[1], model)
    if precision == "fp16":
        assert result.skipped_steps > 1
        assert result.metrics["train/loss_scale"] == scaler.get_scale()


def test_unused_parameter_is_not_decayed():
    model = mlp()
    model.spare = nn.Parameter(torch.ones(3).double())
    make(model=model, optimizer=SGD).fit()
    assert model.spare.tolist() == [1, 1, 1]


def test_sparse_gradients_are_clipped_and_stepped():
    model = nn.Sequential(nn.Embedding(9, 1, sparse=True))
    before = weights(model)
    batches = [(torch.tensor([1, 1, 2]), torch.ones(3, 1) * 50)]
    make(
        model=model, train=batches, optimizer={"class": "SGD", "lr": 1}, grad_clip=1, max_steps=1
    ).fit()
    assert (model[0].weight - before["0.weight"]).norm().item() == pytest.approx(1, abs=1e-5)


def test_negative_weight_is_refused():
    cls = type("Negative", (Regression,), {"batch_weight": lambda self, batch: -1})
    with pytest.raises(ConfigError, match="batch_weight must return"):
        make(cls).fit()


LBFGS = {"lr": 1, "max_iter": 4, "line_search_fn": "strong_wolfe"}


def test_lbfgs_with_accumulation_equals_a_hand_written_closure():
    model, (x, y) = mlp(), points(20).tensors
    optimizer = torch.optim.LBFGS(model.parameters(), **LBFGS)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    trainer = make(train=loader(20, 3), accumulate=7, optimizer={"class": "lbfgs", **LBFGS})
    trainer.fit()
    assert distance(trainer.model, model) < 1e-9 < distance(trainer.model, mlp())


def test_lbfgs_takes_back_a_line_search_that_meets_nan():
    class Cliff(Regression):
        def train_step(self, batch):
            moved = distance(self.model, mlp()) > 0
            return super().train_step(batch) * (torch.nan if moved else 1)

    trainer = make(Cliff, optimizer={"class": "LBFGS", **LBFGS}, max_steps=2)
    assert trainer.fit().skipped_steps == 2
    assert distance(trainer.model, mlp()) == 0
    assert not trainer.optimizer.state


def test_conjugated_gradient_is_clipped():
    class Turning(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turn = torch.nn.Parameter(torch.ones(4, dtype=torch.cdouble))

        def forward(self, x):
            return ((x + 1j) * self.turn.conj()).sum(1, keepdim=True).abs()

    options = {"optimizer": {"class": "SGD", "lr": 1}, "grad_clip": 0.01, "max_steps": 1}
    make(model=(model := Turning()), **options).fit()
    assert (model.turn - 1).norm().item() == pytest.approx(0.01, rel=1e-5)


class Scaling(Regression):
    """Edits its batch in place, as `x.div_(255)` does."""

    def train_step(self, batch):
        self.seen.append(batch[0].div_(2).sum().item())
        if len(self.seen) == 1 and self.config.on_oom == "split":
            raise torch.OutOfMemoryError
        return super().train_step(batch)


class ScalingTwice(Scaling):
    def phases(self):
        return [Phase(str(n), torch.optim.SGD(self.model[n].parameters(), 0.1)) for n in (0, 2)]


@pytest.mark.parametrize(
    ("cls", "options", "expected"),
    [
        (ScalingTwice, {}, [8, 8]),
        (Scaling, {"optimizer": {"class": "LBFGS", "max_iter": 2, "max_eval": 9}}, [8, 8]),
        (Scaling, {"on_oom": "split"}, [8, 4, 4]),
    ],
)
def test_each_pass_over_a_window_sees_the_batch_as_it_was_loaded(cls, options, expected):
    ones = TensorDataset(torch.ones(4, 4).double(), torch.ones(4, 1).double())
    trainer = make(cls, train=DataLoader(ones, 4), max_steps=1, **options)
    trainer.seen = []
    trainer.fit()
    assert trainer.seen == expected
