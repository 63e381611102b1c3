"""Losses that return terms, and GANs with several scales and their own optimisers."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader

from tests.plain_loops import EPOCHS, Recipe, check_alone, check_on_ranks
from tests.support import QUIET, distance, loader, make, mlp, points
from treadle import ConfigError, GANTrainer, OperatorTrainer, SupervisedTrainer
from treadle.data.transfer import Transfer


def with_terms(output, y):
    return {"loss": F.mse_loss(output, y), "l1": F.l1_loss(output, y)}


@pytest.mark.parametrize("cls", [SupervisedTrainer, OperatorTrainer])
def test_a_loss_may_return_terms_to_log(cls):
    data = loader() if cls is SupervisedTrainer else [{"x": x, "y": y} for x, y in loader()]
    plain, other = make(), make(cls, train=data, valid=data, given={"loss": with_terms})
    metrics = other.fit().metrics
    plain.fit()
    x, y = points().tensors
    assert distance(plain.model, other.model) < 1e-12
    assert metrics["valid/l1"] == pytest.approx(F.l1_loss(other.model(x), y).item())
    assert metrics["train/l1"] > 0


class TwoScales(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        return {"scores": [hidden[:, :1], hidden[:, 1:]], "features": hidden}


def mean_of(function, output):
    return sum(function(scores).mean() for scores in output["scores"]) / 2


class Restoring(GANTrainer):
    options = {"d_start": 4, "r1_gamma": 2, "r1_every": 1}  # noqa: RUF012
    strategies, data = ("allreduce",), staticmethod(Recipe.data)

    @staticmethod
    def new_model():
        return nn.ModuleDict({"generator": mlp(), "discriminator": TwoScales(1, 3).double()})

    @classmethod
    def build(cls, loader, config, callbacks):
        generator, discriminator = cls.new_model().values()
        own = {
            "g_optimizer": optim.Adam(generator.parameters(), 0.01),
            "d_optimizer": partial(optim.SGD, lr=0.1),
        }
        return cls(generator, discriminator, loader, None, config, callbacks=callbacks, **own)

    def real(self, batch):
        return batch[1]

    def generate(self, batch):
        fake = self.generator(batch[0])
        return fake, fake.square().mean()

    def generator_loss(self, fake_scores, fake, batch):
        l1 = F.l1_loss(fake[0], batch[1])
        return {"loss": super().generator_loss(fake_scores, fake, batch) + l1 + fake[1], "l1": l1}

    @staticmethod
    def plain(model, batches):
        g, d = model.values()
        g_optimizer, d_optimizer = optim.Adam(g.parameters(), 0.01), optim.SGD(d.parameters(), 0.1)
        for step, (x, y) in enumerate(list(batches) * EPOCHS):
            if step >= 4:
                real = d(watched := y.clone().requires_grad_())
                total = sum(scores.sum() for scores in real["scores"])
                (slope,) = torch.autograd.grad(total, watched, create_graph=True)
                loss = mean_of(lambda s: F.softplus(-s), real) + mean_of(F.softplus, d(g(x)))
                model.zero_grad()
                (loss + slope.square().sum(1).mean()).backward()
                d_optimizer.step()
            loss = F.l1_loss(fake := g(x), y) + fake.square().mean()
            model.zero_grad()
            (loss + (step >= 4) * mean_of(lambda s: F.softplus(-s), d(fake))).backward()
            g_optimizer.step()


def test_a_gan_with_scales_extras_and_a_late_start_equals_the_plain_loop(tmp_path):
    check_alone(Restoring)
    check_on_ranks([Restoring], tmp_path)
    assert (
        Restoring.build(loader(), QUIET | {"max_steps": 2}, []).fit().metrics["train/generator/l1"]
    )


def test_d_start_needs_another_term():
    config = QUIET | {"max_steps": 2, "latent_dim": 2, "d_start": 1}
    with pytest.raises(ConfigError, match="Override generator_loss"):
        GANTrainer(nn.Linear(2, 2), nn.Linear(2, 1), [torch.ones(2, 2)], None, config).fit()


def test_the_added_attributes_of_a_dataclass_move():
    @dataclass
    class Batch:
        x: torch.Tensor

        def __post_init__(self):
            self.mask = self.x > 0

    assert Transfer(torch.device("meta"))(Batch(torch.ones(2))).mask.is_meta


def test_a_sampler_whose_len_raises_has_no_length():
    class Dynamic:
        def __iter__(self):
            return iter([[0, 1, 2], [3, 4]])

        def __len__(self):
            raise ValueError("it depends on the packing")

    trainer = make(train=DataLoader(points(), batch_sampler=Dynamic()))
    assert trainer.fit().steps == 4 and trainer.total_steps is None
