"""`load_weights` and `init_from`: a model's weights alone, from any kind of file."""

import itertools
import logging
import re
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.data.batches import digest
from treadle.errors import ConfigError
from treadle.system import devices
from treadle.weights.sources import WeightsPath, read_source, select_weights
from treadle.weights.state_dicts import (
    holds_tensors,
    load_into,
    matching_part,
    module_state,
    with_paths,
    wrapped_like,
)

log = logging.getLogger(__name__)
#: Each call of this gives a later number.
moment = itertools.count().__next__
_TRAINED = "_treadle_trained"


class Load(NamedTuple):
    """A call of `load_weights`."""

    moment: int = -1
    #: The rest of the checkpoint that it read, until the model's trainer has taken that.
    companions: dict[str, Any] | None = None


_latest: "weakref.WeakKeyDictionary[nn.Module, Load]" = weakref.WeakKeyDictionary()


def load_weights(
    model: nn.Module,
    source: WeightsPath,
    which: str = "best",
    ema: bool | None = None,
    strict: bool = True,
    *,
    part: str | None = None,
) -> Any:
    """Load weights into a model, without a trainer.

    Args:
        model: The module to load into.
        source: A run's folder, a checkpoint, a state dict's file, safetensors, a Hugging Face
            folder or a Lightning checkpoint.
        which: Of a run, its "best", "last" or "average" weights. It may also name a validation set
            or a metric that has best checkpoints of its own.
        ema: Whether to take the run's EMA if it has one, since that is what the run scored.
        strict: Whether all keys must fit. Otherwise those that do not are reported, and a tensor of
            another shape counts as missing.
        part: An attribute of the trainer, or a submodule of its model, to read in place of the
            whole model.

    Returns:
        Torch's `missing_keys` and `unexpected_keys`.

    Example:
        ```python
        load_weights(model, "runs/first")
        ```
    """
    if devices.has_meta(model):
        raise ConfigError(
            "this model is on the meta device, which has no memory to keep weights. Name the file "
            "in init_from instead, and the trainer fills the model."
        )
    content = read_source(source, which)
    report = load_into(
        model, resolve_weights(content, model, source, ema, part), str(source), strict
    )
    mark_as_trained(model)
    rest = {key: x for key, x in content.items() if key.startswith(files.ATTRIBUTE)}
    has_more = part is None and "config" in content and any(map(holds_tensors, rest.values()))
    rest |= {key: content[key] for key in ("config", "trained") if key in content}
    _latest[model] = Load(moment(), rest if has_more else None)
    return report


def resolve_weights(
    content: Mapping[str, Any],
    model: nn.Module,
    source: WeightsPath,
    ema: bool | None = None,
    part: str | None = None,
) -> dict[str, Any]:
    """The weights that `content` has for `model`, under its own keys. Every load goes by it."""
    weights = select_weights(content, str(source), ema, part)
    live = {k: None if nn.parameter.is_lazy(v) else v for k, v in module_state(model).items()}
    if "adapter" in content:
        from treadle.weights import hugging_face

        hugging_face.check_adapter(content["adapter"], model, str(source))
    if live.keys() - weights.keys() and hasattr(model, "save_pretrained"):
        from treadle.weights import hugging_face

        weights = hugging_face.converted(with_paths(weights, lambda head: head), model)
    matching = matching_part(weights, live, getattr(model, "base_model_prefix", ""))
    matched = wrapped_like(matching, live, dict(model.named_modules()))
    for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ():
        for key in [key for key in matched if key not in live and re.search(pattern, key)]:
            del matched[key]
    return matched


def mark_as_trained(model: nn.Module) -> None:
    """Mark the model in an attribute, so that a copy of the model has the mark too."""
    vars(model)[_TRAINED] = True
    for network in model.children() if isinstance(model, nn.ModuleDict) else ():
        vars(network)[_TRAINED] = True


def is_trained(model: nn.Module) -> bool:
    """Whether it has been fitted, or given to `load_weights`."""
    networks = [model, *(model.children() if isinstance(model, nn.ModuleDict) else ())]
    return any(_TRAINED in vars(network) for network in networks)


def latest_load(module: nn.Module) -> Load:
    return _latest.get(module, Load())


def drop_companions(model: nn.Module) -> None:
    _latest[model] = Load(_latest[model].moment)


def weights_digest(content: Mapping[str, Any]) -> int:
    """Tells one source of weights from another, by a little of it."""
    tensors = [value for value in content["model"].values() if isinstance(value, Tensor)]
    return digest([content.get("step"), *tensors[:: 1 + len(tensors) // 8]])


def load_init_from(
    roots: Mapping[str, nn.Module],
    content: Mapping[str, Any],
    source: WeightsPath,
    strict: bool,
    ema: bool | None,
    since: int,
) -> None:
    """Load `init_from`'s `content`. What `load_weights` has loaded `since` that moment stays."""
    model = roots["model"]
    weights = resolve_weights(content, model, source, ema)
    for path, module in model.named_modules():
        if latest_load(module).moment > since:
            head = f"{path}." if path else ""
            weights.update({head + key: value for key, value in module_state(module).items()})
    load_into(model, weights, str(source), strict)
    load_trained_modules(roots, content, since)


def load_trained_modules(
    roots: Mapping[str, nn.Module], content: Mapping[str, Any], since: int
) -> None:
    """Load the modules that the run has trained beside the model.

    A module of another shape counts as a new one.
    """
    for name in roots.keys() & set(content.get("trained", ())):
        saved, live = content.get(files.ATTRIBUTE + name, {}), module_state(roots[name])
        shapes = {key: getattr(value, "shape", None) for key, value in saved.items()}
        fits = saved.keys() == live.keys() and all(
            shape in (None, getattr(live[key], "shape", None)) for key, shape in shapes.items()
        )
        if fits and not any(latest_load(module).moment > since for module in roots[name].modules()):
            load_into(roots[name], saved, f"'{name}'")
        elif not fits:
            log.info("self.%s is not like the one that was trained, and stays as it is.", name)
