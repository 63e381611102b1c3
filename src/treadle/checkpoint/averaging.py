"""The even average of a run's best checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.storage import Location
from treadle.distributed.stored import Omitted, realised
from treadle.errors import CheckpointError, listing

Checkpoint = dict[str, Any]
#: A module's key in a checkpoint, and a tensor's key in that module.
Place = tuple[str, str]


def average(paths: Sequence[Location], read: Callable[[Location], Checkpoint]) -> Checkpoint:
    """The first checkpoint, with the mean of all in place of its floating-point weights.

    It is read last, so that only one is ever in memory beside the means.
    """
    means: dict[Place, Any] = {}
    steps = []
    for count, path in enumerate(reversed(paths), 1):
        checkpoint = {}  # The one before must go first.
        checkpoint = read(path)
        steps.append(checkpoint["step"])
        _add(means, _weights_of(checkpoint), count)
    for (root, key), value in _weights_of(checkpoint).items():
        if isinstance(mean := means[root, key], Tensor):
            checkpoint[root][key] = mean.to(realised(value).dtype)
    return checkpoint | {"averaged_steps": sorted(steps)}


def _weights_of(checkpoint: Checkpoint) -> dict[Place, Any]:
    """Those of the model, its EMA and the other modules that the run has trained."""
    roots = ["model", "ema", *(files.ATTRIBUTE + name for name in checkpoint.get("trained", ()))]
    return {(root, key): x for root in roots for key, x in (checkpoint.get(root) or {}).items()}


def _add(means: dict[Place, Any], weights: dict[Place, Any], count: int) -> None:
    odd = list(means.keys() ^ weights.keys()) if count > 1 else []
    for place, saved in weights.items():
        value, mean = realised(saved), means.get(place)
        # A pruning mask must stay one of zeros and ones.
        is_averaged = _is_inexact(value) and not place[1].endswith("_mask")
        if count == 1:
            wide = torch.promote_types(value.dtype, torch.float32) if is_averaged else None
            means[place] = value.to(wide, copy=True) if wide else isinstance(value, Omitted)
        elif is_averaged and isinstance(mean, Tensor) and mean.shape == value.shape:
            value = value.to(mean.dtype)
            if not torch.equal(mean, value):  # A mask of infinities would become NaN.
                mean.lerp_(value, 1 / count)
        elif is_averaged or mean is not isinstance(value, Omitted):
            odd.append(place)
    if odd:
        raise CheckpointError(
            f"the best checkpoints cannot be averaged, since they do not all hold "
            f"{listing(sorted({key for _, key in odd}), 3)} alike. The model was edited between "
            "them, or save_frozen: false has left out a layer that was thawed later. Use the best."
        )


def _is_inexact(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and (value.is_floating_point() or value.is_complex())
