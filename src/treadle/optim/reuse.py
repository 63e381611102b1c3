"""The optimiser and the scheduler that the user made, and their use in one fit after another."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch.optim import Optimizer, lr_scheduler

from treadle.config import TrainConfig
from treadle.config.edits import EarlierJobs
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.errors import ConfigError
from treadle.optim.groups import (
    Settings,
    as_one,
    as_text,
    assign,
    load_scheduler,
    members_of,
    same,
    settings_of,
)
from treadle.optim.phase import Phase, stepped
from treadle.system.snapshot import Snapshot

# A run compares its initial settings with its checkpoint's, so it must find them as they were
# built. These have an optimiser's before and after its last fit, and a scheduler's state before.
_optimizers: WeakKeyDictionary[Any, tuple[Settings, Settings]] = WeakKeyDictionary()
_schedulers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
# Some schedulers keep no count of their own, and are told it at each step.
_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class _Holder(Protocol):
    optimizer: Any
    scheduler: Any


class GivenOptimizer:
    """A trainer's `optimizer` and `scheduler` are set both by the user and by `fit`.

    What the user put there is kept. What `fit` left there is built again for the next fit.
    """

    def __init__(self, holder: _Holder) -> None:
        self._holder = holder
        self.optimizer, self._scheduler = holder.optimizer, holder.scheduler
        self.note_attributes()
        #: For each group of an optimiser that `fit` built, this has the rate as built and as edited
        #: since.
        self._edits: dict[int, tuple[Any, Any]] = {}

    def note_attributes(self) -> None:
        """Whatever the two attributes hold now is not a new assignment of the user's."""
        self._left_optimizer, self._left_scheduler = self._holder.optimizer, self._holder.scheduler

    def reset_attributes(self) -> None:
        """Leave only the user's own in the two attributes."""
        holder, left = self._holder, self._left_optimizer
        if holder.optimizer is not left:
            self.optimizer = as_one(holder.optimizer)
        elif left is not self.optimizer and left is not None:
            built, last = _optimizers.get(left, ([], []))
            for index, groups in enumerate(zip(built, last, left.param_groups, strict=False)):
                first, before, now = (group.get("lr") for group in groups)
                if not same(now, before):
                    self._edits[index] = self._edits.get(index, (first,))[0], now
        self._scheduler = self.scheduler
        self.optimizer = self.optimizer or optimizer_of(self._scheduler)
        holder.optimizer, holder.scheduler = self.optimizer, self._scheduler
        self.note_attributes()

    @property
    def scheduler(self) -> Any:
        """The user's scheduler. One that `build_optimizer` has just assigned counts too."""
        assigned = self._holder.scheduler is not self._left_scheduler
        return self._holder.scheduler if assigned else self._scheduler

    def keep_edits(self, optimizer: Any) -> None:
        """A rate that was edited between two fits holds, unless it is now built otherwise."""
        edits, self._edits = self._edits, {}
        for index, group in enumerate(optimizer.param_groups):
            if index in edits and same(group["lr"], edits[index][0]):
                assign(group, "lr", edits[index][1])
                self._edits[index] = edits[index]

    def check_used(self, phases: Sequence[Phase]) -> None:
        if self.scheduler is not None and all(phase.scheduler is None for phase in phases):
            raise ConfigError(
                "the scheduler belongs to an optimiser that the run does not use. Give the two "
                "together, or build it in build_scheduler."
            )
        # Optimisers are told by their groups, which a wrapper such as Lookahead shares.
        used = [member.param_groups for phase in phases for member in members_of(phase.optimizer)]
        passed_groups = getattr(members_of(self.optimizer)[0], "param_groups", None)
        if passed_groups is not None and not any(passed_groups is groups for groups in used):
            raise ConfigError(
                "an optimiser was passed, but build_optimizer or phases makes another. Keep one."
            )


def refuse_two(config: TrainConfig, optimizer: Any = None, scheduler: Any = None) -> None:
    if optimizer is not None and config.optimizer != DEFAULT_OPTIMIZER:
        raise ConfigError("there is an optimiser in the config and another given. Keep one.")
    if scheduler is not None and any(
        "class" in section for section in sections_of(config.scheduler)
    ):
        raise ConfigError("there is a scheduler in the config and another given. Keep one.")


