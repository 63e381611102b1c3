"""Tensors as pictures: grids, and PNG bytes."""

import math
import struct
import zlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from treadle.errors import ConfigError

Pixels = NDArray[np.uint8]


def grid(images: Any, columns: int | None, value_range: tuple[float, float] | None) -> Pixels:
    """Lay (N, C, H, W), (C, H, W) or (H, W) out as one (H, W, 3) picture.

    Without `value_range`, bytes span 0 to 255 and floats 0 to 1, widened to hold all values.
    """
    given = torch.as_tensor(images).detach().cpu()
    batch = given[(None,) * max(0, 4 - given.ndim)]
    if given.ndim == 3 and len(given) not in (1, 3):
        batch = given[:, None]
    if not 2 <= given.ndim <= 4 or batch.shape[1] not in (1, 3) or not given.numel():
        raise ConfigError(
            "images must be shaped (N, C, H, W), (C, H, W) or (H, W), with 1 or 3 channels, not "
            f"{tuple(given.shape)}."
        )
    values = batch.float().nan_to_num(0, 0, 0)
    if value_range is None:
        top = 255.0 if batch.dtype == torch.uint8 else 1.0
        value_range = min(0.0, values.min().item()), max(top, values.max().item())
    low, high = value_range
    values = ((values - low) / (high - low or 1)).clamp(0, 1).expand(-1, 3, -1, -1)
    columns = min(columns or math.ceil(math.sqrt(len(values))), len(values))
    gap = 2 if len(values) > 1 else 0
    values = F.pad(values, (0, gap, 0, gap, 0, 0, 0, -len(values) % columns), value=0.5)
    _, _, height, width = values.shape
    sheet = values.reshape(-1, columns, 3, height, width).permute(0, 3, 1, 4, 2)
    sheet = sheet.reshape(-1, columns * width, 3)
    sheet = sheet[: len(sheet) - gap, : columns * width - gap]
    return (sheet * 255).round().to(torch.uint8).contiguous().numpy()


def png(pixels: Pixels) -> bytes:
    """Encode by hand, since Pillow is not among the dependencies."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, _ = pixels.shape
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)
