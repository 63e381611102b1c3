"""Batches that do not tell their samples, such as time-first text with flat targets."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import distance, make
from treadle import ConfigError, Trainer


def text(*lengths):
    generator = torch.Generator().manual_seed(0)
    draws = [torch.randint(5, (2, length, 4), generator=generator) for length in lengths]
    return [(tokens, targets.flatten()) for tokens, targets in draws]


def network():
    torch.manual_seed(0)
    return nn.Embedding(5, 5).double()


def entropy(model, batches):
    logits = torch.cat([model(tokens).flatten(0, 1) for tokens, _ in batches])
    return F.cross_entropy(logits, torch.cat([targets for _, targets in batches]))


class Language(Trainer):
    def train_step(self, batch):
        return entropy(self.model, [batch])


class Sized(Language):
    def valid_step(self, batch):
        return {"loss": self.train_step(batch), "size": self.model(batch[0]).square().mean()}


def test_whole_steps_train_and_a_cross_entropy_is_validated_by_its_labels():
    train, valid, plain = text(7, 7, 3), text(7, 2, 1), network()
    optimizer = torch.optim.AdamW(plain.parameters())
    for batch in train * 2:
        optimizer.zero_grad()
        entropy(plain, [batch]).backward()
        optimizer.step()
    result = (trainer := make(Language, network(), train, valid)).fit()
    assert distance(trainer.model, plain) < 1e-9 < distance(network(), plain)
    assert result.metrics["valid/loss"] == pytest.approx(entropy(plain, valid).item(), abs=1e-9)


def test_batches_of_one_shape_weigh_alike():
    model, valid = network(), text(7, 7)
    size = model(torch.cat([tokens for tokens, _ in valid])).square().mean().item()
    found = make(Sized, model, valid, valid).validate()
    assert found.keys() == {"valid/loss", "valid/size"}
    assert found["valid/size"] == pytest.approx(size, abs=1e-9)


@pytest.mark.parametrize("lengths", [(7, 3), (7, 1)])
def test_unlike_batches_need_a_count_for_a_plain_mean(lengths):
    with pytest.raises(ConfigError, match=r"\(7, 4\), \(28,\). Define batch_weight"):
        make(Sized, network(), text(7), text(*lengths)).validate()


def test_a_step_of_several_pieces_needs_a_count_unless_its_loss_has_one():
    options = {"max_steps": 1, "optimizer": {"class": "SGD", "lr": 1}}
    make(Language, model := network(), text(7, 3), accumulate=2, **options).fit()
    entropy(plain := network(), text(7, 3)).backward()
    assert torch.allclose(model.weight, plain.weight - plain.weight.grad, rtol=0, atol=1e-12)
    squares = type(
        "Squares", (Trainer,), {"train_step": lambda t, b: t.model(b[0]).square().mean()}
    )
    with pytest.raises(ConfigError, match="Define batch_weight"):
        make(squares, network(), text(7, 3), accumulate=2).fit()
    assert make(squares, network(), text(7, 3), accumulate=2, check_split=False).fit().steps == 2


def test_an_empty_frequency_is_the_default():
    scheduler = {"class": "CosineAnnealingLR", "frequency": None, "monitor": None}
    assert make(scheduler=scheduler).config.scheduler == {"class": "CosineAnnealingLR"}
