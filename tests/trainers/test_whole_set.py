"""A metric function gives the whole set's value, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import run_cases
from tests.support import QUIET, checkpoints, hook, loader, make
from treadle import ConfigError, Mean, SupervisedTrainer
from treadle.metrics import Gathered

LIMIT = "treadle.trainers.metric_functions.MOST_BYTES"


def tagger():
    torch.manual_seed(0)
    return nn.Embedding.from_pretrained(3 * torch.eye(5)[[0, 1, 0, 3, 0]], freeze=False)


def sentences(count=60):
    generator, shares = torch.Generator().manual_seed(0), torch.tensor([80, 15, 2, 2, 1.0])
    return [torch.multinomial(shares, 3 + n % 11, True, generator=generator) for n in range(count)]


def padded(rows):
    return pad_sequence(rows, True), pad_sequence(rows, True, -100)


def tagging_loss(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def f1(logits, labels):
    kept = labels != -100
    return f1_score(labels[kept], logits.argmax(-1)[kept], average="macro")


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels)[labels != -100].float().mean()


def next_token_accuracy(logits, labels):
    return accuracy(logits[:, :-1], labels[:, 1:])


def exact_match(logits, labels):
    return ((logits.argmax(-1) == labels) | (labels == -100)).all(1).float().mean()


def tagging(metrics, size=4, count=60, **config):
    data = DataLoader(sentences(count), size, collate_fn=padded)
    return SupervisedTrainer(
        tagger(), data, data, QUIET | config, loss=tagging_loss, metrics=metrics
    )


def true_value(metric, count=60):
    words, labels = padded(sentences(count))
    return float(metric(tagger()(words).detach(), labels))


def scored(batches, metric, model=None):
    trainer = SupervisedTrainer(model or nn.Identity(), None, batches, QUIET, metrics={"m": metric})
    return trainer.validate()["valid/m"]


@pytest.mark.parametrize("count", [60, 6000])
def test_padded_batches_are_joined_and_the_function_is_called_once(count):
    calls = []

    def noted(logits, labels):
        calls.append(len(labels))
        return f1(logits, labels)

    found = tagging([noted], count=count).validate()["valid/noted"]
    assert found == true_value(f1, count) and calls == [count]
    each = [f1(tagger()(x), y) for x, y in tagging([], count=count).valid_loader]
    assert abs(sum(each) / len(each) - found) > 0.05


def test_classes_may_be_on_the_second_axis_and_padding_may_be_the_losses_own():
    def score(logits, labels):
        return f1(logits.transpose(1, 2), labels.masked_fill(labels == 9, -100))

    rows = DataLoader(sentences(), 4, collate_fn=padded)
    data = [(tagger()(x).detach().transpose(1, 2), y.masked_fill(y < 0, 9)) for x, y in rows]
    loss = nn.CrossEntropyLoss(ignore_index=9)
    trainer = SupervisedTrainer(nn.Identity(), None, data, QUIET, loss=loss, metrics=[score])
    assert trainer.validate()["valid/score"] == true_value(f1)


def test_dict_gives_its_keys_and_a_named_function_its_name_too():
    def both(logits, labels):
        return {"f1": f1(logits, labels), "more": {"accuracy": accuracy(logits, labels)}}

    assert set(tagging([both]).validate()) == {"valid/loss", "valid/f1", "valid/more/accuracy"}
    assert tagging({"tags": both}).validate()["valid/tags/f1"] == true_value(f1)
    with pytest.raises(ConfigError, match="'f1', which is another value's name"):
        tagging([both, f1]).validate()


@pytest.mark.parametrize("limit", [1, 3000])
@pytest.mark.parametrize("metric", [accuracy, next_token_accuracy, exact_match])
def test_beyond_the_limit_a_mean_gets_its_own_weights(metric, limit, monkeypatch):
    monkeypatch.setattr(LIMIT, limit)
    found = tagging({"m": metric}, size=8).validate()["valid/m"]
    assert found == pytest.approx(true_value(metric), abs=1e-6)


@pytest.mark.parametrize("limit", [1, 3000])
def test_beyond_the_limit_another_function_is_refused_and_the_run_is_saved(limit, monkeypatch):
    monkeypatch.setattr(LIMIT, limit)
    with pytest.raises(ConfigError, match=r"'f1' is no mean .* metric object"):
        tagging([f1], size=8, max_epochs=2, run_dir="run").fit()
    assert checkpoints("run") == [8]


def pictures(size):
    torch.manual_seed(0)
    return [
        (torch.rand(size, 1, 4 + n, 9 - n), torch.rand(size, 1, 4 + n, 9 - n)) for n in range(6)
    ]


@pytest.mark.parametrize("size", [1, 3])
def test_pictures_of_several_sizes_are_cut_to_measure_the_function(size):
    def psnr(output, target):
        return -10 * (output - target).square().flatten(1).mean(1).log10().mean()

    wanted = sum(psnr(*batch) for batch in pictures(size)) / 6
    assert scored(pictures(size), psnr) == pytest.approx(wanted.item())
    with pytest.raises(ConfigError, match="'m' is no mean"):
        scored(pictures(size), lambda output, target: psnr(output, target) ** 8)


def dice(output, target):
    return (2 * ((output > 0) & (target > 0)).sum() + 1) / ((output > 0).sum() + target.sum() + 1)


def masks(sizes):
    """Only the later ones have an object, in their middle, and every other one is missed."""
    found = [torch.zeros(2, size, size) for size in sizes]
    for mask in found[len(found) // 2 :]:
        mask[:, 4:7, 4:7] = 1
    return [(mask * torch.tensor([1, n % 2])[:, None, None], mask) for n, mask in enumerate(found)]


def test_function_of_single_pixels_gets_those_of_all_sizes():
    batches = masks([3, 8, 9, 12, 10, 8])
    true = dice(*(torch.cat([batch[side].flatten() for batch in batches]) for side in (0, 1)))
    assert scored(batches, dice) == true


def test_set_whose_first_batches_show_nothing_is_measured_to_its_end(monkeypatch):
    monkeypatch.setattr(LIMIT, 3000)
    with pytest.raises(ConfigError, match=r"exceed .* 'm' is no mean"):
        scored(masks([8] * 12), dice)


def test_function_of_whole_rows_is_a_mean_over_those():
    batches = [(tagger()(row[None]).detach(), row[None]) for row in sentences()]
    assert scored(batches, exact_match) == pytest.approx(true_value(exact_match))


OUTPUTS = {
    "a shared tensor": (lambda x: (x, torch.eye(2)), lambda output: output[0] @ output[1]),
    "a scalar": (lambda x: {"logits": None, "x": x, "aux": x.mean()}, lambda output: output["x"]),
    "stacked heads": (lambda x: torch.stack([-x, x]), lambda output: output[-1]),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_are_joined_along_their_samples(name):
    (make_output, pick), rows = OUTPUTS[name], TensorDataset(torch.randn(20, 2), torch.randn(20, 2))
    model = type("Model", (nn.Module,), {"forward": lambda _, x: make_output(x)})()
    found = scored(DataLoader(rows, 8), lambda output, y: (pick(output) * y).median(), model)
    assert found == torch.mul(*rows.tensors).median()


def test_function_that_cannot_be_measured_is_refused_unless_it_declares_a_mean():
    class Gaussian(nn.Module):
        def forward(self, x):
            return torch.distributions.Normal(x, 1)

    with pytest.raises(ConfigError, match=r"hold a Normal; .* cannot be told"):
        scored(pictures(2), lambda output, _: output.loc.mean(), Gaussian())
    found = scored(pictures(2), lambda output, y: Mean(output.loc.mean(), y.numel()), Gaussian())
    assert found == pytest.approx(torch.cat([x.flatten() for x, _ in pictures(2)]).mean().item())


def test_ragged_labels_without_padding_are_not_padded():
    batches = [(F.one_hot(row % 2, 5)[None].float(), row[None]) for row in sentences()]
    found = scored(batches, lambda logits, labels: (logits.argmax(-1) == labels).float().mean())
    assert found == pytest.approx((torch.cat(sentences()) < 2).float().mean().item())


@pytest.mark.parametrize("size", [1, 2, 5])
def test_heads_are_joined_each_and_lists_of_samples_end_to_end(size):
    def collate(rows):
        x = torch.tensor(rows)
        return (x, {"twice": 2 * x}), [{"boxes": torch.ones(n, 4)} for n in rows]

    def check(output, target):
        assert output[0].tolist() == [len(one["boxes"]) for one in target] == list(range(8))
        return output[1]["twice"].sum()

    assert scored(DataLoader(range(8), size, collate_fn=collate), check) == 56


def test_16_bits_become_float32():
    seen, gathered = [], Gathered(lambda values: float(values.numpy().mean()))

    def note(output, target):
        seen.append(output.dtype)
        return 0.0

    data = [(torch.randn(4, 2), torch.randn(4, 1))] * 2
    config = QUIET | {"precision": "bf16"}
    SupervisedTrainer(nn.Linear(2, 1), None, data, config, metrics=[note]).validate()
    gathered.update(torch.ones(3, dtype=torch.bfloat16))
    assert seen == [torch.float32] and gathered.compute() == 1


def test_what_on_valid_end_logs_joins_that_validation():
    seen = []
    callbacks = [
        hook(on_valid_end=lambda t, _: t.log("score", -abs(t.state.epoch - 2))),
        hook(on_valid_end=lambda _, metrics: seen.append(metrics.get("valid/score"))),
    ]
    config = {"max_epochs": 3, "monitor": "valid/score", "mode": "max"}
    result = (trainer := make(valid=loader(), callbacks=callbacks, **config)).fit()
    assert seen == [-1, 0, -1] and result.best_metric == 0 and "train/score" not in result.metrics
    assert "test/score" in trainer.test(loader())
    assert "score" in trainer.validate({"a": loader(), "b": loader()})


def test_run_that_monitors_such_a_value_as_a_training_value_goes_on_ranking():
    logs = hook(on_valid_end=lambda t, _: t.log("score", t.state.epoch))
    config = {"max_epochs": 3, "monitor": "train/score", "mode": "max"}
    assert make(valid=loader(), callbacks=[logs], **config).fit().best_metric == 3


def on_ranks(limit, count):
    import treadle.trainers.metric_functions

    treadle.trainers.metric_functions.MOST_BYTES = limit
    trainer = tagging([f1] if limit > 5000 else [exact_match], count=count)
    trainer.callbacks.append(hook(on_valid_end=lambda t, _: t.log("rank", t.world.rank)))
    return trainer.validate()


@pytest.mark.slow
def test_ranks_give_the_same_values(tmp_path):
    cases = {"joined": (2**20, 60), "one batch": (2**20, 3), "too large": (2000, 60)}
    found = run_cases(2, {name: (on_ranks, *case) for name, case in cases.items()}, tmp_path)
    for name, (_, count) in cases.items():
        metric = exact_match if name == "too large" else f1
        for values in found[name]:
            assert values[f"valid/{metric.__name__}"] == pytest.approx(true_value(metric, count))
            assert values["valid/rank"] == 0.5
