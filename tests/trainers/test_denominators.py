"""Losses that are no mean over samples give the update of one big batch, on any ranks."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import Regression, Tokens, distance, hook, make, mlp, stop_at, token_points
from treadle import ConfigError, SupervisedTrainer, TrainConfig
from treadle.testing import check_trainer

ONE_STEP = {"max_steps": 1, "optimizer": {"class": "SGD", "lr": 1}}
CLASSES = torch.tensor([1.0, 0.5, 20.0], dtype=torch.float64)


def stepped(model, loss):
    """The model after a step of plain PyTorch."""
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return model


def tagged():
    torch.manual_seed(0)
    x, y = torch.randn(12, 4, 5, dtype=torch.float64), torch.randint(3, (12, 5))
    y[2:4], y[5, 1:], y[9, 2:] = -100, -100, -100
    return nn.Conv1d(4, 3, 1).double(), x, y


def accuracy(output, target):
    return (output.argmax(1) == target)[target != -100].double().mean()


def size(output, target):
    return output.square().mean()


LOSSES = {
    "function": {"loss": F.cross_entropy},
    "smoothed": {"loss": nn.CrossEntropyLoss(CLASSES, label_smoothing=0.1)},
    "partial": {"loss": functools.partial(F.nll_loss, weight=CLASSES)},
    "several": {"ce": (nn.CrossEntropyLoss(CLASSES), 2), "size": (size, 0.1)},
}


def supervised(name, cls=SupervisedTrainer, **options):
    model, x, y = tagged()
    data = DataLoader(TensorDataset(x, y), 2)
    given = {"loss": LOSSES[name], "metrics": {"accuracy": accuracy}}
    trainer = make(cls, model, data, data, given=given, **ONE_STEP | options)
    metrics = trainer.fit().metrics
    return whole(model), metrics


def assert_like_one_batch(name, found):
    def total():
        pairs = (f if isinstance(f, tuple) else (f, 1) for f in LOSSES[name].values())
        return sum(factor * loss(model(x), y) for loss, factor in pairs)

    (model, x, y), (weights, metrics) = tagged(), found
    assert metrics["train/loss"] == pytest.approx(total().item(), abs=1e-9)
    assert distance(weights, stepped(model, total())) < 1e-9
    assert metrics["valid/loss"] == pytest.approx(total().item(), abs=1e-9)
    assert metrics["valid/accuracy"] == pytest.approx(accuracy(model(x), y).item(), abs=1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_torchs_losses_with_ignored_targets_and_class_weights(name):
    assert_like_one_batch(name, supervised(name, accumulate=6, micro_batch=1))


def test_control_weighing_by_rows_is_another_update():
    by_rows = type("ByRows", (SupervisedTrainer,), {"batch_weight": lambda self, b: len(b[0])})
    model, x, y = tagged()
    data = DataLoader(TensorDataset(x[4:], y[4:]), 2)
    make(by_rows, model, data, given={"loss": F.cross_entropy}, accumulate=4, **ONE_STEP).fit()
    plain, *_ = tagged()
    assert distance(model, stepped(plain, F.cross_entropy(plain(x[4:]), y[4:]))) > 1e-2


def language_model(kind):
    torch.manual_seed(0)
    if kind == "causal":
        shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "resid_pdrop": 0, "embd_pdrop": 0}
        config = transformers.GPT2Config(vocab_size=16, attn_pdrop=0, **shape)
        return transformers.GPT2LMHeadModel(config).double()
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0}
    sizes |= {f"{side}coder_attention_heads": 1 for side in ("en", "de")}
    sizes |= {f"{side}coder_ffn_dim": 8 for side in ("en", "de")}
    cls = (
        transformers.BartForCausalLM
        if kind == "decoder"
        else transformers.BartForConditionalGeneration
    )
    return cls(transformers.BartConfig(vocab_size=16, **sizes)).double()


# A causal model's own loss is in float32, whatever its weights are in.
@pytest.mark.parametrize(("kind", "bound"), [("causal", 1e-6), ("decoder", 1e-9), ("both", 1e-9)])
def test_hugging_face_labels_shifted_or_not(kind, bound):
    ids = torch.randint(3, 16, (6, 9), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(9) >= torch.tensor([[1], [2], [9], [3], [8], [4]]), -100)
    rows = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    model, data = language_model(kind), DataLoader(rows, 1)
    metrics = make(SupervisedTrainer, model, data, data, accumulate=6, **ONE_STEP).fit().metrics
    plain = language_model(kind)
    assert distance(model, stepped(plain, plain(input_ids=ids, labels=labels).loss)) < bound
    expected = plain(input_ids=ids, labels=labels).loss.item()
    assert metrics["valid/loss"] == pytest.approx(expected, abs=bound)
    assert metrics["train/tokens"] == (21 if kind == "causal" else 27)


class TwoTerms(Regression):
    def batch_weight(self, batch):
        return {"words": batch[2].sum(), "rare": (batch[0][:, 0] > 1).sum(), "never": 0}

    def train_step(self, batch):
        x, y, tokens = batch
        error = (self.model(x) - y)[:, 0]
        terms = {"words": (error.square() * tokens).sum() / tokens.sum()}
        return terms | {"rare": error[x[:, 0] > 1].abs().mean(), "never": error[:0].mean()}


def two_terms(**options):
    data = DataLoader(token_points(13), 3)
    trainer = make(TwoTerms, train=data, valid=data, **ONE_STEP | options)
    metrics = trainer.fit().metrics
    return whole(trainer.model), metrics


def assert_terms_are_those_of_one_batch(weights, metrics):
    plain = make(TwoTerms)
    terms = plain.train_step(token_points(13).tensors)
    for name in ("words", "rare"):
        assert metrics[f"train/{name}"] == pytest.approx(terms[name].item(), abs=1e-9)
    assert distance(weights, stepped(plain.model, terms["words"] + terms["rare"])) < 1e-9
    terms = plain.train_step(token_points(13).tensors)
    assert metrics["valid/loss"] == pytest.approx((terms["words"] + terms["rare"]).item(), abs=1e-9)


def test_each_term_is_a_mean_over_its_own_weight():
    assert_terms_are_those_of_one_batch(*two_terms(accumulate=5, micro_batch=2))


@pytest.mark.parametrize(
    ("output", "message"),
    [(lambda t: t["words"], "a dict of them"), (lambda t: t | {"loss": 0}, "Leave 'loss'")],
)
def test_step_that_does_not_return_the_terms_is_refused(output, message):
    class Wrong(TwoTerms):
        def train_step(self, batch):
            return output(super().train_step(batch))

    with pytest.raises(ConfigError, match=message):
        make(Wrong, train=DataLoader(token_points(13), 13), micro_batch=7).fit()


class Watching(SupervisedTrainer):
    def train_step(self, batch):
        self.log("rows", len(batch[0]))
        return super().train_step(batch)


class Adding(SupervisedTrainer):
    def train_step(self, batch):
        values = super().train_step(batch)
        values["loss"] += self.model.bias.sum()
        return values


def test_counts_stay_right_when_a_step_is_overridden():
    assert_like_one_batch("several", supervised("several", Watching, accumulate=6))


def test_loss_that_an_override_has_changed_is_trained_whole_or_refused():
    def bias(cls, batch_size):
        model, x, y = tagged()
        data, given = DataLoader(TensorDataset(x, y), batch_size), {"loss": LOSSES["several"]}
        make(cls, model, data, given=given, accumulate=6, **ONE_STEP).fit()
        return model.bias

    assert torch.allclose(bias(Adding, 12), bias(SupervisedTrainer, 12) - 1, rtol=0, atol=1e-12)
    with pytest.raises(ConfigError, match="means over different counts"):
        bias(Adding, 2)


def on_ranks(strategy):
    options = strategy_options(strategy, ["Linear"])
    return two_terms(accumulate=2, **options)


@pytest.mark.slow
def test_the_same_on_three_ranks(tmp_path):
    cases = {strategy: (on_ranks, strategy) for strategy in STRATEGIES}
    cases["several"] = (functools.partial(supervised, "several", accumulate=3),)
    found = run_cases(3, cases, tmp_path)
    assert_like_one_batch("several", found.pop("several")[0])
    for outcomes in found.values():
        assert_terms_are_those_of_one_batch(*outcomes[2])


def test_check_trainer_names_the_remedy():
    rows = type("Rows", (Tokens,), {"batch_weight": Regression.batch_weight})
    report = check_trainer(lambda: make(rows, train=DataLoader(token_points(8), 8)))
    assert not report and "treadle.Mean(loss, count)" in str(report)


def test_tokens_are_a_unit_of_limits_intervals_and_schedules():
    def run(*callbacks):
        note = hook(before_update=lambda t: seen.append((t.state.tokens, t.scheduled["kl"])))
        options = {"max_tokens": 100, "log_every": "40 tokens", "run_dir": "run"}
        options["schedules"] = {"kl": {"peak": 1, "warmup": "2 steps", "decay": "linear"}}
        return make(Tokens, train=data, callbacks=[note, *callbacks], **options).fit()

    x, y, _ = token_points(40).tensors
    data, seen = DataLoader(TensorDataset(x, y, torch.full((40,), 5)), 2), []
    run(stop_at(5))
    result = run()
    expected = [(0, 0), (10, 0.5), *((t, 1 - (t - 20) / 80) for t in range(20, 100, 10))]
    assert seen == expected and result.stop_reason == "max_tokens"
    assert [row["train/tokens"] for row in result.history] == [40, 50, 80, 100]
    assert result.metrics["train/tokens_per_second"] > result.metrics["train/samples_per_second"]


def test_option_that_a_subclass_declares_again_is_treadles():
    @dataclass
    class Own(TrainConfig):
        max_tokens: int = 20
        global_batch: int = 8

    class Counting(Regression):
        config_class = Own

        def on_fit_start(self):
            self.state.tokens = 0

        def on_step_end(self):
            self.log("words", -1)

    result = make(Counting, mlp()).fit()
    assert (result.steps, result.stop_reason) == (3, "max_tokens")
    assert result.metrics["train/tokens"] == 20
