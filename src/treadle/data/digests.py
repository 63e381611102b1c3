"""A checksum of a batch's or a sample's contents, which leaves paths out."""

import re
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.system import trees

_MOST_ELEMENTS = 2**16


def digest(batch: Any) -> int:
    value = 0
    for leaf in trees.leaves(batch):
        value = zlib.crc32(_some_bytes(leaf), value)
    return value


def _some_bytes(leaf: Any) -> bytes:
    if (
        type(leaf) is Tensor
        and leaf.layout == torch.strided
        and not (leaf.is_meta or leaf.is_nested)
    ):
        flat = leaf.detach().resolve_conj().reshape(-1)
        some = flat[:: 1 + len(flat) // _MOST_ELEMENTS].cpu()
        return some.new_empty(len(some)).copy_(some).view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return np.ravel(leaf)[:: 1 + leaf.size // _MOST_ELEMENTS].tobytes()
    if hasattr(leaf, "__array_interface__") and not isinstance(leaf, np.ndarray | np.generic):
        return _some_bytes(np.asarray(leaf))  # A picture of PIL's.
    is_plain = isinstance(leaf, int | float | bytes | str) and not is_path(leaf)
    return repr(leaf).encode(errors="replace") if is_plain else b""


def is_path(value: Any) -> bool:
    """The same files may lie in another folder for each job."""
    return isinstance(value, str) and bool(re.match(r"[/~\\]|\.\.?/|\w:[/\\]|\S+/\S+\.\w+$", value))
