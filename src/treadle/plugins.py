"""Plugins are for a trainer that is itself meant to be subclassed, as the built-in ones are."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from torch import nn

from treadle.task import Task
from treadle.values import Illustrated, Weighted

__all__ = ["Illustrated", "Plugin", "Weighted"]
T = TypeVar("T", bound=Task)


class Plugin(Generic[T]):
    """Behaviour that a trainer's subclasses cannot switch off by overriding a hook.

    Keep an instance in any attribute of the trainer. It may have a callback's hooks, which run
    before the trainer's own, and it may override the methods below.
    """

    #: Whether validation gets the loader's batches whole, in spite of a set's `micro_batch`.
    whole_batches = False
    #: Whether `batch_weight` suits a loader's batches, and not only those that steps are given.
    weighs_loader_batches = True
    #: Whether the trainer vouches that its loss is a mean over `batch_weight`.
    makes_means = False

    def set_metric(self, trainer: T) -> Any:
        """An object like those of `valid_metrics`, whose `compute` gives a dict of metrics."""

    def branches(self, trainer: T) -> tuple[bool, ...]:
        """What the step decides from the counters. `cuda_graph` records each outcome apart.

        A plugin that gives any answers for all of its attributes, which are then not watched.
        """
        return ()

    def ema_module(self, trainer: T) -> nn.Module | None:
        """The submodule of the model that `ema` follows, if not the whole model."""
        return None

    def on_init_from(self, trainer: T, checkpoint: dict[str, Any]) -> None:
        """Take from `init_from`'s checkpoint whatever belongs with the model's weights."""

    def prepare(self, trainer: T, batches: Iterable[tuple[int, Any]]) -> None:
        """Runs at the start of every call, such as `fit` or `predict`, after weights are loaded.

        `batches` is this rank's share of a training epoch, on the device, and each has its number
        among all ranks' batches. Nothing is loaded unless it is iterated.
        """

    def score_set(self, trainer: T, batches: Iterable[Any]) -> Mapping[str, Any]:
        """More metrics of a validation set, from this rank's batches on the device.

        It runs after the set's `valid_step`s. The ranks' results are averaged by their samples.
        """
        return {}