def sections_of(section: Any) -> list[dict[str, Any]]:
    return section if isinstance(section, list) else [section] if section else []


def optimizer_of(schedulers: Any) -> Any:
    optimizers = (getattr(entry.scheduler, "optimizer", None) for entry in stepped(schedulers))
    return next(filter(None, optimizers), None)


def schedulers_for(optimizer: Any, given: Any) -> Any:
    """The passed schedulers that belong to this optimiser, and what any passed factories make for
    it.
    """
    made = [
        entry._replace(scheduler=entry.scheduler(optimizer))
        if is_factory(entry.scheduler)
        else entry
        for entry in stepped(given)
    ]
    matching = [spec for spec in made if belongs_to(spec.scheduler, optimizer)]
    return (
        matching[0].scheduler
        if len(matching) == 1 and matching[0][1:] == (None, None)
        else matching or None
    )


def is_factory(given: Any) -> bool:
    """A class, a `functools.partial` or any function, in place of an instance."""
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def belongs_to(scheduler: Any, optimizer: Any) -> bool:
    owner = getattr(scheduler, "optimizer", optimizer)
    return any(owner is candidate for candidate in (optimizer, *members_of(optimizer)))


def check_scheduler(scheduler: Any, has_own_step: bool) -> None:
    known = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) or hasattr(
        scheduler, "step_update"
    )
    if scheduler is None or known or has_own_step or is_factory(scheduler):
        return
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        raise ConfigError(
            f"the trainer's scheduler is a {type(scheduler).__name__}, which has no step() "
            "without arguments. If it is for the learning rate, define step_scheduler(self, "
            "scheduler, metric). Keep any other kind, such as a noise scheduler, under another "
            "name."
        ) from None


def note_fit(optimizer: Optimizer, initial: Settings, adapters: Sequence[Any]) -> None:
    """A fit has ended, which began with these settings and had these schedulers' adapters."""
    _optimizers[optimizer] = initial, settings_of(optimizer)
    for adapter in [adapter for adapter in adapters if adapter.initial is not None]:
        _schedulers[adapter.raw], _steps[adapter.raw] = adapter.initial, adapter.steps


def steps_taken(scheduler: Any) -> int:
    """How often earlier runs have stepped a scheduler."""
    return _steps[scheduler] if scheduler in _steps else 0  # noqa: SIM401


def keeping_notes() -> Snapshot:
    """Take a snapshot of the notes on earlier fits, since a trial run must not count as the last
    fit.
    """
    return Snapshot().entries(_optimizers).entries(_schedulers).entries(_steps)


def rewind(optimizer: Optimizer) -> Settings:
    """Undo what an earlier fit's schedules did, but keep the user's own edits since.

    Returns the settings as it has found them.
    """
    initial, left = _optimizers.pop(optimizer, ([], []))
    as_found = settings_of(optimizer)
    for group, first, last in zip(optimizer.param_groups, initial, left, strict=False):
        edited = {key for key in first if not same(group.get(key), last.get(key))}
        for key in first.keys() - edited:
            assign(group, key, first[key])
        if "lr" in edited and "initial_lr" in group:
            assign(group, "initial_lr", group["lr"])
    return as_found


def take_up(scheduler: Any, optimizer: Optimizer, as_left: Settings, earlier: EarlierJobs) -> None:
    """Let a scheduler of an earlier fit go on from where that fit has left it.

    Call this after `rewind`.

    It is rewound too only if that fit's run is being resumed, since the checkpoint then moves it.
    """
    if scheduler not in _schedulers:
        return
    initial = _schedulers.pop(scheduler)
    if as_text(initial) in [as_text(state) for _, state in earlier.schedulers]:
        load_scheduler(scheduler, initial)
        del _steps[scheduler]
        if hasattr(scheduler, "base_lrs"):
            groups = getattr(scheduler, "optimizer", optimizer).param_groups
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
    else:
        for group, settings in zip(optimizer.param_groups, as_left, strict=True):
            for key in settings.keys() & {"lr", "initial_lr", "momentum", "betas"}:
                assign(group, key, settings[key])
