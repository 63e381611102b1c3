"""What a trainer hands to the loop, in place of itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from treadle.checkpoint.attributes import find_modules
from treadle.config import TrainConfig
from treadle.config.length import RunLength
from treadle.optim.phase import Phase
from treadle.state import State

Step = Callable[[Any], Any]
#: Gives this rank's numbered batches of one training epoch, on the device.
Survey = Callable[[], Iterator[tuple[int, Any]]]


@dataclass
class Recipe:
    """It is made anew for each call of the trainer, whose attributes may have been edited."""

    config: TrainConfig
    device: torch.device
    state: State
    scheduled: dict[str, float]
    model: nn.Module
    train_loader: Any
    valid_loader: Any
    #: Searched for modules to move, and for state to save.
    attributes: dict[str, Any]
    callbacks: list[Any]
    hooks: Mapping[str, list[Callable[..., Any]]]
    phases: Callable[[RunLength], list[Phase]]
    train_step: Step
    valid_step: Step
    predict_step: Step
    batch_weight: Step
    #: Whether `batch_weight` is the default one.
    weighs_by_rows: bool
    valid_metrics: Callable[[], Mapping[str, Any]]
    #: None if the trainer draws nothing.
    log_pictures: Callable[[Any, str], None] | None

    # The rest is for the built-in subclasses, so that the public hooks stay free for their users.

    #: The part of the model that `ema` averages, if not all of it.
    averaged: nn.Module | None = None
    #: Takes out of `init_from`'s checkpoint what belongs with the model's weights.
    inherit: Callable[[dict[str, Any]], None] | None = None
    #: Runs after any checkpoint is restored, and before the first step or evaluation.
    prepare: Callable[[Survey], None] | None = None
    after_step: Callable[[], None] | None = None
    #: Gives further figures of a set, from this rank's share of its batches.
    whole_set: Callable[[Iterable[Any]], Any] | None = None
    #: Draws a set's figures, along with its pictures.
    draw_figures: Callable[[str, Mapping[str, float]], None] | None = None

    def modules(self) -> dict[str, nn.Module]:
        """The model, and the modules that the trainer holds just now."""
        return {"model": self.model} | find_modules(self.attributes, self.callbacks)
