"""Takes a module's state dict, matches a saved one's keys to it, and has torch load that."""

import itertools
import logging
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from treadle.distributed.collectives import checksum
from treadle.distributed.stand_ins import Omitted, Stored, realised, whole
from treadle.errors import CheckpointError, listing
from treadle.system.snapshot import Snapshot
from treadle.system.tensors import bytes_of
from treadle.system.torch_private import buffer_names, forward_pre_hooks, is_sharded

log = logging.getLogger(__name__)
State = Mapping[str, Any]
# What DDP, compile, activation checkpointing and the first FSDP put into a module's path.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def module_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    # neuraloperator keeps its constructor's arguments under this key, functions among them.
    for key in [key for key in state if key.rpartition(".")[2] == "_metadata"]:
        del state[key]
    return state


def checksums_of(tensor: Tensor) -> list[int]:
    """The same on any number of ranks. The second tells the same rows in another order."""
    gathered = whole(tensor).detach()
    return [int(checksum(gathered)), zlib.crc32(bytes_of(gathered).data)]


def load_into(module: nn.Module, saved: Mapping[str, Any], origin: str, strict: bool = True) -> Any:
    """Returns torch's report, in which a tensor that does not fit is missing.

    A refusal leaves the module's values as they were.
    """
    weights = wrapped_like(saved, module_state(module), dict(module.named_modules()))
    _prune_alike(module, weights)
    _size_empty_buffers(module, weights)
    live = module_state(module)
    _complete_ties(module, weights, live)
    omitted = _take_omitted(weights, live, origin, strict)
    odd = {key: weights.pop(key) for key in _of_other_shape(weights, live) if is_sharded(live[key])}
    for key, value in list(weights.items()):
        weights[key] = realised(value, live.get(key))
        if key.rpartition(".")[2] == "_metadata":
            del weights[key]

    before = Snapshot(on_host=True)
    if strict and (live.keys() - omitted != weights.keys() or _of_other_shape(weights, live)):
        tensors = [*module.parameters(), *module.buffers()]
        before.values(tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
    report = _let_torch_load(module, weights, odd, origin)
    _apply_masks(module)
    report.missing_keys[:] = [key for key in report.missing_keys if key not in omitted]

    problems = {
        "missing": [key for key in report.missing_keys if key not in odd],
        "unexpected": report.unexpected_keys,
        "of another shape": [
            f"{key} (saved {tuple(value.shape)}, now {tuple(live[key].shape)})"
            for key, value in odd.items()
        ],
    }
    if summary := "; ".join(
        f"{kind}: {listing(names)}" for kind, names in problems.items() if names
    ):
        refusal = f"{origin} does not fit {type(module).__name__}. Keys {summary}."
        if not omitted and weights.keys() <= set(report.unexpected_keys):
            raise CheckpointError(
                f"{refusal} Not one tensor fits. Check that it is this model's, or name one of its "
                "networks with load_weights(..., part=)."
            )
        if strict:
            before.restore()
            raise CheckpointError(f"{refusal} {_advice(report, weights, live)}")
        log.warning("Loaded only part of %s. Keys %s.", origin, summary)
    return report


def would_change(module: nn.Module, saved: Mapping[str, Any], among: set[int]) -> list[Tensor]:
    """The parameters, `among` these ids, to which `saved` may give other values."""

    def is_same(param: Tensor, value: Any) -> bool:
        is_whole = type(value) is Tensor and value.shape == param.shape
        return isinstance(value, Omitted) or (is_whole and torch.equal(param, value.to(param)))

    named = module.named_parameters(remove_duplicate=False)
    return [p for key, p in named if id(p) in among and not is_same(p, saved.get(key))]


def before_pruning(module: nn.Module, saved: Mapping[str, Any]) -> Snapshot:
    """Take a snapshot of the layers that loading will prune, or whose pruned weights it will
    compute anew.
    """
    masks = (key for key in (*saved, *dict(module.named_buffers())) if key.endswith("_mask"))
    layers, undo = dict(module.named_modules(remove_duplicate=False)), Snapshot()
    for path in layers.keys() & {key.rpartition(".")[0] for key in masks}:
        for entries in (attributes := vars(layers[path]), *attributes.values()):
            if isinstance(entries, dict):
                undo.entries(entries)
    return undo


def _advice(report: Any, weights: Mapping[str, Any], live: Mapping[str, Any]) -> str:
    """Taking only what fits suits a new head, and not layers that the file has by other names."""
    unused = [getattr(weights.get(key), "shape", None) for key in report.unexpected_keys]
    renamed = [key for key in report.missing_keys if getattr(live.get(key), "shape", ()) in unused]
    if len(renamed) > 2 or (renamed and 2 * len(report.missing_keys) > len(live)):
        return (
            "It seems to have those layers under other names, and without them they would stay "
            "random. Load it with the code that saved it, or rename its keys."
        )
    return (
        "To take what fits, and leave the rest as it was built, name it in init_from, with "
        "init_strict: false and a new run_dir; or call load_weights(..., strict=False)."
    )


def _let_torch_load(
    module: nn.Module, weights: dict[str, Any], odd: dict[str, Any], origin: str
) -> Any:
    """Have torch load the weights.

    Some modules take another shape, so only the tensors that torch has refused are moved to `odd`.
    """
    try:
        report = module.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        if not (refused := _of_other_shape(weights, module_state(module))):
            raise CheckpointError(f"cannot load {origin}: {error}") from error
        odd |= {key: weights.pop(key) for key in refused}
        return _let_torch_load(module, weights, odd, origin)
    if report is None:  # An override may keep it to itself.
        live, report = module_state(module), nn.Module().load_state_dict({})
        report.missing_keys.extend(key for key in live if key not in weights)
        report.unexpected_keys.extend(key for key in weights if key not in live)
    return report


def _of_other_shape(weights: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, value in live.items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        if isinstance(weights.get(key), Tensor | Stored) and "_extra_state" not in key
        if weights[key].shape != value.shape
    ]


def _complete_ties(module: nn.Module, weights: dict[str, Any], current: Mapping[str, Any]) -> None:
    """A file may have a tied weight under only one of its keys."""
    if current.keys() - weights.keys():
        live = nn.Module.state_dict(module, keep_vars=True)
        tensors = {key: id(value) for key, value in live.items() if isinstance(value, Tensor)}
        given = {identity: weights[key] for key, identity in tensors.items() if key in weights}
        weights |= {k: given[i] for k, i in tensors.items() if i in given and k not in weights}


def _take_omitted(
    weights: dict[str, Any], live: Mapping[str, Any], origin: str, strict: bool
) -> set[str]:
    """Returns the keys of those that the module has, with the same values."""
    omitted = {key: weights.pop(key) for key in list(weights) if isinstance(weights[key], Omitted)}
    same = [
        key
        for key, saved in omitted.items()
        if key in live and checksums_of(live[key])[: len(saved.checksums)] == saved.checksums
    ]
    if strict and len(same) < len(omitted):
        raise CheckpointError(
            f"{origin} has only the weights that trained (save_frozen: false), and this model has "
            f"other values for {listing(key for key in omitted if key not in same)}. Build it from "
            "the same base weights, in the same dtype. If they have trained since, load that "
            'checkpoint into a new model, or choose weights="last".'
        )
    return set(same)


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


def _prune_alike(module: nn.Module, weights: dict[str, Any]) -> None:
    """A weight that was pruned is saved as its original and a mask, under keys of their own."""
    params = dict(module.named_parameters())
    for key in params:
        plain = key.removesuffix("_orig")
        if f"{key}_orig" in weights and f"{key}_mask" in weights:
            path, _, name = key.rpartition(".")
            prune.identity(module.get_submodule(path), name)
        elif plain != key and key not in weights and plain in weights:
            # The weight is from before the pruning.
            mask = dict(module.named_buffers()).get(f"{plain}_mask")
            if mask is not None:
                weights[key], weights[f"{plain}_mask"] = weights.pop(plain), torch.ones_like(mask)


def _apply_masks(module: nn.Module) -> None:
    """Pruning works out a layer's weight only at its next forward, though a hook may read it."""
    for layer in module.modules():
        for hook in forward_pre_hooks(layer):
            if isinstance(hook, prune.BasePruningMethod):
                hook(layer, None)


def holds_tensors(state: Any) -> bool:
    return isinstance(state, dict) and any(
        isinstance(value, Tensor | Stored | Omitted) for value in state.values()
    )


def head_of(key: str) -> str:
    """The path of the key's module, with its last dot."""
    return key[: key.rfind(".") + 1]


def unwrapped_key(key: str) -> str:
    *path, name = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), name])


