"""Refuses what would sit idle: a method, an option, an optimiser, a scheduler or a parameter."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from treadle.compute.modules import Modules, is_training
from treadle.config.options import DEFAULT_OPTIMIZER
from treadle.config.reads import ReadDict
from treadle.errors import ConfigError
from treadle.loop import hooks
from treadle.optim.multi import members_of
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.passed import sections_of
from treadle.optim.phase import Phase
from treadle.optim.settings import nested_schedulers, parameters_of
from treadle.system.snapshot import Snapshot
from treadle.task import Task
from treadle.update.runner import Unclaimed

#: The names that other libraries give to each of Treadle's methods.
_OTHER_NAMES = {
    "train_step": "training_step",
    "valid_step": "validation_step val_step eval_step",
    "valid_step, which test calls too": "test_step",
    "build_optimizer": "configure_optimizers optimizer_step",
    "step_scheduler": "lr_scheduler_step",
    "on_fit_start": "on_train_start on_train_begin",
    "on_epoch_start": "on_train_epoch_start on_epoch_begin",
    "on_step_start": "on_train_batch_start on_batch_start on_batch_begin on_step_begin",
    "backward": "on_before_backward",
    "before_update": "on_before_optimizer_step on_after_backward configure_gradient_clipping",
    "on_step_end": "on_train_batch_end on_batch_end on_before_zero_grad",
    "on_valid_start": "on_validation_start on_validation_epoch_start on_test_epoch_start",
    "on_valid_end": "on_validation_end on_validation_epoch_end validation_epoch_end "
    "on_test_end on_test_epoch_end",
    "on_epoch_end": "on_train_epoch_end training_epoch_end",
    "on_fit_end": "on_train_end",
    "state_dict": "on_save_checkpoint on_load_checkpoint",
}


def check_methods(task: Task) -> None:
    """A method with another library's name needs Treadle's beside it, which may then call it."""
    for owner, (ours, others) in itertools.product((task, *task.callbacks), _OTHER_NAMES.items()):
        for other in filter(functools.partial(hasattr, owner), others.split()):
            if not hooks.is_users(owner, ours):
                remedy = f"Move its work into {ours}, or rename it if your own code calls it."
                if ours == "state_dict":
                    remedy = "Attributes are saved without it, and a callback may have state_dict."
                raise ConfigError(f"{type(owner).__name__}.{other} would never be called. {remedy}")


@contextlib.contextmanager
def checking_options(task: Task, phases: list[Phase]) -> Iterator[None]:
    """Surrounds the filling of `phases`, which must read each written option or agree with it."""
    config = task.config
    optimizer = ReadDict(config.optimizer)
    schedulers = list(map(ReadDict, sections_of(config.scheduler)))
    with Snapshot().attributes([(config, "optimizer"), (config, "scheduler")]):
        config.optimizer = optimizer
        config.scheduler = schedulers[0] if type(config.scheduler) is dict else schedulers or None
        yield
    built = _optimizers_and_schedulers(phases)
    settings = [getattr(one, "__dict__", {}) for one in built]
    settings += [group for one in built for group in getattr(one, "param_groups", ())]
    for path, section in [("optimizer", optimizer), *(("scheduler", one) for one in schedulers)]:
        for key in sorted(section.keys() - section.read.keys() - {"frequency", "monitor"}):
            values = [own.get(name) for own in settings for name in (key, f"initial_{key}")]
            values += [name for one in built for name in (type(one), type(one).__name__)]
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
    optimizers = [one for phase in phases for one in members_of(phase.optimizer)]
    schedulers = [one.scheduler for phase in phases for one in phase.schedulers]
    return optimizers + [inner for one in schedulers for inner in nested_schedulers(one)]


def check_attributes(task: Task, phases: Sequence[Phase]) -> None:
    """Refuse a second optimiser or scheduler for the run's parameters, if no hook can step it."""
    used = _optimizers_and_schedulers(phases)
    used += [x for one in used for x in getattr(one, "__dict__", {}).values()]  # Within wrappers.
    trained = {id(param) for phase in phases for param in parameters_of(phase.optimizer)}
    has_hooks = any(hooks.methods_of(task, name) for name in hooks.NAMES)
    # Beside the default optimiser, which nobody has asked for, not even a hook explains another.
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
    """Those in no optimiser that were most likely meant to train. A gradient proves it.

    The others, such as a linear probe's backbone or a private judge, are left alone.
    """

    def __init__(
        self, task: Task, modules: Modules, optimizers: Sequence[OptimizerAdapter]
    ) -> None:
        self._task, self._modules, self._optimizers = task, modules, optimizers
        held = task._treadle.known_parameters
        own = [p for p in task.model.parameters() if p.requires_grad and id(p) in held]
        #: The model's, which the user has seen fit to leave out of the optimiser.
        self._left_out = {id(param): param for param in own}
        optimised = [param for one in optimizers for param in one.params]
        known = set(map(id, modules.parameters.values()))
        lost = [param.ndim for param in optimised if id(param) not in known]
        if lost and lost == [p.ndim for p in own if id(p) not in set(map(id, optimised))]:
            self._left_out = {}  # They took the place of those after the optimiser was made.

    def suspects(self) -> dict[int, Unclaimed]:
        task = self._task
        spaces = [getattr(owner, "__dict__", {}) for owner in (task, *task.callbacks)]
        values = [x for space in spaces for x in space.values()]
        values += [x for one in values if isinstance(one, list | tuple) for x in one[:100]]
        values += [
            x for one in values if type(one) is dict and len(one) < 100 for x in one.values()
        ]
        optimizers = [
            *(x for x in values if isinstance(x, Optimizer)),
            *(o.raw for o in self._optimizers),
        ]
        claimed = {id(p) for one in optimizers for p in parameters_of(one)} | self._left_out.keys()
        found: dict[int, Unclaimed] = {}
        for path, module in self._modules.submodules.items():
            # Eval mode says that an attribute only judges, as a leading underscore does.
            is_meant = path.split(".")[0] == "model" or (path[0] != "_" and is_training(module))
            for name, param in nn.Module.named_parameters(module, path, recurse=False):
                if is_meant and id(param) not in claimed:
                    found[id(param)] = functools.partial(_refuse, name)
        return found


def _refuse(name: str, gradient: Tensor) -> None:
    raise ConfigError(
        f"self.{name} gets a gradient, but is in no optimiser. To train it, give it to one: the "
        "default has all that is in the model when fit starts. Otherwise freeze it."
    )
