"""Mixes faults into one run in an object store, and compares its end with an unbroken run's.

python -m benchmarks.soak [--faults 200]
"""

import argparse
import collections
import contextlib
import json
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import object_store
from treadle import CheckpointError, SupervisedTrainer, load_weights

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
RAISING = ("loader", "validation", "step", "hook")
KINDS = ("kill", "signal", "exception", "full disk", "outage", "wiped disk")
KINDS += ("killed worker", "second Ctrl-C", "missing file", "inner fit", "signal while closing")
#: The errors with which a fault may end a run, apart from a signal's and those that are planted.
ERRORS = {"full disk": (CheckpointError,), "missing file": (CheckpointError,)}
ERRORS |= {"killed worker": (RuntimeError, OSError, EOFError)}  # It may die within a handover.
STEPS_FOR_EACH_FAULT = 30
EXPECTED = 77


class Planted(Exception):
    pass


class Noisy(Dataset):
    def __init__(self, raises):
        self.raises = raises

    def __len__(self):
        return 500

    def __getitem__(self, index):
        if self.raises.value:
            raise Planted
        x = torch.linspace(0, index, 16).sin()
        return x + 0.1 * (torch.randn(16) + np.random.rand() + random.random()), index % 4


class Closing:
    """A logger that meets a signal as it is closed."""

    def log_scalars(self, step, values):
        pass

    def close(self):
        signal.raise_signal(signal.SIGTERM)


class Probe(SupervisedTrainer):
    def on_step_end(self):
        signal.raise_signal(signal.SIGTERM)


class Victim(SupervisedTrainer):
    """After `delay` steps it brings `fault` on itself, or tells the parent to strike."""

    def reach(self, place):
        if self._taken > self._delay and self._fault == place:
            raise Planted

    def train_step(self, batch):
        self.reach("step")
        return super().train_step(batch)

    def valid_step(self, batch):
        self.reach("validation")
        return super().valid_step(batch)

    def on_step_end(self):
        self._taken += 1
        self.reach("hook")
        if self._fault == "killed worker" and self._taken > self._delay + 5:
            raise Planted  # It had loaded its last batch, so the run has lost nothing.
        if self._taken == self._delay:
            self._ripe.send(True)
            self.train_loader.dataset.raises.value = self._fault == "loader"
            if self._fault == "full disk":
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
            if self._fault == "killed worker":
                for worker in multiprocessing.active_children():
                    worker.kill()
            if self._fault == "missing file":
                load_weights(self.model, "no-such-teacher.pt")
            if self._fault == "inner fit":
                with tempfile.TemporaryDirectory() as folder:
                    config = {"run_dir": folder, "max_steps": 3, "progress": "off"}
                    data = [(torch.ones(2, 4), torch.ones(2, 1))]
                    Probe(nn.Linear(4, 1), data, config=config, loss=F.mse_loss).fit()


def train(place, steps, fault, delay, ripe):
    os.setsid()  # A group of its own, so that a signal takes its worker too and nothing else.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, a run would ignore it.
    logging.disable()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 4))
    config = place | {"max_steps": steps, "accumulate": 2, "ema": True, "top_k": 2}
    config |= {"save_every": "7 steps", "log_every": "10 steps", "validate_every": "25 steps"}
    config |= {"schedules": {"lr": {"warmup": "5%"}}, "progress": "off", "device": "cpu"}
    config["loggers"] = ["jsonl", "tensorboard"] + [Closing()] * (fault == "signal while closing")
    data = [Noisy(multiprocessing.RawValue("b")) for _ in range(2)]
    loaders = (
        DataLoader(data[0], 16, shuffle=True, num_workers=1, multiprocessing_context="fork"),
        DataLoader(data[1], 250),
    )
    trainer = Victim(model, *loaders, config, loss=F.cross_entropy)
    trainer._fault, trainer._delay, trainer._ripe, trainer._taken = fault, delay, ripe, 0
    try:
        history = trainer.fit().history
    except (Planted, KeyboardInterrupt, SystemExit, *ERRORS.get(fault, ())):
        os._exit(EXPECTED)
    ripe.send([(row["step"], row.get("train/loss"), row.get("valid/loss")) for row in history])


