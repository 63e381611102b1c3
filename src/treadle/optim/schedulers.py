"""The one adapter through which the loop reaches a learning-rate scheduler."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from treadle.errors import ConfigError
from treadle.optim import passed
from treadle.optim.multi import members_of
from treadle.optim.phase import Phase
from treadle.optim.settings import load_scheduler, nested_schedulers, scheduler_state
from treadle.system import torch_private

log = logging.getLogger(__name__)
_CYCLING = (
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
# The lists in which schedulers keep each group's starting rate.
_BASES = ("base_lrs", "base_values", "_last_lr")


class SchedulerRules(NamedTuple):
    #: The trainer's own `step_scheduler`, if it has one.
    own_step: Callable[[Any, float | None], None] | None
    total_steps: int | None
    is_main: bool


def is_timms(scheduler: Any) -> bool:
    """Such a one is told the count of epochs or of updates, and sets the rates from that alone."""
    return hasattr(scheduler, "step_update")


def plateau_of(scheduler: Any) -> Any:
    """The ReduceLROnPlateau that it is, or that it passes a metric on to."""
    inner = getattr(scheduler, "lr_scheduler", None) if is_timms(scheduler) else scheduler
    return inner if isinstance(inner, lr_scheduler.ReduceLROnPlateau) else None


def step_as_usual(scheduler: Any, count: int, metric: float | None) -> None:
    """`count` includes this step."""
    if is_timms(scheduler):
        by_epoch = getattr(scheduler, "t_in_epochs", True)
        (scheduler.step if by_epoch else scheduler.step_update)(count, metric)
    elif plateau_of(scheduler):
        scheduler.step(metric)
    elif not isinstance(scheduler, lr_scheduler.OneCycleLR) or (
        scheduler.last_epoch < scheduler.total_steps  # A loader may exceed its length.
    ):
        scheduler.step()


class SchedulerAdapter:
    """`raw` is the scheduler, or None. It is stepped at each `step`, `epoch` or `validation`."""

    def __init__(
        self, scheduler: Any, optimizer: Optimizer, frequency: str | None, rules: SchedulerRules
    ) -> None:
        if not passed.belongs_to(scheduler, optimizer):
            raise ConfigError(
                "the scheduler belongs to another optimiser. Pass that one too, as optimizer=."
            )
        passed.check_scheduler(scheduler, has_own_step=rules.own_step is not None)
        self.raw, self._optimizer, self._rules = scheduler, optimizer, rules
        self.plateau = plateau_of(scheduler)
        if self.plateau and frequency == "step":
            raise ConfigError("a plateau scheduler needs a metric: use frequency: validation.")
        #: Whether its course depends on metrics, and so cannot be run again from the start.
        self.on_plateau = bool(self.plateau or (rules.own_step and frequency == "validation"))
        by_epoch = is_timms(scheduler) and getattr(scheduler, "t_in_epochs", True)
        self.frequency = frequency or ("epoch" if by_epoch else "step")
        if self.on_plateau:
            self.frequency = "validation"
        if scheduler is None:
            self.frequency = "never"
        else:
            passed.rewind_scheduler(scheduler, optimizer)
        self.initial = self.state()
        self.steps = 0

        kinds = nested_schedulers(scheduler)
        cycles = is_timms(scheduler) or any(isinstance(one, _CYCLING) for one in kinds)
        overwrites = (cycles and not self.plateau) or isinstance(scheduler, lr_scheduler.LambdaLR)
        self._watches_edits = rules.is_main and overwrites
        self._watches_fall = rules.is_main and frequency is None and self.frequency == "step"
        self._watches_fall &= not cycles
        #: The rates as its last step left them, and the highest so far.
        self._left: list[Any] = []
        self._peak = 0.0

    def __str__(self) -> str:
        return f"{type(self.raw).__name__} per {self.frequency}"

    def step(self, metric: float | None = None, replaying: bool = False) -> None:
        self.steps += 1
        for one in [self._optimizer, *members_of(self._optimizer)]:
            torch_private.count_as_stepped(one)  # A skipped update is still a step.
        before = self._rates()
        if self._rules.own_step:
            self._rules.own_step(self.raw, metric)
        else:
            step_as_usual(self.raw, self.steps, metric)
        if (self._watches_edits or self._watches_fall) and not replaying:
            self._warn(before, self._rates())

    def _rates(self) -> list[float]:
        """Without those that are tensors, which could take a wait to read."""
        rates = [group["lr"] for group in self._optimizer.param_groups]
        return [rate for rate in rates if isinstance(rate, float)]

    def _warn(self, before: list[float], now: list[float]) -> None:
        kind = type(self.raw).__name__
        if self._watches_edits and before[: len(self._left)] != self._left:
            self._watches_edits = False
            log.warning("A learning rate was edited, but %s sets it anew at each step.", kind)
        self._left, self._peak = now, max([self._peak, *before])
        is_early = self.steps < (self._rules.total_steps or float("inf")) / 2
        if self._watches_fall and is_early and now and max(now) < 0.011 * self._peak:
            self._watches_fall = False
            log.warning(
                "%s has cut the learning rate to %.2g after %d steps. If it counts epochs, set "
                "scheduler.frequency to epoch; if this is meant, to step.",
                *(kind, max(now), self.steps),
            )

    def adopt_groups(self, before: int) -> None:
        """Groups beyond the first `before` follow the last one's course, from their own rates."""
        groups = self._optimizer.param_groups
        last = groups[before - 1]
        for group in groups[before:] if self.raw is not None and "initial_lr" in last else ():
            ratio = group.setdefault("initial_lr", group["lr"]) / (last["initial_lr"] or 1)
            for key in last.keys() - group.keys() - {"name", "lr_scale", "param_names"}:
                group[key] = last[key] * ratio if key.endswith("_lr") else last[key]
        rates = [group.get("initial_lr", group["lr"]) for group in groups[before:]]
        for name, entries in self._lists_by_group(before):
            entries += rates if name in _BASES else entries[-1:] * len(rates)

    def drop_groups(self, before: int, now: int) -> None:
        for _, entries in self._lists_by_group(before):
            del entries[now:]

    def _lists_by_group(self, groups: int) -> Iterator[tuple[str, list[Any]]]:
        for scheduler in nested_schedulers(self.raw):
            for name, value in getattr(scheduler, "__dict__", {}).items():
                per_group = name in _BASES or name.endswith(("_lrs", "_lambdas", "warmup_steps"))
                if per_group and isinstance(value, list) and len(value) == groups:
                    yield name, value

    def state(self) -> Any:
        return scheduler_state(self.raw)

    def load(self, state: Any, steps: int) -> None:
        self.steps = steps
        if state is not None and self.initial is not None:
            load_scheduler(self.raw, state)

    def replay(self, steps: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(steps):
                self.step(replaying=True)


def attach_schedulers(
    phases: Sequence[Phase], build: Callable[[Optimizer], Any], section: Mapping[str, Any] | None
) -> None:
    """Give one scheduler to each optimiser whose phases bring none."""
    for phase in phases:
        first, *_ = sharing = [other for other in phases if other.optimizer is phase.optimizer]
        if phase is not first:
            continue
        owner = next((other for other in sharing if other.scheduler is not None), None)
        if owner is None:
            passed.rewind(phase.optimizer)
            phase.scheduler = build(phase.optimizer)
            phase.frequency = phase.frequency or (section or {}).get("frequency")
        else:
            phase.scheduler, phase.frequency = owner.scheduler, owner.frequency
