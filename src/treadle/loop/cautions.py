"""Warnings about what is allowed but most likely not meant, and checks while a run goes on."""

import itertools
import logging
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from treadle.compute.modules import Modules
from treadle.config import TrainConfig
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.data import batches
from treadle.data.readers import Loaded, Reader
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.loop import hooks
from treadle.optim.multi import members_of
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.optim.schedulers import is_timms
from treadle.optim.settings import same
from treadle.system import backends, devices
from treadle.task import Task

log = logging.getLogger(__name__)
_OTHER_SPELLINGS = {
    "valid_step": "validation_step val_step eval_step",
    "build_optimizer": "configure_optimizers",
    "on_fit_start": "on_train_start on_train_begin",
    "on_epoch_start": "on_train_epoch_start on_epoch_begin",
    "on_step_end": "on_train_batch_end on_batch_end",
    "on_valid_end": "on_validation_epoch_end on_validation_end",
    "on_epoch_end": "on_train_epoch_end",
    "on_fit_end": "on_train_end",
}
_HIGHER_IS_BETTER = re.compile(r"(^|[/_])(acc|accuracy|auc|auroc|bleu|f1|m?iou|psnr)$", re.I)
_FIXED = ("model", "valid_loader", "optimizer", "scheduler")
_BY_ROWS = ("treadle.trainers.supervised", "treadle.task")


def warn_of_setup(task: Task, phases: Sequence[Phase], modules: Modules) -> None:
    _warn_of_other_spellings([task, *task.callbacks])
    _warn_of_parameters(phases, modules)
    _warn_of_settings(phases, task.config, task.total_steps)
    _warn_of_idle_attributes(phases, vars(task))


def _warn_of_other_spellings(owners: Sequence[Any]) -> None:
    for owner, (ours, others) in itertools.product(owners, _OTHER_SPELLINGS.items()):
        for other in others.split():
            if hasattr(owner, other) and not hooks.overrides(owner, ours):
                log.warning("%s.%s is never called. Name it %s.", type(owner).__name__, other, ours)


def _warn_of_parameters(phases: Sequence[Phase], modules: Modules) -> None:
    owned = {id(p) for phase in phases for g in phase.optimizer.param_groups for p in g["params"]}
    idle = [n for n, p in modules.parameters.items() if p.requires_grad and id(p) not in owned]
    if idle := [name for name in idle if not name.startswith(("model.", "_"))]:
        names = listing(idle, 3)
        log.warning("No optimiser trains %s. Add that to the model, or freeze it.", names)


def _warn_of_settings(
    phases: Sequence[Phase], config: TrainConfig, total_steps: int | None
) -> None:
    asked, used = config.optimizer.get("lr"), getattr(phases[0].optimizer, "defaults", {}).get("lr")
    rates = [getattr(one, "defaults", {}).get("lr") for one in members_of(phases[0].optimizer)]
    if len(phases) == 1 and asked not in (None, DEFAULT_OPTIMIZER["lr"], *rates):
        log.warning(
            "optimizer.lr is %s, but the trainer built its own optimiser with %s.", asked, used
        )
    lengths = [getattr(p.scheduler, "T_max", 0) for p in phases if p.frequency is None]
    if config.max_epochs in lengths and config.max_epochs != total_steps:
        log.warning(
            "The scheduler's T_max equals max_epochs, but it is stepped at every step. Set "
            "scheduler.frequency to epoch, or to step if that is meant."
        )


def _warn_of_idle_attributes(phases: Sequence[Phase], attributes: Mapping[str, Any]) -> None:
    used = {one for phase in phases for one in (phase.optimizer, *members_of(phase.optimizer))}
    scheduled = {getattr(p.scheduler, "optimizer", p.optimizer) for p in phases if p.scheduler}
    for name, value in attributes.items():
        if isinstance(value, Optimizer) and value not in used:
            log.warning(
                "self.%s is never stepped. Name it self.optimizer, or give it a Phase.", name
            )
        elif isinstance(value, lr_scheduler.LRScheduler) and value.optimizer not in scheduled:
            log.warning("Treadle does not step self.%s. Name it self.scheduler for that.", name)


def warn_of_schedulers(
    optimizers: Sequence[OptimizerAdapter], config: TrainConfig, mode: str
) -> None:
    for optimizer in optimizers:
        scheduler = optimizer.scheduler
        if scheduler.plateau and scheduler.plateau.mode != mode:
            log.warning(
                "The plateau scheduler has mode %s, but the metric that it gets has mode %s, so it "
                "cuts the rate while that improves. Make them the same.",
                *(scheduler.plateau.mode, mode),
            )
        scaled = any(group.get("lr_scale", 1) != 1 for group in optimizer.initial)
        same_rates = all(
            same(group.get("lr"), optimizer.initial[0].get("lr")) for group in optimizer.initial
        )
        applied = is_timms(scheduler.raw) or "lr" in map(str.lower, config.schedules)
        if scaled and same_rates and not applied:
            log.warning("Nothing applies the groups' lr_scale. Set schedules.lr, or use timm's.")


