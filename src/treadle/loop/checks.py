"""Checks on what a trainer is given, made as early as each can be. They refuse."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treadle.config import Interval, TrainConfig
from treadle.config.length import LIMITS, RunLength, limits
from treadle.config.monitored import Monitored
from treadle.config.options import SetConfig
from treadle.data.opening import named_sets
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing, suggest
from treadle.loop import hooks
from treadle.optim import factory, passed
from treadle.optim.multi import members_of
from treadle.optim.phase import Phase, stepped
from treadle.optim.schedules import ScheduledValues
from treadle.state import State
from treadle.task import Task

_OWN_ATTRIBUTES = {
    "config": TrainConfig,
    "device": torch.device,
    "state": State,
    "world": World,
    "scheduled": ScheduledValues,
    "callbacks": list,
}
#: Of the methods that users override. A hook that is not listed takes none.
_ARGUMENTS = {
    "train_step": ["batch"],
    "valid_step": ["batch"],
    "predict_step": ["batch"],
    "backward": ["loss"],
    "step_scheduler": ["scheduler", "metric"],
    "on_valid_end": ["metrics"],
    "on_checkpoint": ["path"],
}


def check_attributes(attributes: Mapping[str, Any]) -> None:
    for name, kind in _OWN_ATTRIBUTES.items():
        if name in attributes and not isinstance(attributes[name], kind):
            raise ConfigError(
                f"self.{name} is the trainer's own {kind.__name__}, but was replaced by a "
                f"{type(attributes[name]).__name__}. Keep yours under another name."
            )


def check_task(task: Task) -> None:
    check_model(task.model)
    for name, method in vars(Task).items():
        if inspect.isfunction(method) and not callable(getattr(task, name)):
            raise ConfigError(f"self.{name} hides a method. Keep yours under another name.")
    _check_callbacks(task.callbacks)
    for name in _ARGUMENTS | dict.fromkeys(hooks.NAMES):
        _check_arguments(task, name)
    for one in stepped(task.scheduler):
        passed.check_scheduler(one.scheduler, hooks.overrides(task, "step_scheduler"))
    _check_sections(task.config)
    named_sets(task.valid_loader)
    has_limit = any(getattr(task.config, name) for name in LIMITS)  # Only training needs one.
    if task.train_loader is not None and has_limit:
        check_training(task.config, task.train_loader)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be a torch.nn.Module, not {model!r:.60}.")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ConfigError(
                f"the model is already wrapped in {type(module).__name__}. Pass the plain module "
                "(its .module): Treadle handles DDP itself."
            )


def _check_arguments(task: Task, name: str) -> None:
    arguments = _ARGUMENTS.get(name, [])
    for method in hooks.methods_of(task, name) if name in hooks.NAMES else [getattr(task, name)]:
        try:
            inspect.signature(method).bind(*arguments)
        except (TypeError, ValueError):
            rest = "".join(f", {argument}" for argument in arguments)
            of_callback = f", or {name}(self, trainer{rest}) on a callback" * (name in hooks.NAMES)
            raise ConfigError(
                f"{name} has the wrong arguments. It is {name}(self{rest}){of_callback}. In place "
                "of a batch_idx, read self.state.step; in place of an optimiser's index, "
                "self.state.phase."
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
    for section in passed.sections_of(config.scheduler):
        if "class" in section:
            factory.read_scheduler(section, "scheduler")


def check_training(config: TrainConfig, loader: Any) -> None:
    if config.on_diverge == "rewind" and not config.keep_last:
        raise ConfigError("on_diverge: rewind needs a checkpoint. Set keep_last to 1 or more.")
    if config.global_batch and config.accumulate > 1:
        raise ConfigError("global_batch takes the place of accumulate. Keep one of them.")
    only_epochs = len(limits(config)) == 1 and not config.steps_per_epoch
    is_endless = loader is None or (callable(loader) and not isinstance(loader, Iterable))
    if is_endless and only_epochs and config.max_epochs:
        raise ConfigError(
            "there is no train_loader, or it is a function, so max_epochs would never be reached. "
            "Pass a loader as the trainer's second argument, or set max_steps or steps_per_epoch."
        )
    if isinstance(loader, Iterator) and only_epochs and (config.max_epochs or 0) > 1:
        raise ConfigError(
            f"train_loader is a one-shot iterator, which cannot give {config.max_epochs} epochs. "
            "Pass a DataLoader or a list; or, if it is endless, set steps_per_epoch."
        )


def check_validation(
    config: TrainConfig,
    length: RunLength,
    monitored: Monitored,
    for_plateaus: Sequence[str | None],
    refuses_idle: bool,
) -> None:
    sets, plateau = monitored.sets, bool(for_plateaus)
    for name in config.validation:
        if name not in sets:
            advice = suggest(name, sets) if sets else "There is no valid_loader."
            raise ConfigError(f"'validation.{name}' names no validation set. {advice}")
    followed = [("monitor", config.monitor)] * bool(config.monitor)
    followed += [("patience", monitored.main)] * bool(config.patience)
    followed += [("a plateau scheduler", metric) for metric in for_plateaus]
    for name, metric in followed:
        if not sets and not (metric or "").startswith("train/"):
            raise ConfigError(
                f"{name} needs validation metrics. Pass a valid_loader, or monitor a training "
                "value such as train/loss."
            )
    own = config.validation.get(monitored.owner(monitored.main or "") or "", SetConfig())
    by_epochs = Interval.parse(own.every or config.validate_every).unit == "epochs" or not sets
    by_epochs |= any((metric or "").startswith("train/") for metric in for_plateaus)
    may_be_endless = not (length.epoch_steps or config.max_epochs)
    if (config.patience or plateau) and by_epochs and may_be_endless and refuses_idle:
        raise ConfigError(
            "patience and plateau schedulers wait for an epoch's end, and train_loader may have "
            "none. Give validate_every in steps, or set steps_per_epoch. If it does end, set "
            "max_epochs too."
        )


def check_phases(phases: Any, config: TrainConfig, world: World) -> list[Phase]:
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
    optimizers = [one for phase in phases for one in members_of(phase.optimizer)]
    is_sharded = config.strategy == "fsdp" and world.size > 1
    for kind in (torch.optim.LBFGS, torch.optim.SparseAdam) if is_sharded else ():
        if any(isinstance(one, kind) for one in optimizers):
            raise ConfigError(
                f"{kind.__name__} needs whole parameters, and fsdp shards them. Use strategy: auto."
            )
    if any(type(one).__name__ == "ZeroRedundancyOptimizer" for one in optimizers):
        raise ConfigError(
            "ZeroRedundancyOptimizer is not supported, as it can save only by gathering its state "
            "on one rank. Use the plain optimiser with strategy: fsdp, which shards that too."
        )
    return list(phases)
