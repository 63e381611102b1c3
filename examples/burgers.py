"""Learn a step of Burgers' equation and roll it out: python examples/burgers.py [key=value ...]

The data comes from a solver. With extra.data=FOLDER it is read from neuraloperator's
burgers_train_16.pt and burgers_test_16.pt instead.
"""

import sys
from pathlib import Path

import torch
from fno import FNO, random_fields
from torch.utils.data import DataLoader, StackDataset

from treadle import OperatorConfig, OperatorTrainer, load_config
from treadle.losses import LpLoss

DEFAULTS = {
    "max_epochs": 6,
    "optimizer": {"lr": 5e-3},
    "schedules": {"lr": {"warmup": "5%"}},
    "unroll": 2,
    "rollout": {"rollout": {}},
    "grad_clip": 1,
    "validate_every": "2 epochs",
    "log_every": "2 epochs",
    "extra": {"data": None, "samples": 400},
}


class Stepper(FNO):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def solve(start, viscosity=0.01, frames=16, frame_time=0.04, substeps=40):
    """u_t + u u_x = viscosity u_xx on the unit circle: spectral in space, RK4 in time."""
    n, dt = start.shape[-1], frame_time / substeps
    k = 2 * torch.pi * torch.arange(n // 2 + 1)
    alias_free = k < 2 * torch.pi * n / 3

    def rate(v):
        flux = torch.fft.rfft(torch.fft.irfft(v, n).square() / 2)
        return -1j * k * flux * alias_free - viscosity * k**2 * v

    v, trajectory = torch.fft.rfft(start), [start]
    for _ in range(frames):
        for _ in range(substeps):
            a = rate(v)
            b = rate(v + dt / 2 * a)
            c = rate(v + dt / 2 * b)
            v = v + dt / 6 * (a + 2 * b + 2 * c + rate(v + dt * c))
        trajectory.append(torch.fft.irfft(v, n))
    return torch.stack(trajectory, 1)


def load_trajectories(folder, samples):
    """Training and test trajectories, each shaped (sample, frame, point)."""
    if folder:
        paths = (Path(folder).expanduser() / f"burgers_{part}_16.pt" for part in ("train", "test"))
        return [torch.load(path, weights_only=True)["y"].float() for path in paths]
    return solve(0.4 * random_fields(samples + 100, (128,), 0.2))[..., ::2].split([samples, 100])


def first_frame_and_rest(trajectories):
    return StackDataset(x=trajectories[:, :1], y=trajectories[:, 1:])


def main():
    config = load_config(DEFAULTS, sys.argv[1:], config_class=OperatorConfig)
    torch.manual_seed(config.seed or 0)
    train, test = load_trajectories(config.extra["data"], config.extra["samples"])
    stretches = train.unfold(1, config.unroll + 1, 1).transpose(2, 3).flatten(0, 1)
    loader = DataLoader(first_frame_and_rest(stretches), 64, shuffle=True)
    sets = {"rollout": DataLoader(first_frame_and_rest(test), 100)}
    model = Stepper(d=1, width=24, modes=min(16, train.shape[-1] // 2))
    trainer = OperatorTrainer(model, loader, sets, config, metrics={"l2": LpLoss(1)})
    result = trainer.fit()
    if trainer.world.is_main:
        repeated = LpLoss(1)(test[:, :1].expand_as(test[:, 1:]), test[:, 1:])
        print(f"Relative L2 error of the rollout:         {result.metrics['rollout/l2']:.4f}")
        print(f"The same, for repeating the first frame:  {repeated:.4f}")
        print(f"The last frame and the error at each step are drawn in {result.run_dir / 'images'}")


if __name__ == "__main__":
    main()
