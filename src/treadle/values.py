"""What a step may return in place of a plain dict of values."""

from collections.abc import Callable, Collection, Mapping
from typing import Any


class Illustrated(dict[str, Any]):
    """A validation step's values. `sketch()` draws what they were measured on.

    If the batch is one for pictures, `log_pictures` gets that in its place, and needs no model.
    """

    def __init__(self, values: Mapping[str, Any], sketch: Callable[[], Any]) -> None:
        super().__init__(values)
        self.sketch = sketch


class Weighted(dict[str, Any]):
    """A step's values. Those that `weights` names are means over something of their own.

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
        if name == "loss":  # After `+=` it is the same tensor, and no longer that sum.
            self.total = None


def is_sum_of_terms(output: Any, terms: Collection[str]) -> bool:
    """Whether a step has returned these terms, and no other loss in place of their sum."""
    if not (isinstance(output, Mapping) and all([name in output for name in terms])):
        return False
    has_total = "loss" in output and "loss" not in terms
    return not has_total or (isinstance(output, Weighted) and output["loss"] is output.total)
