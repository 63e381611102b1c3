"""The hooks of a trainer, its plugins and its callbacks, and what else it holds."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from treadle.checkpoint.attributes import find_modules
from treadle.data.slices import Slicer
from treadle.distributed.world import waits_are_for
from treadle.errors import annotate
from treadle.model.signatures import inherits
from treadle.plugins import Plugin
from treadle.system import seeding
from treadle.task import Task

NAMES = (
    "on_fit_start",
    "on_epoch_start",
    "on_step_start",
    "before_update",
    "on_step_end",
    "on_valid_start",
    "on_valid_end",
    "on_epoch_end",
    "on_fit_end",
    "on_checkpoint",
)
# The hooks that run between steps, each with the name of its random stream and the counter that
# picks a seed from it. The others run within an update or a validation, which seed them.
_STREAMS = {
    "on_fit_start": ("fit", None),
    "on_epoch_start": ("epoch start", "epoch"),
    "on_step_start": ("step start", "step"),
    "on_step_end": ("step end", "step"),
    "on_epoch_end": ("epoch end", "epoch"),
    "on_fit_end": ("fit end", None),
}


class Hooks(dict[str, list[Callable[..., Any]]]):
    """`name in hooks` is the same on all ranks, even if only one rank has that hook.

    `sync` lets all ranks learn what a hook has decided. Where there is no hook, that is saved.
    """

    def __init__(self, task: Task, seed: int, sync: Callable[[], None] | None) -> None:
        self._state, self._device = task.state, task.device
        self._seed, self._sync = seed, sync
        #: Is told of each hook beforehand, and returns what is to follow it.
        self.before_each: Callable[[str], list[Callable[[], None]]] = lambda name: []
        plugins = plugins_of(task)
        methods = {name: methods_of(task, name, plugins) for name in NAMES}
        anywhere = task.world.max([len(listed) for listed in methods.values()])
        super().__init__((n, methods[n]) for n, count in zip(NAMES, anywhere, strict=True) if count)
        # That hook runs after the flags were reduced, and may stop the run.
        if "before_update" in self:
            self.setdefault("on_step_end", [])

    def call(
        self,
        name: str,
        *arguments: Any,
        sync: bool = True,
        after_each: Callable[[], None] | None = None,
    ) -> None:
        """Between steps, all ranks get the same seed, since a hook may change the weights."""
        if name not in self:
            return
        if name in _STREAMS:
            stream, counter = _STREAMS[name]
            count = getattr(self._state, counter) if counter else 0
            seeding.seed_all(seeding.nth(seeding.derive(self._seed, stream), count), self._device)
        with waits_are_for(f"a hook ({name})"):
            try:
                following = self.before_each(name)
                for method in self[name]:
                    method(*arguments)
                    if after_each:
                        after_each()
                for follow in following:
                    follow()
            except Exception as error:
                annotate(error, f"in {name}, at step {self._state.step}", state_is_whole=False)
                raise
            if name in _STREAMS and sync and self._sync:
                self._sync()


def methods_of(task: Task, name: str, plugins: list[Any] | None = None) -> list[Callable[..., Any]]:
    """The hooks of this name, in their order: the plugins', the trainer's and the callbacks'."""
    methods: list[Callable[..., Any]] = []
    for owner in (*(plugins_of(task) if plugins is None else plugins), task, *task.callbacks):
        if owner is task:
            methods += [getattr(task, name)] if overrides(task, name) else []
        elif callable(method := getattr(owner, name, None)):
            methods.append(functools.partial(method, task))
    return methods


def plugins_of(task: Task) -> list[Plugin[Task]]:
    return [value for value in vars(task).values() if Plugin in type(value).__mro__]


def slicer_of(task: Task) -> Slicer:
    batch_weight = task.batch_weight if overrides(task, "batch_weight") else None
    return Slicer(
        batch_weight,
        task.split_batch,
        is_users(task, "batch_weight"),
        not overrides(task, "split_batch"),
    )


def modules_of(task: Task) -> dict[str, nn.Module]:
    """The model, and the modules that the task holds just now."""
    return {"model": task.model} | find_modules(vars(task), task.callbacks)


def overrides(owner: Any, name: str) -> bool:
    """Whether it has a method of that name other than the one that `Task` defines."""
    return hasattr(owner, name) and not inherits(getattr(owner, name), Task)


def is_users(owner: Any, name: str) -> bool:
    """Whether it has a method of that name that is not Treadle's own."""
    method = getattr(owner, name, None)
    return method is not None and not getattr(method, "__module__", "").startswith("treadle.")
