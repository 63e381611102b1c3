"""Joins what the ranks made of their shares of a set, into metrics."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batches
from treadle.data.readers import Loaded
from treadle.distributed.world import World
from treadle.reporting.metrics import Means, scalar
from treadle.system.snapshot import Snapshot


def flatten(name: str, value: Any) -> dict[str, float]:
    """What a metric computed, as named floats: a dict or a vector gives one for each entry."""
    if not isinstance(value, Tensor | Mapping) and getattr(value, "shape", ()) != ():
        value = torch.as_tensor(value)
    if isinstance(value, Tensor) and value.numel() > 1:
        value = list(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name or "value": float(scalar(value, name))}
    flat: dict[str, float] = {}
    for key, item in value.items():
        flat |= flatten(f"{name}/{key}" if name else str(key), item)
    return flat


def compute(metric: Any, world: World) -> Any:
    """`metric.compute()`. torchmetrics' own gather aborts on a rank that had no batch."""

    def gather(state: Tensor, group: Any = None) -> list[Tensor]:
        found = world.gather(state.cpu())
        return [theirs.to(state.device) for theirs in found if theirs.numel()] or [state]

    parts = metric.modules() if isinstance(metric, nn.Module) else ()
    unset = [part for part in parts if getattr(part, "dist_sync_fn", gather) is None]
    with Snapshot().attributes((part, "dist_sync_fn") for part in unset):
        for part in unset:
            vars(part)["dist_sync_fn"] = gather
        return metric.compute()


class Share:
    """This rank's batches of a set, on the device, as often as they are asked for."""

    def __init__(self, load: Callable[[], Iterator[Loaded]], place: Callable[[Any], Any]) -> None:
        self._load, self._place = load, place
        self._samples = 0

    def __iter__(self) -> Iterator[Any]:
        self._samples = 0
        for loaded in self._load():
            self._samples += loaded.samples or batches.sample_count(loaded.batch) or 1
            yield self._place(loaded.batch)

    def average(self, values: dict[str, float], world: World) -> dict[str, float]:
        """Of what each rank made of its share, by the samples in that."""
        if all(theirs == values for theirs in world.gather(values)):
            return values
        means = Means()
        if self._samples:
            for name, value in values.items():
                means.add(name, value, self._samples)
        return means.compute(world)
