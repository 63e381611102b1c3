"""Packs a step's totals and flags into a tensor that is all-reduced along with the gradients.

That saves a second all-reduce. But a gradient bucket is summed in float32, and DDP also divides it,
which would round a float64. So each rank writes its numbers as 16-bit digits into slots of its own,
where the other ranks add only zeros, and the sum over ranks is taken after unpacking.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.distributed.world import World

_NUMBERS = 16
_DIGITS = 4 * _NUMBERS


def blank(params: Sequence[Tensor], world: World) -> Tensor:
    """Of the parameters' dtype where that can hold the digits, so that it shares their bucket."""
    dtype = torch.float64 if params[0].dtype == torch.float64 else torch.float32
    return torch.zeros(world.size * _DIGITS + len(params), dtype=dtype, device=params[0].device)


def pack(
    params: Sequence[Tensor],
    world: World,
    on_device: Tensor,
    on_host: list[float],
    used: list[bool],
) -> Tensor:
    """`on_device` is a float64 vector. `used` says which parameters this rank gave a gradient."""
    on_cpu = np.zeros(world.size * _DIGITS + len(used), np.float32)
    start = world.rank * _DIGITS
    middle = start + 4 * len(on_device)
    assert len(on_device) + len(on_host) <= _NUMBERS
    on_cpu[middle : middle + 4 * len(on_host)] = np.array(on_host, np.float64).view(np.int16)
    on_cpu[world.size * _DIGITS :] = used
    packed = blank(params, world).copy_(torch.from_numpy(on_cpu), non_blocking=True)
    packed[start:middle] = on_device.view(torch.int16)
    return packed


def unpack(summed: Sequence[float], world: World, divisor: int) -> tuple[list[float], list[bool]]:
    """The sums of the ranks' numbers, and which parameters any rank used."""
    whole = np.rint(np.array(summed) * divisor)
    numbers = (
        whole[: world.size * _DIGITS].astype(np.int16).view(np.float64).reshape(world.size, -1)
    )
    with np.errstate(invalid="ignore"):
        return numbers.sum(0).tolist(), (whole[world.size * _DIGITS :] > 0).tolist()
