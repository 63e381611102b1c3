"""The tests and benchmarks for a machine with an accelerator. Each row is printed as it comes.

python -m benchmarks.gpu [PART ...] [--device cuda] [--toy] [--no-peers]
"""

import argparse
import dataclasses
import functools
import importlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from benchmarks import gpu_loops, texts
from benchmarks.gpu_jobs import jobs
from treadle.system import backends, devices

ROOT = Path(__file__).parents[1]
TESTS = ("promises", "placement", "recording", "long_runs", "memory", "combinations")
CHECKPOINT_GOAL = 0.2
#: The status with which pytest ends if a file is skipped for want of a package.
ALL_SKIPPED = 5


def test(name, device):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/device/test_{name}.py"]
    environment = os.environ | {"TREADLE_TEST_DEVICE": device.type}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, ALL_SKIPPED):
        raise RuntimeError(done.stdout + done.stderr)
    print(f"{name:13} {done.stdout.splitlines()[-1]}", flush=True)


def measure(key, run, job, device):
    if key == "recorded":  # Long enough to pay for the recordings that check the first one.
        job = dataclasses.replace(job, steps=max(job.steps, job.recorded_steps))
    watch = gpu_loops.Stopwatch(job, device)
    with tempfile.TemporaryDirectory() as folder:
        run(job, watch, folder)
    return watch.result()


def contenders(job, with_peers):
    part, ours = functools.partial, gpu_loops.with_treadle
    found = {"plain": gpu_loops.by_hand, "tuned": part(gpu_loops.by_hand, tuned=True)}
    found |= {"Treadle": ours, "recorded": part(ours, cuda_graph=True)}
    if "compiled" in job.goals:
        found["compiled"] = part(ours, cuda_graph=True, compile=True)
    return found | (gpu_loops.peers() if with_peers else {})


def compare(name, job, device, repeats, with_peers):
    """Returns whether all of Treadle's ran. They take turns, so that drift affects all alike."""
    running = contenders(job, with_peers)
    results = {key: [] for key in running}
    for key in list(running) * repeats:
        try:
            results[key] += [measure(key, running[key], job, device)] if key in running else []
        except Exception:
            print(f"{name:13} {key:13} FAILED\n{traceback.format_exc()}", flush=True)
            del running[key]
    for key in running:
        seconds, peak = statistics.median(x for x, _ in results[key]), results[key][-1][1]
        row = f"{name:13} {key:13} {1000 * seconds:8.2f} ms" + (f" {peak:7.0f} MB" if peak else "")
        base, goal = job.goals.get(key, ("plain", None))
        if base in running and key != base:
            pairs = zip(results[key], results[base], strict=True)
            ratio = statistics.median(ours / theirs for (ours, _), (theirs, _) in pairs)
            row += f"  {ratio:.2f} of {base}" + (verdict(ratio, goal) if goal else "")
        print(row, flush=True)
    return results.keys() - running.keys() <= gpu_loops.peers().keys()


def verdict(figure, goal):
    return f"; goal of {goal} {'met' if round(figure, 2) <= goal else 'missed'}"


def checkpoint(job, device):
    with tempfile.TemporaryDirectory() as folder:
        lost = gpu_loops.first_checkpoint(job, device, folder)
    print(f"{'checkpoint':13} the first costs {lost:.2f} s{verdict(lost, CHECKPOINT_GOAL)}")


def uneven_texts(device, toy):
    if toy:
        return print(f"{'texts':13} left out: it has no toy size")
    try:
        importlib.import_module("accelerate")
        for name in texts.MODELS.values():
            texts.prepared(texts.Job(name, str(device)))
    except (ImportError, OSError) as error:
        return print(f"{'texts':13} left out, for want of a package or a model: {error}")
    texts.uneven_texts(argparse.Namespace(device=str(device), repeats=3))


def main():
    parts = [*TESTS, *jobs(toy=False), "checkpoint", "texts"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(parts))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny models, whose times mean nothing")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}. Choose from: {' '.join(parts)}")
    device, known, failed = devices.choose_device(options.device, None), jobs(options.toy), []
    name = backends.call(device, "get_device_name", device) or device
    print(f"{name}, torch {torch.__version__}, Python {platform.python_version()}", flush=True)
    torch.backends.cudnn.benchmark = True
    for part in options.parts or parts:  # The tests come first, while all its memory is free.
        try:
            if part in TESTS:
                test(part, device)
            elif part == "checkpoint":
                checkpoint(known["gpt2"], device)
            elif part == "texts":
                uneven_texts(device, options.toy)
            elif not compare(
                part, known[part], device, 1 if options.toy else 3, not options.no_peers
            ):
                failed.append(part)
        except Exception:
            print(f"{part:13} FAILED\n{traceback.format_exc()}", flush=True)
            failed.append(part)
    sys.exit(f"Failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
