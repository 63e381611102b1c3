"""Weighted means that leave their values on the device until they are asked for."""

from typing import Any

import torch
from torch import Tensor

from treadle.compute import steps
from treadle.distributed.world import World
from treadle.system import devices

_MOST_PENDING = 256


class _Mean:
    def __init__(self) -> None:
        self.total = 0.0
        self.weight = 0.0
        self.values: list[Tensor] = []
        self.weights: list[float] = []

    def fold(self) -> None:
        """Sum the pending tensors into one, on their device."""
        device = next((v.device for v in self.values if not v.is_cpu), self.values[0].device)
        dtype = devices.widest_float(device)
        values = self.values
        if len({(value.dtype, value.device) for value in values}) > 1:
            values = [value.to(dtype=dtype).to(device) for value in values]
        weights = torch.tensor(self.weights, dtype=dtype, device="cpu").to(device)
        self.values, self.weights = [(torch.stack(values).to(dtype) * weights).sum()], [1.0]

    def sums(self) -> tuple[float, float]:
        if not self.values:
            return self.total, self.weight
        folded = _Mean()  # A copy, because reading must not change how later values are summed.
        folded.values, folded.weights = self.values, self.weights
        folded.fold()
        return self.total + devices.read(folded.values[0][None])[0], self.weight


class Averages:
    def __init__(self) -> None:
        self._means: dict[str, _Mean] = {}

    def add(self, name: str, value: steps.Scalar, weight: float) -> None:
        if (mean := self._means.get(name)) is None:
            mean = self._means[name] = _Mean()
        mean.weight += weight
        if isinstance(value, float):
            mean.total += value * weight
            return
        mean.values.append(value)
        mean.weights.append(weight)
        if len(mean.values) >= _MOST_PENDING:
            mean.fold()

    def compute(self, world: World) -> dict[str, float]:
        """The means over all ranks, matched by name."""
        totals: dict[str, tuple[float, float]] = {}
        for theirs in world.gather({name: mean.sums() for name, mean in self._means.items()}):
            for name, (total, weight) in theirs.items():
                before = totals.get(name, (0.0, 0.0))
                totals[name] = before[0] + total, before[1] + weight
        return {name: total / weight for name, (total, weight) in totals.items() if weight}

    def clear(self) -> None:
        self._means.clear()

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(vars(mean)) for name, mean in self._means.items()}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.clear()
        for name, saved in state.items():
            mean = self._means[name] = _Mean()
            vars(mean).update(saved)
            mean.values = [
                value.to(devices.widest_float(device)).to(device) for value in mean.values
            ]


class Notes:
    """Where `self.log` writes. Within a step, values wait here until the step is known to count."""

    def __init__(self, outside_steps: Averages | None = None) -> None:
        self._outside_steps = outside_steps
        self._prefix: str | None = None
        self.entries: list[tuple[str, steps.Scalar, float]] = []
        self.weight = 1.0

    def open(self, prefix: str) -> None:
        self._prefix, self.entries = prefix, []

    def close(self) -> None:
        self._prefix = None

    def add(self, name: str, value: Any) -> None:
        value = steps.scalar(value, name)
        if self._prefix is not None:
            self.entries.append((f"{self._prefix}{name}", value, self.weight))
        elif self._outside_steps is not None:
            self._outside_steps.add(f"train/{name}", value, 1.0)
