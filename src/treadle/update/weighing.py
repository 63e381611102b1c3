"""What a micro-batch's loss counts for, among all those of its step."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.compute.calling import Signature
from treadle.compute.feeder import MicroBatch, Split
from treadle.compute.strategy import Strategy
from treadle.compute.watching import Watch, number
from treadle.data import batches, pieces
from treadle.distributed.world import is_counted
from treadle.system import graphs
from treadle.values import Mean, Sum

#: What weighs a loss that the user has not declared: the labels of its first cross-entropy, if it
#: has one; its samples; or nothing, so that all micro-batches count alike.
Basis = Literal["labels", "samples", "alike"]
_LABELS = {"labels", "label", "targets", "target", "y"}


class Weigher:
    """One phase's. A late count weighs its loss, and the reducer divides by the counts' sum."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, model = strategy, strategy.modules.submodules["model"]
        self.basis: Basis = "labels"
        # A compiled model that computes its own loss hides that from the graph, so its calls are
        # watched. If it takes its labels by another name, the check of the split finds that out.
        is_compiled = strategy.is_compiled() and strategy.config.compile != "step"
        self.watches = is_compiled and not _LABELS.isdisjoint(Signature(model).names)
        #: While an update is checked, steps run eagerly, and this is shown each undeclared loss
        #: with its samples.
        self.observe: Callable[[Tensor, float], None] | None = None

    def weigh(
        self, loss: Any, micro_batch: MicroBatch, split: Split, watch: Watch | None
    ) -> tuple[Tensor | None, Any]:
        """The mean loss, and what it is a mean over. A count on the device stays a tensor."""
        if type(loss) is Sum:
            split.tally["summed"] = 1.0
            return loss.value / micro_batch.weight, micro_batch.weight
        count, is_declared = None, type(loss) is Mean
        if is_declared:
            loss, count = loss
        elif self.observe:
            self.observe(loss, micro_batch.samples)
        if not is_declared and micro_batch.is_guess and self.basis != "samples":
            count = labels_within(loss.grad_fn, watch)
        weight = self.weight(micro_batch, split, count, is_declared)
        if type(weight) is not float and isinstance(weight, Tensor):
            return torch.where(weight > 0, loss, 0), weight  # A mean over nothing is NaN.
        return (loss, weight) if weight else (None, 0.0)

    def weight(
        self, micro_batch: MicroBatch, split: Split, count: Any, is_declared: bool = False
    ) -> Any:
        """`count` is that of a `Mean` or of a cross-entropy, or else None."""
        if self.basis == "alike" and micro_batch.is_guess and not (is_declared or split.is_whole):
            tokens = micro_batch.weight if count is None else number(count)
            world = self._strategy.world.data
            split.tally["tokens"] += (tokens - micro_batch.weight) * is_counted(world)
            return tokens.sign() if isinstance(tokens, Tensor) else float(bool(tokens))
        if count is not None:
            split.tally["counted"] = 1.0
            return number(count)
        is_uncounted = micro_batch.is_guess and not (micro_batch.samples or split.is_whole)
        if is_uncounted and self._strategy.config.check_split:
            pieces.refuse_to_count(batches.describe(micro_batch.batch))
        return micro_batch.weight


def labels_within(node: Any, watch: Watch | None) -> Any:
    """What the first cross-entropy within a loss has divided by, or None if the loss has none.

    Ignored labels, class weights and any shift are all in this count, which is torch's own.
    """
    is_compound = graphs.ARITHMETIC.match(type(node).__name__)
    for term in graphs.terms(node, graphs.ARITHMETIC) if is_compound else filter(None, [node]):
        if (count := labels_of(term)) is not None:
            return count
        if watch and (count := watch.count_at(term)) is not None:
            return count
    return None


def labels_of(node: Any) -> Tensor | None:
    """The count of a node of the graph, if that is the mean of a cross-entropy."""
    if not type(node).__name__.startswith("NllLoss") or node._saved_reduction != graphs.MEAN:
        return None
    count: Tensor = node._saved_total_weight
    return None if count.is_meta else count
