"""Joins what the ranks made of their shares of a set: metrics, and predictions."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batches
from treadle.data.readers import Loaded
from treadle.distributed.world import World
from treadle.reporting.metrics import Means, scalar
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)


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

    parts = metric.modules() if isinstance(metric, nn.Module) and world.size > 1 else ()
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


class Predictions:
    """The outputs of `predict_step`, to be joined in dataset order."""

    def __init__(self) -> None:
        #: By the batch's number: its dataset indices, and an output for each of its slices.
        self._batches: dict[int, tuple[list[Any], list[Any]]] = {}
        self._on_device: list[tuple[Loaded, Any]] = []

    def add(self, loaded: Loaded, output: Any) -> None:
        self._on_device.append((loaded, output))

    def fetch(self) -> None:
        """Bring what has been added to the CPU."""
        while self._on_device:
            loaded, output = self._on_device.pop(0)
            _, outputs = self._batches.setdefault(loaded.number, (loaded.indices or [], []))
            outputs.append(batches.map_tensors(lambda tensor: tensor.detach().cpu(), output))

    def join(self, world: World) -> Any:
        self.fetch()
        everyones = {n: own for theirs in world.gather(self._batches) for n, own in theirs.items()}
        keys, outputs = [], []
        for number in sorted(everyones):
            keys += everyones[number][0]
            outputs += everyones[number][1]
        numbered = all(hasattr(key, "__index__") for key in keys)
        order = sorted(range(len(keys)), key=keys.__getitem__) if numbered else None
        joined = batches.join(outputs, order)
        unsorted = order and order != sorted(order) and batches.row_counts(joined) - {len(order)}
        if unsorted and world.is_main:
            log.warning(
                "The loader shuffles, and an output without one row for each sample cannot be "
                "put back in dataset order. Predict from a loader that does not shuffle."
            )
        return joined
