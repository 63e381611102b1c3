"""Tensors as pictures: grids, and PNG bytes."""

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.errors import ConfigError

Pixels = NDArray[np.uint8]
_GAP = 2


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
    cells = _as_bytes(batch, value_range).permute(0, 2, 3, 1).numpy()
    count, height, width, _ = cells.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    down, across = height + _GAP, width + _GAP
    size = math.ceil(count / columns) * down - _GAP, columns * across - _GAP, 3
    sheet = np.full(size, 128, np.uint8)
    for index, cell in enumerate(cells):
        top, left = index // columns * down, index % columns * across
        sheet[top : top + height, left : left + width] = cell
    return sheet


def _as_bytes(batch: Tensor, value_range: tuple[float, float] | None) -> Tensor:
    if value_range is None and batch.dtype == torch.uint8:
        return batch
    values = batch.float().nan_to_num(0, 0, 0)
    low, high = value_range or (min(0.0, values.min().item()), max(1.0, values.max().item()))
    return (((values - low) / (high - low or 1)).clamp(0, 1) * 255).round().to(torch.uint8)


def png(pixels: Pixels) -> bytes:
    from PIL import Image  # Only runs that draw need Pillow.

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()
