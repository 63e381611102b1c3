"""What the user's steps give back, checked."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from treadle.errors import ConfigError, listing
from treadle.system import devices

Scalar = Tensor | float
_BACKWARD_ADVICE = "Treadle: return the loss without calling backward, and detach what you keep."
_TWICE_ADVICE = "Treadle: declare Phase(..., double_backward=True), and that phase runs eagerly."
_OOM_ADVICE = (
    "Treadle: set micro_batch to run each batch in slices, on_oom: split to find that size "
    "automatically, or on_oom: skip to drop such steps."
)


class Illustrated(dict[str, Any]):
    """A validation step's values. `sketch()` draws what they were measured on.

    If the batch is one for pictures, `log_pictures` gets that in its place, and needs no model.
    """

    def __init__(self, values: Mapping[str, Any], sketch: Callable[[], Any]) -> None:
        super().__init__(values)
        self.sketch = sketch


def scalar(value: Any, name: str) -> Scalar:
    """A copy of a value to log. A tensor stays on its device."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ConfigError(
                f"'{name}' must be a real scalar, but is a {value.dtype} tensor of shape "
                f"{tuple(value.shape)}. Reduce it, for instance with .mean()."
            )
        return (value.reshape(()) if value.ndim else value).detach().clone()
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    raise ConfigError(f"'{name}' must be a number or a scalar tensor, not {type(value).__name__}.")


def named(output: Any) -> Mapping[str, Any]:
    if output is None:
        return {}
    return output if isinstance(output, Mapping) else {"loss": output}


def training_loss(values: Mapping[str, Any]) -> Tensor:
    if "loss" not in values:
        raise ConfigError(f"train_step returned a dict without 'loss'. It has: {listing(values)}.")
    loss = values["loss"]
    if not isinstance(loss, Tensor):
        advice = "a dict with 'loss' and other scalars"
        advice = "the loss tensor, without .item()" if isinstance(loss, float) else advice
        raise ConfigError(
            f"train_step returned a {type(loss).__name__} as its loss. Return {advice}."
        )
    if loss.numel() != 1 or loss.is_complex():
        scalar(loss, "loss")
    if not loss.requires_grad:
        raise ConfigError(
            "train_step returned a loss that has no graph, so there is no gradient. Check for "
            ".detach() and no_grad, and that it depends on parameters of this phase's optimiser."
        )
    loss = loss.reshape(()) if loss.ndim else loss
    # In 16 bits, the loss could hold neither its weight nor its scale.
    return loss.float() if loss.element_size() < 4 else loss


def weight_of(batch: Any, batch_weight: Callable[[Any], Any]) -> float:
    given = batch_weight(batch)
    try:
        weight = float(given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ConfigError(f"batch_weight must return one number, 0 or more, not {given!r:.60}.")
    return weight


def advise(error: BaseException, compiled: bool) -> None:
    """Add any known remedy to a step's exception, which keeps its identity, type and traceback."""
    if devices.is_out_of_memory(error):
        advice = _OOM_ADVICE
    elif compiled and "double backward" in str(error):
        advice = _TWICE_ADVICE
    elif "backward through the graph a second time" in str(error):
        advice = _BACKWARD_ADVICE
    else:
        return
    if advice not in str(error):
        error.args = (f"{error}\n{advice}".strip(),)
