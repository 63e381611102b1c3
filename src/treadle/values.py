"""What a step may return in place of a plain dict of values."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Mean(NamedTuple):
    """Declares what a value is a mean over, where that is not the batch's samples.

    A step may return it as its loss or among its values, or log it. Treadle then weighs each batch
    by its count.

    Attributes:
        value: The mean. It must be finite even if the count is 0.
        count: How many items it is a mean over.

    Example:
        ```python
        errors = (self.model(x) - y).square() * mask
        return Mean(errors.sum() / mask.sum().clamp(min=1), mask.sum())
        ```
    """

    value: Any
    count: Any


class Sum(NamedTuple):
    """Declares that a value adds up over a step's batches and ranks, and over a validation set.

    Attributes:
        value: The batch's sum.

    Example:
        ```python
        return Sum(F.mse_loss(self.model(x), y, reduction="sum"))
        ```
    """

    value: Any


class LikeLoss(NamedTuple):
    """A logged value that is the loss under another name, and so has its weight."""

    value: Any


class Illustrated(dict[str, Any]):
    """A validation step's values, with a function that draws what they were measured on.

    Args:
        values: What the step would otherwise return.
        sketch: A function of no arguments. If the batch is one for pictures, `log_pictures` gets
            its result in place of the batch, and so need not call the model again.
    """

    def __init__(self, values: Mapping[str, Any], sketch: Callable[[], Any]) -> None:
        super().__init__(values)
        self.sketch = sketch


class Weighted(dict[str, Any]):
    """A step's values, together with what each is a mean over.

    Args:
        values: What the step would otherwise return.
        weights: Counts by name. Each value that is named here counts as `Mean(value, count)`.
        factors: If `batch_weight` gives a dict, these multiply its terms in the loss, but not in
            the log.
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
