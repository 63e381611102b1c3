"""Train a small CNN on MNIST digits: python examples/mnist.py [key=value ...]"""

import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import accuracy, load_digits, small_cnn
from torch.utils.data import DataLoader

from treadle import Trainer, load_config

DEFAULTS = {
    "max_epochs": 10,
    "optimizer": {"lr": 5e-3},
    "schedules": {"lr": {"warmup": "10%"}},
    "monitor": "valid/accuracy",
    "mode": "max",
    "log_every": "1 epoch",
}


class Classifier(Trainer):
    def train_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def valid_step(self, batch):
        images, labels = batch
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy(logits, labels)}


def main():
    config = load_config(DEFAULTS, sys.argv[1:])
    torch.manual_seed(config.seed or 0)
    train, valid = load_digits()
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(valid, 250)
    trainer = Classifier(small_cnn(), *loaders, config)
    result = trainer.fit()
    if trainer.world.is_main:
        print(f"valid/accuracy {result.metrics['valid/accuracy']:.3f}", flush=True)
        curves = result.run_dir / "curves.png"
        subprocess.run(
            [sys.executable, "-m", "treadle", "plot", result.run_dir, "-o", curves], check=True
        )
        tensorboard = Path(sys.executable).with_name("tensorboard")
        print(f"To explore the run: {tensorboard} --logdir {result.run_dir}")


if __name__ == "__main__":
    main()
