"""The optimiser and the scheduler that the user made, and their use in one fit after another."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer, lr_scheduler

from treadle.config import TrainConfig
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.errors import ConfigError
from treadle.optim.phase import Phase
from treadle.optim.settings import Settings, assign, load_scheduler, same, settings_of
from treadle.optim.several import as_one, members_of

log = logging.getLogger(__name__)
# A run compares its initial settings with its checkpoint's, so it must find them as they were
# built. These have an optimiser's before and after its last fit, and a scheduler's state before.
_optimizers: WeakKeyDictionary[Any, tuple[Settings, Settings]] = WeakKeyDictionary()
_schedulers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Given:
    """A trainer's `optimizer` and `scheduler` are set both by the user and by `fit`.

    What the user put there is kept. What `fit` left there is built again for the next fit.
    """

    def __init__(self, trainer: Any) -> None:
        self.optimizer, self.scheduler = trainer.optimizer, trainer.scheduler
        self.note(trainer)

    def note(self, trainer: Any) -> None:
        """Whatever the two attributes hold now is not a new assignment of the user's."""
        self._left_optimizer, self._left_scheduler = trainer.optimizer, trainer.scheduler

    def recall(self, trainer: Any) -> None:
        """Leave only the user's own in the two attributes."""
        left = self._left_optimizer
        if trainer.optimizer is not left:
            self.optimizer = as_one(trainer.optimizer)
        elif left is not self.optimizer and left is not None and _was_edited(left):
            log.warning(
                "Each fit builds self.optimizer anew, so its edited learning rate is not used. "
                "Change it where it comes from, as in config.optimizer."
            )
        self.scheduler = self.scheduler_of(trainer)
        self.optimizer = self.optimizer or getattr(self.scheduler, "optimizer", None)
        trainer.optimizer, trainer.scheduler = self.optimizer, self.scheduler
        self.note(trainer)

    def scheduler_of(self, trainer: Any) -> Any:
        """One that `build_optimizer` has just assigned counts too."""
        assigned = trainer.scheduler is not self._left_scheduler
        scheduler = trainer.scheduler if assigned else self.scheduler
        check_scheduler(scheduler, own_scheduler_step(trainer) is not None)
        return scheduler

    def check_used(self, trainer: Any, phases: Sequence[Phase]) -> None:
        if self.scheduler_of(trainer) is not None and all(p.scheduler is None for p in phases):
            raise ConfigError(
                "the scheduler belongs to an optimiser that the run does not use. Give the two "
                "together, or build it in build_scheduler."
            )
        # By its groups, which a wrapper such as Lookahead shares.
        used = [one.param_groups for phase in phases for one in members_of(phase.optimizer)]
        own = getattr(members_of(self.optimizer)[0], "param_groups", None)
        if own is not None and not any(own is groups for groups in used):
            log.warning("The given optimiser is not used, since the trainer builds another.")


def refuse_two(config: TrainConfig, optimizer: Any = None, scheduler: Any = None) -> None:
    if optimizer is not None and config.optimizer != DEFAULT_OPTIMIZER:
        raise ConfigError("there is an optimiser in the config and another given. Keep one.")
    if scheduler is not None and "class" in (config.scheduler or {}):
        raise ConfigError("there is a scheduler in the config and another given. Keep one.")


def is_factory(given: Any) -> bool:
    """A class, a `functools.partial` or any function, in place of an instance."""
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def belongs_to(scheduler: Any, optimizer: Any) -> bool:
    own = getattr(scheduler, "optimizer", optimizer)
    return any(own is one for one in (optimizer, *members_of(optimizer)))


def own_scheduler_step(trainer: Any) -> Callable[[Any, float | None], None] | None:
    method = trainer.step_scheduler
    return None if getattr(method, "__module__", None) == "treadle.trainer" else method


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


def note_fit(optimizer: Optimizer, initial: Settings, scheduler: Any, initial_state: Any) -> None:
    """A fit has ended, which began with these settings and this state."""
    _optimizers[optimizer] = initial, settings_of(optimizer)
    if initial_state is not None:
        _schedulers[scheduler] = initial_state


def rewind(optimizer: Optimizer) -> None:
    """Undo what an earlier fit's schedules did, but keep the user's own edits since."""
    initial, left = _optimizers.pop(optimizer, ([], []))
    for group, first, last in zip(optimizer.param_groups, initial, left, strict=False):
        edited = {key for key in first if not same(group.get(key), last.get(key))}
        for key in first.keys() - edited:
            assign(group, key, first[key])
        if "lr" in edited and "initial_lr" in group:
            assign(group, "initial_lr", group["lr"])


def rewind_scheduler(scheduler: Any, optimizer: Optimizer) -> None:
    if scheduler in _schedulers:
        load_scheduler(scheduler, _schedulers.pop(scheduler))
        if hasattr(scheduler, "base_lrs"):
            groups = getattr(scheduler, "optimizer", optimizer).param_groups
            scheduler.base_lrs = [group["initial_lr"] for group in groups]


def _was_edited(optimizer: Optimizer) -> bool:
    """Whether a learning rate has been changed since a fit left it."""
    _, left = _optimizers.get(optimizer, ([], []))
    pairs = zip(optimizer.param_groups, left, strict=False)
    return not all(same(now.get("lr"), last.get("lr")) for now, last in pairs)
