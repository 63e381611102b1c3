"""Spectral normalisation of averaged weights, whose singular vectors are not the live ones'."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from treadle.system.torch_private import is_sharded

Place = tuple[nn.Module, str]
_ITERATIONS = 30


def _normalised(places: Mapping[Place, Tensor]) -> Iterator[tuple[Place, Place, Place, int]]:
    """Each such weight, its two vectors, and its output's axis: in torch's old way and its new."""
    for module, key in places:
        name = key.removesuffix("_orig")
        if name != key and (module, f"{name}_u") in places:
            transposed = getattr(module, "transposed", False)
            yield (module, key), (module, f"{name}_u"), (module, f"{name}_v"), int(transposed)
        elif isinstance(module, parametrize.ParametrizationList):
            first: Any = module[0]
            if (first, "_u") in places:
                yield (module, key), (first, "_u"), (first, "_v"), first.dim


@torch.no_grad()
def fit_spectral_norms(averages: Mapping[Place, Tensor]) -> None:
    """By power iteration from the live vectors, so that doing it again changes nothing."""
    for weight, left, right, axis in _normalised(averages):
        if is_sharded(averages[weight]) or right not in averages:
            continue
        matrix = averages[weight].movedim(axis, 0).flatten(1)
        u = getattr(*left).to(matrix.dtype)
        for _ in range(_ITERATIONS):
            v = F.normalize(matrix.mH @ u, dim=0)
            u = F.normalize(matrix @ v, dim=0)
        averages[left].copy_(u)
        averages[right].copy_(v)
