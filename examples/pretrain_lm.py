"""Pretrain a small Llama-style model on bytes, without ever building it whole on one rank.

    python examples/pretrain_lm.py [key=value ...]
    torchrun --nproc-per-node 4 examples/pretrain_lm.py distributed.tensor_parallel=2
    torchrun --nproc-per-node 4 examples/pretrain_lm.py distributed.replicate=2
    sbatch --export=ALL,SCRIPT=examples/pretrain_lm.py examples/slurm.sbatch

Name the text with extra.text=FILE; by default it is the help topics that ship with Python.
With run_dir=FOLDER or run_dir=s3://BUCKET/RUN, the same command continues a run on any mesh.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from treadle import Trainer, load_config

BYTES, HEAD_WIDTH = 256, 16
DEFAULTS = {
    "seed": 0,
    "max_tokens": "400k",
    "global_batch": 32,
    "grad_clip": 1,
    "optimizer": {
        "lr": 6e-3,
        "betas": [0.9, 0.95],
        "weight_decay": 0.1,
        "groups": [{"match": "*norm.weight", "weight_decay": 0, "name": "undecayed"}],
    },
    "schedules": {"lr": {"warmup": "5%", "cooldown": "20%", "decay": "linear"}},
    "strategy": "fsdp",
    "distributed": {"blocks": ["Block"], "same_blocks": True, "reduce_each_batch": True},
    "log_every": "20 steps",
    "validate_every": "50 steps",
    "save_every": "50 steps",
    "validation": {"valid": {"at_start": True, "max_batches": 16}},
    "extra": {"text": None, "width": 64, "layers": 2, "length": 64, "batch_size": 8},
}


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x, frequencies):
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        normed = self.attention_norm(x)
        # Under tensor parallelism a rank has only some of the heads, so their number is left open.
        q, k, v = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        q, k = rotate(q, angles), rotate(k, angles)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(BYTES, width), nn.Linear(width, BYTES, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.register_buffer("frequencies", torch.empty(HEAD_WIDTH // 2), persistent=False)

    def init_weights(self):
        for name, param in self.named_parameters():
            nn.init.ones_(param) if "norm" in name else nn.init.normal_(param, std=0.02)
        self.frequencies.copy_(10_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.frequencies)
        return self.head(self.norm(x))


class Pretrainer(Trainer):
    def train_step(self, tokens):
        tokens = tokens.long()
        logits = self.model(tokens[:, :-1]).float()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def batch_weight(self, tokens):
        return tokens[:, 1:].numel()

    def parallelize(self, mesh):
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("out", "down")}
        for block in self.model.blocks:
            parallelize_module(block, mesh, plan)

    def on_valid_end(self, metrics):
        metrics["valid/bits_per_byte"] = metrics["valid/loss"] / math.log(2)


def loaders(options):
    path, length = options["text"], options["length"]
    # Some help topics are there twice, and would be in both sets.
    usual = "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines())).encode()
    data = Path(path).expanduser().read_bytes() if path else usual
    if len(data) <= 20 * length:
        raise SystemExit(f"The text is too short: it needs more than {20 * length} bytes.")
    rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).unfold(0, length + 1, length)
    cut, size = len(rows) // 20, options["batch_size"]
    return DataLoader(rows[:-cut], size, shuffle=True), DataLoader(rows[-cut:], size)


def main():
    config = load_config(DEFAULTS, sys.argv[1:])
    with torch.device("meta"):
        model = Llama(config.extra["width"], config.extra["layers"])
    trainer = Pretrainer(model, *loaders(config.extra), config)
    result = trainer.fit()
    if trainer.world.is_main:
        first, last = (row["valid/bits_per_byte"] for row in (result.history[0], result.metrics))
        print(f"Validation went from {first:.3f} to {last:.3f} bits for each byte.")


if __name__ == "__main__":
    main()
