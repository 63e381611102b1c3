"""Runs contenders in turn, and reports each one's time as a ratio to the first."""

import gc
import statistics
import tempfile
import time

import torch


def timed(run, device):
    """Seconds for `run(folder)`, with a scratch folder for whatever it writes."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run(folder)
        if device.startswith("cuda"):
            torch.cuda.synchronize()
        return time.perf_counter() - began


def take_turns(measures, repeats):
    """Each one's results. A first round warms up, and each round starts with another contender."""
    names, results = list(measures), {name: [] for name in measures}
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(measures[name]())
    return {name: found[1:] for name, found in results.items()}


def report(title, results, digits=2):
    (baseline, base), *others = results.items()
    print(f"\n{title}\n  {baseline:42} {statistics.median(base):.4g} s")
    for name, found in others:
        ratios = [a / b for a, b in zip(found, base, strict=True)]
        quartiles = statistics.quantiles(ratios, n=4, method="inclusive")
        low, middle, high = (f"{ratio:.{digits}f}" for ratio in quartiles)
        print(f"  {name:42} {middle} x  (quartiles {low} to {high})", flush=True)


def compare(title, contenders, options):
    measures = {
        name: lambda run=run: timed(run, options.device) for name, run in contenders.items()
    }
    report(title, take_turns(measures, options.repeats))
