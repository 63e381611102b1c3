"""Checks on what a trainer is given, made as early as each can be."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treadle.config import TrainConfig
from treadle.config.length import limits
from treadle.data.order import length_of
from treadle.data.sources import Source
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.loop import hooks
from treadle.loop.recipe import Recipe
from treadle.optim import factory
from treadle.optim.phase import Phase
from treadle.optim.schedules import ScheduledValues
from treadle.state import State

_OWN_ATTRIBUTES = {
    "config": TrainConfig,
    "device": torch.device,
    "state": State,
    "world": World,
    "scheduled": ScheduledValues,
    "callbacks": list,
}
_CALLED = ("phases", "batch_weight", "valid_metrics", "log_pictures")


def check_attributes(attributes: Mapping[str, Any]) -> None:
    for name, kind in _OWN_ATTRIBUTES.items():
        if name in attributes and not isinstance(attributes[name], kind):
            raise ConfigError(
                f"self.{name} is the trainer's own {kind.__name__}, but was replaced by a "
                f"{type(attributes[name]).__name__}. Keep yours under another name."
            )
    for name in _CALLED:
        if name in attributes and not callable(attributes[name]):
            raise ConfigError(f"self.{name} hides a method. Keep yours under another name.")


def check_recipe(recipe: Recipe) -> None:
    check_model(recipe.model)
    for step in (recipe.train_step, recipe.valid_step, recipe.predict_step):
        _check_step(step)
    _check_callbacks(recipe.callbacks)
    _check_hooks(recipe.hooks)
    _check_sections(recipe.config)
    named_sets(recipe.valid_loader)
    if recipe.train_loader is not None:
        check_training(recipe.config, recipe.train_loader)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be a torch.nn.Module, not {model!r:.60}.")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ConfigError(
                f"the model is already wrapped in {type(module).__name__}. Pass the plain module "
                "(its .module): Treadle handles DDP itself."
            )
    if hasattr(model, "_orig_mod"):
        raise ConfigError(
            "the model is wrapped by torch.compile, which would prefix every checkpoint key. Pass "
            "the plain module, with compile: true or after model.compile()."
        )


def _check_step(step: Callable[..., Any]) -> None:
    try:
        inspect.signature(step).bind("batch")
    except TypeError:
        raise ConfigError(
            f"{step.__name__}{inspect.signature(step)} must take the batch alone. In place of a "
            "batch_idx, read self.state.step; in place of an optimiser's index, self.state.phase."
        ) from None


def _check_hooks(methods: Mapping[str, list[Callable[..., Any]]]) -> None:
    for name, found in methods.items():
        arguments = ["metrics"] if name == "on_valid_end" else []
        try:
            for method in found:
                inspect.signature(method).bind(*arguments)
        except (TypeError, ValueError):
            rest = "".join(f", {argument}" for argument in arguments)
            raise ConfigError(
                f"{name} has the wrong arguments. It is {name}(self{rest}) on a trainer, and "
                f"{name}(self, trainer{rest}) on a callback. Counters are in its state."
            ) from None


def _check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        if isinstance(callback, type) or not (
            any(hasattr(callback, name) for name in (*hooks.NAMES, "state_dict"))
        ):
            raise ConfigError(
                f"{callback!r} is no callback. Pass an instance with any of: "
                f"{listing(hooks.NAMES)}."
            )


def _check_sections(config: TrainConfig) -> None:
    if "class" in config.optimizer:
        factory.read_optimizer(config.optimizer, "optimizer")
    if config.scheduler and "class" in config.scheduler:
        factory.read_scheduler(config.scheduler, "scheduler")


def check_training(config: TrainConfig, loader: Any) -> None:
    if loader is None:
        raise ConfigError("there is no train_loader. Pass one as the trainer's second argument.")
    only_epochs = len(limits(config)) == 1 and not config.steps_per_epoch
    if isinstance(loader, Iterator) and only_epochs and (config.max_epochs or 0) > 1:
        raise ConfigError(
            f"train_loader is a one-shot iterator, which cannot give {config.max_epochs} epochs. "
            "Pass a DataLoader or a list; or, if it is endless, set steps_per_epoch."
        )


def named_sets(loaders: Any) -> dict[str, Any]:
    if loaders is None:
        return {}
    sets = loaders if isinstance(loaders, Mapping) else {"valid": loaders}
    named = {str(name): loader for name, loader in sets.items()}
    if len(named) < len(sets) or {"", "train"} & set(named):
        raise ConfigError(
            f"validation sets need distinct names other than 'train', but have {list(sets)}."
        )
    return named


def check_not_empty(name: str, loader: Any, ranks: int) -> None:
    """A length of zero is the one that can be believed, unless it is one rank's share."""
    if ranks == 1 and length_of(loader) == 0 and next(iter(loader), None) is None:
        raise ConfigError(f"{name} is empty. Check the dataset, and drop_last.")


def check_same_dataset(source: Source, world: World) -> None:
    if world.size > 1 and len({*world.gather(source.selection())} - {None}) > 1:
        raise ConfigError(
            f"the ranks have different datasets or splits for {source.name}, and each would take "
            "only a share of its own. Build the same one on every rank: seed random_split, and "
            "leave the sharing out to Treadle."
        )


def check_phases(phases: Any, config: TrainConfig) -> list[Phase]:
    if (
        not isinstance(phases, Sequence)
        or not phases
        or not all(isinstance(p, Phase) for p in phases)
    ):
        raise ConfigError(f"phases() must return a list of Phase, not {phases!r:.80}.")
    if len({phase.name for phase in phases}) < len(phases):
        raise ConfigError(f"phases need distinct names, but have {[p.name for p in phases]}.")
    if config.strategy == "fsdp" and (twice := [p.name for p in phases if p.double_backward]):
        raise ConfigError(
            f"strategy: fsdp cannot do the double backward that phase '{twice[0]}' needs, for a "
            "gradient penalty or input gradients. Use strategy: allreduce."
        )
    return list(phases)
