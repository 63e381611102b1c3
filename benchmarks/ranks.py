"""Two ranks, against DistributedDataParallel with no_sync written by hand."""

import contextlib
import logging
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import treadle
from benchmarks import tasks
from benchmarks.harness import report, take_turns, timed


def _wide():
    return nn.Sequential(
        nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def _by_hand(task, accumulate, folder):
    model = nn.parallel.DistributedDataParallel(task.model().to(task.device))
    optimizer, sampler = torch.optim.AdamW(model.parameters()), DistributedSampler(task.data)
    for epoch in range(task.epochs):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(DataLoader(task.data, task.batch_size, sampler=sampler), 1):
            with model.no_sync() if index % accumulate else contextlib.nullcontext():
                (
                    F.cross_entropy(model(x.to(task.device)), y.to(task.device)) / accumulate
                ).backward()
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()


def _on_each_rank(options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.basicConfig(filename=options.log)
    world = treadle.Trainer(nn.Identity(), config={"device": options.device}).world

    def measure(run):
        dist.barrier()
        return timed(run, options.device)

    small = tasks.mlp(options.device, samples=6400, epochs=8)
    wide = tasks.Task(_wide, small.data, 1, options.device)
    for name, task in (("MLP of 1.1M parameters", wide), ("small MLP", small)):
        for accumulate in (1, 4):
            runs = {"DDP by hand": partial(_by_hand, task, accumulate)}
            for strategy in ("ddp", "allreduce"):
                runs[f"Treadle, {strategy}"] = partial(
                    tasks.treadle, task, strategy=strategy, accumulate=accumulate
                )
            samples = 2 * accumulate * task.batch_size
            runs["Treadle, fixed order"] = partial(
                tasks.treadle, task, global_batch=samples, deterministic=True
            )
            results = take_turns(
                {key: partial(measure, run) for key, run in runs.items()}, options.repeats
            )
            if world.is_main:
                report(f"Two ranks, {name}, accumulate {accumulate}", results)


def ranks(options):
    treadle.launch(_on_each_rank, 2, options)