def with_paths(state: State, new_head: Callable[[str], str | None]) -> dict[str, Any]:
    """A copy with each module, and its version, under another path. None leaves it out."""

    def renamed(entries: State) -> "OrderedDict[str, Any]":
        heads = {key: new_head(head_of(key)) for key in entries}
        return OrderedDict(
            (head + key.rpartition(".")[2], entries[key])
            for key, head in heads.items()
            if head is not None
        )

    copy: Any = renamed(state)
    if versions := getattr(state, "_metadata", None):
        by_head = renamed({f"{path}." * bool(path): version for path, version in versions.items()})
        copy._metadata = OrderedDict(
            (head.rstrip("."), version) for head, version in by_head.items()
        )
    return copy  # type: ignore[no-any-return]


def state_within(state: State, path: str) -> dict[str, Any]:
    """A submodule's own state dict."""
    start = f"{path}."
    if not any(key.startswith(start) for key in state):
        state = with_paths(state, unwrapped_key)
    return with_paths(
        state, lambda head: head.removeprefix(start) if head.startswith(start) else None
    )


def child_names(state: State) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in state if "." in key))


def wrapped_like(state: State, keys: Collection[str], paths: Collection[str]) -> dict[str, Any]:
    """Give a state dict the wrappers that a model's `keys` show.

    `paths` are those of all its modules.
    """
    heads = set(map(head_of, keys))
    by_plain = {unwrapped_key(head): head for head in sorted(heads, key=len, reverse=True)}

    def new_head(head: str) -> str:
        plain = unwrapped_key(head)
        usual = head if head.rstrip(".") in paths else plain
        return head if head in heads else by_plain.get(plain, usual)

    rewrapped = with_paths(state, new_head)
    return rewrapped if len(rewrapped) == len(state) else with_paths(state, lambda head: head)


