"""Checks on what a trainer is given, made as early as each can be. Some refuse, and some warn."""

import inspect
import itertools
import logging
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from treadle.checkpoint import files, urls, weights
from treadle.compute.modules import Modules
from treadle.config import TrainConfig
from treadle.config.length import limits
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.data import batches
from treadle.data.opening import named_sets
from treadle.data.readers import Loaded, Reader
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing, suggest
from treadle.loop import hooks
from treadle.optim import factory
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.optim.schedulers import is_timms
from treadle.optim.schedules import ScheduledValues
from treadle.optim.settings import same
from treadle.optim.several import members_of
from treadle.state import State
from treadle.system import backends, devices

if TYPE_CHECKING:
    from treadle.trainer import Trainer

log = logging.getLogger(__name__)
_OWN_ATTRIBUTES = {
    "config": TrainConfig,
    "device": torch.device,
    "state": State,
    "world": World,
    "scheduled": ScheduledValues,
    "callbacks": list,
}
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
_BY_ROWS = ("treadle.trainers.supervised", "treadle.trainer")


def check_attributes(attributes: Mapping[str, Any]) -> None:
    for name, kind in _OWN_ATTRIBUTES.items():
        if name in attributes and not isinstance(attributes[name], kind):
            raise ConfigError(
                f"self.{name} is the trainer's own {kind.__name__}, but was replaced by a "
                f"{type(attributes[name]).__name__}. Keep yours under another name."
            )


def check_trainer(trainer: "Trainer") -> None:
    check_model(trainer.model)
    (base,) = (cls for cls in type(trainer).__mro__ if cls.__module__ == "treadle.trainer")
    for name, method in vars(base).items():
        if inspect.isfunction(method) and not callable(getattr(trainer, name)):
            raise ConfigError(f"self.{name} hides a method. Keep yours under another name.")
    for step in (trainer.train_step, trainer.valid_step, trainer.predict_step):
        _check_step(step)
    _check_callbacks(trainer.callbacks)
    for name in hooks.NAMES:
        _check_hook(name, hooks.methods_of(trainer, name))
    if not _accepts(trainer.step_scheduler, "scheduler", "metric"):
        raise ConfigError(
            "step_scheduler has the wrong arguments. It is step_scheduler(self, scheduler, metric)."
        )
    _check_sections(trainer.config)
    named_sets(trainer.valid_loader)
    if trainer.train_loader is not None:
        check_training(trainer.config, trainer.train_loader)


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


def _accepts(method: Callable[..., Any], *arguments: str) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _check_step(step: Callable[..., Any]) -> None:
    if not _accepts(step, "batch"):
        raise ConfigError(
            f"{step.__name__}{inspect.signature(step)} must take the batch alone. In place of a "
            "batch_idx, read self.state.step; in place of an optimiser's index, self.state.phase."
        )


