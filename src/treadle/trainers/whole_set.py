"""A metric function's value on a whole set, which for F1 or AUC is no mean of its batches'."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loop.joining import flatten
from treadle.metrics import dataset_order
from treadle.plugins import Plugin
from treadle.task import Task
from treadle.trainers import held_batches, targets
from treadle.trainers.by_batches import ByBatches
from treadle.trainers.held_batches import Held, UnjoinableError
from treadle.values import Mean, Sum

#: Of one rank's outputs and targets.
MOST_BYTES = 128 * 2**20


class WholeSet(Plugin[Task]):
    """Holds a set's outputs and targets, and calls each of a trainer's metric functions once.

    Where they cannot be joined, it falls back on `ByBatches`.
    """

    def __init__(self, functions: Mapping[str, Any], names_keys: bool) -> None:
        """With `names_keys`, a function's name goes before the keys of a dict that it returns."""
        self._functions, self._names_keys = functions, names_keys
        self._world, self._device = World(), torch.device("cpu")
        self.reset()

    def set_metric(self, trainer: Task) -> Any:
        self._world, self._device = trainer.world.data, trainer.device
        return self if self._functions else None

    def reset(self) -> None:
        self._held: list[Held] = []
        self._rows = self._row_bytes = 0
        #: Once the set has proved too large, each batch goes there at once.
        self._too_large: ByBatches | None = None

    def add(self, batch: Held) -> None:
        self._rows += batch.rows
        self._row_bytes = max(self._row_bytes, batch.row_bytes())  # Padding may widen them all.
        if self._rows * self._row_bytes <= MOST_BYTES:
            return self._held.append(batch.copy())
        if self._too_large is None:
            self._too_large, self._held = self._by_batches(is_held=False), []
        self._too_large.add(batch, is_held=False)

    def compute(self) -> dict[str, float]:
        try:
            return self._world.broadcast(self._compute())
        finally:
            self.reset()

    def _compute(self) -> dict[str, float]:
        world, cause = self._world, f"they exceed {MOST_BYTES / 2**20:g} MiB"
        held = [] if world.max([self._too_large is not None])[0] else self._of_all_ranks()
        whole = None
        try:
            whole = held_batches.join(held) if held else None
        except UnjoinableError as error:
            cause = str(error)
        if whole is not None:
            order = dataset_order((one.number, one.indices) for one in held)
            whole = held_batches.in_order(whole, order)
            return world.jointly(lambda: _numbers(self._call(whole)))
        apart = world.jointly(lambda: self._too_large or self._by_batches(is_held=True))
        # Batches of any shape can be joined for a function that treats each position by itself.
        need_layout, known = apart.needing_layout(world), {}
        with contextlib.suppress(Exception):
            values = self._call(held_batches.join(list(map(held_batches.by_positions, held))))
            known = {name: x for name, x in values.items() if name not in need_layout}
        return apart.compute(world, cause, _numbers(known))

    def _of_all_ranks(self) -> list[Held]:
        if self._world.size == 1:
            return self._held
        own = [one.to(torch.device("cpu")) for one in self._held]
        held = [one for theirs in self._world.gather(own) for one in theirs]
        return [one.to(self._device) for one in sorted(held, key=lambda one: one.number)]

    def _by_batches(self, is_held: bool) -> ByBatches:
        found = ByBatches(self._call)
        for batch in self._held:
            found.add(batch, is_held)
        found.measure(self._held)
        return found

    def _call(self, batch: Held) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, function in self._functions.items():
            with torch.autocast(self._device.type, enabled=False):
                result = targets.score(function, batch.output, batch.target)
            prefix = name if self._names_keys or not isinstance(result, Mapping) else ""
            own = _named(prefix, result)
            if twice := own.keys() & {*values, "loss"}:
                raise ConfigError(
                    f"the metric '{name}' gives '{min(twice)}', which is another value's name. "
                    "Pass the metrics as a dict, whose names then go before their keys."
                )
            values |= own
        return values


def _named(name: str, result: Any) -> dict[str, Any]:
    if isinstance(result, Mean | Sum):
        return {name: result}
    if not isinstance(result, Mapping):
        return flatten(name, result)
    entries = (_named(f"{name}/{key}" if name else str(key), x) for key, x in result.items())
    return {key: value for entry in entries for key, value in entry.items()}


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(x.value if isinstance(x, Mean | Sum) else x) for name, x in values.items()}
