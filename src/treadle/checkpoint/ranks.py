"""State that may differ between ranks. A checkpoint keeps rank 0's, and how the others differ."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from treadle.checkpoint.snapshot import Snapshot
from treadle.distributed.world import World


def differences(own: dict[str, Any], world: World) -> list[dict[str, Any]]:
    """For each rank, its entries that are not the same as rank 0's."""
    if world.size == 1:
        return [{}]
    copied = world.jointly(lambda: Snapshot().take(own))
    digests = {name: _digest(value) for name, value in copied.items()}
    main = world.broadcast(digests)
    return world.gather({n: value for n, value in copied.items() if digests[n] != main.get(n)})


def _digest(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return hashlib.sha256(buffer.getbuffer()).digest()


def own_part(
    main: Mapping[str, Any], others: Sequence[Mapping[str, Any]], world: World
) -> dict[str, Any]:
    """At another world size, every rank takes rank 0's state."""
    return {**main, **(others[world.rank] if len(others) == world.size else {})}
