"""Gradient caching, against plain accumulation of the same micro-batches."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import tasks
from benchmarks.harness import compare, timed
from treadle import ContrastiveTrainer, Trainer


def _info_nce(rows):
    first, second = F.normalize(rows).chunk(2)
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(first), device=rows.device))


class Plain(Trainer):
    def train_step(self, batch):
        return _info_nce(self.model(batch[0]))


class Cached(ContrastiveTrainer):
    def embed(self, batch):
        return self.model(batch[0])

    def joint_loss(self, rows):
        return _info_nce(rows)


def _fit(cls, task, folder, **options):
    config = {"run_dir": folder, "device": task.device, "keep_last": 0, "max_epochs": 1} | options
    cls(task.model(), task.loader(), config=config).fit()


def _peak_megabytes(run):
    """Of all tensors on the CPU, from the allocations that the profiler saw."""
    with torch.profiler.profile(profile_memory=True) as profile:
        timed(run, "cpu")
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def contrastive(options):
    task = tasks.transformer(options.device)
    contenders = {
        # This yardstick's gradient is not the big batch's, so the check would refuse it.
        "plain accumulation": partial(_fit, Plain, task, accumulate=16, check_split=False),
        "ContrastiveTrainer": partial(_fit, Cached, task, accumulate=16),
    }
    compare("Small transformer, 16 micro-batches of 32", contenders, options)
    small, big = tasks.transformer("cpu"), tasks.transformer("cpu")
    big.batch_size = 512
    for name, run in {
        "one micro-batch": partial(_fit, Plain, small, max_steps=2),
        "ContrastiveTrainer": partial(_fit, Cached, small, max_steps=2, accumulate=16),
        "one big batch": partial(_fit, Plain, big, max_steps=2),
    }.items():
        print(f"  peak memory, {name:29} {_peak_megabytes(run):.1f} MB")
