"""A meta model on four gloo ranks: a rank's peak memory, and a step against plain FSDP2's."""

import logging
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from benchmarks.harness import report, take_turns

RANKS, BLOCKS, STEPS = 4, 24, 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def _model(width, blocks, device="meta"):
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(blocks)))


#: When each step began. A hook would add a round trip between the ranks.
_STARTS = []


class Squares(treadle.Trainer):
    def train_step(self, x):
        _STARTS.append(time.perf_counter())
        return self.model(x).square().mean()


def _fit(model, rows, same_blocks=True, callbacks=(), **config):
    same_on_all_ranks, width = torch.Generator().manual_seed(0), model[0].up.in_features
    data = DataLoader(torch.randn(RANKS * STEPS * rows, width, generator=same_on_all_ranks), rows)
    config = {"max_steps": STEPS, "grad_clip": 1, "device": "cpu", "strategy": "fsdp"} | config
    config["distributed"] = {"blocks": ["Block"], "same_blocks": same_blocks}
    Squares(model, data, None, config, callbacks=callbacks).fit()


def _megabytes(key):
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[key].split()[0]) / 1024


def _peaks(options, config):
    """The kernel's high-water mark in each stage, over what a rank with a tiny model holds."""
    logging.basicConfig(filename=options.log)
    torch.set_num_threads(1)
    _fit(_model(8, 2), 1, run_dir=f"{config['run_dir']}-tiny-{config['max_steps']}")
    base, peaks = _megabytes("VmRSS"), {}

    def end(stage):
        peaks[stage] = max(peaks.get(stage, 0), _megabytes("VmHWM") - base)
        Path("/proc/self/clear_refs").write_text("5")

    def end_start(*_):
        first_forward.remove()
        end("start")

    # Not on_fit_start: around that hook, a resume keeps a copy of the state on the host.
    model = _model(1024, BLOCKS)
    first_forward = model.register_forward_pre_hook(end_start)
    stages = mock.Mock(["on_step_end"])
    stages.on_step_end = lambda trainer: end("step")
    end("start")
    _fit(model, 1, callbacks=[stages], **config)
    end("save")
    everyones = treadle.Trainer(nn.Identity(), config={"device": "cpu"}).world.gather(peaks)
    return {stage: max(theirs[stage] for theirs in everyones) for stage in peaks}


def sharded_memory(options):
    from safetensors.torch import save_file

    whole = _model(1024, BLOCKS, "cpu").state_dict()
    size = sum(tensor.nbytes for tensor in whole.values()) / 2**20
    # Weights, gradients and Adam's two moments. A checkpoint has no gradients.
    held, staged = 4 * size / RANKS + size / BLOCKS, 3 * size / RANKS
    print(
        f"\nA rank's peak memory with {size:.0f} MB of weights on {RANKS} ranks, against its share"
    )
    print(f"of the state and one block ({held:.0f} MB), and for a save {staged:.0f} MB of staging")
    # Freed memory then goes back to the system at once, as it would to a device's allocator.
    threshold = mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536")
    with tempfile.TemporaryDirectory() as folder, threshold:
        save_file(whole, f"{folder}/model.safetensors")
        del whole
        for name, config in {
            "init_weights": {"run_dir": f"{folder}/a", "max_steps": 2},
            "init_from": {"run_dir": f"{folder}/b", "max_steps": 2, "init_from": folder},
            "resumed": {"run_dir": f"{folder}/a", "max_steps": 4},
        }.items():
            peaks = treadle.launch(_peaks, RANKS, options, config)
            ratios = [f"{k} {v / (held + staged * (k == 'save')):.2f} x" for k, v in peaks.items()]
            print(f"  {name:14}", ", ".join(ratios), flush=True)


def _plain_fsdp(model, rows):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, width = init_device_mesh("cpu", (RANKS,)), model[0].up.in_features
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for x in DataLoader(torch.randn(STEPS * rows, width), rows):
        _STARTS.append(time.perf_counter())
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def _steps(options):
    logging.basicConfig(filename=options.log)
    torch.set_num_threads(1)
    world = treadle.Trainer(nn.Identity(), config={"device": "cpu"}).world

    def measure(same_blocks):
        model = _model(256, 8, "cpu")
        _STARTS.clear()
        with tempfile.TemporaryDirectory() as folder:
            if same_blocks is None:
                _plain_fsdp(model, 64)
            else:
                _fit(model, 64, same_blocks, run_dir=folder)
        return statistics.median(b - a for a, b in pairwise(_STARTS[2:]))

    contenders = {"plain FSDP2": None, "Treadle, same_blocks": True, "Treadle": False}
    measures = {name: lambda same=same: measure(same) for name, same in contenders.items()}
    results = take_turns(measures, options.repeats)
    if world.is_main:
        report(f"A step of 8 blocks on {RANKS} ranks, with AdamW and clipping", results)


def sharded_step(options):
    treadle.launch(_steps, RANKS, options)
