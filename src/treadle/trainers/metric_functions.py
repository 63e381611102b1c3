"""Computes a metric function on a whole set, which for F1 or AUC is no mean over its batches."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.evaluation.scores import flatten_metric
from treadle.loggers.means import Means
from treadle.metrics import dataset_order
from treadle.model.precision import is_narrow
from treadle.plugins import Plugin
from treadle.system import trees
from treadle.task import Task
from treadle.values import Mean, Sum

#: One rank holds at most this many bytes of outputs and targets.
MOST_BYTES = 128 * 2**20
#: What a function may be a mean over.
BASES = ("labels", "labels after each row's first", "samples")
#: A measurement cuts a batch into so many parts.
_PARTS = 8
#: Values that differ by less than this share are the same, but for rounding.
_TOLERANCE = 1e-3
#: The basis of a value that is a `Mean` or a `Sum`, and so needs no measurement.
_DECLARED = "declared"
#: These functions broadcast their arguments, but reduce the result before that can be seen.
_REDUCING = re.compile(
    r"(?!nll|multi_margin).*_loss|binary_cross_entropy.*|kl_div|cosine_similarity|dist|allclose|"
    r"pairwise_distance|linalg_vecdot"
)


class HeldBatch(NamedTuple):
    output: Any
    target: Any
    #: This is None if the loader does not tell.
    samples: int | None
    #: The label that stands for padding.
    ignored: int
    #: The batch's place among those of all ranks.
    number: int
    #: The dataset indices of the loader's whole batch.
    indices: Sequence[Any] | None

    @property
    def rows(self) -> int:
        return self.samples or 1

    def row_bytes(self) -> int:
        tensors = trees.tensors_in((self.output, self.target))
        return sum(x.numel() * x.element_size() for x in tensors) // self.rows

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeldBatch":
        output, target = trees.map_tensors(function, (self.output, self.target))
        return self._replace(output=output, target=target)

    def widened(self) -> "HeldBatch":
        return self.map(lambda x: x.detach().float() if is_narrow(x) else x.detach())

    def copy(self) -> "HeldBatch":
        """A model or a loader may use the same memory for its next batch."""
        return self.map(torch.clone)

    def to(self, device: torch.device) -> "HeldBatch":
        return self.map(lambda x: x.to(device))

    def counts(self) -> dict[str, float]:
        """The batch's count for each of the `BASES`.

        The dict is empty if all the labels are padding.
        """
        if not isinstance(self.target, Tensor):
            return dict.fromkeys(BASES, float(self.rows))
        counted = (
            self.target != self.ignored if self.target.is_signed() else torch.ones_like(self.target)
        )
        later = counted[:, 1:] if counted.ndim == 2 else counted
        counts = [float(counted.sum()), float(later.sum()), float(self.rows)]
        return dict(zip(BASES, counts, strict=True)) if counts[0] else {}

    def parts(self) -> list["HeldBatch"]:
        """Cut the batch into a few parts.

        It stays whole unless both sides are tensors with a row for each sample.
        """
        pair = self.output, self.target
        if not all(isinstance(x, Tensor) and x.shape[:1] == (self.samples,) for x in pair):
            return [self]
        chunks = zip(self.output.chunk(_PARTS), self.target.chunk(_PARTS), strict=True)
        return [self._replace(output=x, target=y, samples=len(y)) for x, y in chunks]


class ByBatches:
    """`call` gives the functions' values for a batch, by name.

    A function is a mean if its value for two batches together is the mean of its values for each.
    That is measured for a few samples of each batch, together with a few of the batch before.
    """

    def __init__(self, call: Callable[[HeldBatch], dict[str, Any]]) -> None:
        self._call = call
        self._means = {basis: Means(totals_sums=True) for basis in (*BASES, _DECLARED)}
        self._previous: HeldBatch | None = None
        #: The largest error in a measurement that could have shown one, by name and basis.
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)
        #: The batches' values by name, and the names whose values depend on how a batch is laid
        #: out.
        self._seen: dict[str, set[float]] = defaultdict(set)
        self._need_layout: set[str] = set()

    def add(self, batch: HeldBatch, is_held: bool) -> None:
        """Take in a batch.

        If the set `is_held`, its positions may be joined, so all of those must be tried.
        """
        if not (counts := batch.counts()):
            return
        values = self._call(batch)
        plain = {name: x for name, x in values.items() if not isinstance(x, Mean | Sum)}
        for name, value in values.items():
            for basis, count in counts.items() if name in plain else [(_DECLARED, 1.0)]:
                self._means[basis].add(name, value, count)
        if not plain:
            return
        parts = [part for part in batch.parts() if part.counts()]
        for name, value in plain.items():
            self._seen[name].add(value)
        if plain.keys() - self._need_layout:
            self._try_positions(*((batch, plain) if is_held else (parts[0], None)))
        # Until each function has been measured, any sample may be the one that tells.
        chosen = parts[:1] if all(self._errors.get(name) for name in plain) else parts
        self.measure([self._previous, *chosen] if self._previous else chosen)
        self._previous = parts[-1].copy()

    def _try_positions(self, batch: HeldBatch, values: dict[str, Any] | None) -> None:
        try:
            values, flat = values or self._call(batch), self._call(by_positions(batch))
            same = {n for n in self._seen if _error_of(values[n], flat[n]) <= _TOLERANCE}
        except Exception:  # A function need not take a batch that was made for a measurement.
            same = set()
        self._need_layout |= self._seen.keys() - same

    def measure(self, batches: Sequence[HeldBatch]) -> None:
        with contextlib.suppress(Exception):
            alike = [batch for batch in made_alike(batches) if batch.counts()]
            apart, counts = list(map(self._call, alike)), [batch.counts() for batch in alike]
            for name, true in self._call(join_held(alike)).items():
                if isinstance(true, Mean | Sum):
                    continue
                values = [of_batch[name] for of_batch in apart]
                if len({true, *values}) == 1:  # Any function would pass.
                    continue
                for basis in BASES:
                    weights = [of_batch[basis] for of_batch in counts]
                    total = sum(x * weight for x, weight in zip(values, weights, strict=True))
                    error = _error_of(total / (sum(weights) or math.nan), true)
                    self._errors[name][basis] = max(error, self._errors[name].get(basis, 0))

    def needing_layout(self, world: World) -> set[str]:
        """The names whose values change if each position of a batch is made a sample."""
        return set().union(*world.gather(self._need_layout))

    def compute(self, world: World, cause: str, known: dict[str, float]) -> dict[str, float]:
        """The values beside those that are `known`. `cause` says why the set was not joined."""
        means = {basis: of_basis.compute(world) for basis, of_basis in self._means.items()}
        ranks = world.gather((dict(self._errors), dict(self._seen)))
        need_layout, results = self.needing_layout(world), known | means[_DECLARED]
        for name in [name for name in means["samples"] if name not in results]:
            measured = [errors[name] for errors, _ in ranks if errors.get(name)]
            worst = {basis: max((x[basis] for x in measured), default=0) for basis in BASES}
            fitting = [basis for basis in BASES if worst[basis] <= _TOLERANCE]
            values = {value for _, seen in ranks for value in seen.get(name, ())}
            if not fitting or (not measured and len(set(filter(math.isfinite, values))) > 1):
                _refuse(name, cause, is_measured=bool(measured))
            # If several fit, a function that needs whole samples is taken for a mean over those.
            basis = "samples" if "samples" in fitting and name in need_layout else fitting[0]
            results[name] = means[basis].get(name, math.nan)
        return results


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
        self._held: list[HeldBatch] = []
        self._rows = self._row_bytes = 0
        #: Once the set has proved too large, each batch goes there at once.
        self._too_large: ByBatches | None = None

    def add(self, batch: HeldBatch) -> None:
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
            whole = join_held(held) if held else None
        except UnjoinableError as error:
            cause = str(error)
        if whole is not None:
            order = dataset_order((batch.number, batch.indices) for batch in held)
            whole = in_order(whole, order)
            return world.jointly(lambda: _numbers(self._call(whole)))
        apart = world.jointly(lambda: self._too_large or self._by_batches(is_held=True))
        # Batches of any shape can be joined for a function that treats each position by itself.
        need_layout, known = apart.needing_layout(world), {}
        with contextlib.suppress(Exception):
            values = self._call(join_held(list(map(by_positions, held))))
            known = {name: x for name, x in values.items() if name not in need_layout}
        return apart.compute(world, cause, _numbers(known))

    def _of_all_ranks(self) -> list[HeldBatch]:
        if self._world.size == 1:
            return self._held
        on_host = [batch.to(torch.device("cpu")) for batch in self._held]
        held = [batch for theirs in self._world.gather(on_host) for batch in theirs]
        return [batch.to(self._device) for batch in sorted(held, key=lambda batch: batch.number)]

    def _by_batches(self, is_held: bool) -> ByBatches:
        by_batches = ByBatches(self._call)
        for batch in self._held:
            by_batches.add(batch, is_held)
        by_batches.measure(self._held)
        return by_batches

    def _call(self, batch: HeldBatch) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, function in self._functions.items():
            with torch.autocast(self._device.type, enabled=False):
                result = call_with_pairs(function, batch.output, batch.target)
            prefix = name if self._names_keys or not isinstance(result, Mapping) else ""
            named = _named(prefix, result)
            if twice := named.keys() & {*values, "loss"}:
                raise ConfigError(
                    f"the metric '{name}' gives '{min(twice)}', which is another value's name. "
                    "Pass the metrics as a dict, whose names then go before their keys."
                )
            values |= named
        return values


def _named(name: str, result: Any) -> dict[str, Any]:
    if isinstance(result, Mean | Sum):
        return {name: result}
    if not isinstance(result, Mapping):
        return flatten_metric(name, result)
    entries = (_named(f"{name}/{key}" if name else str(key), x) for key, x in result.items())
    return {key: value for entry in entries for key, value in entry.items()}


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(x.value if isinstance(x, Mean | Sum) else x) for name, x in values.items()}


class UnjoinableError(Exception):
    """No one batch could hold them all. Its message says why."""


def join_held(held: Sequence[HeldBatch]) -> HeldBatch:
    """Join batches into the one batch that would hold all their samples."""
    if len(held) == 1:
        return held[0]
    held = _padded(held) or held
    output, target = (_join([batch[side] for batch in held], held) for side in (0, 1))
    return held[0]._replace(output=output, target=target, samples=sum(batch.rows for batch in held))


def _join(parts: list[Any], held: Sequence[HeldBatch]) -> Any:
    """`parts` has one entry of the output or of the target, from each of the `held` batches."""
    first = parts[0]
    if len({type(part) for part in parts}) > 1:
        raise UnjoinableError("they differ in their types")
    if isinstance(first, Tensor):
        return _join_tensors(parts, held)
    if type(first) in (list, tuple) and _hold_samples(parts, held):
        return type(first)(entry for part in parts for entry in part)
    if (children := trees.children_of(first)) is None:
        if first is None or (isinstance(first, int | float | str) and len(set(parts)) == 1):
            return first
        raise UnjoinableError(f"they hold a {type(first).__name__}")
    others = [trees.children_of(part) or {} for part in parts]
    if any(theirs.keys() != children.keys() for theirs in others):
        raise UnjoinableError("they differ in their entries")
    return trees.rebuild(first, {key: _join([x[key] for x in others], held) for key in children})


def _join_tensors(parts: list[Tensor], held: Sequence[HeldBatch]) -> Tensor:
    pairs = list(zip(parts, held, strict=True))
    if len({part.ndim for part in parts}) > 1:
        raise UnjoinableError("they differ in shape")
    if not parts[0].ndim:  # A scalar may be an auxiliary loss, for one.
        return torch.stack([x * batch.rows for x, batch in pairs]).sum() / sum(x.rows for x in held)
    axes = [
        n for n in range(parts[0].ndim) if all(x.shape[n] == batch.samples for x, batch in pairs)
    ]
    # The rows may also be a graph's nodes or packed tokens, each with its target.
    if all(x.shape[:1] == getattr(batch.target, "shape", ())[:1] for x, batch in pairs):
        axes.append(0)
    for axis in axes:
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) == 1:
            return torch.cat(parts, axis)
    if all(torch.equal(part, parts[0]) for part in parts):  # This may be a parameter of the model.
        return parts[0]
    raise UnjoinableError("they differ in shape" if axes else "a tensor has no axis of samples")


def _hold_samples(parts: list[Any], held: Sequence[HeldBatch]) -> bool:
    """Whether these lists or tuples have an entry for each sample, and not one for each head."""
    entries = [entry for part in parts for entry in part]
    kinds = {(type(entry), getattr(entry, "ndim", None)) for entry in entries}
    if len(kinds) > 1 or any(len(x) != batch.samples for x, batch in zip(parts, held, strict=True)):
        return False
    # Heads have a row for each sample. They look like samples if there are as many of each.
    sizes = {len(part) for part in parts}
    if len(sizes) > 1 or {getattr(x, "shape", ())[:1] for x in entries} != {(*sizes,)}:
        return True
    if type(parts[0]) is list:  # As for `predict`, a tuple stands for heads.
        raise UnjoinableError("a list in them could have an entry for each sample or for each head")
    return False


def _padded(held: Sequence[HeldBatch]) -> list[HeldBatch] | None:
    """Pad batches to the widest of them.

    Returns None unless their labels are padded already, and their outputs can be padded alike.
    """
    if not all(isinstance(batch.target, Tensor) and batch.target.is_signed() for batch in held):
        return None
    wanted = _gaps([batch.target for batch in held])
    if not (any(map(any, wanted)) and any((batch.target == batch.ignored).any() for batch in held)):
        return None
    padded = {}
    for column in zip(*(trees.tensors_in(batch.output) for batch in held), strict=False):
        for tensor, output_gaps, labels in zip(column, _gaps(list(column)), wanted, strict=False):
            if any(output_gaps) and [*filter(None, output_gaps)] != [*filter(None, labels)]:
                return None
            padded[id(tensor)] = _pad(tensor, output_gaps, 0) if any(output_gaps) else tensor
    return [
        batch._replace(
            output=trees.map_tensors(lambda x: padded.get(id(x), x), batch.output),
            target=_pad(batch.target, gaps, batch.ignored),
        )
        for batch, gaps in zip(held, wanted, strict=True)
    ]


def _gaps(tensors: list[Tensor]) -> list[list[int]]:
    """Measure how far each tensor is from the largest, along each axis after the first."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        return []
    largest = list(map(max, zip(*(tensor.shape[1:] for tensor in tensors), strict=True)))
    return [[most - n for most, n in zip(largest, x.shape[1:], strict=True)] for x in tensors]


