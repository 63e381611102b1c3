"""A split step gives one big batch's update, or is refused before the first update."""

import logging
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.features.losses import by_hand, entropy, size, tagged, tagger, trainer_of
from tests.support import (
    Augmented,
    Regression,
    assert_identical,
    distance,
    final_state,
    hook,
    loader,
    make,
    mlp,
    points,
    rows,
    signal_at,
    stop_at,
)
from treadle import ConfigError, Mean, Trainer

DATA = tagged(12, 5, seed=1)
SGD = {"class": "SGD", "lr": 0.1}


def stepping(loss, *arguments, **options):
    """A trainer whose step is `loss(trainer, output, target)`."""
    methods = {"train_step": lambda self, batch: loss(self, self.model(batch[0]), batch[1])}
    return make(type("Stepping", (Trainer,), methods), *arguments, **options)


# Spellings

ELEMENTS = {
    "square": lambda o, t: (o[..., 0] - t.clamp(min=0)).square(),
    "entropy": lambda o, t: entropy(o, t.clamp(min=0), reduction="none"),
    "focal": lambda o, t: (1 - o.softmax(2)[..., 0]) ** 2 * -o.log_softmax(2)[..., 0],
}
#: Each makes a scalar of the elements' losses, given which of them have a label.
SOUND = {
    "mean": lambda e, kept: e.mean(),
    "sum over numel": lambda e, kept: e.sum() / e.numel(),
    "sum over samples": lambda e, kept: torch.einsum("bt->", e) / len(e),
    "in a loop": lambda e, kept: sum(row.mean() for row in e) / len(e),
    "time first": lambda e, kept: e.T.mean(1).sum(),
    "fixed mask": lambda e, kept: e[:, torch.arange(e.shape[1]) % 2 == 0].mean(),
    "mask as a factor": lambda e, kept: (e * kept).mean(),
    "mean in each sample": lambda e, kept: ((e * kept).sum(1) / kept.sum(1).clamp(min=1)).mean(),
    "root in each sample": lambda e, kept: (e.mean(1) + 0.1).sqrt().mean(),
    "dot product": lambda e, kept: e.sum(1) @ e.new_full((len(e),), 1 / len(e)),
}
UNSOUND = {
    "sum": lambda e, kept: e.sum(),
    "token mean": lambda e, kept: (e * kept).sum() / kept.sum().clamp(min=1),
    "root": lambda e, kept: e.square().mean().sqrt(),
    "norm": lambda e, kept: e.norm(),
    "largest": lambda e, kept: e.mean(1).max(),
    "pairs": lambda e, kept: (e[:, None] - e[None]).square().mean(),
    "ratio of totals": lambda e, kept: ((e * kept).sum(0) / (e + kept).sum(0)).mean(),
}
WRAPPERS = {
    "as it is": lambda loss, model, output: loss,
    "halved": lambda loss, model, output: -0.5 * -loss,
    "in a dict": lambda loss, model, output: {"loss": loss.reshape(1)},
    "with a penalty": lambda loss, model, output: loss + 1e-3 * model[1].weight.square().sum(),
    "with another mean": lambda loss, model, output: loss + 0.1 * size(output),
}


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(ELEMENTS)),
    st.sampled_from(sorted(SOUND | UNSOUND)),
    st.sampled_from(sorted(WRAPPERS)),
    st.integers(0, 99),
    st.sampled_from([(1, None), (2, None), (4, None), (8, None), (24, 5), (24, 1), (6, 4)]),
)
def test_loss_is_within_the_threshold_or_refused_and_a_sound_one_never_is(
    element, reduction, wrapper, seed, split
):
    def loss(model, output, tags):
        reduced = (SOUND | UNSOUND)[reduction](ELEMENTS[element](output, tags), tags >= 0)
        return WRAPPERS[wrapper](reduced, model, output)

    def update(batch_size, **options):
        trainer = trainer_of(loss, tagged(24, 5, seed), batch_size, **options)
        trainer.valid_loader = None
        try:
            trainer.fit()
        except ConfigError:
            assert distance(trainer.model, tagger()) == 0 == trainer.state.step
            return None
        return parameters_to_vector(trainer.model.parameters()).detach() - start

    start = parameters_to_vector(tagger().parameters()).detach()
    right, found = update(24), update(split[0], accumulate=24 // split[0], micro_batch=split[1])
    if reduction in SOUND:
        assert found is not None and (found - right).norm() < 1e-9 * right.norm()
    else:
        assert found is None or (found - right).norm() < 0.01 * right.norm()


def pairs(logits):
    flat = logits.flatten(1)
    return F.cross_entropy(flat @ flat.T / 4, torch.arange(len(flat)))


REFUSED = {
    "a token mean": (lambda m, o, t: by_hand(o, t)[0], r"return treadle\.Mean\(loss, count\)"),
    "a masked mean": (lambda m, o, t: size(o[t >= 0]), r"treadle\.Mean"),
    "half a sum": (lambda m, o, t: 0.5 * o.square().sum(), r"is a sum.*return treadle\.Sum\(loss"),
    "a summing loss": (lambda m, o, t: entropy(o, t, reduction="sum"), "is a sum"),
    "InfoNCE": (lambda m, o, t: pairs(o), "ContrastiveTrainer"),
    "two counts": (lambda m, o, t: entropy(o, t) + size(o), "different counts"),
    "softmax over samples": (lambda m, o, t: size(o.softmax(0)), r"treadle\.Mean"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("setting", [{"accumulate": 3}, {"micro_batch": 3}, {"global_batch": 12}])
def test_refusal_has_the_figure_the_setting_and_the_line_to_write(name, setting):
    loss, remedy = REFUSED[name]
    ((option, value),) = setting.items()
    words = (
        rf"^{option}={value} changes this loss's gradient by [\d.]+%.*{remedy}.*check_split: false"
    )
    with pytest.raises(ConfigError, match=words):
        (trainer := trainer_of(loss, DATA, 4, **setting)).fit()
    assert distance(trainer.model, tagger()) == 0
    assert trainer_of(loss, DATA, 12, accumulate=3, micro_batch=12).fit().steps == 1
    trainer.batch_weight = lambda batch: len(batch[0])
    assert trainer.fit().steps == 1


@pytest.mark.parametrize("name", REFUSED)
def test_without_the_check_the_micro_batches_are_averaged(name):
    def loss(model, output, tags):
        calls.append(len(tags))
        return REFUSED[name][0](model, output, tags)

    calls, plain = [], tagger()
    trainer = trainer_of(loss, DATA, 5, accumulate=3, check_split=False)
    trainer.valid_loader = None
    trainer.fit()
    assert calls == [5, 5, 2]
    for tokens, tags in DataLoader(TensorDataset(*DATA), 5):
        (loss(plain, plain(tokens), tags) / 3).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert distance(trainer.model, plain) < 1e-9


def test_without_the_check_a_plain_loss_stays_exact_and_tokens_are_still_labels():
    def fitted(loss, batch_size, **options):
        (trainer := trainer_of(loss, DATA, batch_size, check_split=False, **options)).fit()
        return trainer

    split, big = (fitted(lambda m, o, t: entropy(o, t), n, accumulate=3) for n in (4, 12))
    assert distance(split.model, big.model) < 1e-9
    assert fitted(REFUSED["two counts"][0], 4, accumulate=3).state.tokens == (DATA[1] >= 0).sum()


class WithLoss(nn.Sequential):
    def forward(self, x):
        return (3 * super().forward(x).sin()).mean()


PLAIN = {
    "mse": lambda o, y: F.mse_loss(o, y),
    "by hand": lambda o, y: ((o.squeeze(1) - y[:, 0]) ** 2).mean(),
    "l1": lambda o, y: nn.L1Loss()(o.float(), y.float()),
    "bce": lambda o, y: F.binary_cross_entropy(o.sigmoid(), y.abs()),
    "soft labels": lambda o, y: F.cross_entropy(o, y.abs(), label_smoothing=0.1),
    "kl": lambda o, y: F.kl_div(o.log_softmax(-1), y.abs(), reduction="batchmean"),
    "own": lambda o, y: o,
    "declared": lambda o, y: Mean(o.sum(), len(o)),
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_or_declared_loss_is_called_once_for_each_batch(name, caplog):
    caplog.set_level(logging.INFO)
    calls, model = [], WithLoss(*mlp()) if name == "own" else mlp()
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    stepping(lambda t, o, y: PLAIN[name](o, y), model, accumulate=2, progress="lines").fit()
    assert len(calls) == 10 and "few samples" not in caplog.text


# The measurement


class Total:
    __slots__ = ("samples",)


class Helper:
    def __init__(self):
        self.total, self.history = Total(), [[0] for _ in range(2000)]
        self.total.samples = 0


class Busy(Regression):
    """Its step writes to all that it can reach, and draws noise."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.calls, self._seen, self.helper = 0, [], Helper()
        self.bank, self._generator = torch.zeros(100_000), np.random.default_rng(0)
        self.teacher = mlp().requires_grad_(False)

    def train_step(self, batch):
        self.calls += 1
        self.helper.total.samples += len(batch[0])
        self.helper.history[-1][0] += 1
        self._seen.append(self._generator.random() + random.random())
        self.bank[self.calls] += 1
        self.state.extra["sum"] = self.state.extra.get("sum", 0) + float(batch[0].sum())
        self.teacher[0].weight.data.mul_(0.9)
        self.teacher[2].weight.data = 0.9 * self.teacher[2].weight
        self.log("calls", self.calls)
        self.log_text("note", str(self.calls))
        batch[0].add_(0.1 * torch.randn_like(batch[0]))
        return 2 * super().train_step(batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_measurement_runs_once_says_so_and_leaves_no_trace(workers, caplog):
    def run(cls):
        data = DataLoader(Augmented(24), 4, shuffle=True, num_workers=workers)
        options = {"accumulate": 2, "run_dir": cls.__name__, "progress": "lines", "seed": 0}
        (trainer := make(cls, mlp(noisy=True), data, **options)).fit()
        helper = trainer.helper
        own = trainer.calls, trainer._seen, helper.total.samples, helper.history, trainer.bank
        state = {key: x for key, x in final_state(cls.__name__).items() if key != "loop"}
        return own, state, rows(cls.__name__)

    caplog.set_level(logging.INFO)
    declared = type("Declared", (Busy,), {"batch_weight": lambda self, batch: len(batch[0])})
    assert_identical(run(Busy), run(declared))
    assert caplog.text.count("Calling the step on a few samples") == 1


def test_step_whose_passes_are_weighed_anew_writes_its_state_once():
    class Recounted(Busy):
        def train_step(self, batch):
            super().train_step(batch)
            labels = torch.where(
                batch[1] > 0, torch.tensor([0, 1, 1]), torch.tensor([0, -100, -100])
            )
            logits = self.model(batch[0])[..., None] * torch.arange(6).view(2, 3)
            return F.cross_entropy(logits, labels) * (labels >= 0).sum() / len(labels)

    (trainer := make(Recounted, accumulate=2, max_steps=1)).fit()
    assert trainer.calls == 2 == trainer.bank.sum() == trainer.helper.history[-1][0]


def test_iterator_and_object_with_a_lock_are_not_rewound():
    class Inbox:
        def __init__(self):
            self.lock, self.items = threading.Lock(), []

    def loss(trainer, output, target):
        calls.append(next(trainer._unlabelled))
        trainer._inbox.items.append(1)
        return 2 * F.mse_loss(output, target)

    calls, trainer = [], stepping(loss, accumulate=2)
    trainer._unlabelled, trainer._inbox = iter(DataLoader(range(999), num_workers=1)), Inbox()
    trainer.fit()
    assert calls == list(range(len(trainer._inbox.items)))


def test_resumed_run_is_not_measured_again_and_keeps_its_basis(caplog):
    def loss(model, output, tags):  # The cross-entropy's count would be the wrong weight.
        return entropy(output, tags.clamp(min=0), ignore_index=2) * (tags != 2).sum() / len(tags)

    def run(batch_size, *callbacks, **options):
        trainer = trainer_of(loss, DATA, batch_size, max_steps=3, progress="lines", **options)
        trainer.callbacks += callbacks
        trainer.fit()
        return trainer.model

    caplog.set_level(logging.INFO)
    run(4, stop_at(1), accumulate=3, run_dir="run")
    assert distance(run(4, accumulate=3, run_dir="run"), run(12)) < 1e-9
    assert caplog.text.count("few samples") == 1


def frames(batch):
    return pad_sequence(batch, batch_first=True), torch.tensor(list(map(len, batch)))


def frame_mean(trainer, output, lengths):
    kept = torch.arange(output.shape[1]) < lengths[:, None]
    return (output[..., 0].square() * kept).sum() / kept.sum()


@pytest.mark.parametrize("batch_size", [1, 4])
def test_sorted_data_and_batches_of_one_are_judged(batch_size):
    data = [torch.randn(2 + n // 50, 4).double() for n in range(400)]
    train = DataLoader(data, batch_size, collate_fn=frames)
    with pytest.raises(ConfigError, match="changes this loss's gradient"):
        stepping(frame_mean, train=train, accumulate=2).fit()


def test_padding_counts_only_where_batches_are_padded_apart():
    def loss(trainer, output, lengths):
        return 2 * output.square().mean()

    train = DataLoader([torch.randn(1 + n, 4).double() for n in range(16)], 8, collate_fn=frames)
    assert stepping(loss, train=train, micro_batch=4).fit().steps == 4
    with pytest.raises(ConfigError, match="accumulate=2 changes"):
        stepping(loss, train=train, accumulate=2).fit()


def test_collation_that_draws_is_not_blamed():
    def noisy(samples):
        x, y = map(torch.stack, zip(*samples, strict=True))
        return x * torch.tensor(np.random.rand(len(x), 1)) + torch.randn_like(x), y

    trainer = stepping(lambda t, o, y: (o - y).square().sum() / len(y), accumulate=2)
    trainer.train_loader = DataLoader(points(), 4, collate_fn=noisy)
    assert trainer.fit().steps == 6


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*points().tensors, strict=True))


@pytest.mark.parametrize(
    "train", [lambda: list(loader()), lambda: iter(loader()), lambda: DataLoader(Stream(), 1)]
)
def test_without_a_collation_batches_are_sliced_and_joined(train):
    with pytest.raises(ConfigError, match="is a sum"):
        stepping(lambda t, o, y: o.sum(), train=train(), accumulate=2, max_epochs=1).fit()
    stepping(lambda t, o, y: o.sum() / len(o), train=train(), accumulate=2, max_epochs=1).fit()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 1, 8, 0.3, batch_first=True)
        self.rnn, self.norm = nn.GRU(4, 4, 2, batch_first=True, dropout=0.3), nn.BatchNorm1d(4)

    def forward(self, x):
        x = checkpoint(self.layer, x[:, None].repeat(1, 3, 1).requires_grad_(), use_reentrant=True)
        x = F.dropout(self.norm(self.rnn(x)[0][:, -1]), 0.2, self.training)
        return x * torch.randint(1, 9, (len(x), 1)) + torch.randn_like(x)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dropout_batchnorm_noise_and_autocast_neither_hide_an_error_nor_make_one(precision):
    def fit(loss):
        options = {"accumulate": 2, "precision": precision}
        return stepping(loss, Deep(), loader(16, 8, torch.float32), **options).fit()

    assert fit(lambda t, o, y: (o - y).square().sum() / len(o)).steps == 2
    with pytest.raises(ConfigError, match="changes this loss's gradient"):
        fit(lambda t, o, y: (o - y).square().mean().sqrt())


OWN = np.random.default_rng(0)
NO_VERDICT = {
    "a permutation": lambda o, y: (o - y[torch.randperm(len(y))]).square(),
    "a place in the batch": lambda o, y: (o - y[torch.randint(len(y), (len(y),))]).square(),
    "NumPy's noise": lambda o, y: (o - torch.tensor(np.random.randn(len(y), 1))).square(),
    "a generator of its own": lambda o, y: (
        o - torch.tensor(OWN.normal(size=(len(y), 1)))
    ).square(),
    "a fixed batch size": lambda o, y: 2 * (o - y).view(10).square(),
}


@pytest.mark.parametrize("name", NO_VERDICT)
def test_without_a_verdict_means_go_on_and_any_other_loss_is_asked_about(name):
    def fit(reduce, **options):
        loss = lambda t, o, y: reduce(NO_VERDICT[name](o, y))  # noqa: E731
        trainer = stepping(loss, train=loader(20, 10), accumulate=2, **options)
        trainer.generator = OWN
        return trainer.fit()

    assert fit(lambda e: 0.3 * e.mean() + 0.7 * e.abs().mean()).steps == 2
    for reduce in (lambda e: e.sum() / len(e), lambda e: e[e > 0.01].mean()):
        with pytest.raises(ConfigError, match=r"cannot be measured.*Mean.*Sum.*check_split: false"):
            fit(reduce)
        assert fit(reduce, check_split=False).steps == 2


DRAWN = {
    "a mask": lambda e: torch.rand(e.shape) < 0.5,
    "a mask by bernoulli": lambda e: torch.bernoulli(torch.full(e.shape, 0.5)),
    "a weight for each time step": lambda e: torch.randint(1, 1000, (len(e), 1)),
}


@pytest.mark.parametrize("name", DRAWN)
def test_mean_over_what_is_drawn_does_not_pass_for_a_mean_over_samples(name):
    def fit(divisor):
        def loss(trainer, output, target):
            weights = DRAWN[name](errors := (output - target).square().repeat(1, 9))
            return (errors * weights).sum() / divisor(weights)

        return stepping(loss, train=loader(16, 8), accumulate=2).fit()

    assert fit(len).steps == 2
    with pytest.raises(ConfigError, match=r"weighs its samples by random draws.*Mean"):
        fit(lambda weights: weights.sum().clamp(min=1))


def test_step_that_draws_until_it_likes_the_result_does_not_hang():
    def loss(trainer, output, target):
        while torch.randint(10, ()) == 3:
            pass
        return 2 * F.mse_loss(output, target)

    assert stepping(loss, accumulate=2).fit().steps == 6


def test_draw_that_the_loss_does_not_use_hides_no_error():
    def loss(trainer, output, target):
        trainer.log("coin", random.random() + torch.randperm(5)[0])
        return root(trainer, output, target)

    with pytest.raises(ConfigError, match="changes this loss's gradient by"):
        stepping(loss, accumulate=2).fit()


def test_counter_of_calls_does_not_pass_for_a_change():
    def loss(trainer, output, target):
        trainer.calls += 1
        return ((output - target).square().sum() + trainer.calls / 20 * output.sum()) / len(output)

    trainer = stepping(loss, accumulate=2)
    trainer.calls = 0
    assert trainer.fit().steps == 6 and trainer.calls == 10


@pytest.mark.parametrize("seed", range(12))
def test_mean_over_the_labelled_half_of_small_batches_is_refused(seed):
    def loss(trainer, output, target):
        return F.mse_loss(output[target > 0], target[target > 0]) if (target > 0).any() else None

    with pytest.raises(ConfigError, match="changes this loss's gradient by"):
        stepping(loss, train=DataLoader(points(96, seed), 4), accumulate=4).fit()


def test_mean_over_packed_rows_is_not_plain():
    graphs = [torch.randn(1 + n * n, 4).double() for n in range(16)]
    train = DataLoader(graphs, 4, collate_fn=lambda nodes: [torch.cat(nodes)] * 2)
    with pytest.raises(ConfigError, match="changes this loss's gradient by"):
        stepping(lambda t, o, y: F.mse_loss(o, y[:, :1]), train=train, accumulate=2).fit()


def test_rows_that_come_in_pairs_stay_in_pairs():
    def loss(trainer, output, target):
        return -F.logsigmoid(2 * (output[0::2] - output[1::2])).mean()

    assert stepping(loss, train=loader(32, 8), accumulate=2).fit().steps == 4


# When it may refuse


def root(trainer, output, target):
    return F.mse_loss(output, target).sqrt()


def test_split_that_begins_in_mid_run_is_warned_of_also_in_a_requeued_job(caplog):
    more = hook(on_epoch_end=lambda t: setattr(t.config, "accumulate", 2))
    with pytest.raises(SystemExit):
        stepping(root, callbacks=[more, signal_at(5, signal.SIGTERM)], run_dir="run").fit()
    assert stepping(root, callbacks=[more], run_dir="run").fit().steps == 8
    assert caplog.text.count("accumulate=2 changes this loss's gradient") == 1


def test_job_that_is_the_first_to_split_a_run_is_refused_at_its_start():
    stepping(root, run_dir="run", max_steps=3).fit()
    with pytest.raises(ConfigError, match="micro_batch=2 changes"):
        (trainer := stepping(root, run_dir="run", max_steps=6, micro_batch=2)).fit()
    assert trainer.state.step == 3 and stepping(root, run_dir="run", max_steps=6).fit().steps == 6


def test_batch_that_only_later_outgrows_micro_batch_is_provided_for():
    x, y = points().tensors
    with pytest.raises(ConfigError, match="micro_batch=4 changes"):
        (trainer := stepping(root, train=[(x[:4], y[:4]), (x, y)], micro_batch=4)).fit()
    assert trainer.state.step == 0


def hungry(step, rank=0, loss=root):
    def limited(trainer, output, target):
        if trainer.state.step >= step and len(output) > 2 and trainer.world.rank == rank:
            raise torch.OutOfMemoryError("out of memory")
        return loss(trainer, output, target)

    return stepping(limited, on_oom="split").fit().steps


@pytest.mark.parametrize("step", [0, 3])
def test_on_oom_never_ends_in_a_refusal(step, caplog):
    assert hungry(step) == 10
    assert "on_oom: split" in caplog.text


# Ranks


def refused_on_a_rank(name, strategy):
    with pytest.raises(ConfigError, match=rf"^training on 2 ranks changes.*{REFUSED[name][1]}"):
        trainer_of(REFUSED[name][0], DATA, 6, **strategy_options(strategy)).fit()
    return True


def measured_on_a_rank(strategy, count):
    """With five samples, one rank has no batch."""
    options = {"train": loader(count, 5), "optimizer": SGD, **strategy_options(strategy)}
    trainers = [
        stepping(lambda t, o, y: (o - y).square().sum() / len(o), **options),
        make(**options),
    ]
    for trainer in trainers:
        trainer.fit()
    return distance(*(whole(trainer.model) for trainer in trainers)) < 1e-12


def gathering(count, reduce=torch.mean, **options):
    def loss(trainer, output, target):
        dist.all_reduce(total := output.detach().sum())
        return reduce((output - total).square() * 2)

    return stepping(loss, train=loader(count), **options).fit().steps


def gathering_with(options):
    return gathering(**options)


def reentrant_twice():
    def loss(trainer, output, target):
        calls = [checkpoint(trainer.model[1], output, use_reentrant=True) for _ in range(2)]
        return (calls[0] - 2 * calls[1]).square().mean()

    class Twice(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    stepping(loss, Twice(mlp(), nn.Linear(1, 1).double())).fit()


@pytest.mark.slow
def test_on_ranks_all_come_to_one_decision(tmp_path):
    names = ("a token mean", "half a sum", "InfoNCE")
    cases = {(name, s): (refused_on_a_rank, name, s) for name in names for s in STRATEGIES}
    cases |= {(count, s): (measured_on_a_rank, s, count) for count in (5, 20) for s in STRATEGIES}
    for case, outcomes in run_cases(2, cases, tmp_path).items():
        assert outcomes == [True, True], case


def mean_square(trainer, output, target):
    return 2 * F.mse_loss(output, target)


@pytest.mark.slow
def test_on_ranks_a_collective_needs_even_steps_and_nothing_hangs(tmp_path):
    runs = {
        "even": ({"count": 24}, 6),
        "an even last step": ({"count": 24, "accumulate": 2}, 4),
        "ends before the short step": ({"count": 44, "max_steps": 2}, 2),
        "dropped": ({"count": 20, "drop_last_step": True}, 4),
        "short": ({"count": 20}, "drop_last_step"),
        "short at once": ({"count": 4}, "drop_last_step"),
        "a short batch in slices": ({"count": 22, "micro_batch": 2}, "drop_last_step"),
        "uneven shares": ({"count": 24, "global_batch": 12}, "drop_last_step"),
        "a sum": ({"count": 24, "reduce": torch.sum}, "it calls a collective"),
    }
    cases = {name: (gathering_with, options) for name, (options, _) in runs.items()}
    cases["out of memory"] = hungry, 0, 1, mean_square
    cases["reentrant"] = (reentrant_twice,)
    found = run_cases(2, cases, tmp_path)
    assert found.pop("out of memory") == [6, 6]
    assert all("strategy: allreduce" in outcome[1] for outcome in found.pop("reentrant"))
    for name, outcomes in found.items():
        wanted = runs[name][1]
        assert all(x == wanted if type(wanted) is int else wanted in x[1] for x in outcomes), name