def _check_hook(name: str, methods: list[Callable[..., Any]]) -> None:
    arguments = {"on_valid_end": ["metrics"], "on_checkpoint": ["path"]}.get(name, [])
    if not all(_accepts(method, *arguments) for method in methods):
        rest = "".join(f", {argument}" for argument in arguments)
        raise ConfigError(
            f"{name} has the wrong arguments. It is {name}(self{rest}) on a trainer, and "
            f"{name}(self, trainer{rest}) on a callback. Counters are in its state."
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
    if config.on_diverge == "rewind" and not config.keep_last:
        raise ConfigError("on_diverge: rewind needs a checkpoint. Set keep_last to 1 or more.")
    if config.global_batch and config.accumulate > 1:
        raise ConfigError("global_batch takes the place of accumulate. Keep one of them.")
    only_epochs = len(limits(config)) == 1 and not config.steps_per_epoch
    if isinstance(loader, Iterator) and only_epochs and (config.max_epochs or 0) > 1:
        raise ConfigError(
            f"train_loader is a one-shot iterator, which cannot give {config.max_epochs} epochs. "
            "Pass a DataLoader or a list; or, if it is endless, set steps_per_epoch."
        )


def check_validation(config: TrainConfig, sets: Sequence[str], plateau: bool) -> None:
    for name in config.validation:
        if name not in sets:
            advice = suggest(name, sets) if sets else "There is no valid_loader."
            raise ConfigError(f"'validation.{name}' names no validation set. {advice}")
    needs = {"monitor": config.monitor, "patience": config.patience, "a plateau scheduler": plateau}
    for name, is_set in needs.items():
        if is_set and not sets and not (config.monitor or "").startswith("train/"):
            raise ConfigError(
                f"{name} needs validation metrics. Pass a valid_loader, or monitor a training "
                "value such as train/loss."
            )


def check_not_replaced(trainer: "Trainer", began_with: Mapping[str, Any]) -> None:
    """The loop would go on with the old ones, and say nothing."""
    for name, value in began_with.items():
        if getattr(trainer, name) is not value:
            raise ConfigError(
                f"self.{name} was replaced during the run, which goes on with the one that it "
                "began with. Set it before fit. For a second stage, make another trainer."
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
    if world.size > 1 and any(isinstance(one, torch.optim.SparseAdam) for one in optimizers):
        raise ConfigError("SparseAdam cannot train on several ranks, which make gradients dense.")
    is_sharded = config.strategy == "fsdp" and world.size > 1
    if is_sharded and any(isinstance(one, torch.optim.LBFGS) for one in optimizers):
        raise ConfigError("LBFGS needs whole parameters, and fsdp shards them. Use strategy: auto.")
    if any(type(one).__name__ == "ZeroRedundancyOptimizer" for one in optimizers):
        raise ConfigError(
            "ZeroRedundancyOptimizer is not supported, as it can save only by gathering its state "
            "on one rank. Use the plain optimiser with strategy: fsdp, which shards that too."
        )
    return list(phases)


# Warnings about what is allowed, but most likely not meant


def warn_of_setup(trainer: "Trainer", phases: Sequence[Phase], modules: Modules) -> None:
    _warn_of_other_spellings([trainer, *trainer.callbacks])
    _warn_of_parameters(phases, modules)
    _warn_of_settings(phases, trainer.config, trainer.total_steps)
    _warn_of_idle_attributes(phases, vars(trainer))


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
    if strays := owned - set(map(id, modules.parameters.values())):
        log.warning(
            "%d optimised parameter(s) are in no module or attribute of the trainer, and so are "
            "not saved. Make them one.",
            len(strays),
        )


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


def warn_of_unloaded_run(run_dir: str | None, model: nn.Module) -> None:
    holds_run = run_dir and files.newest_first(urls.locate(run_dir) / files.CHECKPOINTS)
    if holds_run and not weights.loaded_parts(model):
        log.warning(
            "%s holds a run, but only fit reads it: this uses the model's weights as they are. To "
            "use the run's, set init_from to it, or call load_weights.",
            run_dir,
        )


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


def warn_of_trained_weights(steps: int) -> None:
    log.warning(
        "This starts at step 0, with the weights that the last fit had trained for %d steps when "
        "it failed. For a clean start, build the model again.",
        steps,
    )


def warn_of_mode(metric: str, mode: str) -> None:
    if mode == "min" and _HIGHER_IS_BETTER.search(metric):
        log.warning("The lowest %s counts as the best. Set mode: max for the highest.", metric)


class RunningChecks:
    """For what shows only once steps are taken. Each warning comes once, on rank 0."""

    def __init__(self, trainer: "Trainer", has_schedule: bool) -> None:
        config, model = trainer.config, trainer.model
        networks = {"self.model": model}
        if isinstance(model, nn.ModuleDict):
            networks |= {f"self.model['{name}']": part for name, part in model.items()}
        speaks = trainer.world.is_main
        self._networks = {name: part for name, part in networks.items() if speaks and part.training}
        self._in_eval = list(_starting_in_eval(model, "self.model")) if speaks else []
        length_is_loaders = not (config.max_steps or config.steps_per_epoch)
        self._trusts_length = speaks and has_schedule and length_is_loaders
        slices = config.micro_batch or config.on_oom == "split"
        own_weight = getattr(trainer.batch_weight, "__module__", None) not in _BY_ROWS
        self._trusts_rows = speaks and bool(slices or not own_weight)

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