def _pad(tensor: Tensor, gaps: list[int], value: int) -> Tensor:
    return F.pad(tensor, [n for gap in reversed(gaps) for n in (0, gap)], value=value)


def _are_heads(entries: Sequence[Any]) -> bool:
    return all(getattr(x, "shape", ())[:1] == (len(entries),) for x in entries)


def in_order(batch: HeldBatch, order: list[int]) -> HeldBatch:
    """Put a batch's samples into another order.

    The batch stays as it is unless every entry has a row for each sample.
    """

    def has_rows(node: Any) -> bool:
        is_listed = type(node) in (list, tuple) and len(node) == len(order) and not _are_heads(node)
        return is_listed or getattr(node, "shape", ())[:1] == (len(order),)

    def take(node: Any) -> Any:
        if not has_rows(node):
            return node
        return node[order] if isinstance(node, Tensor) else type(node)(node[row] for row in order)

    pair = {"output": batch.output, "target": batch.target}
    if not order or any(
        getattr(x, "ndim", 0) and not has_rows(x) for x in trees.leaves(pair, has_rows)
    ):
        return batch
    return batch._replace(**trees.map_leaves(take, pair, has_rows))


def by_positions(batch: HeldBatch) -> HeldBatch:
    """Make each token or pixel a sample of its own. The classes stay on their axis."""
    output, target = batch.output, batch.target
    ones = [1] * (target.ndim - 1)
    if output.shape == target.shape:
        output = output.reshape(-1, *ones)
    elif output.shape[:-1] == target.shape:
        output = output.reshape(-1, *ones, output.shape[-1])
    elif output.shape[:1] + output.shape[2:] == target.shape:
        output = output.movedim(1, -1).reshape(-1, output.shape[1], *ones)
    else:
        raise UnjoinableError("the outputs and the targets have other positions")
    return batch._replace(output=output, target=target.reshape(-1, *ones), samples=len(output))


