"""A small language model with all that makes sharding hard, and a trainer for it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.support import make
from treadle import Trainer

WORDS, WIDTH, LENGTH = 12, 6, 5
MESHES = {
    "sharded": {},
    "replicated": {"replicate": 2},
    "tensor": {"tensor_parallel": 2},
    "replicated tensor": {"replicate": 2, "tensor_parallel": 2},
    "tensor alone": {"tensor_parallel": 4},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Model(nn.Module):
    """It has a tie, a padding row, a scalar, an unused layer and a buffer that is never saved."""

    def __init__(self, dropout=0.0, recomputes=False):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head, self.unused = nn.Linear(WIDTH, WORDS, bias=False), nn.Linear(3, 1)
        self.head.weight = self.embed.weight
        self.gain, self.recomputes = nn.Parameter(torch.empty(())), recomputes
        self.register_buffer("places", torch.empty(LENGTH, 1), persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        self.gain.fill_(0.5)
        self.places.copy_(torch.arange(LENGTH)[:, None] / LENGTH)
        self.embed.weight.data[0].zero_()

    def forward(self, words):
        x = self.embed(words) + self.places.to(self.gain.dtype)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x) * self.gain


def model(device="meta", dtype=torch.float64, **options):
    with torch.device(device):
        return Model(**options).to(dtype)


def text(count=23, batch_size=2, **options):
    generator = torch.Generator().manual_seed(count)
    words, targets = torch.randint(WORDS, (2, count, LENGTH), generator=generator)
    targets[torch.rand(count, LENGTH, generator=generator) < 0.4] = -100
    targets[2:4] = -100
    return DataLoader(TensorDataset(words, targets), batch_size, **options)


class Language(Trainer):
    def train_step(self, batch):
        logits = self.model(batch[0])
        self.log("largest", logits.amax(-1)[batch[1] >= 0].mean())
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    def batch_weight(self, batch):
        return (batch[1] >= 0).sum()

    def parallelize(self, mesh):
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor import parallel as tp

        plan = {"blocks.*.up": tp.ColwiseParallel(), "blocks.*.down": tp.RowwiseParallel()}
        plan["embed"] = tp.RowwiseParallel(input_layouts=Replicate())
        plan["head"] = tp.ColwiseParallel(output_layouts=Replicate())
        tp.parallelize_module(self.model, mesh, plan)


def trainer(mesh=None, cls=Language, net=None, train=None, more=None, **config):
    """Without a mesh, it is not sharded."""
    if mesh is not None:
        options = {"blocks": ["Block"], "timeout": "60 s"} | MESHES[mesh] | (more or {})
        config |= {"strategy": "fsdp", "distributed": options}
    usual = {
        "seed": 3,
        "global_batch": 8,
        "grad_clip": 0.3,
        "ema": {"decay": 0.5},
    }
    usual["log_every"] = "2 steps"
    usual["optimizer"] = {"class": "AdamW", "lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}
    train = text(shuffle=True) if train is None else train
    return make(cls, model() if net is None else net, train, text(9), **usual | config)
