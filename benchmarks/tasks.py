"""Models and data, and the same training by hand and with Treadle."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from treadle import Trainer


@dataclasses.dataclass
class Task:
    model: Callable[[], nn.Module]
    data: Dataset
    epochs: int
    device: str
    batch_size: int = 32

    def loader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True, pin_memory=self.device != "cpu")


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def labelled(x, kind=TensorDataset):
    return kind(x, torch.randint(10, (len(x),)))


def mlp(device, kind=TensorDataset, samples=3200, epochs=30):
    def model():
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    return Task(model, labelled(torch.randn(samples, 64), kind), epochs, device)


def cnn(device):
    def block(inputs, outputs):
        return (
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )

    def model():
        return nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 8 * 8, 10))

    return Task(model, labelled(torch.randn(1600, 3, 32, 32)), 2, device)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 64), nn.Linear(64, 10)
        self.layers = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)).mean(1))


def transformer(device):
    return Task(Transformer, labelled(torch.randint(1000, (1600, 32))), 2, device)


def bare(task, folder):
    model = task.model().to(task.device)
    optimizer, loader = torch.optim.AdamW(model.parameters()), task.loader()
    for _ in range(task.epochs):
        for x, y in loader:
            x, y = x.to(task.device, non_blocking=True), y.to(task.device, non_blocking=True)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def floor(task, folder):
    """Fused AdamW and one gather for each batch, with no guard, log or checkpoint."""
    model, (x, y) = task.model().to(task.device), task.data.tensors
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(task.epochs):
        for rows in torch.randperm(len(x)).split(task.batch_size):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows].to(task.device)), y[rows].to(task.device)).backward()
            optimizer.step()


class Classifier(Trainer):
    def train_step(self, batch):
        x, y = batch
        return F.cross_entropy(self.model(x), y)


def treadle(task, folder, own_optimizer=False, callbacks=(), **options):
    model = task.model().to(task.device)
    optimizer = torch.optim.AdamW(model.parameters()) if own_optimizer else None
    config = {"max_epochs": task.epochs, "run_dir": folder, "device": task.device} | options
    return Classifier(
        model, task.loader(), None, config, optimizer=optimizer, callbacks=callbacks
    ).fit()
