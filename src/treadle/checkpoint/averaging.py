"""The even average of a run's best checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.storage import Location
from treadle.distributed.stored import realised
from treadle.errors import CheckpointError, listing

Checkpoint = dict[str, Any]
#: A module's key in a checkpoint, and a tensor's key in that module.
Place = tuple[str, str]


def average(paths: Sequence[Location], read: Callable[[Location], Checkpoint]) -> Checkpoint:
    """The first checkpoint, with the mean of all in place of its floating-point weights.

    It is read last, so that only one is ever in memory beside the means.
    """
    means: dict[Place, Tensor] = {}
    steps, first_forms = [], None
    for count, path in enumerate(reversed(paths), 1):
        checkpoint = {}  # The one before must go first.
        checkpoint = read(path)
        steps.append(checkpoint["step"])
        first_forms = first_forms or _forms(checkpoint)
        if odd := {key for (_, key), _ in first_forms ^ _forms(checkpoint)}:
            raise CheckpointError(
                "the best checkpoints cannot be averaged, since they do not all hold "
                f"{listing(sorted(odd), 3)} alike. The model was edited between them, or "
                "save_frozen: false has left out a layer that was thawed later. Use the best."
            )
        _add(means, _weights_of(checkpoint), count)
    for (root, key), mean in means.items():
        checkpoint[root][key] = mean.to(realised(checkpoint[root][key]).dtype)
    return checkpoint | {"averaged_steps": sorted(steps)}


def _weights_of(checkpoint: Checkpoint) -> dict[Place, Any]:
    """Those of the model, its EMA and the other modules that the run has trained."""
    roots = ["model", "ema", *(files.ATTRIBUTE + name for name in checkpoint.get("trained", ()))]
    return {(root, key): x for root in roots for key, x in (checkpoint.get(root) or {}).items()}


def _forms(checkpoint: Checkpoint) -> set[tuple[Place, Any]]:
    return {(place, getattr(x, "shape", None)) for place, x in _weights_of(checkpoint).items()}


def _add(means: dict[Place, Tensor], weights: dict[Place, Any], count: int) -> None:
    """Take the `count`th checkpoint into the running means."""
    for (root, key), saved in weights.items():
        # The mask of a pruned weight must stay one of zeros and ones.
        is_mask = key.endswith("_mask") and (root, key.removesuffix("mask") + "orig") in weights
        if is_mask or not _is_inexact(value := realised(saved)):
            continue
        value = value.to(torch.promote_types(value.dtype, torch.float32), copy=count == 1)
        mean = means.setdefault((root, key), value)
        if not torch.equal(mean, value):  # Infinities would become NaN.
            mean.lerp_(value, 1 / count)


def _is_inexact(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and (value.is_floating_point() or value.is_complex())
