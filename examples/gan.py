"""Draw MNIST digits with a GAN: python examples/gan.py [key=value ...]"""

import sys

import torch
import torch.nn.functional as F
from digits import load_digits, small_cnn
from torch import nn
from torch.utils.data import DataLoader

from treadle import GANConfig, GANTrainer, SupervisedTrainer, load_config
from treadle.metrics import FrechetDistance

DEFAULTS = {
    "max_samples": "250k",
    "latent_dim": 32,
    "optimizer": {"lr": 1.5e-3, "betas": [0.5, 0.99]},
    "r1_gamma": 0.2,
    "r1_every": 4,
    "ema": {"half_life": "10k", "rampup": 0.05, "buffers": "average"},
    "validate_every": "25k samples",
    "log_every": "25k samples",
    "validation": {"valid": {"at_start": True}},
    "monitor": "valid/frechet",
    "extra": {"classifier_epochs": 4},
}


def make_generator(latent_dim):
    return nn.Sequential(
        nn.Linear(latent_dim, 64 * 7 * 7),
        nn.Unflatten(1, (64, 7, 7)),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 4, 2, 1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, 2, 1),
        nn.Tanh(),
    )


def make_discriminator():
    return nn.Sequential(
        nn.Conv2d(1, 32, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 1),
    )


def digit_features(loader, config):
    """A classifier without its last layer. It is trained once, and kept in its own run folder."""
    options = {
        "max_epochs": config.extra["classifier_epochs"],
        "run_dir": "runs/digit-classifier",
        "device": config.device,
        "progress": "off",
    }
    trainer = SupervisedTrainer(small_cnn(), loader, config=options, loss=F.cross_entropy)
    trainer.fit()
    return trainer.model[:-1].eval()


def main():
    config = load_config(DEFAULTS, sys.argv[1:], config_class=GANConfig)
    torch.manual_seed(config.seed or 0)
    train, valid = load_digits()
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(valid, 250)
    networks = make_generator(config.latent_dim), make_discriminator()
    distance = FrechetDistance(digit_features(loaders[0], config))

    def evaluate(generator, loader):
        distance.reset()
        for images, _ in loader:
            latents = torch.randn(len(images), config.latent_dim, device=images.device)
            distance.update(images, real=True)
            distance.update(generator(latents), real=False)
        return {"frechet": distance.compute()}

    trainer = GANTrainer(*networks, *loaders, config, evaluate=evaluate)
    result = trainer.fit()
    if trainer.world.is_main:
        first, last = result.history[0]["valid/frechet"], result.metrics["valid/frechet"]
        print(f"The Frechet distance went from {first:.1f} to {last:.1f}.")
        print(f"The sample grids are in {result.run_dir / 'images'}")


if __name__ == "__main__":
    main()
