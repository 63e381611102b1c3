"""The hooks of a trainer and its callbacks, gathered once."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.distributed.world import World

NAMES = (
    "on_fit_start",
    "on_epoch_start",
    "before_update",
    "on_step_end",
    "on_valid_start",
    "on_valid_end",
    "on_epoch_end",
    "on_fit_end",
)


class Hooks:
    """`name in hooks` is the same on all ranks, even if only one has that hook.

    The ranks must agree afterwards on whatever a hook may have decided. Without it they need not.
    """

    def __init__(self, methods: Mapping[str, list[Callable[..., Any]]], world: World) -> None:
        counts = world.max([len(methods[name]) for name in NAMES])
        self._methods = {n: methods[n] for n, count in zip(NAMES, counts, strict=True) if count}

    def __contains__(self, name: str) -> bool:
        return name in self._methods

    def call(self, name: str, *arguments: Any) -> None:
        for method in self._methods.get(name, ()):
            method(*arguments)
