"""The one adapter through which the loop reaches a learning-rate scheduler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from treadle.config.edits import EarlierJobs
from treadle.config.length import RunLength
from treadle.config.monitored import Monitored
from treadle.errors import ConfigError
from treadle.optim import reuse
from treadle.optim.groups import (
    assign,
    load_scheduler,
    members_of,
    nested_schedulers,
    scheduler_state,
)
from treadle.optim.phase import Phase, SchedulerSpec, stepped
from treadle.system import torch_private

# The lists in which schedulers keep each group's starting rate.
_BASES = ("base_lrs", "base_values", "_last_lr")
#: Torch documents these as stepped after every batch.
_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
#: The names under which torch's and transformers' schedulers keep their length.
_LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps")


class SchedulerRules(NamedTuple):
    #: The trainer's own `step_scheduler`, if it has one.
    own_step: Callable[[Any, float | None], None] | None
    length: RunLength
    monitored: Monitored
    earlier: EarlierJobs
    #: Whether `check_trainer` has replaced the run's limits.
    is_shortened: bool


def is_timms(scheduler: Any) -> bool:
    """Whether a scheduler is timm's.

    Those are told the count of epochs or of updates, and set the rates from that alone.
    """
    return hasattr(scheduler, "step_update")


def plateau_of(scheduler: Any) -> Any:
    """The ReduceLROnPlateau that it is, or that it passes a metric on to."""
    inner = getattr(scheduler, "lr_scheduler", None) if is_timms(scheduler) else scheduler
    return inner if isinstance(inner, lr_scheduler.ReduceLROnPlateau) else None


def _spans(scheduler: Any, length: RunLength) -> bool:
    """Whether its length, or that of its parts together, is the run's number of steps."""
    parts = nested_schedulers(scheduler)
    settings = [getattr(part, "__dict__", {}) for part in parts]
    settings += [getattr(f, "keywords", {}) for x in parts for f in getattr(x, "lr_lambdas", ())]
    lengths = [
        entries[name] for entries in settings for name in _LENGTHS if type(entries.get(name)) is int
    ]
    return length.total("steps") in (*lengths, sum(lengths))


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

    def __init__(self, given: SchedulerSpec, optimizer: Optimizer, rules: SchedulerRules) -> None:
        scheduler, frequency, monitor = given
        if not reuse.belongs_to(scheduler, optimizer):
            raise ConfigError(
                "the scheduler belongs to another optimiser. Pass that one too, as optimizer=."
            )
        reuse.check_scheduler(scheduler, has_own_step=rules.own_step is not None)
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
        self.metric = monitor or rules.monitored.main
        if monitor and not self.on_plateau:
            raise ConfigError(f"{self} takes no metric, so it has no use for a monitor.")
        #: Whether its length is the run's, which it then follows if epochs change their length.
        self.spans_run = self.frequency == "step" and _spans(scheduler, rules.length)
        if scheduler is not None:
            self._check(frequency)
        self.initial, self.steps = self.state(), reuse.steps_taken(scheduler)
        #: What a plateau scheduler has done to each group's rate, as a factor.
        self.cuts: list[float] = []
        self._follow_momentum()

    def _check(self, given_frequency: str | None) -> None:
        length, mode = self._rules.length, self._rules.monitored.find_mode(self.metric)
        earlier, name = self._rules.earlier, type(self.raw).__name__
        is_resumed = str(self) in [description for description, _ in earlier.schedulers]
        if self.plateau and not is_resumed and mode not in (None, self.plateau.mode):
            raise ConfigError(
                f"the plateau scheduler has mode {self.plateau.mode}, but {self.metric} has mode "
                f"{mode}, so it would cut the rate while that improves. Give it mode {mode}, or "
                "name another metric in scheduler.monitor."
            )
        is_settled = self.plateau or is_timms(self.raw) or isinstance(self.raw, _BY_STEP)
        if length.config.max_epochs and not (given_frequency or is_settled or is_resumed):
            raise ConfigError(
                f"the run is limited in epochs, so {name} may count steps or epochs. Say which: "
                'set scheduler.frequency to step or epoch, or give it as (scheduler, "epoch"), '
                "which build_scheduler may return too."
            )
        total = length.total("epochs" if self.frequency == "epoch" else "steps")
        is_as_before = is_resumed and earlier.pass_steps == length.pass_steps
        is_checked = isinstance(self.raw, lr_scheduler.OneCycleLR) and not self._rules.is_shortened
        left = self.raw.total_steps - self.raw.last_epoch if is_checked else 0
        if is_checked and not is_as_before and total not in (None, left):
            raise ConfigError(
                f"{name} has {left} steps to go, but this run steps it {total} "
                "times. Mind that len(loader) ignores accumulation and ranks. Build it in "
                "build_scheduler with self.total_steps, or name it in the config without a length."
            )

    def __str__(self) -> str:
        return f"{type(self.raw).__name__} per {self.frequency}"

    def step(self, metric: float | None = None) -> None:
        self.steps += 1
        for optimizer in [self._optimizer, *members_of(self._optimizer)]:
            torch_private.count_as_stepped(optimizer)  # A skipped update is still a step.
        if self._rules.own_step:
            self._rules.own_step(self.raw, metric)
        else:
            step_as_usual(self.raw, self.steps, metric)
        self._follow_momentum()

    def _follow_momentum(self) -> None:
        """Among optimisers of both kinds, a cycle sets `momentum`, which for Adam is `betas`."""
        if getattr(self.raw, "cycle_momentum", False) and not getattr(self.raw, "use_beta1", True):
            for group in self._optimizer.param_groups:
                if "betas" in group:
                    assign(group, "betas", (group["momentum"], *group["betas"][1:]))

    def rescale(self, factors: Sequence[float]) -> None:
        """Multiply each group's course from here on. Its present rate is left alone."""
        groups, kinds = self._optimizer.param_groups, nested_schedulers(self.raw)
        for name, entries in self._lists_by_group(len(factors)):
            if name in (*_BASES, "max_lrs", "warmup_steps"):
                entries[:] = [x * factor for x, factor in zip(entries, factors, strict=True)]
        if any(isinstance(part, lr_scheduler.OneCycleLR) for part in kinds):
            for group, factor in zip(groups, factors, strict=False):
                group.update(
                    {key: group[key] * factor for key in ("initial_lr", "max_lr", "min_lr")}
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

    def state_dict(self) -> dict[str, Any]:
        return {
            "scheduler_class": str(self),
            "scheduler": self.state(),
            "initial_scheduler": self.initial,
            "scheduler_steps": self.steps,
            "scheduler_cuts": list(self.cuts),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.load(saved["scheduler"], saved["scheduler_steps"])
        self.cuts = list(saved["scheduler_cuts"])


def attach_schedulers(
    phases: Sequence[Phase],
    build: Callable[[Optimizer], Any],
    sections: Any,
    earlier: EarlierJobs,
) -> None:
    """Give schedulers to each optimiser whose phases bring none."""
    for phase in phases:
        first, *_ = sharing = [other for other in phases if other.optimizer is phase.optimizer]
        if phase is not first:
            continue
        owner = next((other for other in sharing if other.scheduler is not None), None)
        as_left = reuse.rewind(phase.optimizer)
        if owner is None:
            built = stepped(build(phase.optimizer), {"frequency": phase.frequency})
            phase.scheduler = stepped(built, sections) if built else None
        else:
            phase.scheduler, phase.frequency = owner.scheduler, owner.frequency
        for scheduler in phase.schedulers:
            reuse.take_up(scheduler.scheduler, phase.optimizer, as_left, earlier)
