"""Checks on what a trainer is given, made as early as each can be."""

import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treadle.compute.modules import Modules
from treadle.config import TrainConfig
from treadle.config.length import limits
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.data.order import length_of
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.loop import hooks
from treadle.loop.recipe import Recipe
from treadle.optim import factory
from treadle.optim.phase import Phase
from treadle.optim.schedules import ScheduledValues
from treadle.state import State

log = logging.getLogger(__name__)
_FOREIGN = {
    "training_step": "train_step",
    "validation_step": "valid_step",
    "configure_optimizers": "build_optimizer",
    "on_train_start": "on_fit_start",
    "on_train_epoch_start": "on_epoch_start",
    "on_train_batch_end": "on_step_end",
    "on_train_epoch_end": "on_epoch_end",
    "on_validation_epoch_end": "on_valid_end",
}
_OWN_ATTRIBUTES = {
    "config": TrainConfig,
    "device": torch.device,
    "state": State,
    "world": World,
    "scheduled": ScheduledValues,
    "callbacks": list,
}


def check_attributes(attributes: Mapping[str, Any]) -> None:
    for name, kind in _OWN_ATTRIBUTES.items():
        if name in attributes and not isinstance(attributes[name], kind):
            raise ConfigError(
                f"self.{name} is the trainer's own {kind.__name__}, but was replaced by a "
                f"{type(attributes[name]).__name__}. Keep yours under another name."
            )


def check_recipe(recipe: Recipe) -> None:
    check_model(recipe.model)
    for step in (recipe.train_step, recipe.valid_step, recipe.predict_step):
        _check_step(step)
    _check_callbacks(recipe.callbacks)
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


def warn_of_foreign_methods(owners: Sequence[Any]) -> None:
    for owner, (theirs, ours) in itertools.product(owners, _FOREIGN.items()):
        if hasattr(owner, theirs):
            log.warning("%s.%s is never called. Name it %s.", type(owner).__name__, theirs, ours)


def warn_of_oversights(phases: Sequence[Phase], config: TrainConfig, modules: Modules) -> None:
    owned = {id(p) for phase in phases for g in phase.optimizer.param_groups for p in g["params"]}
    idle = [n for n, p in modules.parameters.items() if p.requires_grad and id(p) not in owned]
    if idle := [name for name in idle if not name.startswith(("model.", "_"))]:
        log.warning(
            "No optimiser trains %s. Add that to the model, or freeze it.", listing(idle, 3)
        )
    if strays := owned - set(map(id, modules.parameters.values())):
        log.warning(
            "%d optimised parameter(s) are in no module or attribute of the trainer, and so are "
            "not saved. Make them one.",
            len(strays),
        )
    asked, used = config.optimizer.get("lr"), phases[0].optimizer.defaults.get("lr")
    if len(phases) == 1 and asked not in (None, DEFAULT_OPTIMIZER["lr"], used):
        log.warning(
            "optimizer.lr is %s, but the trainer built its own optimiser with %s.", asked, used
        )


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
