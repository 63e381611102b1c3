"""What each micro-batch's loss counts for, so that a split step has the gradient of one batch."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from treadle.data import batches
from treadle.data.batches import LoadedBatch
from treadle.data.by_length import Pieces, parts_of
from treadle.data.slices import Slice, Slicer, refuse_to_count, whole_piece
from treadle.data.stream import Source, Window
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import is_counted, start_sum
from treadle.engine.cross_entropy import CrossEntropyWatch, number
from treadle.errors import ConfigError, listing
from treadle.loggers.means import scalar
from treadle.model.signatures import Signature
from treadle.model.strategy import Strategy
from treadle.values import LikeLoss, Mean, Sum, entries_of, is_sum_of_terms

#: A node, and the place among its outputs.
Edge = tuple[Any, int]
#: The nodes through which a scalar passes unchanged.
UNCHANGED = re.compile("ToCopy|Clone|View|Reshape|Squeeze|Unsqueeze|Alias|Expand|MeanBack|SumBack")
#: The same nodes, with those that scale a scalar or add another to it.
ARITHMETIC = re.compile(f"{UNCHANGED.pattern}|(Add|Sub|Rsub|Neg|Mul|Div)Backward")
#: Torch's code for reduction="mean".
MEAN_REDUCTION = 1
Log = Callable[[str, Any], None]
#: What weighs a loss that the user has not declared: the labels of its first cross-entropy, if it
#: has one; its samples; or nothing, so that all micro-batches count alike.
Basis = Literal["labels", "samples", "alike"]
_LABELS = {"labels", "label", "targets", "target", "y"}


def saved_by(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def shape_along(edge: Edge) -> tuple[int, ...]:
    """The shape of the tensor that flows along an edge."""
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def numel_along(edge: Edge) -> int:
    return math.prod(shape_along(edge))


def input_edges(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def scalar_terms(node: Any, through: re.Pattern[str], ends: Container[Any] = ()) -> Iterator[Any]:
    """The nodes that made the scalars of which a scalar is built `through` such nodes."""
    name = node.name()
    edges = input_edges(node) if through.match(name) and node not in ends else []
    # A mean over samples is a term, even in a batch that happens to have only one.
    is_reduction = name.startswith(("Mean", "Sum")) and any(map(shape_along, edges))
    if is_reduction or set(map(numel_along, edges)) != {1}:
        yield node
    else:
        for inner, _ in edges:
            yield from scalar_terms(inner, through, ends)


def nodes_behind(nodes: list[Any], ends: Container[Any]) -> list[Any]:
    """These nodes and all that they depend on, up to the `ends` and without them."""
    pending, reached = list(nodes), dict[Any, None]()
    for node in pending:
        if node not in ends and node not in reached:
            reached[node] = None
            pending += [inner for inner, _ in input_edges(node)]
    return list(reached)


class TermShares(NamedTuple):
    """A micro-batch's shares of a loss whose terms have weights of their own.

    A graph gets the numbers as tensors.
    """

    #: The micro-batch's share of the step's weight for each term, and the mean of those shares.
    shares: dict[str, Any]
    weight: Any
    #: The terms whose share is not 0.
    counted: tuple[str, ...]
    #: Whether all shares are the same, so that the terms need not be told apart.
    even: bool


@dataclass(slots=True)
class MicroBatch:
    """What one call of `train_step` gets, with what its loss counts for."""

    batch: Any
    #: What its loss is a mean over. A pass that is being recorded has this in a tensor.
    weight: Any
    #: The batch's turn among the step's batches of all ranks, and which slice of that batch this
    #: is.
    place: tuple[int, int] = (0, 0)
    samples: float = 0.0
    #: Whether the weight gives way to a count that is found in the loss.
    is_guess: bool = False
    #: The places of its samples in the loader's batch, if `ByLength` has sorted them.
    rows: list[int] | None = None
    terms: TermShares | None = None
    #: Whether it is this rank's last pass of the update.
    last: bool = False
    #: Whether the pass has no batch, and only keeps pace with the other ranks.
    is_idle: bool = False


class Split(NamedTuple):
    micro_batches: list[MicroBatch]
    #: The factor for each weighted loss: the loss scale over the window's weight, or a guess at it.
    scale: Callable[[], float]
    #: The ranks add these up. Beside the "tokens", "has_count" says that a loss has brought a count
    #: of its own, and "is_sum" that it is a `Sum`.
    tally: dict[str, float]
    #: Whether the step is one micro-batch on one rank.
    is_whole: bool


class MicroBatcher:
    """Cuts a window into weighted micro-batches on the device.

    All phases share one, so that a window is sliced and copied only once.

    `usual_weight` is the samples of a full step, or any other number that the ranks share. With
    `reuses_batches`, each pass gets a copy, which its step is free to edit.
    """

    def __init__(
        self,
        source: Source,
        strategy: Strategy,
        reducer: Reducer,
        slicer: Slicer,
        usual_weight: float,
        reuses_batches: bool,
    ) -> None:
        config = self._config = strategy.config
        self._source, self._strategy, self._reducer = source, strategy, reducer
        self.slicer, self._usual_weight = slicer, usual_weight
        self._reuses_batches = reuses_batches or config.on_oom == "split"
        self._world = strategy.world.data
        self._is_counted = is_counted(self._world)
        self._has_fp16 = "fp16" in (config.precision, config.distributed.gradient_dtype) or any(
            param.dtype == torch.float16 for param in strategy.modules.parameters.values()
        )
        #: The most samples in a micro-batch. `on_oom: split` lowers it.
        self.micro_batch = config.micro_batch
        #: Whether `batch_weight` gives dicts. None until the ranks have settled that.
        self._has_terms: bool | None = None
        #: The latest window; and the slices of its batches, by a batch's id and their size.
        self._window: Window | None = None
        self._slices: dict[tuple[int, int | None], list[Slice]] = {}
        #: Batches with their copies on the device, by id: of that window, and of the next.
        self._placed: dict[int, tuple[Any, Any]] = {}
        self._placed_ahead: dict[int, tuple[Any, Any]] = {}
        #: Moves a micro-batch to the device.
        self.place = self._place_once if self._reuses_batches or strategy.queues else strategy.place
        self._is_alone = strategy.world.size == 1 and not reducer.is_ordered
        #: This holds on several ranks too, if they are all one tensor-parallel group.
        self._has_all_batches = self._world.size == 1 and not reducer.is_ordered

    def for_trial(self, strategy: Strategy, reducer: Reducer) -> "MicroBatcher":
        """Make a second one that takes each batch whole, and that leaves this one as it is."""
        batcher = MicroBatcher(
            self._source, strategy, reducer, self.slicer, self._usual_weight, True
        )
        batcher.micro_batch = None
        return batcher

    def split(self, window: Window, loss_scale: float) -> Split:
        """Cut the step's batches into micro-batches, and choose the factor for their losses.

        The factor divides by an estimate of the total weight, which `Reducer.finish` corrects.
        """
        micro_batches, tokens = self._cut(window)
        tally = {"tokens": tokens, "has_count": 0.0, "is_sum": 0.0}
        count = len(micro_batches)
        passes = count if self._is_alone else self._reducer.passes(count)
        if self.slicer.batch_weight or not self._is_alone:
            self._share_terms(micro_batches)
        if passes > count:
            micro_batches += [MicroBatch(None, 0.0, is_idle=True) for _ in range(count, passes)]
        if micro_batches:
            micro_batches[-1].last = True
        weight = sum([micro_batch.weight for micro_batch in micro_batches])
        if not self._has_all_batches:
            return Split(micro_batches, self._shared_scale(weight, count, loss_scale), tally, False)
        scale = loss_scale / (weight or 1.0)
        return Split(micro_batches, lambda: scale, tally, count <= 1)

    def _shared_scale(self, weight: float, count: int, loss_scale: float) -> Callable[[], float]:
        """The factor for the losses of a rank that has `count` of the step's micro-batches.

        Under fp16 the estimate must be good, so the ranks add up their weights during the first
        forward.
        """
        world, modules = self._world, self._strategy.modules
        if self._reducer.is_ordered or not (self._has_fp16 or modules.synced_norms):
            return lambda: loss_scale / self._usual_weight
        sums = start_sum(world, [weight, count, count**2])
        if modules.synced_norms:
            # SyncBatchNorm would wait for ever for a rank that has fewer batches in this step.
            _, total, squares = sums()
            modules.sync_norms(total**2 == squares * world.size)
        return lambda: loss_scale / (sums()[0] or 1.0)

    def _cut(self, window: Window) -> tuple[list[MicroBatch], float]:
        """The window's micro-batches, and this rank's tokens."""
        if window is not self._window:
            self._window, self._slices = window, {}
            self._placed, self._placed_ahead = self._placed_ahead, {}
        runs_whole = self.micro_batch is None and self.slicer.batch_weight is None
        micro_batches, tokens = [], 0.0
        for loaded, turn in zip(window.loaded, window.turns, strict=False):
            if runs_whole and (count := loaded.samples) and type(loaded.batch) is not Pieces:
                micro_batches.append(MicroBatch(loaded.batch, float(count), (turn, 0), count, True))
                tokens += count
                continue
            for piece in self._slices_of(loaded, turn):
                weight, is_guess = self.slicer.weigh(piece)
                if weight:  # A mean over nothing is NaN, so a slice without weight is never run.
                    facts = piece.place, piece.samples or 0, is_guess, piece.rows
                    micro_batches.append(MicroBatch(piece.batch, weight, *facts))
                    tokens += batches.first_weight(weight)
        return micro_batches, tokens * self._is_counted

    def _slices_of(self, loaded: LoadedBatch, turn: int) -> list[Slice]:
        if (key := (id(loaded), self.micro_batch)) not in self._slices:
            self._slices[key] = self.slicer.slices(whole_piece(loaded, turn), self.micro_batch)
        return self._slices[key]

    def tokens(self, window: Window) -> float:
        return self._cut(window)[1]

    def count_passes(self, window: Window) -> int:
        return len(self._cut(window)[0])

    def largest_slice(self, window: Window) -> int:
        """The samples of the largest micro-batch that can be sliced further, or else 1."""
        pairs = zip(window.loaded, window.turns, strict=False)
        pieces = [piece for loaded, turn in pairs for piece in self._slices_of(loaded, turn)]
        return max([x.samples or 1 for x in pieces if self.slicer.can_slice(x)], default=1)

    def _share_terms(self, micro_batches: list[MicroBatch]) -> None:
        """Where `batch_weight` gives dicts, give each micro-batch its share of each term.

        Terms cannot be rescaled apart after backward, so the ranks add up their weights now.
        """
        weights = [x.weight for x in micro_batches if type(x.weight) is dict]
        if not (weights or (self._world.size > 1 and self._has_terms is not False)):
            return
        if self._has_terms is None:  # A rank without a batch has to know too.
            has_terms, has_batch = self._world.max([bool(weights), bool(micro_batches)])
            self._has_terms = bool(has_terms) if has_batch else None
        if len(weights) != (len(micro_batches) if self._has_terms else 0):
            raise ConfigError("batch_weight must return a dict for every batch, or for none.")
        totals: Counter[str] = Counter()
        for terms in itertools.chain(*self._world.gather(weights)) if self._has_terms else ():
            totals.update(terms)
        for micro_batch, terms in zip(micro_batches, weights, strict=False):
            shares = {name: weight and weight / totals[name] for name, weight in terms.items()}
            mean = sum(shares.values()) / len(+totals)
            counted = tuple(name for name in shares if shares[name])
            even = all(math.isclose(shares[name], mean) for name in counted)
            micro_batch.weight, micro_batch.terms = mean, TermShares(shares, mean, counted, even)

    def _place_once(self, batch: Any) -> Any:
        """Use the copy that `prefetch` or an earlier phase has put on the device."""
        entry = self._placed.pop(id(batch), None) or (batch, self._strategy.place(batch))
        if not self._reuses_batches:
            return entry[1]
        self._placed[id(batch)] = entry
        return batches.clone(entry[1])

    def prefetch(self) -> None:
        """Load the next window while the device works. A second call does nothing.

        Only the next batch is placed, to save memory: each other is copied beside the one before.
        """
        following = self._source.prefetch() if self._strategy.queues else None
        runs_whole = self.micro_batch is None and self._config.on_oom == "raise"
        if following and runs_whole and not self._placed_ahead:
            batch = parts_of(following.batch)[0]
            self._placed_ahead[id(batch)] = batch, self._strategy.place(batch)

    def free_device(self) -> None:
        self._placed, self._placed_ahead = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {"configured": self._config.micro_batch, "found": self.micro_batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["configured"] == self._config.micro_batch and self._config.on_oom == "split":
            self.micro_batch = state["found"]


def read_output(output: Any, log: Log, terms: TermShares | None = None) -> Any:
    """The loss: a mean, a `Mean` or a `Sum`; or None if it is left out. The rest goes to `log`."""
    is_plain = type(output) is Tensor and output.dtype is torch.float32 and not output.ndim
    if is_plain and output.requires_grad and not terms:
        return output
    if terms and is_sum_of_terms(output, terms.counted):
        loss = _sum_of_terms(output, terms, log)
    elif terms and not terms.even:
        given = listing(output) if isinstance(output, Mapping) else type(output).__name__
        raise ConfigError(
            f"the terms {listing(terms.counted)} are means over different counts, as batch_weight "
            f"gives them, so train_step must return a dict of them. It gave: {given}. Leave 'loss' "
            "out, and put any factors into the terms. To leave a batch out, give it weight 0."
        )
    elif output is None:
        return None
    elif type(output) is Tensor or not isinstance(output, Mapping):
        loss = _as_scalar(output)
    elif "loss" in output:
        entries = entries_of(output)
        loss = _as_scalar(entries["loss"])
        itself = entries["loss"] if type(entries["loss"]) is Tensor else entries
        for name, value in entries.items():
            if name != "loss":
                log(name, LikeLoss(value) if value is itself else value)
    else:
        raise ConfigError(f"train_step returned a dict without 'loss'. It has: {listing(output)}.")
    if not (loss if isinstance(loss, Tensor) else loss.value).requires_grad:
        raise ConfigError(
            "train_step returned a loss that has no graph, so there is no gradient. Check for "
            ".detach() and no_grad, and that it depends on parameters of this phase's optimiser."
        )
    return loss


def _sum_of_terms(output: Any, terms: TermShares, log: Log) -> Any:
    for name, value in entries_of(output).items():
        if name in terms.counted or name not in terms.shares:  # A mean over nothing is NaN.
            log(name, value)
    factors = getattr(output, "factors", {})
    parts = []
    for name in terms.counted:
        term = _as_scalar(output[name])
        share = 1 if type(term) is Sum else terms.shares[name]
        parts.append(getattr(term, "value", term) * (share * factors.get(name, 1) / terms.weight))
    return _as_scalar(sum(parts[1:], parts[0]))


def _as_scalar(loss: Any) -> Any:
    if type(loss) in (Mean, Sum):
        return loss._replace(value=_as_scalar(loss.value))
    if not isinstance(loss, Tensor):
        is_float = isinstance(loss, float)
        advice = "the loss tensor, without .item()" if is_float else "a dict with a 'loss' key"
        raise ConfigError(
            f"train_step returned a {type(loss).__name__} as its loss. Return {advice}."
        )
    if loss.numel() != 1 or loss.is_complex():
        scalar(loss, "loss")  # Raises, with the remedy.
    loss = loss.reshape(()) if loss.ndim else loss
    # In 16 bits, the loss could hold neither its weight nor its scale.
    return loss.float() if loss.element_size() < 4 else loss


class Weigher:
    """Finds what each loss of one phase is a mean over.

    A count that comes with the loss weighs that loss, and the reducer divides by the sum of all
    counts.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, model = strategy, strategy.modules.submodules["model"]
        #: The check of a split, in features/split_check.py, may choose another basis.
        self.basis: Basis = "labels"
        # A compiled model that computes its own loss hides that from the graph, so its calls are
        # watched. If it takes its labels by another name, the check of the split finds that out.
        is_compiled = strategy.is_compiled() and strategy.config.compile != "step"
        self.watches = is_compiled and not _LABELS.isdisjoint(Signature(model).names)
        #: While an update is checked, steps run eagerly, and this is shown each undeclared loss
        #: with its samples.
        self.observe: Callable[[Tensor, float], None] | None = None

    def weigh(
        self, loss: Any, micro_batch: MicroBatch, split: Split, watch: CrossEntropyWatch | None
    ) -> tuple[Tensor | None, Any]:
        """The mean loss, and what it is a mean over. A count on the device stays a tensor."""
        if type(loss) is Sum:
            split.tally["is_sum"] = 1.0
            return loss.value / micro_batch.weight, micro_batch.weight
        count, is_declared = None, type(loss) is Mean
        if is_declared:
            loss, count = loss
        elif self.observe:
            self.observe(loss, micro_batch.samples)
        if not is_declared and micro_batch.is_guess and self.basis != "samples":
            count = labels_within(loss.grad_fn, watch)
        weight = self.choose_weight(micro_batch, split, count, is_declared)
        if type(weight) is not float and isinstance(weight, Tensor):
            return torch.where(weight > 0, loss, 0), weight  # A mean over nothing is NaN.
        return (loss, weight) if weight else (None, 0.0)

    def choose_weight(
        self, micro_batch: MicroBatch, split: Split, count: Any, is_declared: bool = False
    ) -> Any:
        """What a loss counts for. `count` is that of a `Mean` or of a cross-entropy, or None."""
        if self.basis == "alike" and micro_batch.is_guess and not (is_declared or split.is_whole):
            tokens = micro_batch.weight if count is None else number(count)
            world = self._strategy.world.data
            split.tally["tokens"] += (tokens - micro_batch.weight) * is_counted(world)
            return tokens.sign() if isinstance(tokens, Tensor) else float(bool(tokens))
        if count is not None:
            split.tally["has_count"] = 1.0
            return number(count)
        is_uncounted = micro_batch.is_guess and not (micro_batch.samples or split.is_whole)
        if is_uncounted and self._strategy.config.check_split:
            refuse_to_count(batches.describe(micro_batch.batch))
        return micro_batch.weight


def labels_within(node: Any, watch: CrossEntropyWatch | None) -> Any:
    """What the first cross-entropy within a loss has divided by, or None if the loss has none.

    Ignored labels, class weights and any shift are all in this count, which is torch's own.
    """
    is_compound = ARITHMETIC.match(type(node).__name__)
    for term in scalar_terms(node, ARITHMETIC) if is_compound else filter(None, [node]):
        if (count := labels_of(term)) is not None:
            return count
        if watch and (count := watch.count_at(term)) is not None:
            return count
    return None


def labels_of(node: Any) -> Tensor | None:
    """The count of a node of the graph, if that is the mean of a cross-entropy."""
    if not type(node).__name__.startswith("NllLoss") or node._saved_reduction != MEAN_REDUCTION:
        return None
    count: Tensor = node._saved_total_weight
    return None if count.is_meta else count
