"""Copies of the model that the user has made by hand, as the reference of DPO often is."""

from collections.abc import Callable

from torch import nn

from treadle.compute import copies
from treadle.compute.modules import checksums
from treadle.errors import ConfigError
from treadle.loop.hooks import modules_of
from treadle.task import Task


def _of(module: nn.Module) -> list[float]:
    return checksums(module.parameters())


def _lookalikes(task: Task) -> dict[str, nn.Module]:
    found = modules_of(task).items()
    return {name: root for name, root in found if copies.is_built_alike(root, task.model)}


def equal_to_model(task: Task) -> list[str]:
    return [name for name, root in _lookalikes(task).items() if _of(root) == _of(task.model)]


def saving_what_a_hook_copies(task: Task) -> Callable[[], None]:
    """Returns what is to follow a run's first `on_fit_start`, which a resume could not repeat."""
    before = {name: _of(root) for name, root in _lookalikes(task).items()}

    def follow() -> None:
        found = _lookalikes(task)
        own = [
            _of(root) == _of(task.model) and before.get(n) != _of(root) for n, root in found.items()
        ]
        chosen = task.world.broadcast(
            [name for name, is_copy in zip(found, own, strict=True) if is_copy]
        )
        for name in found.keys() & set(chosen):
            vars(found[name])["_treadle_saved"] = True

    return follow


def refusing_those_left_behind(
    task: Task, names: list[str], trained: set[int]
) -> Callable[[], None]:
    """`names` were copies before `init_from`. Hooks may follow it until the result is called."""
    roots = {n: root for n, root in modules_of(task).items() if n in names}
    before = {n: _of(x) for n, x in roots.items() if trained.isdisjoint(map(id, x.parameters()))}

    def check() -> None:
        left = [n for n, sums in before.items() if _of(task.model) != _of(roots[n]) == sums]
        if left := task.world.broadcast(left):
            raise ConfigError(
                f"self.{left[0]} was copied from the model before init_from was loaded, and lacks "
                f"those weights. Write self.{left[0]} = treadle.Frozen(self.model). If it is meant "
                "to keep the earlier ones, call load_weights on the model in place of init_from."
            )

    return check
