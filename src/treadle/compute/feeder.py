"""From a window to weighted micro-batches on the device."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from treadle.compute.strategy import Strategy
from treadle.data import batches
from treadle.data.by_length import parts_of
from treadle.data.pieces import Piece, Slicer, whole
from treadle.data.source import Source, Window
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import is_counted, start_sum
from treadle.errors import ConfigError


class TermShares(NamedTuple):
    """For a loss whose terms have weights of their own. A graph gets the numbers as tensors."""

    #: For each term, the micro-batch's share of the step's weight; and the mean of those shares.
    shares: dict[str, Any]
    weight: Any
    #: The terms whose share is not 0.
    counted: tuple[str, ...]
    #: Whether all shares are the same, so that the terms need not be told apart.
    even: bool


class MicroBatch(NamedTuple):
    batch: Any
    #: What its loss is a mean over. 0 for a pass that only keeps pace with other ranks.
    weight: float
    #: Whether it is this rank's last pass of the update.
    last: bool
    #: Its batch's turn among the step's batches of all ranks, and which slice of that it is.
    place: tuple[int, int] = (0, 0)
    terms: TermShares | None = None
    samples: float = 0.0
    #: Whether the weight gives way to a count that is found in the loss.
    is_guess: bool = False
    #: As in `Piece`.
    rows: list[int] | None = None

    @property
    def has_weight(self) -> bool:
        """A recorded pass has its weight in a tensor, and always has some."""
        return isinstance(self.weight, torch.Tensor) or bool(self.weight)


class Split(NamedTuple):
    micro_batches: list[MicroBatch]
    #: The factor for each weighted loss: the loss scale over the window's weight, or a guess at it.
    scale: Callable[[], float]
    #: For the ranks to add up: the tokens, and what the passes find out about their losses.
    tally: dict[str, float]
    #: Whether the step is one micro-batch on one rank.
    is_whole: bool


def blank_tally(tokens: float) -> dict[str, float]:
    """Besides the tokens: whether a loss has brought its own count, or was a sum."""
    return {"tokens": tokens, "counted": 0.0, "summed": 0.0}


class Feeder:
    """All phases share it, so that a window is sliced and copied to the device only once.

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
        #: The latest window, and its slices by their size.
        self._window: Window | None = None
        self._slices: dict[int | None, list[Piece]] = {}
        #: Batches with their copies on the device, by id: of that window, and of the next.
        self._placed: dict[int, tuple[Any, Any]] = {}
        self._placed_ahead: dict[int, tuple[Any, Any]] = {}

    def for_trial(self, strategy: Strategy, reducer: Reducer) -> "Feeder":
        """One that takes each batch whole, and leaves this one as it is."""
        feeder = Feeder(self._source, strategy, reducer, self.slicer, self._usual_weight, True)
        feeder.micro_batch = None
        return feeder

    def split(self, window: Window, loss_scale: float) -> Split:
        """The passes to make. Their scale may be by any weight, since the reducer corrects it.

        The true one keeps fp16 gradients in range, and comes during the first forward.
        """
        world, modules = self._world, self._strategy.modules
        weighed, tokens = self._weigh(window)
        count, passes = len(weighed), self._reducer.passes(len(weighed))
        micro_batches = [
            MicroBatch(
                one.batch, weight, n == passes, one.place, None, one.samples or 0, guess, one.rows
            )
            for n, (one, weight, guess) in enumerate(weighed, 1)
        ]
        with_terms = [weight for _, weight, _ in weighed if type(weight) is dict]
        if with_terms or (world.size > 1 and self._has_terms is not False):
            for n, terms in enumerate(self._share_terms(with_terms, count)):
                micro_batches[n] = micro_batches[n]._replace(weight=terms.weight, terms=terms)
        micro_batches += [MicroBatch(None, 0.0, n + 1 == passes) for n in range(count, passes)]
        own, tally = sum([micro_batch.weight for micro_batch in micro_batches]), blank_tally(tokens)
        if self._reducer.is_ordered:  # Nothing may depend on the ranks.
            return Split(micro_batches, lambda: loss_scale / self._usual_weight, tally, False)
        if world.size == 1 or not (self._has_fp16 or modules.synced_norms):
            scale = loss_scale / (own or 1.0 if world.size == 1 else self._usual_weight)
            return Split(micro_batches, lambda: scale, tally, world.size == 1 and count <= 1)
        sums = start_sum(world, [own, count, count**2])
        if modules.synced_norms:
            # SyncBatchNorm would wait for ever for a rank that has fewer batches in this step.
            _, total, squares = sums()
            modules.sync_norms(total**2 == squares * world.size)
        return Split(micro_batches, lambda: loss_scale / (sums()[0] or 1.0), tally, False)

    def _weigh(self, window: Window) -> tuple[list[tuple[Piece, Any, bool]], float]:
        """Each slice with its weight, and whether that is a guess; and this rank's tokens."""
        if window is not self._window:
            self._window, self._slices = window, {}
            self._placed, self._placed_ahead = self._placed_ahead, {}
        most, slicer = self.micro_batch, self.slicer
        if most not in self._slices:
            pairs = zip(window.loaded, window.turns, strict=False)
            self._slices[most] = [
                piece for one, turn in pairs for piece in slicer.slices(whole(one, turn), most)
            ]
        weighed, tokens = [], 0.0
        for piece in self._slices[most]:
            weight, is_guess = slicer.weigh(piece)
            if weight:  # A mean over nothing is NaN, so a slice without weight is never run.
                weighed.append((piece, weight, is_guess))
                tokens += weight if type(weight) is float else batches.first_weight(weight)
        return weighed, tokens * self._is_counted

    def tokens(self, window: Window) -> float:
        return self._weigh(window)[1]

    def count_passes(self, window: Window) -> int:
        return len(self._weigh(window)[0])

    def largest_slice(self, window: Window) -> int:
        """In samples. 1 if none can be sliced further."""
        pieces = [piece for piece, _, _ in self._weigh(window)[0]]
        return max([one.samples or 1 for one in pieces if self.slicer.can_slice(one)], default=1)

    def _share_terms(self, own: list[dict[str, float]], count: int) -> list[TermShares]:
        """Terms cannot be rescaled apart after backward, so the ranks add up their weights now."""
        if self._has_terms is None:  # A rank without a batch has to know too.
            has_terms, has_batch = self._world.max([bool(own), bool(count)])
            self._has_terms = bool(has_terms) if has_batch else None
        if len(own) != (count if self._has_terms else 0):
            raise ConfigError("batch_weight must return a dict for every batch, or for none.")
        totals: Counter[str] = Counter()
        for theirs in self._world.gather(own) if self._has_terms else ():
            for weights in theirs:
                totals.update(weights)
        found = []
        for weights in own:
            shares = {name: weight and weight / totals[name] for name, weight in weights.items()}
            mean = sum(shares.values()) / len(+totals)
            counted = tuple(name for name in shares if shares[name])
            even = all(math.isclose(shares[name], mean) for name in counted)
            found.append(TermShares(shares, mean, counted, even))
        return found

    def place(self, batch: Any) -> Any:
        """A micro-batch on the device."""
        entry = self._placed.pop(id(batch), None) or (batch, self._strategy.place(batch))
        if not self._reuses_batches:
            return entry[1]
        self._placed[id(batch)] = entry
        return batches.clone(entry[1])

    def prefetch(self) -> None:
        """For the time in which the device works. A second call does nothing.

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
