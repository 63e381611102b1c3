"""Kills random ranks of a job that changes its size, and compares its end with one process's.

python -m benchmarks.lost_ranks [--kills 50]
"""

import argparse
import collections
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from treadle import Trainer

STEPS_FOR_EACH_KILL = 25
SECONDS_TO_END = 60


class Noting(Trainer):
    def train_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])  # Some labels are ignored.

    def on_step_end(self):
        with Path(self.config.extra["notes"], os.environ["RANK"]).open("a") as notes:
            notes.write(f"{self.state.step}\n")


def train(run_dir, notes, steps):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    labels = torch.randint(-1, 4, (203,))
    data = TensorDataset(torch.randn(203, 16), labels.masked_fill(labels < 0, -100))
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.2), nn.Linear(64, 4))
    config = {"run_dir": str(run_dir), "max_steps": steps, "extra": {"notes": str(notes)}}
    config |= {"deterministic": True, "global_batch": 28, "grad_clip": 0.5, "ema": True}
    config |= {"save_every": "40 steps", "log_every": "3 steps", "validate_every": "10 steps"}
    config |= {"progress": "off", "device": "cpu", "loggers": ["jsonl"], "seed": 0}
    Noting(model, DataLoader(data, 4, shuffle=True), DataLoader(data, 50), config).fit()


def run_rank(rank, size, port, *arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    logging.disable(logging.WARNING)
    try:
        train(*arguments)
    except RuntimeError as error:
        if "gloo" not in str(error):
            raise
    os._exit(0)


def noted(path):
    return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def attempt(context, size, run_dir, steps, chooser=None):
    """Returns the steps that a surviving rank has finished. One rank alone gets a SIGTERM."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    notes = Path(tempfile.mkdtemp(dir=run_dir.parent))
    arguments = size, store.port, run_dir, notes, steps
    ranks = [context.Process(target=run_rank, args=(n, *arguments)) for n in range(size)]
    for rank in ranks:
        rank.start()
    victim = None
    try:
        if chooser:
            victim, wanted = chooser.randrange(size), chooser.randint(1, 12)
            while len(noted(notes / str(victim))) < wanted and ranks[victim].is_alive():
                time.sleep(0.002)
            time.sleep(chooser.uniform(0, 0.02))
            os.kill(ranks[victim].pid, signal.SIGKILL if size > 1 else signal.SIGTERM)
        for rank in ranks:
            rank.join(SECONDS_TO_END if chooser else None)
            if rank.exitcode not in (0, -signal.SIGKILL, 128 + signal.SIGTERM):
                sys.exit(f"A rank has hung or failed: {rank}")
    finally:
        for rank in ranks:
            rank.kill()
    survivors = [n for n in range(size) if n != victim or size == 1]
    return {step for n in survivors for step in noted(notes / str(n))}


def ending(run_dir):
    saved = torch.load(max(run_dir.glob("checkpoints/step-*.pt")), weights_only=True)
    moments = saved["optimizers"]["train"]["optimizer"]["state"].values()
    parts = saved["model"], saved["ema"], *moments
    return [tensor.numpy().tobytes() for part in parts for tensor in part.values()]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=50)
    wanted = parser.parse_args().kills
    context, chooser = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["treadle.trainer", "torch._dynamo", "torch._inductor.config"])
    steps, sizes, done = STEPS_FOR_EACH_KILL * wanted + 30, [], collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        attempt(context, 1, unbroken, steps)
        while sum(size > 1 for size in sizes) < wanted:
            sizes.append(chooser.choice([1, 2, 2, 3, 3, 4, 4]))
            done.update(attempt(context, sizes[-1], broken, steps, chooser))
        reached = max(done)
        done.update(attempt(context, 3, broken, steps))
        is_same = ending(broken) == ending(unbroken)
    twice, starts = sum(n > 1 for n in done.values()), sorted(collections.Counter(sizes).items())
    print(f"{wanted} kills in the first {reached} of {steps} steps")
    print("  starts: " + ", ".join(f"{count} on {size} rank(s)" for size, count in starts))
    print(f"  finished steps that were done twice: {twice}")
    print(f"  weights, EMA and optimiser: {'identical' if is_same else 'DIFFERENT'}")
    sys.exit(bool(twice) or not is_same)


if __name__ == "__main__":
    main()
