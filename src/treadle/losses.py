"""Losses between fields on regular grids, shaped (batch, channel, *grid)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import ConfigError

__all__ = ["H1Loss", "LpLoss"]


def _per_axis(value: Any, d: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * d
    if len(values) != d:
        raise ConfigError(f"{name} needs one value, or one for each of {d} axes, but is {value}.")
    return values


class _FieldLoss(nn.Module):
    def __init__(self, d: int, p: float, relative: bool, measure: float | Sequence[float]) -> None:
        super().__init__()
        if d not in (1, 2, 3) or not 1 <= p < math.inf:
            raise ConfigError(f"d must be 1, 2 or 3 and p at least 1, but they are {d} and {p}.")
        self.d, self.p, self.relative = d, p, relative
        self.measure = _per_axis(measure, d, "measure")

    def _norm(self, field: Tensor, spacing: list[float]) -> Tensor:
        # Unlike a root of a sum, vector_norm has a finite gradient at zero.
        norm: Tensor = torch.linalg.vector_norm(field.flatten(-self.d), self.p, dim=-1)
        return norm

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        if prediction.shape != target.shape or target.ndim < self.d:
            raise ConfigError(
                f"the prediction has shape {tuple(prediction.shape)} and the target "
                f"{tuple(target.shape)}. They must be equal, and end in {self.d} grid axes."
            )
        dtype = torch.promote_types(
            torch.promote_types(prediction.dtype, target.dtype), torch.float32
        )
        error, target = prediction.to(dtype) - target.to(dtype), target.to(dtype)
        spacing = [m / n for m, n in zip(self.measure, target.shape[-self.d :], strict=True)]
        size = self._norm(error, spacing)
        if self.relative:
            return (size / (self._norm(target, spacing) + 1e-8)).mean()
        return size.mean() * math.pow(math.prod(spacing), 1 / self.p)


class LpLoss(_FieldLoss):
    """The Lp error of fields, as a mean over samples and channels.

    Args:
        d: How many of the last axes make up the grid.
        p: The order of the norm.
        relative: Whether to divide each error by the norm of its target.
        measure: The domain's length along each axis.
    """

    def __init__(
        self, d: int, p: float = 2, *, relative: bool = True, measure: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__(d, p, relative, measure)


class H1Loss(_FieldLoss):
    """The L2 error of fields and of their central differences, as a mean over samples and channels.

    Args:
        d: How many of the last axes make up the grid.
        relative: Whether to divide each error by the norm of its target.
        measure: The domain's length along each axis.
        periodic: Whether each axis wraps around. If not, its ends get one-sided differences.
    """

    def __init__(
        self,
        d: int,
        *,
        relative: bool = True,
        measure: float | Sequence[float] = 1.0,
        periodic: bool | Sequence[bool] = True,
    ) -> None:
        super().__init__(d, 2, relative, measure)
        self.periodic = _per_axis(periodic, d, "periodic")

    def _norm(self, field: Tensor, spacing: list[float]) -> Tensor:
        parts = [field]
        for axis, h, periodic in zip(range(-self.d, 0), spacing, self.periodic, strict=True):
            if periodic or field.shape[axis] < 2:
                parts.append((field.roll(-1, axis) - field.roll(1, axis)) / (2 * h))
            else:
                parts.extend(torch.gradient(field, spacing=h, dim=axis))
        return super()._norm(torch.cat(parts, -1), spacing)
