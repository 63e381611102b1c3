"""The optimiser and the scheduler that the user made, as opposed to those built from the config."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from treadle.config import TrainConfig
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.errors import ConfigError
from treadle.optim import factory
from treadle.optim.optimizers import was_edited
from treadle.optim.phase import Phase

log = logging.getLogger(__name__)


class Given:
    """A trainer's `optimizer` and `scheduler` are set both by the user and by `fit`.

    What `fit` left there is built again for the next fit; what the user put there is kept.
    """

    def __init__(self, optimizer: Optimizer | None, scheduler: Any, config: TrainConfig) -> None:
        self.optimizer, self.scheduler = optimizer, _checked(scheduler)
        self._refuse_two_optimizers(config)
        self._refuse_two_schedulers(config)
        self.note(optimizer, scheduler)

    def note(self, optimizer: Any, scheduler: Any) -> None:
        """The two attributes hold these now."""
        self._noted = optimizer, scheduler

    def adopt(self, optimizer: Any, scheduler: Any) -> None:
        """Take whichever of the attributes has been assigned since it was noted."""
        if optimizer is not self._noted[0]:
            self.optimizer = optimizer
        if scheduler is not self._noted[1]:
            self.scheduler = _checked(scheduler)
            self.optimizer = self.optimizer or getattr(scheduler, "optimizer", None)
        self.note(optimizer, scheduler)

    @contextlib.contextmanager
    def with_built(self, scheduler: Any) -> Iterator[None]:
        """A scheduler that `build_optimizer` assigned counts as given, for this fit alone."""
        before = self.scheduler
        if scheduler is not self._noted[1]:
            self.scheduler = _checked(scheduler)
        try:
            yield
        finally:
            self.scheduler = before

    def warn_of_lost_edit(self, optimizer: Any) -> None:
        if (
            optimizer is self._noted[0]
            and optimizer is not self.optimizer
            and was_edited(optimizer)
        ):
            log.warning(
                "Each fit builds self.optimizer anew, so its edited learning rate is not used. "
                "Change it where it comes from, as in config.optimizer."
            )

    def check_used(self, phases: Sequence[Phase]) -> None:
        if self.scheduler is not None and all(phase.scheduler is None for phase in phases):
            raise ConfigError(
                "the scheduler belongs to an optimiser that the run does not use. Give the two "
                "together, or build it in build_scheduler."
            )
        # By its groups, which a wrapper such as Lookahead shares.
        used = [phase.optimizer.param_groups for phase in phases]
        if self.optimizer and not any(self.optimizer.param_groups is groups for groups in used):
            log.warning("The given optimiser is not used, since the trainer builds another.")

    def replaced(self, optimizer: Any, scheduler: Any) -> str | None:
        """The name of an attribute that has been assigned since it was noted."""
        if optimizer is not self._noted[0]:
            return "optimizer"
        return "scheduler" if scheduler is not self._noted[1] else None

    def optimizer_for(
        self, config: TrainConfig, model: nn.Module, besides: Mapping[str, nn.Module] | None = None
    ) -> Optimizer:
        self._refuse_two_optimizers(config)
        return self.optimizer or factory.build_optimizer(config.optimizer, model, besides=besides)

    def scheduler_for(self, config: TrainConfig, optimizer: Optimizer) -> Any:
        self._refuse_two_schedulers(config)
        belongs = getattr(self.scheduler, "optimizer", optimizer) is optimizer
        return self.scheduler if belongs else None

    def _refuse_two_optimizers(self, config: TrainConfig) -> None:
        if self.optimizer is not None and config.optimizer != DEFAULT_OPTIMIZER:
            raise ConfigError("there is an optimiser in the config and another given. Keep one.")

    def _refuse_two_schedulers(self, config: TrainConfig) -> None:
        if self.scheduler is not None and "class" in (config.scheduler or {}):
            raise ConfigError("there is a scheduler in the config and another given. Keep one.")


def _checked(scheduler: Any) -> Any:
    if scheduler is not None and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        try:
            inspect.signature(scheduler.step).bind()
        except (AttributeError, TypeError):
            raise ConfigError(
                f"the trainer's scheduler is a {type(scheduler).__name__}, which has no step() "
                "without arguments. self.scheduler is for the learning rate: keep any other kind, "
                "such as a noise scheduler, under another name."
            ) from None
    return scheduler
