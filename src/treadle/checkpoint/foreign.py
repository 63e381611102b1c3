"""Weights that other programs have saved: safetensors, Hugging Face folders and torch's files."""

import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from treadle.checkpoint import files, keys
from treadle.checkpoint.storage import Location
from treadle.errors import CheckpointError, import_extra, listing

# In the order of preference, each as transformers or diffusers names it.
_IN_FOLDERS = (
    *("*.safetensors.index.json", "model.safetensors", "*.safetensors"),
    *("*.bin.index.json", "*pytorch_model.bin", "adapter_model.bin"),
)
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")


def find_in(folder: Location) -> Location | None:
    """The file that has a folder's weights, or that lists their shards."""
    for pattern in _IN_FOLDERS:
        found = list(folder.matching(pattern))
        if len(found) > 1:
            names = listing(sorted(path.name for path in found))
            raise CheckpointError(f"{folder} has several files of weights. Name one of: {names}.")
        if found:
            return found[0]
    return None


def read(path: Location, verify: bool | None = None) -> Any:
    """Files are mapped to memory, so that a tensor is read only when it is used."""
    if path.name.endswith(".index.json"):
        return {k: value for part in _shards(path) for k, value in read(part, verify).items()}
    if path.name.endswith(".safetensors"):
        return files.reading(path, lambda: _safetensors(path))
    return files.read_file(path, verify, load=_without_objects)


def _shards(index: Location) -> list[Location]:
    try:
        names = set(json.loads(files.reading(index, index.read_bytes))["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is damaged: it has no weight_map.") from None
    return [index.parent / Path(name).name for name in sorted(names)]


def _safetensors(path: Location) -> Any:
    library = import_extra("safetensors", "safetensors")
    with path.get() as local:
        try:
            return import_extra("safetensors.torch", "safetensors").load_file(local)
        except library.SafetensorError as error:
            raise files.DamagedError(f"{path} is damaged ({error}).") from error


class _Inert:
    """Takes the place of an object, such as Lightning's hyperparameters, whose code never runs."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def mapped(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _with_stand_ins(path: Path, names: list[str], guesses_dicts: bool) -> Any:
    """Torch fills only its own kinds of dict, so one of those stands in for any other."""

    def stand_in(name: str) -> type:
        def new(cls: type, *arguments: Any) -> Any:
            is_dict = name.lower().endswith("dict") or (guesses_dicts and not arguments)
            return OrderedDict() if is_dict else object.__new__(cls)

        return type("Inert", (_Inert,), {"__new__": new})

    pairs: list[Any] = [(stand_in(name), name) for name in names]
    with torch.serialization.safe_globals(pairs):
        return mapped(path)


def _without_objects(path: Path) -> Any:
    is_archive = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    try:
        content = _with_stand_ins(path, names, guesses_dicts=False)
    except (pickle.UnpicklingError, TypeError):  # One may be a dict by another name.
        content = _with_stand_ins(path, names, guesses_dicts=True)
    needed = content["model"] if files.is_checkpoint(content) else _weights_in(content)[0]
    is_whole = isinstance(needed, dict) and keys.holds_tensors(needed)
    if names and (not is_whole or any(map(_is_stand_in, needed.values()))):
        raise ValueError("Weights only load failed")  # As torch says it.
    return content


def _is_stand_in(value: Any) -> bool:
    return isinstance(value, _Inert) or (type(value) is OrderedDict and not value)


def as_checkpoint(content: Any, path: Location) -> dict[str, Any]:
    """Further state dicts in it, such as an EMA, become parts that can be asked for by name."""
    weights, others = _weights_in(content)
    if not keys.holds_tensors(weights):
        found = f" It has the keys: {listing(content)}." if isinstance(content, dict) else ""
        raise CheckpointError(f"{path} is neither a Treadle checkpoint nor a state dict.{found}")
    parts = {files.ATTRIBUTE + name: state for name, state in others.items()}
    if (
        path.name.startswith("adapter_model")
        and (own := path.parent / "adapter_config.json").kind()
    ):
        parts["adapter"] = json.loads(own.read_bytes())
    return {"format": files.FORMAT, "model": weights, **parts}


def _weights_in(content: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(content, dict):
        return {}, {}
    nested = {
        name: state
        for name, value in content.items()
        if isinstance(name, str) and not name.endswith(("_extra_state", "_metadata"))
        if keys.holds_tensors(state := _weights_in(value)[0])
    }
    for name in _USUAL_KEYS:
        if name in nested:
            return nested.pop(name), nested
    if not nested:
        return content if all(isinstance(key, str) for key in content) else {}, {}
    joined = {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}
    for name, state in nested.items():
        joined |= {f"{name}.{key}": value for key, value in state.items()}
    return joined, {}
