"""neuraloperator's Darcy recipe, with its Trainer and with ours.

python -m benchmarks.darcy FOLDER, where the folder has its darcy_*.pt files.
"""

import argparse
import contextlib
import io
import statistics
import warnings
from functools import partial
from pathlib import Path

import neuralop
import torch
from neuralop.data.transforms.data_processors import DefaultDataProcessor
from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
from torch.utils.data import DataLoader, StackDataset

from benchmarks.harness import report, timed
from treadle import OperatorTrainer

EPOCHS = 11


def load(path, shuffle=False):
    data = torch.load(path, weights_only=True)
    return DataLoader(StackDataset(x=data["x"].float()[:, None], y=data["y"][:, None]), 64, shuffle)


def theirs(model, train, sets, device, folder):
    normalizer = UnitGaussianNormalizer(dim=[0, 2, 3])
    normalizer.fit(train.dataset.datasets["y"])
    optimizer = neuralop.training.AdamW(model.to(device).parameters(), lr=1e-2, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=30)
    processor = DefaultDataProcessor(None, normalizer).to(device)
    trainer = neuralop.Trainer(
        model=model, n_epochs=EPOCHS, device=device, data_processor=processor
    )
    losses = {"training_loss": neuralop.H1Loss(2), "eval_losses": {"l2": neuralop.LpLoss(2)}}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metrics = trainer.train(train, sets, optimizer, scheduler, **losses)
    return [float(metrics[f"{name}_l2"]) for name in sets]


def ours(optimizer, model, train, sets, device, folder, pictures=(0,)):
    config = {
        "max_epochs": EPOCHS,
        "normalize": ["y"],
        "optimizer": {"class": optimizer, "lr": 1e-2, "weight_decay": 1e-4},
    }
    config |= {"scheduler": {"class": "CosineAnnealingLR", "T_max": 30, "frequency": "epoch"}}
    config |= {"run_dir": folder, "device": device, "progress": "off"}
    config["pictures"] = {"batches": list(pictures)}
    losses = {"loss": neuralop.H1Loss(2), "metrics": {"l2": neuralop.LpLoss(2)}}
    metrics = OperatorTrainer(model, train, sets, config, **losses).fit().metrics
    return [metrics[f"{name}/l2"] for name in sets]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=15, help="3 or more")
    parser.add_argument("--only", help="a word from the name of one of Treadle's rows")
    options = parser.parse_args()
    train = load(options.folder / "darcy_train_16.pt", shuffle=True)
    sets = {size: load(options.folder / f"darcy_test_{size}.pt") for size in (16, 32)}
    contenders = {
        "neuraloperator's Trainer": theirs,
        "Treadle, with its default AdamW": partial(ours, "AdamW"),
        "Treadle, the same without pictures": partial(ours, "AdamW", pictures=()),
        "Treadle, with neuraloperator's AdamW": partial(ours, neuralop.training.AdamW),
    }
    if options.only:
        baseline = next(iter(contenders))
        contenders = {k: v for k, v in contenders.items() if k == baseline or options.only in k}
    errors, seconds = ({name: [] for name in contenders} for _ in range(2))

    def measure(name, seed):
        torch.manual_seed(seed)
        shape = {"in_channels": 1, "out_channels": 1, "hidden_channels": 24}
        model = neuralop.models.FNO(n_modes=(8, 8), projection_channel_ratio=2, **shape)
        arguments = model, train, sets, options.device
        return timed(lambda f: errors[name].append(contenders[name](*arguments, f)), options.device)

    for name in contenders:  # To warm up.
        measure(name, 0)
        errors[name].clear()
    for seed in range(options.seeds):
        for name in list(contenders)[:: -1 if seed % 2 else 1]:
            seconds[name].append(measure(name, seed))
    report(f"Darcy flow, {EPOCHS} epochs, seeds 0 to {options.seeds - 1}", seconds)
    for name, found in errors.items():
        for size, column in zip(sets, zip(*found, strict=True), strict=True):
            threes = [statistics.median(column[n : n + 3]) for n in range(0, len(column) - 2, 3)]
            print(
                f"  {name}, relative L2 at {size}: median {statistics.median(column):.4f}, mean "
                f"{statistics.mean(column):.4f}, deviation {statistics.stdev(column):.4f}; medians "
                f"of three seeds: {', '.join(f'{error:.3f}' for error in threes)}"
            )


if __name__ == "__main__":
    main()
