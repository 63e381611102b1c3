"""Packs a step's totals and flags into a tensor that is all-reduced along with the gradients.

That saves a second all-reduce, which over gloo makes a small step half as long again, even when it
is asynchronous. But a gradient bucket is summed in float32, and DDP also divides it, which would
round a float64. So each rank writes its numbers as 16-bit digits into slots of its own, where the
other ranks add only zeros, and the sum over ranks is taken after unpacking.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.distributed.world import World
from treadle.system import backends

_NUMBERS = 28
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
    """`used` says which parameters this rank gave a gradient."""
    on_cpu = np.zeros(world.size * _DIGITS + len(used), np.float32)
    start = world.rank * _DIGITS
    middle = start + 4 * len(on_device)
    assert len(on_device) + len(on_host) <= _NUMBERS
    on_cpu[middle : middle + 4 * len(on_host)] = np.array(on_host, np.float64).view(np.int16)
    on_cpu[world.size * _DIGITS :] = used
    source, packed = torch.from_numpy(on_cpu), blank(params, world)
    if backends.has_pinning(packed.device):  # From any other memory, the copy may wait.
        source = source.to(packed.dtype).pin_memory()
    packed.copy_(source, non_blocking=True)
    packed[start:middle] = _where_float64_is(on_device).double().view(torch.int16)
    return packed


def unpack(summed: Tensor, world: World, divisor: int) -> tuple[Tensor, Tensor]:
    """The sums of the ranks' numbers, and how many ranks used each parameter."""
    whole = _where_float64_is(summed).mul(divisor).round_()
    digits, users = whole.tensor_split([world.size * _DIGITS])
    return digits.to(torch.int16).view(torch.float64).view(world.size, -1).sum(0), users


def _where_float64_is(tensor: Tensor) -> Tensor:
    return tensor if backends.has_float64(tensor.device) else tensor.cpu()