def matching_part(saved: State, live: State, base: str = "") -> State:
    """The part of `saved` that fits `own` best, such as a GAN's generator, if just one does.

    `base` is the path in `own` under which all of `saved` may belong instead.
    """
    shapes = {unwrapped_key(key): getattr(value, "shape", None) for key, value in live.items()}
    if shapes.keys() & set(map(unwrapped_key, saved)):
        return saved

    def fit(part: State) -> tuple[int, int]:
        fitting = sum(
            (plain := unwrapped_key(key)) in shapes
            and (isinstance(value, Omitted) or getattr(value, "shape", None) == shapes[plain])
            for key, value in part.items()
        )
        return fitting, fitting == len(part)

    paths = {".".join(key.split(".")[:-1][:depth]) for key in saved for depth in (1, 2, 3)}
    # Where a part also fits without its wrapper, the first of the two will do.
    parts = {unwrapped_key(f"{path}."): path for path in sorted(paths - {""}, reverse=True)}
    candidates: list[State] = [state_within(saved, path) for path in parts.values()]
    candidates += [with_paths(saved, lambda head: f"{base}.{head}")] if base else []
    fits = list(map(fit, candidates))
    best = max(fits, default=(0, 0))
    return candidates[fits.index(best)] if best[0] and fits.count(best) == 1 else saved
