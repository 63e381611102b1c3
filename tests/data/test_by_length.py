"""`ByLength` gives the update, the scores and the predictions of the unsorted batches."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import treadle
from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import QUIET, distance, signal_at
from treadle import ByLength, ConfigError
from treadle.data.by_length import best_cuts
from treadle.metrics import Gathered

BUDGET = 60


def texts(count=40):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 9, (count,), generator=generator) ** 2 + torch.arange(count) % 3
    return [torch.randint(1, 20, (length,), generator=generator) for length in lengths]


def pad(rows):
    return pad_sequence(rows, batch_first=True)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts())


def loader(sorts, data=None, size=8, **options):
    collate = ByLength(pad, BUDGET) if sorts else pad
    return DataLoader(texts() if data is None else data, size, collate_fn=collate, **options)


def network(dropout=0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 6), nn.Dropout(dropout), nn.Linear(6, 20)).double()


def pooled(model, tokens):
    mask = (tokens != 0)[..., None]
    return (model(tokens) * mask).sum(1) / mask.sum(1)


class Language(treadle.Trainer):
    def train_step(self, tokens):
        logits = self.model(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    def predict_step(self, tokens):
        return pooled(self.model, tokens)


class Classifier(Language):
    def train_step(self, tokens):
        return F.cross_entropy(pooled(self.model, tokens), tokens[:, 0])


class Neighbours(treadle.ContrastiveTrainer):
    """Its loss depends on the order of the samples."""

    def embed(self, tokens):
        return pooled(self.model, tokens)

    def joint_loss(self, rows):
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)).roll(1))


def build(cls, train, valid=None, model=None, **config):
    optimizer = {"class": "SGD", "lr": 0.3, "momentum": 0.9}
    config = QUIET | {"max_epochs": 2, "seed": 0, "optimizer": optimizer} | config
    return cls(model or network(), train, valid, config)


def fitted(cls, train, valid=None, **config):
    result = (trainer := build(cls, train, valid, **config)).fit()
    return whole(trainer.model), result.metrics.get("valid/loss")


def assert_alike(ours, theirs):
    assert distance(ours[0], theirs[0]) < 1e-9 < distance(ours[0], network())
    assert ours[1] == pytest.approx(theirs[1], abs=1e-9)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(1, 120))
def test_cuts_are_the_cheapest_within_the_budget(lengths, budget):
    def cost(cuts):
        sizes = [
            (b - a, (b - a) * max(1, lengths[a]), lengths[a]) for a, b in itertools.pairwise(cuts)
        ]
        fits = all(rows == 1 or size <= budget for rows, size, _ in sizes)
        return sum(rows * longest + budget / 32 for rows, _, longest in sizes) if fits else 1e9

    lengths.sort(reverse=True)
    inner = range(1, len(lengths))
    every = [
        [0, *x, len(lengths)] for n in range(len(lengths)) for x in itertools.combinations(inner, n)
    ]
    assert best_cuts(lengths, budget) in every
    assert cost(best_cuts(lengths, budget)) == min(map(cost, every))


def test_each_sample_is_in_one_piece_and_a_long_one_runs_alone():
    pieces = ByLength(pad, BUDGET)(texts())
    assert sorted(itertools.chain(*pieces.rows)) == list(range(40))
    assert {len(x) for x in pieces.batches if x.numel() > BUDGET} == {1}
    assert sum(x.count_nonzero() for x in pieces.batches) == sum(map(len, texts()))


@pytest.mark.parametrize("cls", [Language, Classifier, Neighbours])
@pytest.mark.parametrize(
    "config", [{}, {"accumulate": 2}, {"global_batch": 16}, {"micro_batch": 2}], ids=str
)
def test_weights_and_scores_are_those_of_the_unsorted_run(cls, config):
    assert_alike(*(fitted(cls, loader(x, shuffle=True), loader(x), **config) for x in (1, 0)))


def test_grouping_the_dataset_by_length_gives_other_weights():
    """As `group_by_length` does, it sorts within windows of several batches."""
    grouped = [row for start in (0, 24) for row in sorted(texts()[start:][:24], key=len)[::-1]]
    assert distance(fitted(Language, loader(0, grouped))[0], fitted(Language, loader(1))[0]) > 1e-3


def test_stream():
    assert_alike(*(fitted(Language, loader(x, Stream(), 7), loader(x, Stream())) for x in (1, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers(method):
    train = loader(1, num_workers=1, multiprocessing_context=method)
    assert_alike(*(fitted(Language, x, max_epochs=1) for x in (train, loader(0))))


def on_ranks(cls, options):
    valid = loader(1, texts(33))
    weights, loss = fitted(cls, loader(1, shuffle=True), valid, global_batch=16, **options)
    return weights, loss, build(cls, None).predict(valid)


@pytest.mark.slow
def test_two_ranks_with_unequal_numbers_of_pieces(tmp_path):
    counts = [len(batch.batches) for batch in loader(1)]
    assert counts[0:4:2] != counts[1:4:2]
    options = {name: strategy_options(name) for name in STRATEGIES} | {
        "fixed": {"deterministic": True}
    }
    cases = {
        (cls, name): (on_ranks, cls, x)
        for cls in (Language, Neighbours)
        for name, x in options.items()
    }
    for (cls, _), ranks in run_cases(2, cases, tmp_path).items():
        plain = fitted(cls, loader(0, shuffle=True), loader(0, texts(33)), global_batch=16)
        for found in ranks:
            assert_alike(found, plain)
            torch.testing.assert_close(found[2], pooled(network(), pad(texts(33))))


@pytest.mark.parametrize("data", [None, Stream()], ids=["indexed", "stream"])
def test_resume_and_replay_are_exact(data, caplog):
    def noisy(run_dir):
        options = {"run_dir": run_dir, "log_every": "1 step", "keep_every": "3 steps"}
        return build(Language, loader(1, data, shuffle=data is None), model=network(0.3), **options)

    (broken := noisy("run")).callbacks.append(signal_at(3))
    with pytest.raises(SystemExit):
        broken.fit()
    (resumed := noisy("run")).fit()
    history = (unbroken := noisy("whole")).fit().history
    assert distance(resumed.model, unbroken.model) == 0 and "not exact" not in caplog.text
    assert noisy("run").replay(4).loss == pytest.approx(history[4]["train/loss"], rel=1e-6)


def test_replay_names_the_sample_that_is_not_finite():
    class Frames(treadle.Trainer):
        def train_step(self, frames):
            return treadle.Mean(self.model(frames[..., None]).square().mean(), frames.numel())

    data = [row.double() for row in texts()]
    data[13][0] = torch.nan
    trainer = build(
        Frames,
        loader(1, data),
        model=nn.Linear(1, 1).double(),
        run_dir="run",
        optimizer={"lr": 1e-3},
    )
    trainer.fit()
    assert trainer.replay(1).nonfinite_samples == [13]


LISTED = [7, 3, 30, 2, 9, 11, 5, 0, 21, 20]
ORDERS = {
    "plain": ({}, range(40)),
    "shuffled": ({"shuffle": True}, range(40)),
    "listed": ({"sampler": LISTED}, LISTED),
    "stream": ({"data": Stream()}, range(40)),
}


@pytest.mark.parametrize("name", ORDERS)
def test_predict_gives_the_order_of_the_dataset(name):
    options, order = ORDERS[name]
    found = build(Language, None).predict(loader(1, **options))
    torch.testing.assert_close(found, pooled(network(), pad(texts()))[list(order)])


@pytest.mark.parametrize("data", [None, Stream()], ids=["indexed", "stream"])
def test_metrics_get_the_order_of_the_dataset(data):
    def collate(rows):
        return pad(rows), pad_sequence(rows, True, -100)

    def position(lengths):
        return (lengths * torch.arange(len(lengths))).sum()

    class Scored(treadle.SupervisedTrainer):
        _lengths = Gathered(position)

        def valid_step(self, batch):
            self._lengths.update(batch[0].count_nonzero(1))
            return super().valid_step(batch)

        def valid_metrics(self):
            return {"gathered": self._lengths}

    valid = DataLoader(data or texts(), 8, collate_fn=ByLength(collate, BUDGET))
    metrics = {"function": lambda _, labels: position((labels != -100).sum(1))}
    found = Scored(network(), None, valid, QUIET, metrics=metrics).validate()
    wanted = position(torch.tensor(list(map(len, texts()))))
    assert found["valid/gathered"] == found["valid/function"] == wanted


class PaddedFrames(treadle.Trainer):
    def train_step(self, tokens):
        return F.mse_loss(self.model(tokens), F.one_hot(tokens, 20).double())


class WithoutMask(treadle.Trainer):
    def train_step(self, tokens):
        return F.cross_entropy(self.model(tokens).mean(1), tokens[:, 0])


class EmbedsPadding(Neighbours):
    def embed(self, tokens):
        return self.model(tokens).mean(1)


@pytest.mark.parametrize("cls", [PaddedFrames, WithoutMask, EmbedsPadding])
@pytest.mark.parametrize("data", [None, Stream()], ids=["indexed", "stream"])
def test_loss_that_depends_on_the_padding_is_refused_before_any_update(cls, data):
    trainer = build(cls, loader(1, data))
    with pytest.raises(ConfigError, match=r"ByLength changes .* attention mask.*treadle\.Mean"):
        trainer.fit()
    assert distance(trainer.model, network()) == 0
    assert fitted(cls, loader(0, data)) and fitted(cls, loader(1, data), check_split=False)


def test_padding_is_checked_though_the_first_batch_has_none_or_loses_its_shortest():
    with pytest.raises(ConfigError, match="ByLength changes"):
        fitted(WithoutMask, loader(1, [row[:4] for row in texts(8)] + texts()))

    def long_enough(rows):
        return pad(kept) if (kept := [row for row in rows if len(row) > 1]) else None

    data = [torch.ones(1, dtype=torch.long), *texts()]
    with pytest.raises(ConfigError, match="ByLength changes"):
        fitted(WithoutMask, DataLoader(data, 8, collate_fn=ByLength(long_enough, BUDGET)))


@pytest.mark.parametrize(("lengths", "more_calls"), [([3] * 8, False), ([3] * 7 + [2], True)])
def test_plain_loss_is_measured_only_if_there_is_padding(lengths, more_calls):
    rows = []

    class Counting(Language):
        def train_step(self, batch):
            rows.append(len(batch["x"]))
            return F.mse_loss(self.model(batch["x"][:, 0]), torch.ones(len(batch["x"]), 1))

    def collate(samples):
        return {"x": pad(samples)}

    data = [torch.randn(length, 2) for length in lengths]
    train = DataLoader(data, 8, collate_fn=treadle.ByLength(collate, 100))
    build(Counting, train, model=nn.Linear(2, 1), max_steps=1).fit()
    assert (sum(rows) > 8) == more_calls


def test_collation_that_draws_gets_a_warning(caplog):
    fitted(
        Language,
        DataLoader(texts(), 8, collate_fn=ByLength(lambda x: pad(x) * (torch.rand(1) < 2), BUDGET)),
    )
    assert "whether padding changes the loss cannot be measured" in caplog.text


def test_pieces_keep_their_weights_without_the_check():
    class Scaled(Classifier):
        def train_step(self, tokens):
            return super().train_step(tokens) * 0.5

    assert_alike(*(fitted(Scaled, loader(x), check_split=False) for x in (1, 0)))


def test_joint_loss_that_means_nothing_for_two_samples_is_not_refused():
    class Standardised(Neighbours):
        def joint_loss(self, rows):
            rows = (rows - rows.mean(0)) / rows.std(0)
            return (rows.T @ rows / len(rows)).square().mean()

    assert_alike(*(fitted(Standardised, loader(x)) for x in (1, 0)))


def test_length_may_be_a_key_a_place_or_a_function():
    rows = ByLength(pad, BUDGET)(texts()).rows
    assert ByLength(list, BUDGET, "ids")([{"ids": x} for x in texts()]).rows == rows
    assert ByLength(list, "0.06k", 1)([(0, x) for x in texts()]).rows == rows
    assert ByLength(list, BUDGET, lambda x: x.shape[1])([x[None] for x in texts()]).rows == rows


@pytest.mark.parametrize(
    ("arguments", "sample", "words"),
    [
        *[((bad,), [1], "max_tokens must be") for bad in (0, -5, 2.5, None, "many", True)],
        ((9, [3, 4]), [1], "length must be a function"),
        ((9,), {"input_ids": [1]}, "length='input_ids'"),
        ((9,), (torch.ones(3), 1), "length=0"),
        *[((9,), pair, "length=0") for pair in (("text", 1), ("query", "doc"), [[1, 2], 0])],
        ((9, "input_id"), {"input_ids": [1]}, "length, 'input_id'.*'input_ids'"),
        ((9, "label"), {"label": 1}, "length, 'label', gives no whole number"),
        ((9, lambda _: 1.5), [1], "length, '<lambda>', gives no whole number"),
        ((9, lambda _: -1), [1], "length cannot be negative"),
    ],
)
def test_bad_argument_is_named(arguments, sample, words):
    with pytest.raises(ConfigError, match=words):
        ByLength(list, *arguments)([sample])


def test_dict_of_training_loaders_is_refused():
    with pytest.raises(ConfigError, match="needs whole batches"):
        fitted(Language, {"a": loader(1), "b": loader(0)})
