"""Costs other than the step: the checkpoint's pause, the import, and growth with the run."""

import compileall
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from benchmarks import object_store, tasks
from benchmarks.harness import report, take_turns, timed
from treadle.checkpoint.storage import locate
from treadle.system import devices


def _resident():
    gc.collect()
    return devices.memory_metrics(torch.device("cpu"))["memory_mb"]


class Heavy(tasks.Classifier):
    """Has 500 MB to save, and lets each write finish before the next step."""

    def on_fit_start(self):
        self._pauses, self._plain, self._began = [], [], None
        self._memory = [_resident()]

    def train_step(self, batch):
        if self._began:
            self._pauses.append(time.perf_counter() - self._began)
            path = locate(self.config.run_dir) / "checkpoints" / f"step-{self.state.step:08d}.pt"
            while not path.kind():
                self._memory.append(_resident())
                time.sleep(0.05)
            time.sleep(0.5)
            self._plain.append(
                timed(lambda f: torch.save(self.model.state_dict(), f"{f}/plain.pt"), "cpu")
            )
        return super().train_step(batch)

    def on_step_end(self):
        self._began = time.perf_counter()


def _pause(options, run_dir, title):
    task = tasks.mlp(options.device)
    model = task.model()
    model[0].ballast = nn.ParameterList(
        nn.Parameter(torch.rand(1_250_000), False) for _ in range(100)
    )
    config = {"max_steps": options.repeats + 2, "save_every": "1 step", "run_dir": run_dir}
    trainer = Heavy(model, task.loader(), config=config | {"device": options.device})
    trainer.fit()
    results = {
        "torch.save": trainer._plain[1:],
        "Treadle's pause, after the first": trainer._pauses[1:],
    }
    report(title, results)
    print(f"  extra memory: {max(trainer._memory) - trainer._memory[0]:.0f} MB")


def pause(options):
    with tempfile.TemporaryDirectory() as folder:
        _pause(options, folder, "A 500 MB checkpoint")
    with object_store.serving():
        _pause(options, f"{object_store.BUCKET}/run", "The same, in an object store")


def importing(options):
    print("\nImporting, after torch")
    package = Path(treadle.__file__).parent
    compileall.compile_dir(package, quiet=1)  # As pip does when installing.
    for statement in ("import treadle", "from treadle import Trainer", "import lightning"):
        script = f"import time, torch; t = time.perf_counter(); {statement}; "
        script += "print(time.perf_counter() - t); assert not torch.cuda.is_initialized()"
        seconds = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
        print(f"  {statement:42} {statistics.median(seconds):.3f} s")


class Virtual(Dataset):
    def __init__(self, count):
        self.count, self.row = count, torch.randn(64)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.row, index % 10


class Memory:
    def __init__(self):
        self.found = []

    def on_step_end(self, trainer):
        if trainer.state.step in (100, trainer.total_steps):
            self.found.append(_resident())


def growth(options):
    base = {"samples": 100_000, "max_steps": 2000, "save_every": "200 steps"}
    variants = {
        "2,000 steps, 100k samples, 10 checkpoints": {},
        "ten times the steps and checkpoints": {"max_steps": 20_000},
        "ten times the samples": {"samples": 1_000_000},
    }
    gained = {}

    def per_step(name):
        config = base | variants[name] | {"keep_last": "all", "max_epochs": None}
        task, memory = tasks.mlp(options.device), Memory()
        task.data = Virtual(config.pop("samples"))
        seconds = timed(partial(tasks.treadle, task, callbacks=[memory], **config), options.device)
        gained[name] = memory.found[1] - memory.found[0]
        return seconds / config["max_steps"]

    report(
        "Time for each step", take_turns({name: partial(per_step, name) for name in variants}, 3)
    )
    for name, megabytes in gained.items():
        print(f"  memory gained after step 100, {name}: {megabytes:.1f} MB")


def late_resume(options):
    """A real run would take an hour to get this far, so one step takes the first 9.9M samples."""
    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "device": options.device}
        model, data = tasks.mlp("cpu").model(), Virtual(10_000_000)
        leap = DataLoader(
            data,
            9_900_000,
            shuffle=True,
            collate_fn=lambda rows: [t[None] for t in (rows[0][0], torch.tensor(0))],
        )
        tasks.Classifier(model, leap, config=config | {"max_steps": 1}).fit()
        trainer = tasks.Classifier(
            model, DataLoader(data, 32, shuffle=True), config=config | {"max_steps": 2}
        )
        seconds = timed(lambda _: trainer.fit(), options.device)
    print(f"\nResuming at sample 9.9M of 10M, with one step and a save: {seconds:.1f} s")
