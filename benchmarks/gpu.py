"""The tests and benchmarks for a machine with an accelerator, ending in one table.

python -m benchmarks.gpu [--device cuda] [--toy]
"""

import argparse
import dataclasses
import functools
import gc
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import networks, whole_step
from benchmarks.harness import take_turns
from treadle import Trainer
from treadle.system import backends, devices

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 330
GOAL = 1.02


class Synthetic(Dataset):
    """Each sample is drawn when it is asked for, which for a picture costs about a millisecond."""

    def __init__(self, count, draw):
        self.count, self.draw = count, draw

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.draw()


def features(*shape):
    return torch.randn(shape), torch.randint(10, ())


def text(length, vocabulary):
    time.sleep(0.002)  # Tokenising.
    tokens = torch.randint(vocabulary, (length + 1,))
    return tokens[:-1], tokens[1:]


@dataclasses.dataclass
class Job:
    name: str
    model: Callable[[], nn.Module]
    draw: Callable[[], tuple]
    batch_size: int
    steps: int
    warmup: int = 8
    workers: int = 0
    bf16: bool = True
    channels_last: bool = False
    has_goal: bool = True

    def loader(self, device):
        data = Synthetic(self.batch_size * (self.warmup + self.steps + 2), self.draw)
        pin = backends.has_pinning(device)
        return DataLoader(data, self.batch_size, num_workers=self.workers, pin_memory=pin)


def jobs(toy):
    part = functools.partial

    def mlp():
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    workers = min(12, os.cpu_count())
    found = [
        Job("ResNet-50, bf16", networks.resnet, part(features, 3, 224, 224), 256, 40, 8, workers),
        Job("GPT-2-small, bf16", networks.GPT, part(text, 1024, 50304), 16, 40),
        Job("Small MLP", mlp, part(features, 64), 32, 1000, bf16=False, has_goal=False),
        Job("LSTM with dropout", networks.Recurrent, part(features, 64, 512), 32, 100, bf16=False),
    ]
    found[0].channels_last, found[3].has_goal = True, False
    small = [
        {"model": part(networks.resnet, (1, 1), 4, 10), "draw": part(features, 3, 16, 16)},
        {"model": part(networks.GPT, 32, 8, 8, 2, 2), "draw": part(text, 8, 32)},
        {},
        {"model": part(networks.Recurrent, 8), "draw": part(features, 4, 8)},
    ]
    sizes = {"batch_size": 2, "steps": 3, "warmup": 1, "workers": 0}
    toys = [dataclasses.replace(job, **sizes | own) for job, own in zip(found, small, strict=True)]
    return toys if toy else found


class Stopwatch:
    """Times the steps after the warm-up, and notes the peak memory."""

    def __init__(self, job, device):
        self.job, self.device, self.times = job, device, []
        gc.collect()
        backends.call(device, "reset_peak_memory_stats", device)

    def count(self, steps):
        if steps in (self.job.warmup, self.job.warmup + self.job.steps):
            devices.synchronize(self.device)
            self.times.append(time.perf_counter())

    def result(self):
        peak = devices.memory_metrics(self.device).get("device_memory_mb")
        return (self.times[1] - self.times[0]) / self.job.steps, peak


def loss_of(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def by_hand(job, device):
    """Fused AdamW, clipping and copies that do not block. It never reads the device."""
    watch, model = Stopwatch(job, device), job.model().to(device)
    layout = torch.channels_last if job.channels_last else torch.preserve_format
    model.to(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, (x, y) in enumerate(job.loader(device), 1):
        x = x.to(device, non_blocking=True).to(memory_format=layout)
        with torch.autocast(device.type, torch.bfloat16, enabled=job.bf16):
            loss = loss_of(model, x, y.to(device, non_blocking=True))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        watch.count(step)
    return watch.result()


class Timed(Trainer):
    def train_step(self, batch):
        return loss_of(self.model, *batch)

    def on_step_end(self):
        self.watch.count(self.state.step)


def with_treadle(job, device):
    watch = Stopwatch(job, device)
    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "max_epochs": 1, "device": str(device), "progress": "off"}
        config |= {"grad_clip": 1.0, "channels_last": job.channels_last, "keep_last": 0}
        config["precision"] = "bf16" if job.bf16 else "fp32"
        trainer = Timed(job.model(), job.loader(device), config=config)
        trainer.watch = watch
        trainer.fit()
    return watch.result()


def benchmark(job, device, repeats):
    measures = {run: functools.partial(run, job, device) for run in (by_hand, with_treadle)}
    hand, ours = take_turns(measures, repeats).values()
    ratios = sorted(a / b for (a, _), (b, _) in zip(ours, hand, strict=True))
    ratio, step = statistics.median(ratios), statistics.median(seconds for seconds, _ in hand)
    found = f"{ratio:.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}) of {1000 * step:.2f} ms by hand"
    if ours[-1][1]:
        found += f"; peak {ours[-1][1]:.0f} MB against {hand[-1][1]:.0f}"
    if job.has_goal:
        found += f"; goal of {GOAL} {'met' if ratios[0] <= GOAL else 'missed'}"
    return found


def test(device):
    """A row for each test, and whether all passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
        command += [f"tests/device/test_{name}.py" for name in ("promises", "combinations")]
        environment = os.environ | {"TREADLE_TEST_DEVICE": device.type}
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, timeout=TEST_SECONDS)
        except subprocess.TimeoutExpired:
            return {"Tests": f"FAILED: not done after {TEST_SECONDS} s"}, False
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = {}
    for case in cases:
        name = case.get("name").partition("[")[0].removeprefix("test_").replace("_", " ")
        kinds = {child.tag for child in case}
        outcome = "FAILED" if kinds & {"failure", "error"} else "skipped" if kinds else "passed"
        outcomes.setdefault(name.capitalize(), []).append(outcome)
    rows = {
        name: ", ".join(f"{found.count(kind)} {kind}" for kind in sorted(set(found)))
        for name, found in outcomes.items()
    }
    return rows or {"Tests": "FAILED: pytest did not start"}, done.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny models, whose times mean nothing")
    options = parser.parse_args()
    rows, passed = test(torch.device(options.device))  # First, while all its memory is free.
    device = devices.choose_device(options.device, None)
    torch.backends.cudnn.benchmark = True
    for job in jobs(options.toy):
        try:
            rows[job.name] = benchmark(job, device, 1 if options.toy else 3)
        except torch.OutOfMemoryError:
            rows[job.name] = "left out: it needs more memory than this device has"
        print(f"{job.name}: {rows[job.name]}", flush=True)
    if not options.toy:
        bare, _, compiled = whole_step.measure("Small MLP", options.device, 2).values()
        ratio = statistics.median(
            ours / theirs for ours, theirs in zip(compiled, bare, strict=True)
        )
        rows["Small MLP, compile: step"] = f"{ratio:.3f} of a bare loop's step"
    name = backends.call(device, "get_device_name", device) or device
    print(f"\n{name}, torch {torch.__version__}, Python {platform.python_version()}\n")
    for name, result in rows.items():
        print(f"{name:{max(map(len, rows))}}  {result}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
