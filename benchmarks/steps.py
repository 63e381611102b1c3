"""The time of a whole fit in one process, from building the model to the last checkpoint."""

import copy
import itertools
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import tasks
from benchmarks.harness import compare, timed
from treadle import GANTrainer


def overhead(options):
    task = tasks.mlp(options.device, tasks.Rows)
    contenders = {
        "bare loop": partial(tasks.bare, task),
        "Treadle": partial(tasks.treadle, task, own_optimizer=True),
    }
    compare("Small MLP, the same optimiser and a custom dataset, 3,000 steps", contenders, options)


def defaults(options):
    from benchmarks import peers

    runs = {
        "bare loop": tasks.bare,
        "Treadle": tasks.treadle,
        "fused AdamW and one gather, by hand": tasks.floor,
        "Ignite": peers.with_ignite,
        "Accelerate": peers.with_accelerate,
        "Lightning, barebones": partial(peers.with_lightning, barebones=True),
        "Lightning": peers.with_lightning,
    }
    task = tasks.mlp(options.device)
    contenders = {name: partial(run, task) for name, run in runs.items()}
    compare("Small MLP, defaults, TensorDataset, 3,000 steps", contenders, options)


def models(options):
    for name, task in (
        ("CNN", tasks.cnn(options.device)),
        ("transformer", tasks.transformer(options.device)),
    ):
        contenders = {
            "bare loop": partial(tasks.bare, task),
            "Treadle": partial(tasks.treadle, task),
        }
        if name == "CNN":
            contenders["Treadle, channels_last"] = partial(tasks.treadle, task, channels_last=True)
        compare(f"Small {name}, 100 steps", contenders, options)


class Stopwatch:
    def __init__(self):
        self.times = [time.perf_counter()]

    def on_step_end(self, trainer):
        self.times.append(time.perf_counter())


def compiling(options):
    def clocked(task, **config):
        watch = Stopwatch()
        timed(partial(tasks.treadle, task, callbacks=[watch], **config), options.device)
        first, *rest = (b - a for a, b in itertools.pairwise(watch.times))
        return first, statistics.median(rest)

    print("\ncompile: true, against eager Treadle")
    torch.compiler.config.force_disable_caches = True
    for name, task in (
        ("CNN", tasks.cnn(options.device)),
        ("transformer", tasks.transformer(options.device)),
    ):
        start_up, _ = clocked(task, compile=True)
        ratios = sorted(clocked(task, compile=True)[1] / clocked(task)[1] for _ in range(3))
        spread = f"({ratios[0]:.2f} to {ratios[2]:.2f})"
        print(f"  {name:12} {ratios[1]:.2f} x a step {spread}, after {start_up:.0f} s of start-up")


def _networks(device):
    generator = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 256), nn.Tanh())
    discriminator = nn.Sequential(nn.Linear(256, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    return generator.to(device), discriminator.to(device)


def _gan_by_hand(loader, device, folder):
    generator, discriminator = _networks(device)
    average = copy.deepcopy(generator).requires_grad_(False)
    g_optimizer, d_optimizer = (
        torch.optim.Adam(n.parameters(), 2e-4, (0.5, 0.999)) for n in (generator, discriminator)
    )
    for step, (real,) in enumerate(batch for _ in range(5) for batch in loader):
        with torch.no_grad():
            fake = generator(torch.randn(len(real), 32, device=device))
        scores = discriminator(real := real.to(device).requires_grad_(step % 16 == 0))
        loss = F.softplus(-scores).mean() + F.softplus(discriminator(fake)).mean()
        if step % 16 == 0:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            loss = loss + 8 * slope.square().sum(1).mean()
        d_optimizer.zero_grad()
        loss.backward()
        d_optimizer.step()
        discriminator.requires_grad_(False)
        g_optimizer.zero_grad()
        F.softplus(
            -discriminator(generator(torch.randn(len(real), 32, device=device)))
        ).mean().backward()
        g_optimizer.step()
        discriminator.requires_grad_(True)
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(generator.parameters()), 0.001)


def gan(options):
    loader = DataLoader(TensorDataset(torch.randn(6400, 256)), 64, shuffle=True)
    config = {
        "max_epochs": 5,
        "latent_dim": 32,
        "r1_gamma": 1,
        "ema": True,
        "device": options.device,
    }

    def ours(folder):
        GANTrainer(*_networks(options.device), loader, config=config | {"run_dir": folder}).fit()

    contenders = {"by hand": partial(_gan_by_hand, loader, options.device), "Treadle": ours}
    compare("GAN with lazy R1 and EMA, 500 steps", contenders, options)
