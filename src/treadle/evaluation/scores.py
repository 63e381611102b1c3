"""Turns what validation steps give, on all ranks, into the metrics of the whole set."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batches
from treadle.data.by_length import parts_of
from treadle.data.slices import Slice, Slicer, refuse_to_count
from treadle.distributed.collectives import watching_collectives
from treadle.distributed.world import World
from treadle.engine.cross_entropy import (
    CrossEntropyWatch,
    Term,
    count_of,
    is_called_for_each_sample,
    number,
)
from treadle.errors import ConfigError
from treadle.loggers.means import Means, scalar
from treadle.metrics import position
from treadle.system import trees
from treadle.system.snapshot import Snapshot
from treadle.values import Mean, Sum, Weighted, entries_of, is_sum_of_terms

#: Parts a name from the term of that value. Each term has a mean of its own, and they are added.
_TERM = "\0"
#: Begins a name that carries a kind of batch to the other ranks, along with the means.
_KIND = "\1"


class SetScores:
    def __init__(self, slicer: Slicer, is_compiled: bool) -> None:
        self._slicer, self._means = slicer, Means(totals_sums=True)
        self._is_compiled = is_compiled
        #: The step is watched until a batch has shown that it calls no cross-entropy.
        self._watches = True
        #: The shapes of batches whose values have no count; "" stands for those that have one.
        self._kinds: set[str] = set()
        #: The values that some batch has shown to be the sum of their terms' means.
        self._by_terms: set[str] = set()

    def watching(self, step: Callable[[Any], Any], piece: Slice) -> Callable[[Any], Any]:
        """Begin a batch. Returns the step, which is watched if it may call a cross-entropy."""
        self._piece, (self._weight, is_guess) = piece, self._slicer.weigh(piece)
        self._is_uncounted = is_guess and piece.samples is None
        self._watch = CrossEntropyWatch() if is_guess and self._watches else None
        return functools.partial(self._watch.call, step) if self._watch else step

    def add(self, output: Any, logged: list[tuple[str, Any]]) -> Mapping[str, Any]:
        """Take in what the step has returned and logged. Returns its values by name."""
        values: Any = (
            {"loss": output} if type(output) is Tensor else {} if output is None else output
        )
        values = values if type(values) is dict or isinstance(values, Mapping) else {"loss": values}
        entries = values if type(values) is dict else entries_of(values)
        if self._watch and values and not self._is_compiled:  # A change would compile it again.
            self._watches = bool(self._watch.results) and type(entries.get("loss")) is not Mean
        terms = self._weight if type(self._weight) is dict else {}
        weight = batches.first_weight(self._weight)
        usual = weight if self._slicer.is_users else float(self._piece.samples or weight)
        without_count = []
        for name, value in logged:
            if name not in values:
                self._means.add(name, value, usual)
                without_count.append(value)
        counted = [name for name in terms if terms[name]] if terms else None
        sums_terms = terms and ("loss" not in values or is_sum_of_terms(values, counted or ()))
        for name, value in entries.items():
            is_loss = name == "loss" or value is values.get("loss")
            count = terms.get(name, weight if is_loss else usual)
            if not (self._watch and self._add_by_terms(str(name), self._watch.terms_of(value))):
                self._means.add(str(name), scalar(value, name), count)
                without_count.append(value)
            if sums_terms and name in terms:
                factor = values.factors.get(name, 1) if isinstance(values, Weighted) else 1
                self._means.add(f"loss{_TERM}{name}", _times(scalar(value, name), factor), count)
                self._by_terms.add("loss")
        if not self._is_uncounted:
            self._kinds.add("")
        elif any(type(value) not in (Mean, Sum) for value in without_count):
            self._kinds.add(batches.describe(self._piece.batch))
        return values  # type: ignore[no-any-return]

    def _add_by_terms(self, name: str, terms: list[Term]) -> bool:
        """Add each term under its own count. False means that the value is to be added whole."""
        is_bare = len(terms) == 1 and not (terms[0].multipliers or terms[0].divisors)
        if is_bare and terms[0].count is not None:
            self._by_terms.add(name)
            self._means.add(f"{name}{_TERM}0", scalar(terms[0].value, name), number(terms[0].count))
            return True
        samples = self._piece.samples or batches.first_weight(self._weight)
        counts = [count_of(term, samples) for term in terms]
        is_counted = [count is not None for count in counts]
        if not any(is_counted) or (self._is_uncounted and not all(is_counted)):
            return False
        for place, (term, count) in enumerate(zip(terms, counts, strict=True)):
            part = scalar(term.value, name) * term.factor
            self._means.add(f"{name}{_TERM}{place}", part, samples if count is None else count)
        # The mean of two heads' losses on two samples looks like that of one loss for each sample.
        # Such a value is added both ways, and it goes by its terms only if another batch's does.
        if is_called_for_each_sample(terms, samples):
            return False
        self._by_terms.add(name)
        return True

    def compute(self, world: World) -> dict[str, float]:
        for kind in self._kinds:
            self._means.add(_KIND + kind, 0.0, 1.0)
        for name in self._by_terms:  # This term adds nothing, but tells the other ranks.
            self._means.add(name + _TERM, 0.0, 1.0)
        means, totals = self._means.compute(world), dict[str, float]()
        kinds = sorted(key for key in means if key.startswith(_KIND))
        if len(kinds) > 1:  # Batches of one shape weigh alike, whatever their samples are.
            refuse_to_count(kinds[-1][1:])
        means = {key: value for key, value in means.items() if key not in kinds}
        for key, mean in means.items():
            name, is_term, _ = key.partition(_TERM)
            if is_term and name + _TERM in means:
                totals[name] = totals.get(name, 0) + mean
        return {key: mean for key, mean in means.items() if _TERM not in key} | totals


def _times(value: Any, factor: float) -> Any:
    return (
        value._replace(value=value.value * factor)
        if isinstance(value, Mean | Sum)
        else value * factor
    )


def flatten_metric(name: str, value: Any) -> dict[str, float]:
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
        flat |= flatten_metric(f"{name}/{key}" if name else str(key), item)
    return flat


@contextlib.contextmanager
def recording_updates(objects: Mapping[str, Any], world: World) -> Iterator[dict[str, list[Any]]]:
    """On several ranks, record the arguments of each update of those metric objects that may know
    nothing of ranks.
    """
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
                    undo.entry(vars(metric), "update")
                    metric.update = functools.partial(record, name, metric.update)
        yield updates


def of_whole_set(
    name: str, metric: Any, updates: list[Any] | None, world: World, device: torch.device
) -> dict[str, float]:
    """Compute a metric object on the whole set.

    Unless the object joins the ranks itself, it is shown every rank's `updates`.
    """
    if updates is None:
        return flatten_metric(name, _compute(metric, world))
    local_values, collectives = {}, list[None]()
    with (
        contextlib.suppress(Exception),
        watching_collectives(lambda: collectives.append(None)),
    ):
        local_values = flatten_metric(name, metric.compute())  # This may fail for want of a batch.
    if world.max([bool(collectives)])[0]:
        return local_values
    if not (everyones := [recorded for theirs in world.gather(updates) for recorded in theirs]):
        return agreed_metrics(flatten_metric(name, metric.compute()), world)
    metric.reset()
    for _, call, on_device in sorted(everyones, key=lambda recorded: recorded[0][0]):
        arguments, options = trees.map_tensors(lambda x: x.to(device), call) if on_device else call
        metric.update(*arguments, **options)
    return flatten_metric(name, metric.compute())


def agreed_metrics(metrics: dict[str, float], world: World) -> dict[str, float]:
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
        states = world.gather(state.cpu())
        return [theirs.to(state.device) for theirs in states if theirs.numel()] or [state]

    parts = metric.modules() if isinstance(metric, nn.Module) else ()
    unset = [part for part in parts if getattr(part, "dist_sync_fn", gather) is None]
    with Snapshot().attributes((part, "dist_sync_fn") for part in unset):
        for part in unset:
            vars(part)["dist_sync_fn"] = gather
        return metric.compute()


class RankBatches:
    """Gives this rank's batches of a set, on the device, as often as they are asked for."""

    def __init__(self, load: Callable[[], Iterator[Slice]], place: Callable[[Any], Any]) -> None:
        self._load, self._place = load, place
        self._samples = 0

    def __iter__(self) -> Iterator[Any]:
        self._samples = 0
        for piece in self._load():
            self._samples += piece.samples or 1
            yield from map(self._place, parts_of(piece.batch))

    def average(self, values: dict[str, float], world: World) -> dict[str, float]:
        """Average the ranks' values, each weighted by the samples of that rank's share."""
        if all(theirs == values for theirs in world.gather(values)):
            return values
        means = Means()
        if self._samples:
            for name, value in values.items():
                means.add(name, value, self._samples)
        return means.compute(world)
