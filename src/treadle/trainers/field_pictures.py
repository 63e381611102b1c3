"""Pictures of 1-D and 2-D fields, and of a rollout's error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.errors import import_extra
from treadle.loggers.images import Pixels
from treadle.tools.plots import new_figure

MOST_SAMPLES = 4
_SIDE = 128
_BLUE, _WHITE, _RED = (26, 64, 178), (255, 255, 255), (191, 26, 26)
_STEPS = 127  # The shades of colour on each side of zero.
_COLOURS = np.concatenate(
    [np.linspace(_BLUE, _WHITE, _STEPS, endpoint=False), np.linspace(_WHITE, _RED, _STEPS + 1)]
).round().astype(np.uint8)  # fmt: skip
Field = NDArray[np.float32]


class Sketch:
    """Draws four `panels` of channel 0 for each sample: input, truth, prediction and error.

    Truth and prediction share a scale, and the error has the same span around zero. There are
    none if the fields are not 1-D or 2-D.
    """

    def __init__(self, given: Any, truth: Any, prediction: Any) -> None:
        self.panels: Pixels | None = None
        if not (_is_drawable(truth) and _is_drawable(prediction)):
            return
        truths, guesses = _channel(truth), _channel(prediction)
        inputs = _channel(given) if _is_drawable(given) else np.zeros_like(truths)
        images = []
        with np.errstate(all="ignore"):  # A diverged prediction is drawn too.
            for x, y, guess in zip(inputs, truths, guesses, strict=False):
                (x_middle, x_half), (middle, half) = _span(x), _span(y)
                scaled = [(x - x_middle) / x_half, (y - middle) / half, (guess - middle) / half]
                for field in (*scaled, (guess - y) / half):
                    draw = _curve if field.ndim == 1 else _map
                    images.append(draw(np.nan_to_num(field).clip(-1, 1)))
        self.panels = np.stack(images).transpose(0, 3, 1, 2)


def _is_drawable(field: Any) -> bool:
    return isinstance(field, Tensor) and field.ndim in (3, 4) and field.numel() > 0


def _channel(field: Tensor) -> Field:
    first = field.detach()[:MOST_SAMPLES, 0]
    return (first.abs() if first.is_complex() else first).float().cpu().numpy()


def _span(field: Field) -> tuple[float, float]:
    """The middle of its finite values, and half of their range."""
    finite = field[np.isfinite(field)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return (high + low) / 2, (high - low) / 2 or 1.0


def _map(field: Field) -> Pixels:
    rows, columns = (np.arange(_SIDE) * size // _SIDE for size in field.shape)
    shades = ((field + 1) * _STEPS).round().astype(np.intp)
    pixels: Pixels = _COLOURS.take(shades.take(columns, 1), 0).take(rows, 0)
    return pixels


def _curve(field: Field) -> Pixels:
    points = np.interp(np.linspace(0, len(field) - 1, _SIDE + 1), np.arange(len(field)), field)
    heights = (1 - 0.9 * points) * (_SIDE - 1) / 2
    top, bottom = np.minimum(heights[:-1], heights[1:]), np.maximum(heights[:-1], heights[1:])
    rows = np.arange(_SIDE)[:, None]
    inked = (rows >= top - 1) & (rows <= bottom + 1)
    return _COLOURS.take(np.where(inked, 0, _STEPS), 0)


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
