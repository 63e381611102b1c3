"""Pictures of 1-D and 2-D fields, and of a rollout's error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import import_extra
from treadle.reporting.plots import new_figure

MOST_SAMPLES = 4
_SIDE = 128
_BLUE_WHITE_RED = torch.tensor([[0.1, 0.25, 0.7], [1.0, 1.0, 1.0], [0.75, 0.1, 0.1]], device="cpu")


def panels(given: Any, truth: Any, prediction: Any) -> Tensor | None:
    """For each sample, four images of channel 0: input, truth, prediction and error.

    Truth and prediction share a scale, and the error has the same span around zero. None if the
    fields are not 1-D or 2-D.
    """
    if not (_is_drawable(truth) and _is_drawable(prediction)):
        return None
    if not _is_drawable(given):
        given = torch.zeros_like(truth)
    images = []
    for sample in zip(given[:MOST_SAMPLES], truth, prediction, strict=False):
        x, y, guess = (
            (f[0].abs() if f.is_complex() else f[0]).detach().float().cpu() for f in sample
        )
        half = _half_span(y)
        middle = (y.max() + y.min()) / 2
        scaled = [(x - (x.max() + x.min()) / 2) / _half_span(x)]
        scaled += [(y - middle) / half, (guess - middle) / half, (guess - y) / half]
        images += [(_curve if f.ndim == 1 else _map)(f.nan_to_num(0).clamp(-1, 1)) for f in scaled]
    return torch.stack(images)


def _is_drawable(field: Any) -> bool:
    return isinstance(field, Tensor) and field.ndim in (3, 4)


def _half_span(field: Tensor) -> float:
    return float(field.max() - field.min()) / 2 or 1.0


def _map(field: Tensor) -> Tensor:
    field = F.interpolate(field[None, None], (_SIDE, _SIDE))[0]
    low, middle, high = _BLUE_WHITE_RED[:, :, None, None]
    return torch.lerp(middle, torch.where(field < 0, low, high), field.abs())


def _curve(field: Tensor) -> Tensor:
    points = F.interpolate(field[None, None], _SIDE + 1, mode="linear", align_corners=True)[0, 0]
    heights = (1 - 0.9 * points) * (_SIDE - 1) / 2
    top, bottom = heights[:-1].minimum(heights[1:]), heights[:-1].maximum(heights[1:])
    rows = torch.arange(_SIDE, device="cpu")[:, None]
    inked = (rows >= top - 1) & (rows <= bottom + 1)
    return torch.where(inked, _BLUE_WHITE_RED[0, :, None, None], 1.0)


def error_curves(errors: Mapping[str, Sequence[float]]) -> Tensor:
    """A labelled plot, as an image. Needs the `plot` extra."""
    figure = new_figure(5, 3.2)
    axes = figure.add_subplot(xlabel="rollout step", ylabel="error")
    for name, values in errors.items():
        axes.plot(range(1, len(values) + 1), values, ".-", label=name)
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.legend()
    canvas = import_extra("matplotlib.backends.backend_agg", "plot").FigureCanvasAgg(figure)
    canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3]).permute(2, 0, 1)
