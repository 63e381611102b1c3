"""The one adapter through which the loop reaches a learning-rate scheduler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from treadle.errors import ConfigError
from treadle.optim import given
from treadle.optim.phase import Phase
from treadle.optim.settings import plain
from treadle.system import torch_private


class SchedulerAdapter:
    """`raw` is the scheduler, or None. It is stepped at each `step`, `epoch` or `validation`."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, frequency: str | None) -> None:
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise ConfigError(
                "the scheduler belongs to another optimiser. Pass that one too, as optimizer=."
            )
        self.raw, self._optimizer = scheduler, optimizer
        self.on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if self.on_plateau and frequency == "step":
            raise ConfigError("a plateau scheduler needs a metric: use frequency: validation.")
        self.frequency = "validation" if self.on_plateau else frequency or "step"
        if scheduler is None:
            self.frequency = "never"
        else:
            given.rewind_scheduler(scheduler, optimizer)
        self.initial = self.state()
        self.steps = 0

    def __str__(self) -> str:
        return f"{type(self.raw).__name__} per {self.frequency}"

    def step(self, metric: float | None = None) -> None:
        scheduler = self.raw
        self.steps += 1
        torch_private.count_as_stepped(self._optimizer)  # A skipped update is still a step.
        if self.on_plateau:
            scheduler.step(metric)
        elif not isinstance(scheduler, lr_scheduler.OneCycleLR) or (
            scheduler.last_epoch < scheduler.total_steps  # A loader may exceed its length.
        ):
            scheduler.step()

    def state(self) -> Any:
        return plain(self.raw.state_dict()) if hasattr(self.raw, "state_dict") else None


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
            given.rewind(phase.optimizer)
            phase.scheduler = build(phase.optimizer)
            phase.frequency = phase.frequency or (section or {}).get("frequency")
        else:
            phase.scheduler, phase.frequency = owner.scheduler, owner.frequency
