"""From what `train_step` returns to the loss that is differentiated."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.compute.feeder import TermShares
from treadle.errors import ConfigError, listing
from treadle.reporting.metrics import scalar
from treadle.values import LikeLoss, Mean, Sum, entries_of, is_sum_of_terms

Log = Callable[[str, Any], None]


def read_output(output: Any, log: Log, terms: TermShares | None = None) -> Any:
    """The loss: a mean, a `Mean` or a `Sum`; or None if it is left out. The rest goes to `log`."""
    is_plain = type(output) is Tensor and output.dtype is torch.float32 and not output.ndim
    if is_plain and output.requires_grad and not terms:
        return output
    if terms and is_sum_of_terms(output, terms.counted):
        loss = _sum_of_terms(output, terms, log)
    elif terms and not terms.even:
        found = listing(output) if isinstance(output, Mapping) else type(output).__name__
        raise ConfigError(
            f"the terms {listing(terms.counted)} are means over different counts, as batch_weight "
            f"gives them, so train_step must return a dict of them. It gave: {found}. Leave 'loss' "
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
