"""Refuses a trainer that cannot work, or that has set something up to no effect."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from treadle import wrong_names
from treadle.config import Interval, TrainConfig
from treadle.config.edits import ReadDict
from treadle.config.length import LIMITS, RunLength, limits
from treadle.config.monitored import Monitored
from treadle.config.options import DEFAULT_OPTIMIZER, SetConfig
from treadle.data.loaders import named_sets
from treadle.distributed.world import World
from treadle.engine import hooks
from treadle.engine.step import Unclaimed
from treadle.errors import ConfigError, listing, suggest
from treadle.model.modules import Modules, is_training
from treadle.optim import factory, reuse
from treadle.optim.groups import members_of, nested_schedulers, parameters_of
from treadle.optim.optimizer import OptimizerAdapter
from treadle.optim.phase import Phase, stepped
from treadle.optim.reuse import sections_of
from treadle.optim.schedules import ScheduledValues
from treadle.state import State
from treadle.system.snapshot import Snapshot
from treadle.task import Task

log = logging.getLogger(__name__)
_OWN_ATTRIBUTES = {
    "config": TrainConfig,
    "device": torch.device,
    "state": State,
    "world": World,
    "scheduled": ScheduledValues,
    "callbacks": list,
}
#: The arguments of the methods that users override. A hook that is not listed takes none.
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
    for entry in stepped(task.scheduler):
        reuse.check_scheduler(entry.scheduler, hooks.overrides(task, "step_scheduler"))
    _check_sections(task.config)
    named_sets(task.valid_loader)
    has_limit = any(getattr(task.config, name) for name in LIMITS)  # Only training needs a limit.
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
    for section in reuse.sections_of(config.scheduler):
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
    options = config.validation.get(monitored.owner(monitored.main or "") or "", SetConfig())
    by_epochs = Interval.parse(options.every or config.validate_every).unit == "epochs" or not sets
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
    optimizers = [member for phase in phases for member in members_of(phase.optimizer)]
    is_sharded = config.strategy == "fsdp" and world.size > 1
    for kind in (torch.optim.LBFGS, torch.optim.SparseAdam) if is_sharded else ():
        if any(isinstance(optimizer, kind) for optimizer in optimizers):
            raise ConfigError(
                f"{kind.__name__} needs whole parameters, and fsdp shards them. Use strategy: auto."
            )
    if any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers):
        raise ConfigError(
            "ZeroRedundancyOptimizer is not supported, as it can save only by gathering its state "
            "on one rank. Use the plain optimiser with strategy: fsdp, which shards that too."
        )
    return list(phases)


def check_methods(task: Task) -> None:
    """Point out the methods that look like steps or hooks, but that Treadle would never call.

    One with another library's name is refused, unless Treadle's own is beside it and may call it.
    Any other `on_...` method only gets a warning, since the user's code may call that too.
    """
    for owner in (task, *task.callbacks):
        for name in dir(owner):
            if not (ours := wrong_names.METHODS.get(name)) and not name.startswith("on_"):
                continue
            path = f"{type(owner).__name__}.{name}"
            if ours and not hooks.is_users(owner, ours):
                remedy = f"Move its work into {ours}, or rename it if your own code calls it."
                if ours == "state_dict":
                    remedy = "Attributes are saved without it, and a callback may have state_dict."
                raise ConfigError(f"{path} would never be called. {remedy}")
            is_unknown = not ours and name not in hooks.NAMES
            is_method = is_unknown and inspect.isfunction(getattr(type(owner), name, None))
            if is_method and task.world.is_main:
                log.warning(
                    "%s is none of Treadle's hooks, so Treadle never calls it. The hooks are %s. "
                    "If your own code calls it, another name avoids this warning.",
                    path,
                    listing(hooks.NAMES, len(hooks.NAMES)),
                )


@contextlib.contextmanager
def checking_options(task: Task, phases: list[Phase]) -> Iterator[None]:
    """Check that the block, which fills `phases`, reads each written option or agrees with it."""
    config = task.config
    optimizer = ReadDict(config.optimizer)
    schedulers = list(map(ReadDict, sections_of(config.scheduler)))
    with Snapshot().attributes([(config, "optimizer"), (config, "scheduler")]):
        config.optimizer = optimizer
        config.scheduler = schedulers[0] if type(config.scheduler) is dict else schedulers or None
        yield
    built = _optimizers_and_schedulers(phases)
    settings = [getattr(part, "__dict__", {}) for part in built]
    settings += [group for part in built for group in getattr(part, "param_groups", ())]
    for path, section in [
        ("optimizer", optimizer),
        *(("scheduler", scheduler) for scheduler in schedulers),
    ]:
        for key in sorted(section.keys() - section.read.keys() - {"frequency", "monitor"}):
            values = [entries.get(name) for entries in settings for name in (key, f"initial_{key}")]
            values += [name for part in built for name in (type(part), type(part).__name__)]
            values += [DEFAULT_OPTIMIZER.get(key)]
            if _text(section[key]) not in map(_text, values):
                raise ConfigError(
                    f"'{path}.{key}' is set, but the trainer builds its own {path} without it. "
                    f"Read self.config.{path} there, or remove the option."
                )


def _text(value: Any) -> str:
    value = value.tolist() if isinstance(value, Tensor) else value
    value = list(value) if isinstance(value, tuple) else value
    return str(float(value) if type(value) is int else value).lower()


def _optimizers_and_schedulers(phases: Sequence[Phase]) -> list[Any]:
    optimizers = [member for phase in phases for member in members_of(phase.optimizer)]
    schedulers = [scheduler.scheduler for phase in phases for scheduler in phase.schedulers]
    return optimizers + [
        inner for scheduler in schedulers for inner in nested_schedulers(scheduler)
    ]


def check_optimizer_attributes(task: Task, phases: Sequence[Phase]) -> None:
    """Refuse a second optimiser or scheduler for the run's parameters, if no hook can step it."""
    used = _optimizers_and_schedulers(phases)
    # Wrappers hold others.
    used += [x for wrapper in used for x in getattr(wrapper, "__dict__", {}).values()]
    trained = {id(param) for phase in phases for param in parameters_of(phase.optimizer)}
    has_hooks = any(hooks.methods_of(task, name) for name in hooks.NAMES)
    # Nobody has asked for the default optimiser, so beside it not even a hook explains another one.
    is_default = task._treadle.passed.optimizer is None and not (
        task.config.optimizer != DEFAULT_OPTIMIZER
        or hooks.is_users(task, "build_optimizer")
        or hooks.overrides(task, "phases")
    )
    for name, value in vars(task).items():
        is_scheduler = isinstance(value, lr_scheduler.LRScheduler)
        optimizer = value.optimizer if is_scheduler else value
        if not isinstance(optimizer, Optimizer) or name[0] == "_" or id(value) in map(id, used):
            continue
        if (is_default or not has_hooks) and trained & set(map(id, parameters_of(optimizer))):
            kind = "scheduler" if is_scheduler else "optimizer"
            raise ConfigError(
                f"nothing steps self.{name}. Name it self.{kind}, or give it a Phase. If your own "
                "code steps it, begin its name with an underscore."
            )