def made_alike(held: Sequence[HeldBatch]) -> list[HeldBatch]:
    """Batches that can be joined, for a measurement. Unless they can be padded, they are cut."""
    if padded := _padded(held):
        return padded
    cut: dict[int, Tensor] = {}
    for column in zip(
        *(trees.tensors_in((batch.output, batch.target)) for batch in held), strict=False
    ):
        if all(x.shape[:1] == (batch.samples,) for x, batch in zip(column, held, strict=True)):
            sizes = zip(*(x.shape[1:] for x in column), strict=True)
            smallest = [slice(min(along)) for along in sizes]
            cut |= {id(x): x[(..., *smallest)] for x in column}
    return [batch.map(lambda x: cut.get(id(x), x)) for batch in held]


def _error_of(value: float, true: float) -> float:
    if value == true or not (math.isfinite(value) or math.isfinite(true)):
        return 0.0  # A model that has diverged is no fault of the metric.
    error = abs(value - true) / max(abs(true), 1e-3)
    return error if math.isfinite(error) else math.inf


def _refuse(name: str, cause: str, is_measured: bool) -> None:
    verdict = f"'{name}' is no mean over them" if is_measured else ""
    verdict = verdict or f"whether '{name}' is a mean over them cannot be told"
    raise ConfigError(
        f"a set's batches cannot be joined for a metric function, since {cause}; and {verdict}. "
        "Pass a metric object with update, compute and reset, such as a treadle.metrics.Gathered "
        "that keeps only what it needs. If it is a mean, return treadle.Mean(value, count)."
    )


