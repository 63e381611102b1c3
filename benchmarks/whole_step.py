"""`compile: step` in steady state, with its start-up and the step at which that has paid off."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from benchmarks import tasks
from benchmarks.harness import report, take_turns
from examples.fno import FNO
from treadle.system import devices


class Job(NamedTuple):
    task: tasks.Task
    loss: Callable


def _cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def _squared_error(model, x, y):
    return F.mse_loss(model(x), y)


def _burgers_residual(model, points, _):
    points = points.requires_grad_()
    u = model(points)
    (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 1].sum(), points, create_graph=True)
    return (slope[:, 0] + u[:, 0] * slope[:, 1] - 0.01 * bend[:, 1]).square().mean()


def _tanh_mlp(*widths):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def _job(name, device):
    def job(loss, model, x, y, epochs, batch_size):
        return Job(tasks.Task(model, TensorDataset(x, y), epochs, device, batch_size), loss)

    if name == "Small MLP":
        return Job(tasks.mlp(device, epochs=21), _cross_entropy)
    if name == "Deep MLP":
        x, y = torch.randn(3200, 64), torch.randint(10, (3200,))
        return job(_cross_entropy, lambda: _tanh_mlp(*[64] * 8, 10), x, y, 11, 32)
    if name == "PINN":
        x = torch.rand(12800, 2)
        return job(_burgers_residual, lambda: _tanh_mlp(2, 32, 32, 32, 32, 1), x, x, 6, 128)
    x = torch.randn(160, 1, 16, 16)
    return job(_squared_error, lambda: FNO(2), x, x.roll(1, 2), 6, 8)


def _step_time(job, epoch_ends):
    """The first epoch is left out. The last one's checkpoint comes after its end."""
    steps = (len(epoch_ends) - 1) * len(job.task.loader())
    return (epoch_ends[-1] - epoch_ends[0]) / steps


def _now(device):
    devices.synchronize(torch.device(device))
    return time.perf_counter()


def _bare(job):
    task, ends = job.task, []
    model = task.model().to(task.device)
    optimizer, loader = torch.optim.AdamW(model.parameters()), task.loader()
    for _ in range(task.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            job.loss(model, x.to(task.device), y.to(task.device)).backward()
            optimizer.step()
        ends.append(_now(task.device))
    return ends


def _treadle(job, compile):
    task, loss, ends = job.task, job.loss, []

    class Timed(treadle.Trainer):
        def train_step(self, batch):
            return loss(self.model, *batch)

        def on_epoch_end(self):
            ends.append(_now(task.device))

    with tempfile.TemporaryDirectory() as folder:
        config = {"max_epochs": task.epochs, "run_dir": folder, "device": task.device}
        Timed(task.model(), task.loader(), None, config | {"compile": compile}).fit()
    return ends


def _start_up(name, device):
    """In a new process: the seconds by which the first epoch is longer than the second."""
    logging.basicConfig(filename=os.devnull)
    torch.set_num_threads(1)
    job = _job(name, device)
    began = time.perf_counter()
    first, second, *_ = _treadle(job, "step")
    return first - began - (second - first)


def measure(name, device, repeats):
    """Each contender's times for a step."""
    job = _job(name, device)
    measures = {
        "bare loop": lambda: _step_time(job, _bare(job)),
        "Treadle": lambda: _step_time(job, _treadle(job, False)),
        "Treadle, compile: step": lambda: _step_time(job, _treadle(job, "step")),
    }
    return take_turns(measures, repeats)


def whole_step(options):
    for name in ("Small MLP", "Deep MLP", "PINN", "FNO"):
        results = measure(name, options.device, options.repeats)
        report(f"{name}, a step in steady state", results)
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
        ):
            cold, warm = (treadle.launch(_start_up, 1, name, options.device) for _ in range(2))
        _, eager, compiled = map(statistics.median, results.values())
        gain = eager - compiled
        for cache, seconds in (("an empty", cold), ("a filled", warm)):
            even = f"at step {seconds / gain:,.0f}" if gain > 0 else "never"
            print(f"  start-up with {cache} cache: {seconds:.0f} s; draws level with eager {even}")
