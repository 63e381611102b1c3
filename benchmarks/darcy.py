"""neuraloperator's Darcy recipe, with its Trainer and with ours.

python -m benchmarks.darcy FOLDER, where the folder has its darcy_*.pt files.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import neuralop
import torch
from neuralop.data.transforms.data_processors import DefaultDataProcessor
from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
from torch.utils.data import DataLoader, StackDataset

from benchmarks.harness import report
from benchmarks.relay import relay
from treadle import OperatorTrainer

EPOCHS = 11
SIZES = (16, 32)


def load(path, shuffle=False):
    data = torch.load(path, weights_only=True)
    return DataLoader(StackDataset(x=data["x"].float()[:, None], y=data["y"][:, None]), 64, shuffle)


def theirs(model, train, sets, epochs, device, folder):
    normalizer = UnitGaussianNormalizer(dim=[0, 2, 3])
    normalizer.fit(train.dataset.datasets["y"])
    optimizer = neuralop.training.AdamW(model.to(device).parameters(), lr=1e-2, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=30)
    processor = DefaultDataProcessor(None, normalizer).to(device)
    trainer = neuralop.Trainer(
        model=model, n_epochs=epochs, device=device, data_processor=processor
    )
    losses = {"training_loss": neuralop.H1Loss(2), "eval_losses": {"l2": neuralop.LpLoss(2)}}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metrics = trainer.train(train, sets, optimizer, scheduler, **losses)
    return [float(metrics[f"{name}_l2"]) for name in sets]


def ours(optimizer, model, train, sets, epochs, device, folder):
    config = {
        "max_epochs": epochs,
        "normalize": ["y"],
        "optimizer": {"class": optimizer, "lr": 1e-2, "weight_decay": 1e-4},
    }
    config |= {"scheduler": {"class": "CosineAnnealingLR", "T_max": 30, "frequency": "epoch"}}
    config |= {"run_dir": folder, "device": device, "progress": "off"}
    losses = {"loss": neuralop.H1Loss(2), "metrics": {"l2": neuralop.LpLoss(2)}}
    metrics = OperatorTrainer(model, train, sets, config, **losses).fit().metrics
    return [metrics[f"{name}/l2"] for name in sets]


def measure(train_with, folder, device, job, clock):
    seed, epochs = job
    train = load(folder / "darcy_train_16.pt", shuffle=True)
    sets = {size: load(folder / f"darcy_test_{size}.pt") for size in SIZES}
    torch.manual_seed(seed)
    shape = {"in_channels": 1, "out_channels": 1, "hidden_channels": 24}
    model = neuralop.models.FNO(n_modes=(8, 8), projection_channel_ratio=2, **shape)
    steps = itertools.count()

    def pass_the_turn(*_):
        # Never just after an epoch, or the next contender would pay for a background save.
        if model.training and next(steps) % 4 == 3:
            clock.pass_turn()

    model.register_forward_pre_hook(pass_the_turn)
    with tempfile.TemporaryDirectory() as run_dir, clock.running():
        return train_with(model, train, sets, epochs, device, run_dir)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=15, help="3 or more")
    parser.add_argument("--only", help="a word from the name of one of the rows")
    parser.add_argument("--whole", action="store_true", help="take turns by whole runs")
    options = parser.parse_args()
    contenders = {
        "neuraloperator's Trainer": theirs,
        "The same again, as a control": theirs,
        "Treadle, with its default AdamW": partial(ours, "AdamW"),
        "Treadle, with neuraloperator's AdamW": partial(ours, neuralop.training.AdamW),
    }
    if options.only:
        baseline = next(iter(contenders))
        contenders = {k: v for k, v in contenders.items() if k == baseline or options.only in k}
    runners = {
        name: partial(measure, train_with, options.folder, options.device)
        for name, train_with in contenders.items()
    }
    jobs = [(seed, EPOCHS) for seed in range(options.seeds)]
    seconds, errors = relay(runners, jobs, (0, 1), options.device, options.whole)
    report(f"Darcy flow, {EPOCHS} epochs, seeds 0 to {options.seeds - 1}", seconds, digits=3)
    for name, found in errors.items():
        for size, column in zip(SIZES, zip(*found, strict=True), strict=True):
            threes = [statistics.median(column[n : n + 3]) for n in range(0, len(column) - 2, 3)]
            print(
                f"  {name}, relative L2 at {size}: median {statistics.median(column):.4f}, mean "
                f"{statistics.mean(column):.4f}, deviation {statistics.stdev(column):.4f}; medians "
                f"of three seeds: {', '.join(f'{error:.3f}' for error in threes)}"
            )


if __name__ == "__main__":
    main()
