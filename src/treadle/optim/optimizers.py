"""An optimiser with its scheduler: stepping the scheduler, saving both, and changed settings."""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from treadle.data.batches import leaves, map_leaves
from treadle.distributed.collectives import local
from treadle.errors import ConfigError
from treadle.optim import layouts, matching
from treadle.optim.phase import Phase
from treadle.system.devices import host_copy

Settings = list[dict[str, Any]]
# These say how torch computes a step on this machine, so a checkpoint has no say in them.
_MECHANICS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# What an instance was before its first fit, and what that fit left.
_history: "weakref.WeakKeyDictionary[Any, tuple[Any, Any]]" = weakref.WeakKeyDictionary()


def _settings(optimizer: Optimizer) -> Settings:
    groups = optimizer.param_groups
    return [_plain({k: v for k, v in g.items() if k not in _MECHANICS}) for g in groups]


def _plain(tree: Any) -> Any:
    """A copy without NumPy scalars, which schedulers written with np.cos leave behind."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # A scheduler writes into a rate that is a tensor.
            return leaf.detach().clone()
        return leaf.item() if isinstance(leaf, np.generic) else copy.copy(leaf)

    return map_leaves(plain, tree)


def _same(a: Any, b: Any) -> bool:
    return repr(a) == repr(b) if isinstance(a, Tensor) else bool(a == b)


def _rewind(optimizer: Optimizer) -> None:
    """Undo what an earlier fit's schedules did to an instance, but keep the user's own edits."""
    if optimizer in _history:
        initial, left = _history.pop(optimizer)
        with _same_rate_tensors(optimizer):
            for group, first, last in zip(optimizer.param_groups, initial, left, strict=False):
                if not _same(group["lr"], last["lr"]) and "initial_lr" in group:
                    group["initial_lr"] = group["lr"]
                group.update({k: v for k, v in first.items() if _same(group.get(k), last.get(k))})


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For a trial run, which must not count as an earlier fit."""
    before = dict(_history)
    try:
        yield
    finally:
        _history.clear()
        _history.update(before)


@contextlib.contextmanager
def _same_rate_tensors(optimizer: Optimizer) -> Iterator[None]:
    """Groups may share a rate that is a tensor, and the user may hold it."""
    before = [group.get("lr") for group in optimizer.param_groups]
    yield
    for group, rate in zip(optimizer.param_groups, before, strict=True):
        if isinstance(rate, Tensor) and isinstance(group["lr"], Tensor):
            group["lr"] = rate.copy_(group["lr"])


def was_edited(optimizer: Optimizer | None) -> bool:
    """Whether a learning rate has been changed since a fit left it."""
    if optimizer is None or optimizer not in _history:
        return False
    pairs = zip(optimizer.param_groups, _history[optimizer][1], strict=False)
    return not all(_same(now.get("lr"), left.get("lr")) for now, left in pairs)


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
            _rewind(phase.optimizer)
            phase.scheduler = build(phase.optimizer)
            phase.frequency = phase.frequency or (section or {}).get("frequency")
        else:
            phase.scheduler, phase.frequency = owner.scheduler, owner.frequency


