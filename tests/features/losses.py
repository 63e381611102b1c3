"""Losses of many kinds over one model, each with what one big batch gives."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.distributed.ranks import whole
from tests.support import distance, make
from treadle import Mean, Sum, Trainer
from treadle.plugins import Weighted

CLASSES = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)).double()


def tagged(rows, width, seed):
    """Some rows have no label at all, but the first always has one."""
    generator = torch.Generator().manual_seed(seed)
    tokens, tags = (torch.randint(n, (rows, width), generator=generator) for n in (9, 3))
    lengths = torch.randint(width + 1, (rows, 1), generator=generator)
    lengths[0] = width
    return tokens, tags.masked_fill(torch.arange(width) >= lengths, -100)


def entropy(logits, tags, **options):
    return F.cross_entropy(logits.transpose(1, 2), tags, **options)


def by_hand(logits, tags):
    count = (tags >= 0).sum()
    return entropy(logits, tags, reduction="sum") / count.clamp(min=1), count


def in_place(logits, tags):
    loss = entropy(logits, tags)
    loss += 0.4 * entropy(-logits, tags)
    return loss


def size(logits):
    return logits.square().mean()


#: Each is a function of the model, its output and the tags.
EXACT = {
    "cross-entropy": lambda m, o, t: entropy(o, t),
    "flat and shifted": lambda m, o, t: F.cross_entropy(o[:, -1], t[:, 0]),
    "scaled": lambda m, o, t: 0.5 * entropy(o, t).mean() / 4,
    "smoothed": lambda m, o, t: entropy(o, t, label_smoothing=0.1),
    "class weights": lambda m, o, t: entropy(o, t, weight=CLASSES),
    "likelihood": lambda m, o, t: nn.NLLLoss()(o.log_softmax(2).flatten(0, 1), t.flatten()),
    "two heads, averaged": lambda m, o, t: (entropy(o, t) + entropy(2 * o, t)) / 2,
    "two heads, added in place": lambda m, o, t: in_place(o, t),
    "count undone": lambda m, o, t: entropy(o, t.clamp(min=0)) * t.numel() / len(t),
    "mean": lambda m, o, t: size(o),
    "with a penalty": lambda m, o, t: size(o) + m[1].weight.square().sum(),
    "sum over the samples' number": lambda m, o, t: o.square().sum() / len(o),
    "sum of means": lambda m, o, t: o.square().mean(0).sum(),
    "Mean": lambda m, o, t: Mean(*by_hand(o, t)),
    "Weighted": lambda m, o, t: Weighted({"loss": by_hand(o, t)[0]}, {"loss": by_hand(o, t)[1]}),
    "Sum": lambda m, o, t: Sum(o.square().sum()),
}


def plain(value):
    value = value["loss"] if isinstance(value, dict) else value
    return value[0] if isinstance(value, tuple) else value


def trainer_of(loss, data, batch_size, **options):
    class Tagger(Trainer):
        def train_step(self, batch):
            self.log("tokens seen", Sum((batch[1] >= 0).sum()))
            return loss(self.model, self.model(batch[0]), batch[1])

    loader = DataLoader(TensorDataset(*data), batch_size)
    options = {"max_steps": 1, "optimizer": {"class": "SGD", "lr": 0.1}} | options
    return make(Tagger, tagger(), loader, loader, **options)


def gaps(name, data, batch_size, **options):
    """From one big batch, of the update, the training loss, the validation loss and a sum."""
    model = tagger()
    (first := plain(EXACT[name](model, model(data[0]), data[1]))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    second = plain(EXACT[name](model, model(data[0]), data[1]))
    found = (trainer := trainer_of(EXACT[name], data, batch_size, **options)).fit().metrics
    labels = int((data[1] >= 0).sum())
    return [
        distance({k: x.cpu() for k, x in whole(trainer.model).items()}, model),
        abs(found["train/loss"] - first.item()),
        abs(found["valid/loss"] - second.item()),
        abs(found["train/tokens seen"] - labels) + abs(found["valid/tokens seen"] - labels),
    ]
