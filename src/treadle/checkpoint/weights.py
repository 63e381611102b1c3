"""Weights alone: out of a module, and into one."""

import itertools
import logging
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.checkpoint.finding import WeightsPath, children, read_source, select_weights, within
from treadle.errors import CheckpointError, listing
from treadle.system.torch_private import buffer_names, is_sharded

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
    """Load a checkpoint, a plain state dict's file, or a run folder's `best` or `last` weights.

    `which` may also name a validation set or a metric that has best checkpoints of its own.
    `part` names an attribute of the trainer, or a submodule of its model, to read in its place.
    Returns torch's `missing_keys` and `unexpected_keys`; with `strict=False` they are also
    reported, and tensors of another shape count as missing.
    """
    weights = select_weights(read_source(source, which), str(source), ema, part)
    keys = load_into(model, _matching_part(weights, model), str(source), strict)
    _loaded[model] = moment()
    return keys


def has_been_loaded(model: nn.Module) -> bool:
    """Whether `load_weights` was called on it, or on a part of it."""
    return any(module in _loaded for module in model.modules())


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


def _equal(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    tensors = [key for key in a if isinstance(a[key], Tensor)]
    return _shapes(a) == _shapes(b) and all(torch.equal(a[key], b[key].cpu()) for key in tensors)


def module_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    # neuraloperator keeps its constructor's arguments under this key, functions among them.
    for key in [key for key in state if key.rpartition(".")[2] == "_metadata"]:
        del state[key]
    return state


def _matching_part(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """One network of several, such as a GAN's generator, if just one has this model's shapes."""
    wanted = _shapes(module_state(model))
    if set(wanted) & set(weights):
        return weights
    parts = [within(weights, child) for child in children(weights)]
    matching = [part for part in parts if _shapes(part) == wanted]
    return matching[0] if len(matching) == 1 else weights


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}


def _size_empty_buffers(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """A buffer that is empty or None is waiting to be fitted, as a normaliser's are."""
    near = next(itertools.chain(module.parameters(), module.buffers()), None)
    for path, owner in module.named_modules():
        for name in buffer_names(owner):
            buffer, saved = getattr(owner, name), weights.get(f"{path}.{name}" if path else name)
            if not isinstance(saved, Tensor):
                continue
            if buffer is not None and not buffer.numel():
                buffer.data = saved.to(buffer.device, copy=True)
            elif buffer is None and not list(owner.parameters(recurse=False)):
                setattr(owner, name, saved.to((saved if near is None else near).device, copy=True))


def _prune_alike(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """A weight that was pruned is saved as its original and a mask, under keys of their own."""
    if not any(key.endswith("_mask") for key in weights):
        return
    from torch.nn.utils import prune

    for key in dict(module.named_parameters()):
        if f"{key}_orig" in weights and f"{key}_mask" in weights:
            path, _, name = key.rpartition(".")
            prune.identity(module.get_submodule(path), name)


def load_into(module: nn.Module, weights: dict[str, Any], origin: str, strict: bool = True) -> Any:
    _prune_alike(module, weights)
    _size_empty_buffers(module, weights)
    current = module_state(module)
    has, given = _shapes(current), _shapes(weights)
    odd = [k for k in has if k in given and has[k] != given[k] and "_extra_state" not in k]
    problems = {
        "missing": [key for key in has if key not in given],
        "unexpected": [key for key in given if key not in has],
        "of another shape": [f"{key} (saved {given[key]}, now {has[key]})" for key in odd],
    }
    if found := "; ".join(f"{kind}: {listing(keys)}" for kind, keys in problems.items() if keys):
        if strict:
            raise CheckpointError(
                f"{origin} does not fit {type(module).__name__}. Keys {found}. To take what fits, "
                "use init_from with init_strict: false, or load_weights(..., strict=False)."
            )
        log.warning("Loaded only part of %s. Keys %s.", origin, found)
    for key in odd:
        del weights[key]
    for key, tensor in current.items():
        if is_sharded(tensor) and key in weights and not is_sharded(weights[key]):
            from treadle.distributed import shards

            weights[key] = shards.shard_like(weights[key], tensor)
    return module.load_state_dict(weights, strict=False)
