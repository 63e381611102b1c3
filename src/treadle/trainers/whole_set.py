"""A metric function's value on a whole set, which for F1 or AUC is no mean of its batches'."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.metrics import position
from treadle.plugins import Plugin
from treadle.task import Task

#: Of one rank's outputs and targets.
MOST_BYTES = 128 * 2**20


class WholeSet(Plugin[Task]):
    """For all of a trainer's metric functions, which share what is kept.

    Of a set that is too large, or whose batches differ in shape, it keeps the first batches. Those
    show whether the mean over the batches will do.
    """

    def __init__(self, functions: dict[str, Any], world: World) -> None:
        self._functions, self._world = functions, world
        self.reset()

    def set_metric(self, trainer: Task) -> Any:
        return self if self._functions else None

    def reset(self) -> None:
        #: The place, output and target of each batch; each function's value; and their weight.
        self._kept: list[tuple[int, Tensor, Tensor, dict[str, Any], Any]] = []
        self._bytes, self._is_whole = 0, True

    def add(self, output: Any, target: Any, values: dict[str, Any], weight: Any) -> None:
        self._is_whole &= (
            isinstance(output, Tensor) and isinstance(target, Tensor) and target.ndim > 0
        )
        if self._is_whole and self._kept:
            _, first, second, *_ = self._kept[0]
            self._is_whole = (first.shape[1:], second.shape[1:]) == (
                output.shape[1:],
                target.shape[1:],
            )
            self._is_whole &= self._bytes + output.nbytes + target.nbytes <= MOST_BYTES
        if self._is_whole:
            self._bytes += output.nbytes + target.nbytes
            self._kept.append(
                (
                    position.get()[0],
                    output.detach().clone(),
                    target,
                    values,
                    len(target) if weight is None else weight,
                )
            )

    def compute(self) -> dict[str, Any]:
        world, kept = self._world.data, self._kept
        self._kept = []
        if world.max([not self._is_whole or self._bytes > MOST_BYTES])[0]:
            world.jointly(lambda: self._check_means(kept))
            return {}
        device = kept[0][1].device if kept else "cpu"
        own = [
            (place, x.cpu(), y.cpu()) if world.size > 1 else (place, x, y)
            for place, x, y, *_ in kept
        ]
        everyones: list[Any] = sorted(
            (one for theirs in world.gather(own) for one in theirs), key=lambda one: one[0]
        )
        if len({(x.shape[1:], y.shape[1:]) for _, x, y in everyones}) != 1:
            return {}
        output, target = (torch.cat([one[n] for one in everyones]).to(device) for n in (1, 2))
        found = (
            {name: function(output, target) for name, function in self._functions.items()}
            if kept
            else None
        )
        return next(theirs for theirs in world.gather(_floats(found)) if theirs is not None)

    def _check_means(self, kept: list[Any]) -> None:
        counted = [one for one in kept if float(one[4])]
        for name, function in self._functions.items() if len(counted) > 1 else ():
            together = float(function(*(torch.cat([one[n] for one in kept]) for n in (1, 2))))
            weights = [float(one[4]) for one in counted]
            mean = sum(
                float(one[3][name]) * w for one, w in zip(counted, weights, strict=True)
            ) / sum(weights)
            if not math.isclose(together, mean, rel_tol=1e-2, abs_tol=1e-4):
                raise ConfigError(
                    f"the metric '{name}' is no mean over the targets, and the set is too large or "
                    "too ragged to keep. Collect what it needs in a treadle.metrics.Gathered, or "
                    "use an object with update and compute."
                )


def _floats(values: dict[str, Any] | None) -> dict[str, float] | None:
    return values and {name: float(value) for name, value in values.items()}
