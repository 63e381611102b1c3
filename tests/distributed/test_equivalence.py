"""Several ranks give the result of one process."""

import logging
import logging.handlers
import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler

from tests.distributed.ranks import STRATEGIES, needs_fsdp, run_cases, strategy_options, whole
from tests.support import (
    Augmented,
    Tokens,
    distance,
    loader,
    make,
    mlp,
    points,
    token_loss,
    token_points,
    weights,
)
from treadle import SupervisedTrainer, load_weights
from treadle.metrics import ConfusionMatrix, FrechetDistance, Gathered
from treadle.samplers import BudgetBatchSampler, MixtureSampler

pytestmark = pytest.mark.slow


class Branching(nn.Module):
    """Has a branch that few samples take, an unused block, and complex and scalar parameters."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.rare, self.unused, self.head = (nn.Linear(4, n) for n in (4, 4, 4, 1))
        self.offset, self.spare = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(5))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.double()
        self.turn = nn.Parameter(torch.randn(4, dtype=torch.cdouble))

    def encode(self, x):
        hidden = ((self.stem(x) + self.offset) * self.turn).real.tanh() * self.gain
        if (chosen := x[:, :1] > 1).any():
            hidden = torch.where(chosen, self.rare(hidden), hidden)
        return hidden

    def forward(self, x):
        return self.head(self.encode(x))


class ByMethod(Tokens):
    def train_step(self, batch):
        return token_loss(lambda x: self.model.head(self.model.encode(x)), *batch)


def rank():
    return int(os.environ.get("RANK", 0))


def train(strategy, scale, cls=ByMethod, **config):
    """`scale` makes one process take what that many ranks would."""
    options = strategy_options(strategy) if strategy else {}
    trainer = make(
        cls,
        Branching(seed=rank()),
        DataLoader(token_points(37), 2, shuffle=True),
        DataLoader(token_points(7), 4),
        accumulate=2 * scale,
        optimizer={"lr": 0.01, "weight_decay": 0.1},
        grad_clip=0.5,
        ema={"decay": 0.7},
        seed=0,
        **options | config,
    )
    result = trainer.fit()
    load_weights(plain := Branching(seed=7), result.run_dir, "last", ema=False)
    load_weights(averaged := Branching(seed=7), result.run_dir, "last", ema=True)
    assert distance(plain, whole(trainer.model)) == 0
    figures = {
        k: result.metrics[f"{k}"]
        for k in ("train/loss", "train/grad_norm", "valid/loss", "train/samples")
    }
    predicted = trainer.predict(DataLoader(token_points(5), 3, shuffle=True))
    return {
        "weights": weights(plain),
        "ema": weights(averaged),
        "figures": figures,
        "predicted": predicted,
    }


def train_with_lbfgs(strategy, scale):
    optimizer = {"class": "LBFGS", "max_iter": 3, "line_search_fn": "strong_wolfe"}
    trainer = make(train=loader(23, 3), accumulate=scale * 2, optimizer=optimizer, max_steps=3)
    trainer.fit()
    return weights(trainer.model)


def train_the_head(strategy, scale):
    """In the last step only the first rank has a batch."""
    head = mlp()
    model = nn.Sequential(*(nn.Linear(4, 4).double().requires_grad_(False) for _ in range(2)), head)
    options = strategy_options(strategy) if strategy else {}
    make(model=model, train=loader(14, 2), accumulate=scale, **options).fit()
    return whole(model)


def train_on(kind, scale):
    data = ConcatDataset([Augmented(19), points(4)])
    size = int(os.environ.get("WORLD_SIZE", 1))
    options = {
        "mixture": lambda: {"batch_size": 3, "sampler": MixtureSampler(data, [1, 2])},
        "budget": lambda: {"batch_sampler": BudgetBatchSampler(range(23), 40)},
        "distributed": lambda: {"batch_size": 3, "sampler": DistributedSampler(data, size, rank())},
    }[kind]()
    trainer = make(train=DataLoader(data, **options), accumulate=scale, seed=0)
    assert trainer.fit().metrics["train/samples"] == 46
    return weights(trainer.model)


class Largest:
    """A metric that knows nothing of ranks."""

    def reset(self):
        self.value = -1e9

    def update(self, output, target):
        self.value = max(self.value, float(output.sum(1).max()))

    def compute(self):
        return self.value


class Spread(FrechetDistance):
    def update(self, output, target):
        super().update(output, True)
        super().update(output * 2, False)


def aggregate(batch_size):
    x = points(11).tensors[0]
    data = torch.utils.data.TensorDataset(x, x.argmax(1))
    metrics = {
        "f1": torchmetrics.F1Score("multiclass", num_classes=4, average="macro"),
        "auroc": torchmetrics.AUROC("multiclass", num_classes=4),
        "confusion": ConfusionMatrix(4),
        "median": Gathered(lambda output, target: output.median()),
        "largest": Largest(),
        "spread": Spread(),
    }
    torch.manual_seed(0)
    given = {"loss": nn.CrossEntropyLoss(), "metrics": metrics}
    return make(SupervisedTrainer, nn.Linear(4, 4).double(), given=given).validate(
        DataLoader(data, batch_size)
    )


def count_reductions(accumulate):
    """Of those that are as large as the model, with its 49 parameters."""
    real, sizes = dist.all_reduce, []
    dist.all_reduce = lambda tensor, *a, **k: sizes.append(tensor.numel()) or real(tensor, *a, **k)
    try:
        make(train=loader(96, 2), accumulate=accumulate, max_steps=3, strategy="allreduce").fit()
    finally:
        dist.all_reduce = real
    return sum(size >= 49 for size in sizes)


def count_ddp_reductions(accumulate):
    with torch.profiler.profile(record_shapes=True) as profile:
        make(train=loader(96, 2), accumulate=accumulate, max_steps=3, strategy="ddp").fit()
    return sum(e.name == "gloo:all_reduce" and e.input_shapes[0][0] >= 49 for e in profile.events())


def narrow(strategy, scale, **config):
    options = strategy_options(strategy) if strategy else {"distributed": {}}
    options["distributed"] |= config.pop("distributed", {})
    model, data = mlp(dtype=torch.float32), loader(dtype=torch.float32)
    trainer = make(
        model=model,
        train=data,
        accumulate=scale,
        optimizer={"class": "SGD", "lr": 0.1},
        **options | config,
    )
    return trainer.fit().skipped_steps, whole(model)


def buffers(how):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    make(model=model, train=loader(24), max_steps=1, distributed={"buffers": how}).fit()
    return weights(model)


def noise_and_messages():
    handler = logging.handlers.BufferingHandler(99)
    logging.getLogger("treadle").addHandler(handler)
    drawn = []
    (model := mlp()).register_forward_hook(lambda *_: drawn.append(torch.rand(()).item()))
    result = make(model=model, train=list(loader(24)), max_steps=2, progress="lines").fit()
    logging.getLogger("treadle").removeHandler(handler)
    return drawn, result, " ".join(record.getMessage() for record in handler.buffer)


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request, tmp_path_factory):
    cases = {name: (train, name, 1) for name in STRATEGIES}
    cases |= {f"head {name}": (train_the_head, name, 1) for name in STRATEGIES}
    cases |= {kind: (train_on, kind, 1) for kind in ("mixture", "budget", "distributed")}
    cases |= {f"fp16 {name}": (narrow_fp16, name, 1) for name in STRATEGIES}
    cases |= {
        "each batch": (train_reducing_each_batch,),
        "lbfgs": (train_with_lbfgs, None, 1),
        "aggregates": (aggregate, 6),
        "reductions": (count_reductions, 4),
        "ddp reductions": (count_ddp_reductions, 4),
        "wire": (narrow_wire,),
        "broadcast": (buffers, "broadcast"),
        "average": (buffers, "average"),
        "noise": (noise_and_messages,),
    }
    return request.param, run_cases(request.param, cases, tmp_path_factory.mktemp("ranks"))


def train_reducing_each_batch():
    return train("fsdp", 1, distributed={"blocks": ["stem", "rare"], "reduce_each_batch": True})


def narrow_fp16(strategy, scale):
    return narrow(strategy, scale, precision="fp16", grad_scaler={"init_scale": 2**10})


def narrow_wire():
    return narrow("allreduce", 1, distributed={"gradient_dtype": "bf16"})


@pytest.mark.parametrize("case", [*STRATEGIES, pytest.param("each batch", marks=needs_fsdp)])
def test_each_strategy_equals_one_process(outcomes, case):
    size, found = outcomes
    alone = train(None, size)
    for theirs in found[case]:
        assert distance(theirs["weights"], alone["weights"]) < 1e-9
        assert distance(theirs["ema"], alone["ema"]) < 1e-9
        assert theirs["figures"] == pytest.approx(alone["figures"], abs=1e-9)
        torch.testing.assert_close(theirs["predicted"], alone["predicted"], rtol=0, atol=1e-9)
    assert distance(found[case][0]["weights"], train(None, 1)["weights"]) > 1e-3


@pytest.mark.parametrize("kind", ["mixture", "budget", "distributed"])
def test_samplers_draw_the_same_on_any_ranks(outcomes, kind):
    size, found = outcomes
    assert distance(found[kind][-1], train_on(kind, size)) < 1e-9


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_without_a_batch_keeps_pace_through_frozen_layers(outcomes, strategy):
    size, found = outcomes
    assert distance(found[f"head {strategy}"][-1], train_the_head(None, size)) < 1e-9


def test_lbfgs_equals_one_process(outcomes):
    size, found = outcomes
    assert distance(found["lbfgs"][-1], train_with_lbfgs(None, size)) < 1e-9


def test_aggregates_count_each_sample_once(outcomes):
    for theirs in outcomes[1]["aggregates"]:
        assert theirs == pytest.approx(aggregate(11), abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("case", ["reductions", "ddp reductions"])
def test_one_reduction_for_each_update(outcomes, case):
    warm_up = case == "ddp reductions"
    assert set(outcomes[1][case]) == {3 + warm_up}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp16_is_close_to_one_process(outcomes, strategy):
    size, found = outcomes
    skipped, theirs = found[f"fp16 {strategy}"][0]
    assert skipped == 0 and distance(theirs, narrow(None, size)[1]) < 2e-3


def test_16_bit_gradients_are_close(outcomes):
    size, found = outcomes
    assert 1e-6 < distance(found["wire"][0][1], narrow(None, size)[1]) < 5e-3


def test_buffers_are_broadcast_or_averaged(outcomes):
    size, found = outcomes
    x = points(24).tensors[0]
    for how, rows_seen in (("broadcast", 4), ("average", 4 * size)):
        for theirs in found[how]:
            torch.testing.assert_close(theirs["0.running_mean"], 0.1 * x[:rows_seen].mean(0))
            assert theirs["0.num_batches_tracked"] == 1


def test_ranks_draw_their_own_noise_share_one_result_and_only_the_first_speaks(outcomes):
    size, found = outcomes
    drawn, results, messages = zip(*found["noise"], strict=True)
    assert len({value for theirs in drawn for value in theirs}) == 2 * size
    assert all(result == results[0] for result in results)
    assert "Training 49 of 49" in messages[0] and not any(messages[1:])
