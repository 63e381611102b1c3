"""What torch's losses and Hugging Face's models divide by, told from the targets alone."""

import functools
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.system import torch_private

_IGNORED = -100
_FORWARDS = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)


def _are_classes(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def _settings(loss: Any) -> Mapping[str, Any] | None:
    """Those of a cross-entropy or a negative log-likelihood that takes the mean."""
    found: Mapping[str, Any] = {}
    if isinstance(loss, functools.partial):
        loss, found = loss.func, loss.keywords
    if getattr(type(loss), "forward", None) in _FORWARDS:
        found = {name: getattr(loss, name) for name in ("weight", "ignore_index", "reduction")}
    elif loss is not F.cross_entropy and loss is not F.nll_loss:
        return None
    return found if found.get("reduction", "mean") == "mean" else None


class Denominators:
    def __init__(self) -> None:
        #: Class weights on the host, so that weighing a batch does not wait for the device.
        self._on_host: dict[int, tuple[object, Tensor]] = {}

    def of(self, loss: Any, target: Any, by_class: bool = True) -> float | None:
        """None for a loss that is taken to be a mean over the samples."""
        settings = _settings(loss)
        if settings is None or not _are_classes(target):
            return None
        kept = target != settings.get("ignore_index", _IGNORED)
        weights = settings.get("weight")
        if weights is None or not by_class:
            return int(kept.sum())
        version = torch_private.version(weights)
        if version is None or self._on_host.get(id(loss), [None])[0] != version:
            self._on_host[id(loss)] = version, weights.detach().cpu().double()
        # The loss itself is the one to complain of a class that does not exist.
        classes = target[kept].cpu().long().clamp(0, len(weights) - 1)
        return float(self._on_host[id(loss)][1][classes].sum())


def of_labels(model: nn.Module, batch: Mapping[str, Any]) -> int | None:
    """A guess for a model that computes its own loss from `labels`, as Hugging Face's do.

    It stands where the loss shows no count, as with a fused kernel.
    """
    labels = batch.get("labels")
    if labels is None or not _are_classes(labels):
        return None
    inner: Any = next((m for m in model.modules() if hasattr(type(m), "can_generate")), None)
    if "CTC" in type(inner).__name__:  # Its loss is over whole sequences.
        return None
    config = getattr(inner, "config", None)
    # The decoder of an encoder-decoder family takes labels that are shifted already.
    has_encoder = getattr(config, "is_encoder_decoder", False) or hasattr(config, "decoder_layers")
    if (
        labels.ndim == 2
        and inner is not None
        and _generates(inner.can_generate)
        and not has_encoder
    ):
        shifted = int((batch.get("shift_labels", labels[:, 1:]) != _IGNORED).sum())
        return shifted or int((labels != _IGNORED).any())  # A virtual token may predict the first.
    return int((labels != getattr(config, "semantic_loss_ignore_index", _IGNORED)).sum())


@functools.cache
def _generates(ask: Any) -> bool:
    """Some versions read source code to answer."""
    return bool(ask())
