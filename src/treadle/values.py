"""What a step may return in place of a plain dict of values."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Mean(NamedTuple):
    """A `value` that is already the mean over `count` items which only the step can count.

    A step may return it as its loss or among its values, or log it. It must be finite at count 0.
    """

    value: Any
    count: Any


class Sum(NamedTuple):
    """A `value` that adds up over a step's micro-batches and ranks, and over a validation set."""

    value: Any


class LikeLoss(NamedTuple):
    """A logged value that is the loss under another name, and so has its weight."""

    value: Any


class Illustrated(dict[str, Any]):
    """A validation step's values. `sketch()` draws what they were measured on.

    If the batch is one for pictures, `log_pictures` gets that in its place, and needs no model.
    """

    def __init__(self, values: Mapping[str, Any], sketch: Callable[[], Any]) -> None:
        super().__init__(values)
        self.sketch = sketch


class Weighted(dict[str, Any]):
    """A step's values. Those that `weights` names count as `Mean(value, weight)`.

    If `batch_weight` gives a dict, `factors` multiply its terms in the loss, but not in the log.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(values)
        self.weights, self.factors = dict(weights or {}), dict(factors or {})
        #: The entry "loss" as it was made, which is then the sum of the terms with their factors.
        self.total = self.get("loss")

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if name == "loss":  # After `+=` the loss is the same tensor, but is no longer that sum.
            self.total = None


def entries_of(output: Mapping[str, Any]) -> Mapping[str, Any]:
    """A step's values, with a `Mean` for each value that has a weight of its own."""
    weights = output.weights if isinstance(output, Weighted) else None
    if not weights:
        return output
    return {k: Mean(x, weights[k]) if k in weights else x for k, x in output.items()}


def is_sum_of_terms(output: Any, terms: Collection[str]) -> bool:
    """Whether a step has returned these terms, and no other loss in place of their sum."""
    if not (isinstance(output, Mapping) and all([name in output for name in terms])):
        return False
    has_total = "loss" in output and "loss" not in terms
    return not has_total or (isinstance(output, Weighted) and output["loss"] is output.total)
