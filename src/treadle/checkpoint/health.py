"""Keeps weights that have become non-finite from displacing a good checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.world import World
from treadle.errors import DivergedError, listing
from treadle.system.torch_private import is_sharded, local

#: A module's key in a checkpoint, and a parameter's key in that module.
Key = tuple[str, str]


class FiniteWeights:
    """Watches the tensors that are finite now. Some models hold -inf on purpose, as a mask."""

    def __init__(self, roots: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        params = {
            (name, key): param
            for name, root in roots.items()
            for key, param in [*root.named_parameters(), *root.named_buffers()]
        }
        masks = self._on_any_rank(key for key, p in params.items() if not _is_finite(local(p)))
        self._keys = [key for key in params if key not in masks]

    def check(self, checkpoint: Mapping[str, Any]) -> None:
        _refuse(self._broken(checkpoint), checkpoint["step"])

    def check_shards(self, weights: Mapping[str, Any], step: int) -> None:
        """On all ranks, since the one that writes the checkpoint never sees the others' shards."""
        shards = {key: local(value) for key, value in weights.items() if is_sharded(value)}
        _refuse(sorted(self._on_any_rank(self._broken({"model": shards}))), step)

    def _broken(self, states: Mapping[str, Any]) -> list[Key]:
        return [(n, k) for n, k in self._keys if not _is_finite(states.get(n, {}).get(k))]

    def _on_any_rank(self, keys: Iterable[Key]) -> set[Key]:
        return set().union(*self._world.gather(list(keys)))


def _refuse(keys: list[Key], step: int) -> None:
    if broken := [key if name == "model" else f"{name}.{key}" for name, key in keys]:
        raise DivergedError(
            f"the weights are not finite at step {step} ({listing(broken, 3)}), so they were not "
            "saved. Earlier checkpoints are kept. Lower the learning rate, or keep the parameters "
            "in a wider dtype."
        )


def _is_finite(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    # Torch cannot ask this of a float8 tensor.
    if not plain or value.is_meta or value.element_size() == 1:
        return True
    return bool(value.detach().sum().isfinite() or value.isfinite().all())  # A sum needs no memory.