class Scheduled:
    """An optimiser and its scheduler, if it has one."""

    def __init__(self, phase: Phase, known: Mapping[str, Tensor]) -> None:
        optimizer, scheduler, frequency = phase.optimizer, phase.scheduler, phase.frequency
        self.optimizer, self.scheduler = optimizer, scheduler
        self._names = matching.group_names(optimizer, known)
        self.on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        self.frequency = frequency or ("validation" if self.on_plateau else "step")
        if scheduler is None:
            self.frequency = "never"
        elif getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise ConfigError(
                "the scheduler belongs to another optimiser. Pass that one too, as optimizer=."
            )
        elif self.on_plateau and self.frequency != "validation":
            if self.frequency == "step":
                raise ConfigError("a plateau scheduler needs a metric: use frequency: validation.")
            self.frequency = "validation"
        _rewind(optimizer)
        if scheduler is not None and scheduler in _history:
            scheduler.load_state_dict(_history.pop(scheduler)[0])
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.initial = _settings(optimizer)
        self._initial_schedule = self._schedule()
        self._steps = 0

    def __str__(self) -> str:
        return type(self.optimizer).__name__ + (f" ({self._kind()})" if self.scheduler else "")

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put back the settings, the moments and the schedule afterwards."""
        optimizer, schedule = self.optimizer, self._schedule()
        groups = [(group, dict(group)) for group in optimizer.param_groups]
        states = {param: dict(state) for param, state in optimizer.state.items()}
        rates = [group.get("lr") for group in optimizer.param_groups]
        tensors = [local(x) for x in leaves([*states.values(), rates]) if isinstance(x, Tensor)]
        values = [host_copy(tensor) for tensor in tensors]
        try:
            yield
        finally:
            for group, settings in groups:
                group.update(settings)
            optimizer.state.clear()
            optimizer.state.update(states)
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
            if schedule is not None:
                self.scheduler.load_state_dict(schedule)

    def release(self) -> None:
        _history[self.optimizer] = self.initial, _settings(self.optimizer)
        if self._initial_schedule is not None:
            _history[self.scheduler] = self._initial_schedule, None

    def step(self, metric: float | None = None) -> None:
        scheduler = self.scheduler
        self._steps += 1
        # A skipped update still counts as a step, which torch would warn about.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if self.on_plateau:
            scheduler.step(metric)
        elif not isinstance(scheduler, lr_scheduler.OneCycleLR) or (
            scheduler.last_epoch < scheduler.total_steps  # A loader may exceed its length.
        ):
            scheduler.step()

    def _schedule(self) -> Any:
        stateful = hasattr(self.scheduler, "state_dict")
        return _plain(self.scheduler.state_dict()) if stateful else None

    def _kind(self) -> str:
        return f"{type(self.scheduler).__name__} per {self.frequency}"

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        return {
            "class": type(self.optimizer).__name__,
            "optimizer": state | {"param_groups": _plain(state["param_groups"])},
            "names": self._names,
            "dtypes": matching.dtypes(self.optimizer),
            "initial": self.initial,
            "scheduler_class": self._kind(),
            "scheduler": self._schedule(),
            "initial_scheduler": self._initial_schedule,
            "scheduler_steps": self._steps,
        }

    def load_state_dict(
        self, state: Mapping[str, Any], counts: Mapping[str, int], unscheduled: Collection[str]
    ) -> list[str]:
        """Continue from an aligned `state`, but with the settings that this run was given.

        A setting has changed if its initial value has. Those that are `unscheduled` now go back
        to that value. Returns the changes, in words.
        """
        with _same_rate_tensors(self.optimizer):
            return self._load(state, counts, unscheduled)

    def _load(
        self, state: Mapping[str, Any], counts: Mapping[str, int], unscheduled: Collection[str]
    ) -> list[str]:
        changes, saved_groups = [], state["optimizer"]["param_groups"]
        edited = self._edited_schedule(state)
        rescheduled = self._kind() != state["scheduler_class"] or bool(edited)
        groups = []
        for now, new, old, saved in zip(
            self.optimizer.param_groups, self.initial, state["initial"], saved_groups, strict=True
        ):
            changed = {key: value for key, value in new.items() if not _same(value, old.get(key))}
            changes += [f"{k}: {old.get(k)} -> {v}" for k, v in changed.items() if k in old]
            if "lr" in changed and self.scheduler is not None:
                if self.on_plateau and old["lr"]:
                    changed["lr"] = new["lr"] * saved["lr"] / old["lr"]  # Its cuts still hold.
                else:
                    rescheduled = True
            mechanics = {key: now[key] for key in _MECHANICS[1:] if key in now}
            reset = {key: new[key] for key in unscheduled if key in new}
            groups.append(saved | changed | reset | mechanics)
        self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})
        matching.undo_casts(state, self.optimizer)
        layouts.match(self.optimizer)  # A checkpoint's tensors are all contiguous.
        self._steps = state["scheduler_steps"]
        if not rescheduled:
            if self._initial_schedule is not None:
                self.scheduler.load_state_dict(state["scheduler"])
            return list(dict.fromkeys(changes))
        self._reschedule(state, counts)
        return [*dict.fromkeys(changes), f"scheduler: now {self._kind()}, at the saved position"]

    def _edited_schedule(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The scheduler's changed settings. Versions of torch differ in which keys there are."""
        before, now = state["initial_scheduler"] or {}, self._initial_schedule or {}
        return {k: v for k, v in now.items() if k in before and repr(v) != repr(before[k])}

    def _reschedule(self, state: Mapping[str, Any], counts: Mapping[str, int]) -> None:
        if self.on_plateau and self._kind() == state["scheduler_class"]:
            self.scheduler.load_state_dict(state["scheduler"] | self._edited_schedule(state))
            return
        # Run the new schedule from its start, so that it stands where it would have stood.
        for group, initial in zip(self.optimizer.param_groups, self.initial, strict=True):
            group.update(_plain(initial))
        count, self._steps = counts.get(self.frequency, self._steps), 0
        if self.scheduler is not None and not self.on_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for _ in range(count):
                    self.step()

    def align(self, state: dict[str, Any]) -> None:
        """Refuse a saved state that does not fit, and put it in the order of the parameters."""
        matching.align(state, self.optimizer, self._names)
