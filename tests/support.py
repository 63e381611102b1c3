"""Small models, data and comparisons that the tests share."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from treadle import Trainer

ROOT = Path(__file__).parents[1]
QUIET = {"loggers": ["jsonl"], "progress": "off", "device": "cpu"}
TIMINGS = ("_per_second", "data_wait", "seconds_left", "memory_mb")


def mlp(seed=0, dtype=torch.float64, noisy=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def points(count=20, seed=1, dtype=torch.float64):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


def loader(count=20, batch_size=4, dtype=torch.float64, **options):
    return DataLoader(points(count, dtype=dtype), batch_size, **options)


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self, count=20):
        self.points, self.loaded = points(count), []

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self.points[index]
        return x + 0.1 * (torch.randn(4, dtype=x.dtype) + np.random.rand() + random.random()), y


class Regression(Trainer):
    def train_step(self, batch):
        x, y = batch
        return F.mse_loss(self.model(x), y)


def make(cls=Regression, model=None, train=None, valid=None, callbacks=(), given=None, **config):
    model = mlp() if model is None else model
    train = loader() if train is None else train
    if not any(key.startswith("max_") and key != "max_bad_steps" for key in config):
        config["max_epochs"] = 2
    return cls(model, train, valid, QUIET | config, callbacks=callbacks, **(given or {}))


def hook(**methods):
    """A callback from functions of the trainer."""
    return type("Hook", (), {name: staticmethod(f) for name, f in methods.items()})()


def stop_at(step):
    return hook(on_step_end=lambda trainer: trainer.state.step == step and trainer.stop())


def signal_at(step, number=signal.SIGTERM):
    return hook(on_step_end=lambda t: t.state.step == step and os.kill(os.getpid(), number))


class Tokens(Regression):
    """Its loss is a mean over the targets that a mask keeps."""

    def train_step(self, batch):
        return token_loss(self.model, *batch)

    def batch_weight(self, batch):
        return batch[2].sum()


def token_loss(model, x, y, tokens):
    return ((model(x) - y).square()[:, 0] * tokens).sum() / tokens.sum()


def token_points(count, seed=0):
    tokens = torch.randint(0, 6, (count,), generator=torch.Generator().manual_seed(seed))
    tokens[2:6] = 0
    tokens[0] = 3
    return TensorDataset(*points(count).tensors, tokens)


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def flat(tensors, prefix):
    for name, tensor in tensors.items():
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        yield from ((f"{prefix} {name} {n}", x) for n, x in enumerate(real.flatten().tolist()))


def distance(a, b):
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    assert a.keys() == b.keys()
    return max(float((a[key] - b[key]).abs().max()) for key in a)


def assert_identical(a, b, path="state"):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_identical(a[key], b[key], f"{path}.{key}")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), path
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_identical(*pair, f"{path}.{index}")
    elif isinstance(a, torch.Tensor):
        assert torch.equal(a, b), path
    else:
        assert a == b, path


def rows(run_dir):
    """metrics.jsonl, without the figures that depend on the clock."""
    found = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.endswith(TIMINGS)} for row in found]


def checkpoints(run_dir):
    return sorted(int(path.stem[5:]) for path in Path(run_dir).glob("checkpoints/step-*.pt"))


def newest(run_dir):
    path = Path(run_dir) / f"checkpoints/step-{checkpoints(run_dir)[-1]:08d}.pt"
    return torch.load(path, weights_only=True)


def final_state(run_dir):
    """All that the newest checkpoint holds, apart from clocks and its own folder's affairs."""
    saved = newest(run_dir)
    del saved["loop"]["triggers"], saved["loop"]["counters"]["seconds"]
    aside = ("seconds", "config", "reporter", "ledger", "identity")
    state = {key: value for key, value in saved.items() if not key.startswith(aside)}
    return state | {"best": saved["ledger"]["best"]}


def events(run_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run_dir), size_guidance={"images": 0, "histograms": 0}).Reload()


def child_environment():
    return os.environ | {"PYTHONPATH": str(ROOT)}


def python(*arguments, timeout=800, **options):
    """Run a new interpreter to its end."""
    options = {"env": child_environment(), "capture_output": True, "text": True} | options
    return subprocess.run([sys.executable, *map(str, arguments)], timeout=timeout, **options)


def succeed(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done
