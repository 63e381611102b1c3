"""Joins what the ranks made of their shares of a set, into metrics."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.by_length import parts_of
from treadle.data.pieces import Piece
from treadle.distributed.lockstep import watching_collectives
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.metrics import position
from treadle.reporting.metrics import Means, scalar
from treadle.system import trees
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


@contextlib.contextmanager
def recording(objects: Mapping[str, Any], world: World) -> Iterator[dict[str, list[Any]]]:
    """Among ranks, the arguments of each update of those objects that may know nothing of ranks."""
    updates: dict[str, list[Any]] = {}

    def record(name: str, update: Any, *arguments: Any, **options: Any) -> Any:
        on_host = trees.map_tensors(lambda x: x.detach().to("cpu", copy=True), (arguments, options))
        device = next(
            (x.device for x in trees.leaves((arguments, options)) if isinstance(x, Tensor)), None
        )
        updates[name].append((position.get(), on_host, device is not None and device.type != "cpu"))
        return update(*arguments, **options)

    with Snapshot() as undo:
        for name, metric in objects.items() if world.size > 1 else ():
            packages = {cls.__module__.partition(".")[0] for cls in type(metric).__mro__}
            if not packages & {"torchmetrics", "treadle"}:
                updates[name] = []
                if hasattr(metric, "update") and hasattr(metric, "__dict__"):
                    undo.on_restore(_put_back, metric, vars(metric).get("update"))
                    metric.update = functools.partial(record, name, metric.update)
        yield updates


def _put_back(metric: Any, own_update: Any) -> None:
    del metric.update
    vars(metric).update({"update": own_update} if own_update else {})


def of_whole_set(
    name: str, metric: Any, updates: list[Any] | None, world: World, device: torch.device
) -> dict[str, float]:
    """Unless it joins the ranks itself, it is shown every rank's `updates`."""
    if updates is None:
        return flatten(name, _compute(metric, world))
    own, collectives = {}, list[None]()
    with (
        contextlib.suppress(Exception),
        watching_collectives(lambda: collectives.append(None)),
    ):
        own = flatten(name, metric.compute())  # It may fail for want of a batch.
    if world.max([bool(collectives)])[0]:
        return own
    if not (everyones := [one for theirs in world.gather(updates) for one in theirs]):
        return agreed(flatten(name, metric.compute()), world)
    metric.reset()
    for _, call, on_device in sorted(everyones, key=lambda one: one[0][0]):
        arguments, options = trees.map_tensors(lambda x: x.to(device), call) if on_device else call
        metric.update(*arguments, **options)
    return flatten(name, metric.compute())


def agreed(metrics: dict[str, float], world: World) -> dict[str, float]:
    """Rank 0's, which may have more than the others. One that differs by rank is refused."""
    first, *others = world.gather(metrics)
    for name, value in [entry for theirs in others for entry in theirs.items()]:
        if abs(value - first.get(name, value)) > 1e-4 * abs(value):
            raise ConfigError(
                f"the ranks have different values for '{name}', so it is not the whole set's. "
                "Collect what it needs in a treadle.metrics.Gathered, or join it with self.world."
            )
    return first


def _compute(metric: Any, world: World) -> Any:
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

    def __init__(self, load: Callable[[], Iterator[Piece]], place: Callable[[Any], Any]) -> None:
        self._load, self._place = load, place
        self._samples = 0

    def __iter__(self) -> Iterator[Any]:
        self._samples = 0
        for piece in self._load():
            self._samples += piece.samples or 1
            yield from map(self._place, parts_of(piece.batch))

    def average(self, values: dict[str, float], world: World) -> dict[str, float]:
        """Of what each rank made of its share, by the samples in that."""
        if all(theirs == values for theirs in world.gather(values)):
            return values
        means = Means()
        if self._samples:
            for name, value in values.items():
                means.add(name, value, self._samples)
        return means.compute(world)
