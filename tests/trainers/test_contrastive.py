import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import STRATEGIES, run_cases, strategy_options, whole
from tests.support import Regression, assert_identical, distance, final_state, make
from treadle import ConfigError, ContrastiveTrainer
from treadle.testing import check_trainer

SGD = {"class": "SGD", "lr": 0.5}


class Towers(nn.Module):
    def __init__(self, *middle, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.left = nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))
        self.right = nn.Linear(4, 3)
        self.log_scale = nn.Parameter(torch.tensor(0.5))
        self.to(dtype)


def info_nce(model, left, right, numbers):
    """Later rows count for more, so that their order matters."""
    scores = F.normalize(left) @ F.normalize(right).T * model.log_scale.exp()
    losses = F.cross_entropy(scores, torch.arange(len(left)), reduction="none")
    return (losses * torch.linspace(1, 2, len(left)) * (1 + numbers % 2)).mean()


class Matching(ContrastiveTrainer):
    calls = 0

    def embed(self, batch):
        self.calls += self.model.training
        self.log("size", batch[0].abs().mean())
        return self.model.left(batch[0]), self.model.right(batch[1]), batch[2]

    def joint_loss(self, left, right, numbers):
        return {"loss": info_nce(self.model, left, right, numbers), "rows": len(left)}


def pairs(count=17, dtype=torch.float64):
    x = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(*x.to(dtype), torch.arange(count))


def plain(step_size):
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for left, right, numbers in DataLoader(pairs(), step_size):
        optimizer.zero_grad()
        info_nce(model, model.left(left), model.right(right), numbers).backward()
        optimizer.step()
    return model


def trained(batch_size, cls=Matching, **options):
    data = DataLoader(pairs(), batch_size)
    trainer = make(cls, Towers(), data, data, max_epochs=1, optimizer=SGD, **options)
    metrics = trainer.fit().metrics
    return whole(trainer.model), metrics, getattr(trainer, "calls", 0)


def test_micro_batches_give_the_update_of_one_big_batch_and_one_runs_once():
    (whole_, expected, calls), (split, metrics, more) = trained(12), trained(4, accumulate=3)
    assert distance(whole_, plain(12)) < 1e-9 and distance(split, plain(12)) < 1e-9
    assert (calls, more) == (2, 5 + 3) and split["log_scale"] != 0.5
    for name in ("train/loss", "train/size", "train/rows", "train/grad_norm"):
        assert metrics[name] == pytest.approx(expected[name], abs=1e-9)
    assert trained(12, micro_batch=5)[1]["valid/loss"] == pytest.approx(expected["valid/loss"])


def test_control_plain_accumulation_is_another_update():
    class Accumulating(Regression):
        def train_step(self, batch):
            model = self.model
            return info_nce(model, model.left(batch[0]), model.right(batch[1]), batch[2])

    with pytest.raises(ConfigError, match="use ContrastiveTrainer"):
        trained(4, Accumulating, accumulate=3)
    Accumulating.batch_weight = lambda self, batch: len(batch[0])
    assert distance(trained(4, Accumulating, accumulate=3)[0], plain(12)) > 1e-2


def test_second_pass_has_the_same_dropout_and_buffers_move_once():
    class Keeping(Matching):
        def embed(self, batch):
            outputs.append((found := super().embed(batch))[0].detach())
            return found

    outputs = []
    model = Towers(nn.BatchNorm1d(6), nn.Dropout(0.5))
    nn.utils.parametrizations.spectral_norm(model.left[0])
    make(Keeping, model, DataLoader(pairs(), 4), accumulate=3, max_steps=1).fit()
    assert len(outputs) == 5 and model.left[1].num_batches_tracked == 3
    assert torch.equal(torch.cat(outputs[:2]), torch.cat(outputs[3:]))


class Hungry(Matching):
    """On the last rank, a batch of more than two does not fit with its gradients."""

    def embed(self, batch):
        if len(batch[0]) > 2 and torch.is_grad_enabled() and self.world.rank == self.world.size - 1:
            torch.empty(2**60, dtype=torch.uint8)
        return super().embed(batch)


def test_running_out_of_memory_splits_the_batch():
    assert distance(trained(6, Hungry, accumulate=2, on_oom="split")[0], plain(12)) < 1e-9


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close(precision):
    model, data = Towers(dtype=torch.float32), DataLoader(pairs(dtype=torch.float32), 4)
    options = {"precision": precision, "grad_scaler": {"init_scale": 256}, "accumulate": 3}
    make(Matching, model, data, max_epochs=1, optimizer=SGD, **options).fit()
    assert distance(model, plain(12)) < 0.05 < distance(model, Towers())


def test_resume_is_exact_and_a_temperature_of_the_trainers_own_is_trained():
    class Tempered(ContrastiveTrainer):
        def embed(self, batch):
            return self.model.left(batch[0])

        def joint_loss(self, rows):
            return (rows @ rows.T / self.temperature).logsumexp(1).mean()

    def build(**options):
        data = DataLoader(pairs(), 4, shuffle=True)
        trainer = make(Tempered, Towers(nn.Dropout(0.3)), data, accumulate=2, seed=0, **options)
        trainer.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
        return trainer

    for run_dir, steps in (("run", 4), ("run", 8), ("whole", 8)):
        (trainer := build(run_dir=run_dir, max_steps=steps)).fit()
    assert_identical(final_state("run"), final_state("whole"))
    assert trainer.temperature != 1 and check_trainer(build).split_exact
    assert trainer.predict(DataLoader(pairs(), 5)).shape == (17, 3)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"embed": lambda self, batch: {}}, "a row for each"),
        ({"train_step": lambda self, batch: 0}, "never calls"),
    ],
)
def test_mistakes_are_named(methods, message):
    with pytest.raises(ConfigError, match=message):
        trained(4, type("Wrong", (Matching,), methods))


def on_ranks(strategy, batch_size, accumulate):
    return trained(batch_size, accumulate=accumulate, **strategy_options(strategy))


def out_of_memory():
    return trained(4, Hungry, on_oom="split")


def dropping(count, drop_last):
    class Gathering(Regression):
        def train_step(self, batch):
            sizes.append(self.world.gather(len(batch[0])))
            return self.model.right(batch[0]).mean()

    sizes, data = [], DataLoader(pairs(count), 2, drop_last=drop_last)
    trainer = make(Gathering, Towers(), data, drop_last_step=True, seed=int(os.environ["RANK"]))
    return trainer.fit().steps, trainer.total_steps, {size for step in sizes for size in step}


@pytest.mark.slow
def test_on_three_ranks_of_which_one_runs_out_of_data(tmp_path):
    cases = {(s, *split): (on_ranks, s, *split) for s in STRATEGIES for split in ((2, 2), (4, 1))}
    cases["memory"] = (out_of_memory,)
    drops = {(count, on): (dropping, count, on) for count in (12, 15, 17) for on in (False, True)}
    found = run_cases(3, cases | drops, tmp_path)
    for key in cases:
        weights, metrics, _ = found[key][2]
        assert distance(weights, plain(12)) < 1e-9 and metrics["train/rows"] == pytest.approx(8.5)
    assert found["ddp", 4, 1][0][2] == 2
    for key in drops:
        assert found[key] == [(4, 4, {2})] * 3
