"""An optimiser's learning rates: the product of its schedulers, `lr_scale` and hooks' edits."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle.optim.schedulers import SchedulerAdapter, is_timms
from treadle.optim.settings import assign
from treadle.system import torch_private

#: Stands for a rate of 0, so that a course which passes through it can be scaled back up.
_TINY = 2.0**-100


def factors_between(before: Sequence[Any], now: Sequence[Any]) -> list[float]:
    """By group. One that has been added since, or has no rate, gets 1."""
    pairs = zip([*before, *now[len(before) :]], now, strict=False)
    return [1.0 if None in (a, b) else (float(b) or _TINY) / (float(a) or _TINY) for a, b in pairs]


class Rates:
    """Many schedulers set a rate anew from its base, so whatever else changes it rescales that."""

    def __init__(self, optimizer: Any, schedulers: Sequence[SchedulerAdapter]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers

    def read(self) -> list[Any]:
        """One that is a tensor is copied, as schedules write to it."""
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        return [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]

    def marks(self) -> list[Any]:
        """These change when the rates do, and take no wait for a device."""
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        return [(id(x), torch_private.version(x)) if isinstance(x, Tensor) else x for x in rates]

    def positions(self) -> list[Any]:
        return [getattr(one.raw, "last_epoch", None) for one in self._schedulers]

    def rescale(self, factors: Sequence[float], but: SchedulerAdapter | None = None) -> None:
        for scheduler in self._schedulers:
            if scheduler is not but:
                scheduler.rescale(factors)

    def _multiply(self, factors: Sequence[float], keys: Sequence[str]) -> None:
        for group, factor in zip(self._optimizer.param_groups, factors, strict=False):
            for key in group.keys() & keys:
                assign(group, key, group[key] * factor)

    def apply_scales(self) -> None:
        """timm leaves its layer decay to its own schedulers. Others may have applied it already."""
        groups = self._optimizer.param_groups
        scales = [group.get("lr_scale", 1.0) for group in groups]
        if set(scales) == {1} or any(is_timms(one.raw) for one in self._schedulers):
            return
        bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
        courses = [[float(group["lr"]) for group in groups], bases]
        if len(set(scales)) == 1:  # Then only the optimiser's own rate can tell.
            usual = self._optimizer.defaults.get("lr")
            is_applied = self._schedulers[0].raw is None and bases[0] != usual
        else:
            is_applied = any(_are_proportional(rates, scales) for rates in courses if any(rates))
        if not is_applied:
            self.rescale(scales)
            is_cycle = "max_lr" in groups[0]  # Its base is rescaled already.
            self._multiply(scales, ["lr"] if is_cycle else ["lr", "initial_lr"])

    def join_courses(self) -> None:
        """A scheduler that starts at the base rate goes on from where a later one has put that."""
        for one in self._schedulers[:-1]:
            own: Any = getattr(one.raw, "get_last_lr", list)()
            if own and own == getattr(one.raw, "base_lrs", None):
                one.rescale(factors_between(own, self.read()))

    def step(self, scheduler: SchedulerAdapter, metric: float | None) -> None:
        if len(self._schedulers) == 1:
            return scheduler.step(metric)
        before = self.read()
        scheduler.step(metric)
        self.rescale(factors := factors_between(before, self.read()), but=scheduler)
        if scheduler.on_plateau:
            earlier = [*scheduler.cuts, *[1.0] * len(factors)]
            scheduler.cuts = [a * b for a, b in zip(earlier, factors, strict=False)]

    def replay(self, counts: Sequence[int]) -> None:
        """Step each scheduler so often, from its start. A plateau scheduler's cuts still hold."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for scheduler, count in zip(self._schedulers, counts, strict=True):
                for _ in range(count):
                    self.step(scheduler, None)
        for scheduler in self._schedulers:
            if len(scheduler.cuts) == len(self._optimizer.param_groups):
                self.rescale(scheduler.cuts, but=scheduler)
                self._multiply(scheduler.cuts, ["lr"])


def _are_proportional(rates: Sequence[float], scales: Sequence[float]) -> bool:
    pairs = zip(rates, scales, strict=True)
    return all(math.isclose(rate * scales[0], rates[0] * scale) for rate, scale in pairs)
