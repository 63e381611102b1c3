"""An update and a validation equal one big batch's on any split."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options
from tests.features.losses import EXACT, by_hand, entropy, gaps, tagged, tagger, trainer_of
from tests.support import Regression, distance, loader, make, mlp
from treadle import ConfigError, Mean, SupervisedTrainer

DATA = tagged(12, 5, seed=1)


@pytest.mark.parametrize("name", EXACT)
def test_last_batch_of_one_sample_counts(name):
    assert max(gaps(name, tagged(5, 3, seed=0), 2, accumulate=3)) < 1e-9


@pytest.mark.parametrize("name", EXACT)
@settings(max_examples=6)
@given(
    st.integers(2, 14), st.integers(1, 5), st.integers(0, 99), st.integers(1, 8), st.integers(0, 4)
)
def test_any_split_gives_one_big_batch(name, rows, width, seed, batch_size, micro_batch):
    split = {"accumulate": rows, "micro_batch": micro_batch or None}
    assert max(gaps(name, tagged(rows, width, seed), batch_size, **split)) < 1e-9


def test_control_by_rows_is_another_update():
    by_rows = trainer_of(EXACT["cross-entropy"], DATA, 4, accumulate=3)
    by_rows.batch_weight = lambda batch: len(batch[0])
    (counted := trainer_of(EXACT["cross-entropy"], DATA, 4, accumulate=3)).fit(), by_rows.fit()
    assert distance(counted.model, by_rows.model) > 1e-4
    assert counted.state.tokens == (DATA[1] >= 0).sum() != by_rows.state.tokens


def on_a_rank(name, seed, strategy):
    draw = random.Random(f"{name}{seed}")
    data = tagged(rows := draw.randint(2, 14), draw.randint(1, 5), seed)
    split = {"accumulate": rows, "micro_batch": draw.choice([None, 2])}
    return max(gaps(name, data, draw.randint(1, 8), **split | strategy_options(strategy)))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_so_do_any_ranks(ranks, tmp_path):
    cases = {(n, s): (on_a_rank, n, seed, s) for n in EXACT for seed, s in enumerate(STRATEGIES)}
    cases.pop(("with a penalty", "fsdp"), None)  # It would read a block's shards.
    for case, found in run_cases(ranks, cases, tmp_path).items():
        assert max(found) < 1e-9, case


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"batch_size": 12}, {"batch_size": 4, "accumulate": 3}])
@pytest.mark.parametrize("name", ["scaled", "Mean", "Sum"])
def test_so_does_a_compiled_step(name, split, caplog):
    def second_step(**options):
        (trainer := trainer_of(EXACT[name], DATA, max_steps=2, **split | options)).fit()
        return trainer.model, trainer.state.tokens

    (compiled, tokens), (eager, wanted) = second_step(compile="step"), second_step()
    assert distance(compiled, eager) < 1e-9 and tokens == wanted and "eagerly" not in caplog.text


class WithLoss(nn.Sequential):
    def forward(self, tokens, labels=None):
        return entropy(super().forward(tokens), labels)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_cross_entropy_within_a_model_is_counted(is_compiled):
    class Own(Regression):
        def train_step(self, batch):
            return self.model(*batch)

    def fitted(size, model):
        data = DataLoader(TensorDataset(*DATA), size)
        trainer = make(Own, model, data, data, accumulate=3, optimizer={"class": "SGD", "lr": 1})
        return trainer.fit().metrics["valid/loss"]

    model = WithLoss(*tagger())
    model = torch.compile(model, backend="aot_eager") if is_compiled else model
    assert fitted(4, model) == pytest.approx(fitted(12, WithLoss(*tagger())), abs=1e-9)


def test_other_values_are_means_over_samples_unless_they_bring_a_count():
    def loss(model, output, tags):
        first = (tags[:, 0] >= 0).double()
        return {
            "loss": entropy(output, tags),
            "first": first.mean(),
            "own": Mean(*by_hand(output, tags)),
        }

    found = trainer_of(loss, DATA, 5, accumulate=3).fit().metrics
    for kind in ("train", "valid"):
        assert found[f"{kind}/first"] == pytest.approx((DATA[1][:, 0] >= 0).double().mean())
        assert found[f"{kind}/own"] == pytest.approx(found[f"{kind}/loss"], abs=1e-12)


@pytest.mark.parametrize(
    "loss",
    [nn.MSELoss(reduction="sum"), {"sum": nn.L1Loss(reduction="sum"), "mean": (F.mse_loss, 3)}],
)
def test_loss_object_that_sums_is_honoured(loss):
    def fitted(batch_size, **options):
        data, options["optimizer"] = loader(batch_size=batch_size), {"class": "SGD", "lr": 0.01}
        trainer = make(SupervisedTrainer, mlp(), data, data, given={"loss": loss}, **options)
        return trainer.model, trainer.fit().metrics["valid/loss"]

    (split, score), (big, wanted) = fitted(6, accumulate=4), fitted(20)
    assert distance(split, big) < 1e-9 and score == pytest.approx(wanted, abs=1e-9)


def attacked(by_backward, **options):
    class Robust(Regression):
        def train_step(self, batch):
            x = batch[0].clone().requires_grad_()
            loss = super().train_step((x, batch[1]))
            if by_backward:
                self.model.zero_grad()
                loss.backward()
            slope = x.grad if by_backward else torch.autograd.grad(loss, x)[0]
            return super().train_step((batch[0] + 0.1 * slope.sign(), batch[1]))

    (trainer := make(Robust, accumulate=2, **options)).fit()
    return trainer.model


def attack_gap(strategy):
    options = strategy_options(strategy)
    try:
        found = attacked(True, **options)
    except ConfigError as error:
        return str(error)
    return distance(found, attacked(False, **options))


def test_backward_and_zero_grad_within_a_step_leave_the_update_alone(tmp_path):
    assert distance(attacked(True), attacked(False)) == 0
    found = run_cases(2, {s: (attack_gap, s) for s in ("ddp", "allreduce")}, tmp_path)
    assert found == {"ddp": [0, 0], "allreduce": [0, 0]}


def two_heads(strategy="auto"):
    class Freeing(Regression):
        def train_step(self, batch):
            F.mse_loss(self.model[0](batch[0]), batch[1]).backward()
            return F.mse_loss(self.model[1](batch[0]), batch[1])

    trainer = make(Freeing, nn.ModuleList([mlp(), mlp()]), **strategy_options(strategy))
    with pytest.raises(
        ConfigError, match=r"only a backward within train_step gives self\.model\.0"
    ):
        trainer.fit()
    return distance(trainer.model[1], mlp())


def test_parameter_that_only_a_backward_within_the_step_reaches_is_refused(tmp_path):
    assert two_heads() == 0
    found = run_cases(2, {s: (two_heads, s) for s in ("ddp", "allreduce")}, tmp_path)
    assert found == {"ddp": [0, 0], "allreduce": [0, 0]}


def test_optimiser_with_per_sample_gradients_needs_whole_batches():
    private = type("Private", (torch.optim.SGD,), {"noise_multiplier": 1.0})
    with pytest.raises(ConfigError, match="each sample's gradient"):
        make(given={"optimizer": private}, micro_batch=2).fit()
