"""Learn Darcy flow at 16 x 16, and test at 32 x 32 too: python examples/darcy.py [key=value ...]

The data comes from a solver. With extra.data=FOLDER it is read from neuraloperator's
darcy_train_16.pt, darcy_test_16.pt and darcy_test_32.pt instead.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from fno import FNO, random_fields
from torch.utils.data import DataLoader, StackDataset

from treadle import OperatorConfig, OperatorTrainer, load_config
from treadle.losses import H1Loss

DEFAULTS = {
    "max_epochs": 20,
    "optimizer": {"lr": 1e-2, "weight_decay": 1e-4},
    "schedules": {"lr": {"warmup": "5%"}},
    "normalize": ["x", "y"],
    "validate_every": "5 epochs",
    "log_every": "5 epochs",
    "extra": {"data": None, "samples": 1000},
}


def solve(permeability):
    """The pressure u of -div(a grad u) = 1, by conjugate gradients on five-point differences.

    Node (i, j) is at (i, j) / n, and u is zero on the boundary of the unit square.
    """
    n = permeability.shape[-1]
    a = F.pad(permeability, (0, 1, 0, 1), mode="replicate")
    down, across = (a[:, 1:] + a[:, :-1]) / 2, (a[:, :, 1:] + a[:, :, :-1]) / 2

    def operator(inner):
        u = F.pad(inner, (1, 1, 1, 1))
        vertical = (down * u.diff(dim=1)).diff(dim=1)[:, :, 1:-1]
        return -(vertical + (across * u.diff(dim=2)).diff(dim=2)[:, 1:-1]) * n**2

    def dot(p, q):
        return (p * q).sum((1, 2), keepdim=True)

    residual = direction = torch.ones(len(a), n - 1, n - 1)
    u = torch.zeros_like(residual)
    while (size := dot(residual, residual)).max() > 1e-6:
        applied = operator(direction)
        step = size / (dot(direction, applied) + 1e-30)
        u, residual = u + step * direction, residual - step * applied
        direction = residual + dot(residual, residual) / (size + 1e-30) * direction
    return F.pad(u, (1, 0, 1, 0))


def make_data(samples):
    porous = random_fields(samples + 50, (32, 32), 0.15) > 0
    fine = {"x": porous, "y": solve(torch.where(porous, 12.0, 3.0))}
    train = {key: field[:samples, ::2, ::2] for key, field in fine.items()}
    test = {key: field[samples:] for key, field in fine.items()}
    return train, {key: field[:, ::2, ::2] for key, field in test.items()}, test


def read_data(folder):
    names = "darcy_train_16.pt", "darcy_test_16.pt", "darcy_test_32.pt"
    return [torch.load(Path(folder).expanduser() / name, weights_only=True) for name in names]


def main():
    config = load_config(DEFAULTS, sys.argv[1:], config_class=OperatorConfig)
    torch.manual_seed(config.seed or 0)
    folder = config.extra["data"]
    train, coarse, fine = (
        StackDataset(x=part["x"].float()[:, None], y=part["y"][:, None])
        for part in (read_data(folder) if folder else make_data(config.extra["samples"]))
    )
    sets = {"16": DataLoader(coarse, 50), "32": DataLoader(fine, 50)}
    model, loader = FNO(d=2, coordinates=True), DataLoader(train, 32, shuffle=True)
    trainer = OperatorTrainer(model, loader, sets, config, loss=H1Loss(2, periodic=False))
    result = trainer.fit()
    if trainer.world.is_main:
        for name in sets:
            print(f"Relative L2 error at {name} x {name}: {result.metrics[f'{name}/l2']:.4f}")
        print(f"Input, truth, prediction and error are drawn in {result.run_dir / 'images'}")


if __name__ == "__main__":
    main()
