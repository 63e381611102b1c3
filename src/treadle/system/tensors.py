"""What kind of memory a tensor has, and its bytes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_dense(leaf: Any) -> bool:
    """Whether it is an ordinary tensor with values: not sparse, nested, quantised or meta."""
    is_strided = isinstance(leaf, Tensor) and leaf.layout is torch.strided
    return is_strided and not (leaf.is_nested or leaf.is_quantized or leaf.is_meta)


def is_gapless(tensor: Tensor) -> bool:
    """Whether its elements fill its memory once each, unlike those of a slice or an expansion."""
    if tensor.is_contiguous():
        return True
    return tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def bytes_of(tensor: Tensor, step: int = 1) -> np.ndarray[Any, Any]:
    """The bytes of every `step`th element of a dense tensor, on the CPU."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)[::step].cpu().contiguous()
    # A tensor of one element or none may have any stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
