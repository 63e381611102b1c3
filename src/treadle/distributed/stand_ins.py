"""Stand-ins for a checkpoint's tensors that are not in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.system.torch_private import is_sharded


@dataclass(frozen=True, eq=False)
class Stored:
    """`read(like)` gives this rank's share of it if `like` is sharded, and otherwise all of it."""

    shape: torch.Size
    read: Callable[[Any], Tensor]


@dataclass(frozen=True, eq=False)
class Omitted:
    """A parameter that `save_frozen: false` has left out. The model must have it already."""

    checksums: list[int]


def realised(value: Any, like: Any = None) -> Any:
    """A saved value, laid out for the tensor that it belongs with."""
    if isinstance(value, Stored):
        return value.read(like)
    is_whole = isinstance(value, Tensor) and not is_sharded(value)
    if is_whole and is_sharded(like) and value.shape == like.shape:
        return share_of(value, like)
    return value


def share_of(saved: Tensor, like: Any) -> Tensor:
    """Cut this rank's share from a saved tensor.

    That touches no other part of a file that is mapped to memory.
    """
    from torch.distributed.tensor import DTensor  # Slow to import.

    (box,) = like.__create_chunk_list__()
    share = saved[
        tuple(slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))
    ]
    return DTensor.from_local(
        share.to(like.device, copy=True, memory_format=torch.contiguous_format),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )


def whole(tensor: Any) -> Tensor:
    """Gather a sharded tensor, which all ranks must do together.

    Any other tensor is returned as it is.
    """
    gathered: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return gathered
