"""Refuses what would sit idle: a method, an option, an optimiser, a scheduler or a parameter."""

import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from treadle.compute.modules import Modules, is_training
from treadle.config.options import DEFAULT_OPTIMIZER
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
    "valid_step": "validation_step val_step eval_step test_step",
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


def _functions(owner: Any) -> dict[str, types.FunctionType]:
    """The user's own methods."""
    kinds = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith("treadle.")]
    spaces = [*map(vars, reversed(kinds)), getattr(owner, "__dict__", {})]
    found = {
        f"{depth}.{name}": getattr(value, "__func__", value)
        for depth, space in enumerate(spaces)
        for name, value in space.items()
    }
    found = {name: getattr(value, "__wrapped__", value) for name, value in found.items()}
    return {name: value for name, value in found.items() if type(value) is types.FunctionType}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType | str):
            yield from [constant] if isinstance(constant, str) else _names_in(constant)


def _mentioned(task: Task, but: str = "") -> set[str]:
    """The names that the trainer's and its callbacks' methods use, once those are set up."""
    functions = (x for owner in (task, *task.callbacks) for x in _functions(owner).items())
    codes = (one.__code__ for name, one in functions if name.split(".")[1] not in ("__init__", but))
    return {name for code in codes for name in _names_in(code)}


def check_methods(task: Task) -> None:
    for owner, (ours, others) in itertools.product((task, *task.callbacks), _OTHER_NAMES.items()):
        for other in filter(functools.partial(hasattr, owner), others.split()):
            # A callback may serve several libraries.
            is_served = owner is not task and hasattr(owner, ours)
            is_alias = getattr(owner, other) == getattr(owner, ours, None)
            if not (is_served or is_alias or other in _mentioned(task, but=other)):
                remedy = f"Move its work into {ours}."
                if ours == "state_dict":
                    remedy = "Attributes are saved without it, and a callback may have state_dict."
                raise ConfigError(f"{type(owner).__name__}.{other} would never be called. {remedy}")
    if _never_returns(task.train_step):
        raise ConfigError("train_step has no return statement that gives a value. Return the loss.")


def _never_returns(step: Any) -> bool:
    code = getattr(getattr(step, "__func__", step), "__code__", None)
    instructions = list(dis.get_instructions(code)) if code else []
    results = [
        now if now.opname == "RETURN_CONST" else None if now.is_jump_target else before
        for before, now in itertools.pairwise(instructions)
        if now.opname.startswith("RETURN_")
    ]
    return bool(results) and all(x and "_CONST" in x.opname and x.argval is None for x in results)


class _Watched(dict[str, Any]):
    """A section of the config, which notes the keys that are read."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        super().__init__(section)
        self.unread = set(section)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self.unread.clear()
        return super().__iter__()

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())


@contextlib.contextmanager
def checking_options(task: Task, phases: list[Phase]) -> Iterator[None]:
    """Surrounds the filling of `phases`, which must read each written option or agree with it."""
    config = task.config
    optimizer = _Watched(config.optimizer)
    schedulers = list(map(_Watched, sections_of(config.scheduler)))
    with Snapshot().attributes([(config, "optimizer"), (config, "scheduler")]):
        config.optimizer = optimizer
        config.scheduler = schedulers[0] if type(config.scheduler) is dict else schedulers or None
        yield
    optimizers = [one for phase in phases for one in members_of(phase.optimizer)]
    built = [x for phase in phases for one in phase.schedulers for x in nested_schedulers(one[0])]
    groups = [group for one in optimizers for group in one.param_groups]
    for path, section, objects, settings in (
        (
            "optimizer",
            optimizer,
            optimizers,
            [*groups, *(getattr(o, "defaults", {}) for o in optimizers)],
        ),
        *(
            ("scheduler", one, built, [getattr(s, "__dict__", {}) for s in built])
            for one in schedulers
        ),
    ):
        for key in sorted(section.unread - {"frequency", "monitor"}):
            value = section[key]
            found = [own.get(name) for own in settings for name in (key, f"initial_{key}")]
            found += [x for one in objects for x in (type(one), type(one).__name__)]
            is_default = path == "optimizer" and DEFAULT_OPTIMIZER.get(key) == value
            if not is_default and _text(value) not in map(_text, found):
                raise ConfigError(
                    f"'{path}.{key}' is set, but the trainer builds its own {path} without it. "
                    f"Read self.config.{path} there, or remove the option."
                )


def _text(value: Any) -> str:
    value = list(value) if isinstance(value, tuple) else value
    return str(float(value) if type(value) is int else value).lower()


def check_attributes(task: Task, phases: Sequence[Phase]) -> None:
    """An optimiser or a scheduler among them must be a phase's, or within reach of some code."""
    used = [one for phase in phases for one in (phase.optimizer, *members_of(phase.optimizer))]
    used += [x for phase in phases for one in phase.schedulers for x in nested_schedulers(one[0])]
    used += [x for one in used for x in getattr(one, "__dict__", {}).values()]  # Within wrappers.
    trained = {id(param) for phase in phases for param in parameters_of(phase.optimizer)}
    for name, value in vars(task).items():
        is_optimizer = isinstance(value, Optimizer)
        if not (is_optimizer or isinstance(value, lr_scheduler.LRScheduler)):
            continue
        if any(value is one for one in used) or name in _mentioned(task):
            continue
        is_rival = is_optimizer and not trained.isdisjoint(map(id, parameters_of(value)))
        if is_rival or not any(hooks.methods_of(task, hook) for hook in hooks.NAMES):
            kind = "optimizer" if is_optimizer else "scheduler"
            raise ConfigError(
                f"nothing steps self.{name}. Name it self.{kind}, or give it a Phase."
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
