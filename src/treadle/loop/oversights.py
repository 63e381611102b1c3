"""Warnings about what is allowed, but most likely not meant, and would otherwise pass silently."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from treadle.checkpoint import files, weights
from treadle.compute.modules import Modules
from treadle.config import TrainConfig
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.data import batches
from treadle.data.feed import Window
from treadle.data.sources import Source
from treadle.errors import listing
from treadle.loop.recipe import Recipe
from treadle.optim.phase import Phase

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


def warn_of_other_spellings(owners: Sequence[Any], base: type) -> None:
    for owner, (ours, others) in itertools.product(owners, _OTHER_SPELLINGS.items()):
        kind = type(owner)
        if getattr(kind, ours, None) in (None, getattr(base, ours)):
            for other in (name for name in others.split() if hasattr(owner, name)):
                log.warning("%s.%s is never called. Name it %s.", kind.__name__, other, ours)


def warn_of_setup(
    recipe: Recipe, phases: Sequence[Phase], modules: Modules, total_steps: int | None
) -> None:
    _warn_of_parameters(phases, modules)
    _warn_of_settings(phases, recipe.config, total_steps)
    _warn_of_idle_attributes(phases, recipe.attributes)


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
    asked, used = config.optimizer.get("lr"), phases[0].optimizer.defaults.get("lr")
    if len(phases) == 1 and asked not in (None, DEFAULT_OPTIMIZER["lr"], used):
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
    used = {phase.optimizer for phase in phases}
    scheduled = {phase.optimizer for phase in phases if phase.scheduler is not None}
    for name, value in attributes.items():
        if isinstance(value, Optimizer) and value not in used:
            log.warning(
                "self.%s is never stepped. Name it self.optimizer, or give it a Phase.", name
            )
        elif isinstance(value, lr_scheduler.LRScheduler) and value.optimizer not in scheduled:
            log.warning("Treadle does not step self.%s. Name it self.scheduler for that.", name)


def warn_of_unloaded_run(recipe: Recipe) -> None:
    run_dir = recipe.config.run_dir
    holds_run = run_dir and files.newest_first(Path(run_dir, files.CHECKPOINTS))
    if holds_run and not weights.has_been_loaded(recipe.model):
        log.warning(
            "%s holds a run, but only fit reads it: this uses the model's weights as they are. To "
            "use the run's, set init_from to it, or call load_weights.",
            run_dir,
        )


def warn_of_mode(metric: str, mode: str) -> None:
    if mode == "min" and _HIGHER_IS_BETTER.search(metric):
        log.warning("The lowest %s counts as the best. Set mode: max for the highest.", metric)


class StepWatch:
    """What shows only once steps are taken. Each warning comes once."""

    def __init__(self, recipe: Recipe) -> None:
        config, model = recipe.config, recipe.model
        networks = {f"self.model['{name}']": part for name, part in model.named_children()}
        networks = networks if isinstance(model, nn.ModuleDict) else {}
        self._training = [
            (name, part)
            for name, part in ({"self.model": model} | networks).items()
            if part.training
        ]
        self._length_is_loaders = not (config.max_steps or config.steps_per_epoch)
        slices = config.micro_batch or config.on_oom == "split"
        self._trusts_rows = bool(slices or recipe.weighs_by_rows)

    def compare(self, old: Source, new: Source) -> None:
        if self._length_is_loaders and old.batch_count() != new.batch_count():
            self._length_is_loaders = False
            log.warning(
                "The new train_loader has another length, but total_steps and the schedules go by "
                "the first one. Set max_steps or steps_per_epoch to fix the run's length."
            )

    def look(self, window: Window) -> None:
        if self._trusts_rows and window.loaded:
            self._trusts_rows = False
            if rows := packed_rows(window):
                log.warning(
                    "A batch of %d samples has %d rows, and the default batch_weight and "
                    "micro_batch go by rows. If samples are packed, define batch_weight and use "
                    "accumulate.",
                    window.loaded[0].samples,
                    rows,
                )
        for name, part in self._training:
            if not part.training and any(param.requires_grad for param in part.parameters()):
                log.warning("%s is training in eval mode. Did a hook leave out .train()?", name)
                self._training = []
                return


def packed_rows(window: Window) -> int | None:
    """The rows of the first batch's tensors, if those are not its samples."""
    first = window.loaded[0]
    rows = batches.sample_count(first.batch)
    return rows if first.samples not in (None, rows) else None