class IdleParameters:
    """Finds parameters that are in no optimiser, but were most likely meant to train.

    A gradient proves that.

    The others, such as a linear probe's backbone or a private judge, are left alone.
    """

    def __init__(
        self, task: Task, modules: Modules, optimizers: Sequence[OptimizerAdapter]
    ) -> None:
        self._task, self._modules, self._optimizers = task, modules, optimizers
        held = task._treadle.known_parameters
        trainable = [p for p in task.model.parameters() if p.requires_grad and id(p) in held]
        #: The model's, which the user has seen fit to leave out of the optimiser.
        self._left_out = {id(param): param for param in trainable}
        optimised = [param for optimizer in optimizers for param in optimizer.params]
        known = set(map(id, modules.parameters.values()))
        lost = [param.ndim for param in optimised if id(param) not in known]
        if lost and lost == [p.ndim for p in trainable if id(p) not in set(map(id, optimised))]:
            # The model's parameters were replaced after the optimiser was made.
            self._left_out = {}

    def suspects(self) -> dict[int, Unclaimed]:
        task = self._task
        spaces = [getattr(owner, "__dict__", {}) for owner in (task, *task.callbacks)]
        values = [x for space in spaces for x in space.values()]
        values += [x for held in values if isinstance(held, list | tuple) for x in held[:100]]
        values += [
            x for held in values if type(held) is dict and len(held) < 100 for x in held.values()
        ]
        optimizers = [
            *(x for x in values if isinstance(x, Optimizer)),
            *(o.raw for o in self._optimizers),
        ]
        claimed = {
            id(p) for optimizer in optimizers for p in parameters_of(optimizer)
        } | self._left_out.keys()
        suspects: dict[int, Unclaimed] = {}
        for path, module in self._modules.submodules.items():
            # Eval mode says that an attribute only judges, as a leading underscore does.
            is_meant = path.split(".")[0] == "model" or (path[0] != "_" and is_training(module))
            for name, param in nn.Module.named_parameters(module, path, recurse=False):
                if is_meant and id(param) not in claimed:
                    suspects[id(param)] = functools.partial(_refuse, name)
        return suspects


def _refuse(name: str, gradient: Tensor) -> None:
    raise ConfigError(
        f"self.{name} gets a gradient, but is in no optimiser. To train it, give it to one: the "
        "default has all that is in the model when fit starts. Otherwise freeze it."
    )
