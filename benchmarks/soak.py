"""Kills one run at random moments, and compares its end with that of an unbroken run.

python -m benchmarks.soak [--kills 200]
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from treadle import SupervisedTrainer


class Noisy(Dataset):
    def __len__(self):
        return 500

    def __getitem__(self, index):
        x = torch.linspace(0, index, 16).sin()
        return x + 0.1 * (torch.randn(16) + np.random.rand() + random.random()), index % 4


def train(run_dir, steps, started):
    os.setsid()  # A group of its own, so that the kill takes its worker too and nothing else.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 4))
    config = {"run_dir": run_dir, "max_steps": steps, "accumulate": 2, "ema": True, "top_k": 2}
    config |= {"save_every": "7 steps", "log_every": "10 steps", "validate_every": "25 steps"}
    config |= {"schedules": {"lr": {"warmup": "5%"}}, "progress": "off", "device": "cpu"}
    loaders = (
        DataLoader(Noisy(), 16, shuffle=True, num_workers=1, multiprocessing_context="fork"),
        DataLoader(Noisy(), 250),
    )
    trainer = SupervisedTrainer(model, *loaders, config, loss=F.cross_entropy)
    started.send(True)
    trainer.fit()


def attempt(context, run_dir, steps, lifetime=None):
    """Returns whether the run was killed before it finished."""
    listening, started = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(run_dir, steps, started))
    process.start()
    started.close()
    listening.recv()
    process.join(lifetime)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"The run failed with status {process.exitcode}.")
    return process.exitcode != 0


def outcome(run_dir):
    saved = torch.load(max(Path(run_dir).glob("checkpoints/step-*.pt")), weights_only=True)
    moments = saved["optimizers"]["train"]["optimizer"]["state"].values()
    tensors = [t for part in (saved["model"], saved["ema"], *moments) for t in part.values()]
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    logs = [(row["step"], row.get("train/loss"), row.get("valid/loss")) for row in rows]
    files = sorted(path.name for path in Path(run_dir, "checkpoints").iterdir())
    return {
        "weights, average and optimiser": [t.tolist() for t in tensors],
        "logs": logs,
        "files": files,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=200)
    kills = parser.parse_args().kills
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["treadle.trainer", "treadle.reporting.tensorboard", "torch._dynamo"]
    )
    steps, chooser = 50 * kills + 100, random.Random(0)
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as killed:
        began = time.perf_counter()
        attempt(context, unbroken, steps)
        # Lives that add up to most of the run, so that the kills fall all over it.
        longest = 1.3 * (time.perf_counter() - began) / kills
        done = 0
        while done < kills and attempt(context, killed, steps, chooser.uniform(0, longest)):
            done += 1
        reached = max(Path(killed).glob("checkpoints/step-*.pt"), default=Path("the start")).stem
        attempt(context, killed, steps)
        ours, theirs = outcome(killed), outcome(unbroken)
    print(f"{done} kills in a run of {steps} steps, the last after {reached}.")
    for name in ours:
        print(f"  {name}: {'identical' if ours[name] == theirs[name] else 'DIFFERENT'}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
