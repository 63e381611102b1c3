"""The jobs of `make gpu`, each with its contenders and its goals."""

import dataclasses
import functools
import os
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import networks
from treadle.system import backends


class Synthetic(Dataset):
    """Each sample is drawn when it is asked for, which for a picture costs about a millisecond."""

    def __init__(self, count, draw):
        self.count, self.draw = count, draw

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.draw()


def features(*shape):
    return torch.randn(shape), torch.randint(10, ())


def sentence(length, vocabulary):
    return torch.randint(vocabulary, (length,)), torch.randint(10, ())


def text(length, vocabulary):
    tokens = torch.randint(vocabulary, (length + 1,))
    return tokens[:-1], tokens[1:]


@dataclasses.dataclass
class Job:
    model: Callable[[], nn.Module]
    draw: Callable[[], tuple]
    batch_size: int
    #: For a contender, the one that it is measured against, and the highest ratio.
    goals: dict[str, tuple[str, float]]
    steps: int = 30
    warmup: int = 8
    workers: int = 2
    bf16: bool = True
    channels_last: bool = False
    recorded_steps: int = 0

    def build(self, device):
        with device:
            return self.model()

    def loader(self, device):
        data = Synthetic(self.batch_size * (self.warmup + self.steps + 2), self.draw)
        pin = backends.has_pinning(device)
        return DataLoader(data, self.batch_size, num_workers=self.workers, pin_memory=pin)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def jobs(toy):
    part, workers = functools.partial, min(12, os.cpu_count())
    recorded, usual = {"recorded": ("plain", 0.35)}, {"Treadle": ("plain", 1.0)}
    tuned = {"Treadle": ("tuned", 1.02)}
    pictures = part(features, 3, 224, 224)
    found = {
        "mlp": Job(mlp, part(features, 64), 32, usual, 300, bf16=False),
        "resnet18": Job(networks.resnet18, part(features, 3, 32, 32), 128, recorded | usual),
        "bert": Job(networks.Encoder, part(sentence, 128, 30522), 16, recorded),
        "lora": Job(networks.lora, part(text, 256, 49152), 4, recorded),
        "gpt2": Job(
            networks.GPT, part(text, 1024, 50304), 4, tuned | {"compiled": ("plain", 0.45)}
        ),
        "resnet50": Job(networks.resnet, pictures, 256, tuned, workers=workers, channels_last=True),
        "lstm": Job(networks.Recurrent, part(features, 64, 512), 32, {}, bf16=False),
    }
    for name in ("resnet18", "bert", "lora"):
        found[name].recorded_steps = 420
    small = {
        "mlp": (mlp, part(features, 64)),
        "resnet18": (part(networks.resnet18, 2), part(features, 3, 16, 16)),
        "bert": (part(networks.Encoder, 32, 8, 2, 1), part(sentence, 8, 32)),
        "lora": (part(networks.lora, 32, 8, 8, 2, 1), part(text, 8, 32)),
        "gpt2": (part(networks.GPT, 32, 8, 8, 2, 2), part(text, 8, 32)),
        "resnet50": (part(networks.resnet, (1, 1), 4, 10), part(features, 3, 16, 16)),
        "lstm": (part(networks.Recurrent, 8), part(features, 4, 8)),
    }
    for name, (model, draw) in small.items() if toy else ():
        goals = {key: goal for key, goal in found[name].goals.items() if key != "compiled"}
        found[name] = Job(
            model, draw, 2, goals, 3, 1, 0, found[name].bf16, found[name].channels_last
        )
    return found