def call_with_pairs(function: Any, output: Any, target: Any) -> Any:
    """`function(output, target)`, in which outputs of (N, 1) never meet every target of (N,)."""
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    if not are_tensors or output.ndim == target.ndim or output.numel() != target.numel():
        return function(output, target)
    with _Pairing(output, target):
        return function(output, target)


class _Pairing(TorchFunctionMode):
    """Reshapes the target only where it meets the output, as a function may squeeze by itself."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        #: The output and the target, each followed by all that has been computed from it.
        self._outputs, self._targets = [output], [target]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        given = arguments, options or {}
        # A cast takes no values from its second argument.
        sources = arguments[0] if function.__name__ in ("to", "type_as") else given
        tensors = trees.tensors_in(sources)
        outputs = [x for x in tensors if _is_among(x, self._outputs)]
        targets = [x for x in tensors if _is_among(x, self._targets) and not _is_among(x, outputs)]
        unpaired = [(x, y) for x in outputs for y in targets if self._are_unpaired(x, y)]
        if unpaired and _broadcasts(function, given):
            shape, reshaped = unpaired[0][0].shape, [target for _, target in unpaired]
            given = trees.map_tensors(
                lambda x: x.reshape(shape) if _is_among(x, reshaped) else x, given
            )
        result = function(*given[0], **given[1])
        if outputs or targets:
            made = arguments[0] if function.__name__ == "__setitem__" else result
            (self._outputs if outputs else self._targets).extend(trees.leaves(made))
        return result

    def _are_unpaired(self, output: Tensor, target: Tensor) -> bool:
        """Whether these still differ as the first two do, though a mask may have chosen rows."""
        ranks = self._outputs[0].ndim, self._targets[0].ndim
        return (
            (output.ndim, target.ndim) == ranks
            and output.numel() == target.numel()
            and output.shape[:1] == target.shape[:1]
        )


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any([tensor is other for other in others])


def _broadcasts(function: Callable[..., Any], given: Any) -> bool:
    """Whether a call gives more numbers than any of its arguments has."""
    if _REDUCING.fullmatch(function.__name__):
        return True
    result = next(iter(trees.leaves(function(*given[0], **given[1]))), None)
    sizes = [leaf.numel() for leaf in trees.leaves(given) if isinstance(leaf, Tensor)]
    return isinstance(result, Tensor) and result.numel() > max(sizes)