def _starting_in_eval(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost such parts whose mode matters. A lone layer has been frozen on purpose."""
    if getattr(module, "training", True):
        for name, child in module.named_children():
            yield from _starting_in_eval(child, f"{path}.{name}")
    elif any(_has_modes(inner) for inner in module.modules() if inner is not module):
        yield path, module


def _has_modes(module: nn.Module) -> bool:
    rate = getattr(module, "p", 0) or getattr(module, "drop_prob", 0)
    drops = "Drop" in type(module).__name__ and bool(rate)
    return (drops or getattr(module, "track_running_stats", False)) and not module.training


def warn_of_shared_device(device: torch.device, world: World) -> None:
    if not backends.is_accelerator(device):
        return
    everyones = world.gather((platform.node(), devices.identity(device)))
    sharing = [r for r, own in enumerate(everyones) if own[1] and everyones.count(own) > 1]
    if sharing and world.is_main:
        log.warning(
            "Ranks %s share a device, which NCCL refuses. Use device: auto, and start no more "
            "ranks than there are devices.",
            listing(sharing),
        )


def warn_of_mode(metric: str, mode: str) -> None:
    if mode == "min" and _HIGHER_IS_BETTER.search(metric):
        log.warning("The lowest %s counts as the best. Set mode: max for the highest.", metric)


class RunningChecks:
    """For what shows only once steps are taken. Each warning comes once, on rank 0."""

    def __init__(self, task: Task, has_schedule: bool) -> None:
        self._task = task
        self._began_with = {name: getattr(task, name) for name in _FIXED}
        config, model = task.config, task.model
        networks = {"self.model": model}
        if isinstance(model, nn.ModuleDict):
            networks |= {f"self.model['{name}']": part for name, part in model.items()}
        is_main = task.world.is_main
        self._networks = {
            name: part for name, part in networks.items() if is_main and part.training
        }
        self._in_eval = list(_starting_in_eval(model, "self.model")) if is_main else []
        length_is_loaders = not (config.max_steps or config.steps_per_epoch)
        self._trusts_length = is_main and has_schedule and length_is_loaders
        slices = config.micro_batch or config.on_oom == "split"
        own_weight = getattr(task.batch_weight, "__module__", None) not in _BY_ROWS
        self._trusts_rows = is_main and bool(slices or not own_weight)

    def check_not_replaced(self) -> None:
        """The loop would go on with what it began with, and say nothing."""
        for name, value in self._began_with.items():
            if getattr(self._task, name) is not value:
                raise ConfigError(
                    f"self.{name} was replaced during the run, which goes on with the one that it "
                    "began with. Set it before fit. For a second stage, make another trainer."
                )

    def check_new_loader(self, old: Reader, new: Reader) -> None:
        if self._trusts_length and old.batch_count() != new.batch_count():
            self._trusts_length = False
            log.warning(
                "The new train_loader has another length, but total_steps and the schedules go by "
                "the first one. Set max_steps or steps_per_epoch to fix the run's length."
            )

    def check_rows(self, window: Sequence[Loaded]) -> None:
        if self._trusts_rows and window:
            self._trusts_rows = False
            if rows := packed_rows(window[0]):
                log.warning(
                    "A batch of %d samples has %d rows, and the default batch_weight and "
                    "micro_batch go by rows. If samples are packed, define batch_weight and use "
                    "accumulate.",
                    window[0].samples,
                    rows,
                )

    def check_modes(self) -> None:
        for name, part in self._in_eval:
            if not part.training and any(param.requires_grad for param in part.parameters()):
                self._in_eval = []
                log.warning(
                    "%s trains in eval mode, as from_pretrained leaves a model, so its dropout "
                    "and its normalisation's statistics are off. Call model.train() before fit. "
                    "If that is meant, do so too, and call eval() on it in on_fit_start.",
                    name,
                )
                break
        for name, part in self._networks.items():
            if not part.training and any(param.requires_grad for param in part.parameters()):
                log.warning("%s is training in eval mode. Did a hook leave out .train()?", name)
                self._networks = {}
                return


def packed_rows(loaded: Loaded) -> int | None:
    """The rows of a batch's tensors, if those are not its samples."""
    rows = batches.sample_count(loaded.batch)
    return rows if loaded.samples not in (None, rows) else None
