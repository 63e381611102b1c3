"""Networks of well-known shapes, written here so that a machine with only torch can run them."""

import torch
import torch.nn.functional as F
from torch import nn


def _normed(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(_normed(inputs, width, 1), nn.ReLU(True)),
            *(_normed(width, width, 3, stride), nn.ReLU(True)),
            _normed(width, 4 * width, 1),
        )
        same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class Basic(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            _normed(inputs, width, 3, stride), nn.ReLU(True), _normed(width, width, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, width, 1, stride)

    forward = Bottleneck.forward


def resnet18(width=64):
    return resnet((2, 2, 2, 2), width, 10, Basic)


def resnet(depths=(3, 4, 6, 3), width=64, classes=1000, block=Bottleneck):
    layers, channels = [_normed(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            layers.append(block(channels, width << stage, 2 if stage and not index else 1))
            channels = (4 if block is Bottleneck else 1) * width << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary=50304, length=1024, width=768, heads=12, layers=12):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.places = nn.Parameter(0.01 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        hidden = self.blocks(F.embedding(tokens, self.words) + self.places)
        return F.linear(self.norm(hidden), self.words)


class Encoder(nn.Module):
    """BERT-base, with a head for ten classes."""

    def __init__(self, vocabulary=30522, width=768, heads=12, layers=12):
        super().__init__()
        self.words, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, 10)
        options = {"activation": "gelu", "batch_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(layers))
        )

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens))[:, 0])


class LowRank(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora(vocabulary=49152, length=256, width=576, heads=9, layers=30):
    """Adapters on a frozen decoder of about 150M parameters."""
    model = GPT(vocabulary, length, width, heads, layers).requires_grad_(False)
    for block in model.blocks:
        block.project_in[1] = LowRank(block.project_in[1])
        block.project_out = LowRank(block.project_out)
    return model


class Recurrent(nn.Module):
    def __init__(self, width=512, classes=10):
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])
