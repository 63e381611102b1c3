"""Pinned memory for a checkpoint's copy, cut from a few blocks.

Torch rounds each pinned allocation up to a power of two, and keeps it for good.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_BLOCK_BYTES, _ALIGNMENT = 2**28, 512


def like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fewer, if the system has no more such memory. Each has a storage of its own, to be saved."""
    sizes = {name: -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for name, x in tensors.items()}
    left, found = sum(sizes.values()), {}
    used: dict[Tensor, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size, tensor = sizes[name], tensors[name]
        block = next((one for one in used if used[one] + size <= len(one)), None)
        if block is None:
            # The power of two below what is left, unless this tensor needs the one above its own.
            length = max(
                min(_BLOCK_BYTES, 1 << left.bit_length() - 1), 1 << (size - 1).bit_length()
            )
            try:
                block = torch.empty(length, dtype=torch.uint8, device="cpu").pin_memory()
            except RuntimeError:
                break
        start = used.get(block, 0)
        used[block], left = start + size, left - size
        memory = block.untyped_storage()[start : start + tensor.nbytes]
        found[name] = (
            torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory).view(tensor.shape)
        )
    return found
