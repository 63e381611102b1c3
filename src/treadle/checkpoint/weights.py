"""`load_weights` and `init_from`: a model's weights alone, from any kind of file."""

import itertools
import logging
import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import files, keys
from treadle.checkpoint.finding import WeightsPath, read_source, select_weights
from treadle.checkpoint.state_dicts import load_into, module_state
from treadle.errors import ConfigError
from treadle.system import devices

log = logging.getLogger(__name__)
#: Gives a later number at each call.
moment = itertools.count().__next__
# When `load_weights` was last called on a module.
_loaded: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


def load_weights(
    model: nn.Module,
    source: WeightsPath,
    which: str = "best",
    ema: bool = False,
    strict: bool = True,
    *,
    part: str | None = None,
) -> Any:
    """Load a run's `best` or `last` weights, a checkpoint, or another program's weights.

    `source` may be a state dict's file, safetensors, a Hugging Face folder or a Lightning file.

    `which` may also name a validation set or a metric that has best checkpoints of its own.
    `part` names an attribute of the trainer, or a submodule of its model, to read in its place.
    Returns torch's `missing_keys` and `unexpected_keys`; with `strict=False` they are also
    reported, and tensors of another shape count as missing.
    """
    if devices.has_meta(model):
        raise ConfigError(
            "this model is on the meta device, which has no memory to keep weights. Name the file "
            "in init_from instead, and the trainer fills the model."
        )
    weights = select_weights(read_source(source, which), str(source), ema, part)
    report = load_into(model, _matching_part(weights, model), str(source), strict)
    _loaded[model] = moment()
    return report


def loaded_parts(model: nn.Module) -> list[nn.Module]:
    """Those that `load_weights` was called on, which may be the model itself."""
    return [module for module in model.modules() if module in _loaded]


def initialize(
    roots: Mapping[str, nn.Module],
    content: Mapping[str, Any],
    source: WeightsPath,
    strict: bool,
    since: int,
) -> None:
    """Load `init_from`'s `content` into the model, and point out other modules that it holds.

    What `load_weights` has loaded `since` that moment stays, as it was asked for later.
    """
    model = roots["model"]
    weights = _matching_part(content["model"], model)
    for path, module in model.named_modules():
        if _loaded.get(module, -1) > since:
            head = f"{path}." if path else ""
            weights.update({head + key: value for key, value in module_state(module).items()})
    load_into(model, weights, str(source), strict)
    for name, module in roots.items():
        saved = content.get(files.ATTRIBUTE + name)
        if saved and not _equal(saved, module_state(module)):
            log.warning(
                "init_from loads only the model, so self.%s differs from the one in %s. To take "
                "that too, call load_weights with part=%r.",
                *(name, source, name),
            )


def _equal(saved: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    tensors = [key for key in saved if isinstance(saved[key], Tensor)]
    return saved.keys() == own.keys() and all(
        saved[key].shape == own[key].shape and torch.equal(saved[key], own[key].cpu())
        for key in tensors
    )


def _matching_part(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Under the model's own keys, and without those that a Hugging Face model says to ignore."""
    own = {k: None if nn.parameter.is_lazy(v) else v for k, v in module_state(model).items()}
    part = keys.matching_part(weights, own, getattr(model, "base_model_prefix", ""))
    found = keys.wrapped_like(part, own, dict(model.named_modules()))
    for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ():
        for key in [key for key in found if key not in own and re.search(pattern, key)]:
            del found[key]
    return found
