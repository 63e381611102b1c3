"""The weights of transformers' and peft's models, whose files have other keys than they do."""

import contextlib
import copy
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.storage import Location, Remote
from treadle.errors import CheckpointError, ConfigError
from treadle.model.modules import Modules
from treadle.system.rollback import Rollback
from treadle.system.snapshot import Snapshot
from treadle.weights.state_dicts import module_state

State = dict[str, Any]
_IN_PEFT = "base_model.model."
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def converted(weights: State, model: Any) -> State:
    """Put weights under the model's keys.

    A PEFT model keeps the half of its weights that a folder lacks.
    """
    if not hasattr(model, "get_base_model"):
        return _by_transformers(weights, model, module_state(model))
    live, base = module_state(model), model.get_base_model()
    adapter = _adapter_keys(model, live)
    if weights.keys() & adapter.keys():
        matched = {adapter.get(key, key): value for key, value in weights.items()}
        return {key: x for key, x in live.items() if key not in adapter.values()} | matched
    plain = _base_keys(model, live, adapter)
    weights = _by_transformers(weights, base, {name: live[key] for key, name in plain.items()})
    matched = {key: weights[name] for key, name in plain.items() if name in weights}
    others = {name: x for name, x in weights.items() if name not in set(plain.values())}
    return (
        ({key: x for key, x in live.items() if key not in plain} if matched else {})
        | matched
        | others
    )


def _adapter_keys(model: Any, live: State) -> dict[str, str]:
    """The model's keys, by those that peft gives them in a file."""
    name, by_tensor = model.active_adapter, {id(value): key for key, value in live.items()}
    if model.peft_config[name].is_prompt_learning:
        return {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight"}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(live), name, save_embedding_layers=False
    )
    return {key: by_tensor[id(value)] for key, value in saved.items() if id(value) in by_tensor}


def _base_keys(model: Any, live: State, adapter: Mapping[str, str]) -> dict[str, str]:
    """What the model without its adapter calls each key. A trained head follows its original."""
    start = "base_model." if model.active_peft_config.is_prompt_learning else _IN_PEFT
    added = {key for key in adapter.values() if ".modules_to_save." not in key}
    return {
        key: _WRAPPED.sub("", f".{key.removeprefix(start)}")[1:]
        for key in live
        if key.startswith(start) and key not in added and ".lora_" not in key
    }


def _by_transformers(weights: State, model: Any, live: State) -> State:
    """`from_pretrained` renames and fuses them, into a model that lasts only for this."""
    library = sys.modules.get("transformers")
    is_theirs = library and isinstance(model, library.PreTrainedModel)
    is_plain = all(isinstance(value, Tensor) for value in weights.values())
    if not (
        is_theirs and is_plain and live.keys() - weights.keys() and weights.keys() - live.keys()
    ):
        return weights
    kind: Any = next(
        cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers")
    )
    dtype = next((x.dtype for x in weights.values() if x.is_floating_point()), torch.float32)
    options = {"config": copy.deepcopy(model.config), "state_dict": dict(weights), "dtype": dtype}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with _quiet(library), Snapshot().generators(torch.device("cpu")):
            loaded, report = kind.from_pretrained(None, **options)
    except Exception:  # A model of the user's own. Its keys are then reported as they are.
        return weights
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    renamed = {key: x for key, x in loaded.state_dict().items() if key not in lacking}
    return renamed | {key: weights.get(key, torch.empty(0)) for key in report["unexpected_keys"]}


@contextlib.contextmanager
def _quiet(library: Any) -> Iterator[None]:
    logging = library.utils.logging
    with Snapshot().on_restore(logging.set_verbosity, logging.get_verbosity()) as undo:
        if logging.is_progress_bar_enabled():
            undo.on_restore(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


def check_adapter(saved: Mapping[str, Any], model: Any, origin: str) -> None:
    """Compare the settings that scale an adapter, since no tensor's shape shows them."""
    config = getattr(model, "active_peft_config", None)
    if config is None:
        raise CheckpointError(
            f"{origin} holds an adapter. Give the model one first, by peft.get_peft_model(model, "
            "peft.PeftConfig.from_pretrained(folder))."
        )
    for name in ("lora_alpha", "use_rslora", "alpha_pattern"):
        if (saved.get(name) or None) != (getattr(config, name, None) or None):
            raise CheckpointError(
                f"the adapter in {origin} has {name} {saved.get(name)}, and the model's has "
                f"{getattr(config, name, None)}. Use peft.PeftConfig.from_pretrained(folder)."
            )


def check_savable(model: Any, merge: bool) -> None:
    is_merged = merge and hasattr(model, "get_base_model")
    if not hasattr(saver := model.get_base_model() if is_merged else model, "save_pretrained"):
        raise ConfigError(
            f"{type(saver).__name__} has no save_pretrained. Use `treadle export`, or save its "
            "state dict within trainer.eval_weights()."
        )
    if is_merged and model.active_peft_config.is_prompt_learning:
        raise ConfigError("a learned prompt cannot be merged into the weights. Leave merge out.")


def save(model: Any, folder: Location, merge: bool, tokenizer: Any) -> None:
    if folder.kind() == "file":  # transformers would only log that.
        raise ConfigError(f"{folder} is a file, and save_pretrained writes a folder.")
    with tempfile.TemporaryDirectory() as scratch, Snapshot() as undo:
        local = scratch if isinstance(folder, Remote) else str(folder)
        merges = merge and hasattr(model, "get_base_model")
        (_merged(model, undo) if merges else model).save_pretrained(local)
        if tokenizer not in (None, False):
            tokenizer.save_pretrained(local)
        for path in Path(scratch).rglob("*") if isinstance(folder, Remote) else ():
            if path.is_file():
                (folder / path.relative_to(scratch).as_posix()).upload(path)  # type: ignore[attr-defined]


def _merged(model: Any, undo: Snapshot) -> Any:
    """Peft merges within the model itself, and `undo` gives that its layers and values back."""
    modules, rollback = Modules({"model": model}), Rollback([model])
    undo.on_restore(modules.set_flags, modules.flags()).on_restore(rollback.restore)
    with rollback:
        return model.merge_and_unload()
