"""What a micro-batch's loss counts for, where only its step can tell."""

import contextlib
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.compute import counts
from treadle.compute.calling import Signature
from treadle.compute.feeder import MicroBatch, Split
from treadle.errors import ConfigError
from treadle.update.pieces import PhaseContext
from treadle.values import Mean, Sum

if TYPE_CHECKING:
    from treadle.compute.watching import Watch
    from treadle.update.inspection import Inspection

_LABELS = {"labels", "label", "targets", "target", "y"}


class Counter:
    """One phase's. A late count weighs its loss, and the reducer divides by the counts' sum."""

    def __init__(self, context: PhaseContext) -> None:
        self._context, model = context, context.strategy.modules.submodules["model"]
        # A compiled model that computes its own loss hides it from the graph.
        is_compiled = context.strategy.is_compiled() and context.config.compile != "step"
        self._is_hidden = is_compiled and not _LABELS.isdisjoint(Signature(model).names)
        self.is_unchecked = not context.has_old_defaults
        self.inspection: Inspection | None = None
        self.watch: Watch | None = None
        self.is_watching = self._is_hidden

    def begin(self, split: Split) -> None:
        """Of a step that has several pieces, if none has been looked at yet."""
        from treadle.update.inspection import Inspection

        if any(hasattr(one, "noise_multiplier") for one in self._context.optimizer.members):
            raise ConfigError(
                "the optimiser clips each sample's gradient, which it takes from the backward of "
                "one whole batch. Do without accumulate, micro_batch and several ranks."
            )
        self.inspection, self.is_watching = Inspection(self._context, split), True

    def conclude(self, split: Split) -> None:
        inspection, self.inspection, self.is_watching = self.inspection, None, self._is_hidden
        if inspection is not None:
            inspection.conclude(split.tally)
            self.is_unchecked = False

    def watching(self) -> AbstractContextManager[Any]:
        """Surrounds the user's step, if it `is_watching`."""
        from treadle.compute.watching import Watch

        stack = contextlib.ExitStack()
        if self.inspection:
            stack.enter_context(self.inspection.forward())
        self.watch = stack.enter_context(Watch()) if self._is_hidden else None
        return stack

    def weigh(self, loss: Any, micro_batch: MicroBatch, split: Split) -> tuple[Tensor | None, Any]:
        """The mean loss, and what it is over. That is a tensor while it is on the device."""
        tally, weight = split.tally, micro_batch.weight
        if type(loss) is Sum:
            tally["summed"] = 1.0
            return loss.value / weight, weight
        if type(loss) is Mean:
            loss, count = loss.value, counts.number(loss.count)
        elif not micro_batch.is_guess or (count := self._count(loss, micro_batch, split)) is None:
            return loss, weight
        tally["counted"] = 1.0
        if type(count) is not Tensor:
            return (loss, float(count)) if count else (None, 0.0)
        return torch.where(count > 0, loss, 0), count  # A mean over nothing is NaN.

    def _count(self, loss: Tensor, micro_batch: MicroBatch, split: Split) -> Any:
        if (node := loss.grad_fn) is None:
            return None
        if not self.is_watching and "Loss" in (name := node.name()):  # One of torch's, as it is.
            return counts.labels_of(node) if name.startswith("NllLoss") else None
        terms = counts.terms_of(loss, self.watch.count_at if self.watch else None)
        if self.inspection:
            self.inspection.add(loss, micro_batch, terms)
        return first_count(counts.counts_of(terms, micro_batch.samples), micro_batch, split)


def first_count(found: list[Any], micro_batch: MicroBatch, split: Split) -> Any:
    """Several terms can share one weight while their counts keep their ratios, which is noted."""
    if all([count is None for count in found]):
        return None
    first = next(count for count in found if count is not None)
    if len(found) > 1 and not split.is_whole:
        own = [micro_batch.samples if count is None else float(count) for count in found]
        ratio = sum([place * count for place, count in enumerate(own, 1)]) / (float(first) or 0.5)
        for name, value in (("with_terms", 1), ("ratio", ratio), ("ratio_squared", ratio**2)):
            split.tally[name] += value * any(own)
    return first
