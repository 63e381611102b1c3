"""A loss that is a sum of terms, each a mean over a weight of its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.data.stream import Piece
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.plugins import Weighted
from treadle.reporting.metrics import MetricLogger

#: For each term, a micro-batch's share of the step's weight.
Shares = dict[str, float]


class Weigher:
    """Terms cannot be rescaled apart after backward, so the ranks add up their weights before."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._has_terms: bool | None = None

    def shares_of(self, pieces: Sequence[Piece]) -> list[tuple[float, Shares]]:
        """Also one weight for each piece, such that those of all ranks add up to 1.

        The list is empty if the loss has no terms.
        """
        own = [piece.weight for piece in pieces if isinstance(piece.weight, dict)]
        if self._has_terms is None or self._world.size == 1:
            # A rank without a batch has to know too, so the ranks settle it once.
            has_terms, has_batch = self._world.max([bool(own), bool(pieces)])
            self._has_terms = bool(has_terms) if has_batch else None
        if len(own) != (len(pieces) if self._has_terms else 0):
            raise ConfigError("batch_weight must return a dict for every batch, or for none.")
        if not self._has_terms:
            return []
        totals: Counter[str] = Counter()
        for theirs in self._world.gather(own):
            for weights in theirs:
                totals.update(weights)
        terms = sum(total > 0 for total in totals.values())
        found = [{name: w and w / totals[name] for name, w in weights.items()} for weights in own]
        return [(sum(shares.values()) / terms, shares) for shares in found]


def combine(
    output: Any,
    shares: Shares,
    metrics: MetricLogger,
    check: Callable[[Any], Tensor],
    tensors: Mapping[str, Any] | None = None,
) -> Tensor:
    """A micro-batch's part of the step's loss, from what `train_step` has returned.

    A graph gets the shares as `tensors`, and `shares` then only say which are 0.
    """
    # A term without weight is a mean over nothing, which is NaN.
    counted = {name: share for name, share in shares.items() if share}
    if not isinstance(output, Mapping) or not set(counted) <= set(output):
        found = listing(output) if isinstance(output, Mapping) else type(output).__name__
        raise ConfigError(
            f"batch_weight names the terms {listing(counted)}, so train_step must return a dict "
            f"of them, but it gave: {found}. To leave a batch out, give it weight 0."
        )
    if "loss" in output and "loss" not in shares and not isinstance(output, Weighted):
        raise ConfigError(
            f"the loss is the sum of the terms that batch_weight names ({listing(shares)}). Leave "
            "'loss' out of what train_step returns, and put any factors into the terms."
        )
    usual = metrics.weight
    for name, value in output.items():
        metrics.weight = shares.get(name, usual)
        if metrics.weight:
            metrics.log(name, value)
    factors = getattr(output, "factors", {})
    parts: list[Tensor] = [
        check(output[name]) * ((tensors or shares)[name] * factors.get(name, 1)) for name in counted
    ]
    return sum(parts[1:], parts[0])