def attempt(context, place, steps, kind=None, chooser=None, relay=None):
    """Returns the run's history if it has finished, and None if the fault has ended it."""
    fault = chooser.choice(RAISING) if kind == "exception" else kind
    delay = chooser.randint(1, STEPS_FOR_EACH_FAULT) if chooser else 0
    listening, ripe = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(place, steps, fault, delay, ripe))
    process.start()
    ripe.close()
    history = None
    with contextlib.suppress(EOFError):
        while (history := listening.recv()) is True:
            history = None
            strike(process.pid, kind, chooser, relay)
    process.join()
    if kind == "wiped disk":
        shutil.rmtree(place["local_dir"])
    if process.exitcode not in (0, EXPECTED, -signal.SIGKILL):
        sys.exit(f"The run failed with status {process.exitcode}, under: {fault}.")
    return history


def strike(group, kind, chooser, relay):
    time.sleep(chooser.uniform(0, 0.05))
    if kind == "outage":  # It passes while a signalled run waits to upload.
        relay.down = True
        time.sleep(0.05)
    if kind in ("signal", "outage", "signal while closing"):
        os.killpg(group, chooser.choice(SIGNALS))
    for _ in range(2 * (kind == "second Ctrl-C")):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGINT)
        time.sleep(chooser.uniform(0.001, 0.01))
    if kind == "outage":
        time.sleep(chooser.uniform(0, 0.5))
        relay.down = False
    if kind in ("kill", "wiped disk"):
        os.killpg(group, signal.SIGKILL)


def outcome(run_dir, history):
    paths = sorted(Path(run_dir).glob("checkpoints/step-*.pt"))
    saved = torch.load(paths[-1], weights_only=True)
    moments = saved["optimizers"]["train"]["optimizer"]["state"].values()
    tensors = [t for part in (saved["model"], saved["ema"], *moments) for t in part.values()]
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return {
        "weights, EMA and optimiser": [t.tolist() for t in tensors],
        "logs": [(row["step"], row.get("train/loss"), row.get("valid/loss")) for row in rows],
        "history": history,
        "checkpoints": [path.name for path in paths],
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", "--kills", type=int, default=200)
    wanted = parser.parse_args().faults
    context = multiprocessing.get_context("forkserver")
    slow = ["treadle.trainer", "treadle.loggers.tensorboard", "torch._dynamo", "s3fs"]
    context.set_forkserver_preload(slow)
    steps, chooser = STEPS_FOR_EACH_FAULT * wanted + 100, random.Random(0)
    done = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch, object_store.serving() as relay:
        unbroken, copy = f"{scratch}/unbroken", f"{scratch}/copy"
        theirs = outcome(unbroken, attempt(context, {"run_dir": unbroken}, steps))
        place = {"run_dir": f"{object_store.BUCKET}/run", "local_dir": f"{scratch}/disk"}
        while done.total() < wanted:
            if attempt(context, place, steps, kind := chooser.choice(KINDS), chooser, relay):
                break
            done[kind] += 1
        store = fsspec.filesystem("s3", use_listings_cache=False)
        reached = max(store.glob(f"{place['run_dir']}/checkpoints/step-*.pt"), default="the start")
        if attempt(context, place, steps, "signal while closing"):
            sys.exit("A signal was lost while the finished run closed.")
        history = attempt(context, place, steps)
        store.get(place["run_dir"], copy, recursive=True)
        ours = outcome(copy, history)
    print(f"{done.total()} faults in a run of {steps} steps, up to {Path(reached).stem}:")
    print("  " + ", ".join(f"{count} x {kind}" for kind, count in done.items()))
    for name in ours:
        print(f"  {name}: {'identical' if ours[name] == theirs[name] else 'DIFFERENT'}")
    for name in ("logs", "history"):
        for row in sorted(set(ours[name]) ^ set(theirs[name]), key=lambda row: row[0])[:20]:
            print(f"  {name}: only the {'broken' if row in ours[name] else 'unbroken'} run: {row}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
