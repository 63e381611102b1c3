"""Reads weights from a run, from the average of its best checkpoints, or from a foreign file."""

import copy
import json
import logging
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.storage import Local, Location, locate
from treadle.checkpoint.writer import newest_good
from treadle.distributed.stand_ins import realised
from treadle.distributed.world import World
from treadle.errors import CheckpointError, ConfigError, import_extra, listing, suggest
from treadle.system.tensors import is_dense
from treadle.weights.frozen import mark_omitted
from treadle.weights.state_dicts import child_names, holds_tensors, state_within, unwrapped_key

log = logging.getLogger(__name__)
WeightsPath = str | os.PathLike[str]
Found = tuple[Location, dict[str, Any]]
AVERAGE = "average"
Checkpoint = dict[str, Any]
#: A module's key in a checkpoint, and a tensor's key in that module.
Place = tuple[str, str]
# The files of a folder, in the order of preference, as transformers or diffusers names them.
_IN_FOLDERS = (
    *("*.safetensors.index.json", "model.safetensors", "*.safetensors"),
    *("*.bin.index.json", "*pytorch_model.bin", "adapter_model.bin"),
)
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")


def read_source(
    source: WeightsPath, which: str = "best", world: World | None = None, averages: bool = False
) -> dict[str, Any]:
    """A checkpoint, whose tensors are read as they are used. Other files are dressed as one.

    With a `world`, only its rank 0 reads all of the files, for their checksums. With `averages`,
    or if `which` is "average", it holds the average of the best checkpoints.
    """
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"weights come from a checkpoint's or a run's path, not from {source!r}.")
    world, read = world or World(), {}

    def read_unchecked(path: Location) -> dict[str, Any]:
        return with_stand_ins(files.read_checkpoint(path, verify=False, load=load_mapped), path)

    if averages or which == AVERAGE:
        ranking = "best" if which == AVERAGE else which
        paths = world.on_main(lambda: _to_average(locate(source), ranking))
        return world.jointly(lambda: average_checkpoints(paths, read_unchecked))

    def choose() -> Location:
        path, read[0] = _read_checked(locate(source), which)
        return path

    def read_own() -> dict[str, Any]:
        content = read[0] if read else read_any(path, verify=False)
        if not files.is_checkpoint(content):
            return as_checkpoint(content, path)
        return with_stand_ins(files.check_format(content, path), path)

    path = world.on_main(choose)
    return world.jointly(read_own)


def _read_checked(path: Location, which: str) -> tuple[Location, Any]:
    is_folder = files.reading(path, path.kind) == "folder"
    is_run = is_folder and files.newest_first(files.folder_of(path))
    file = path if not is_folder else None if is_run else find_weights_in(path)
    if file is None:
        return _choose(path, which)
    if files.is_checkpoint(content := read_any(file)):
        content = files.check_shards(files.check_format(content, file), file)
    return file, content


def with_stand_ins(checkpoint: dict[str, Any], path: Location) -> dict[str, Any]:
    """Put stand-ins where its file lacks a tensor that is sharded or frozen."""
    if checkpoint.get("shards"):
        from treadle.distributed import shards  # Slow to import.

        checkpoint = shards.deferred(checkpoint, path)
    mark_omitted(checkpoint)
    return checkpoint


def select_weights(
    content: Mapping[str, Any], source: str, ema: bool | None, part: str | None
) -> dict[str, Any]:
    """Pick the weights from a checkpoint.

    With `ema` None, they are those that the run scored: the average, if it has one.
    """
    weights: dict[str, Any] = copy.copy(content["model"])
    averaged = content.get("ema") or {}
    if ema and not averaged:
        raise CheckpointError(f"{source} has no averaged weights: its run had no 'ema' option.")
    if part is not None and part in saved_modules(content):
        weights, averaged = content[files.ATTRIBUTE + part], {}
    elif part is not None:
        if not state_within(weights, part):
            advice = suggest(part, [*saved_modules(content), *child_names(content["model"])])
            raise CheckpointError(f"{source} has no part '{part}'. {advice}")
        weights, averaged = state_within(weights, part), state_within(averaged, part)
    if ema and not averaged:
        raise CheckpointError(f"'{part}' is not averaged in {source}. Load it without ema.")
    if ema is not False and averaged:
        plain = {unwrapped_key(key): value for key, value in averaged.items()} | averaged
        weights.update({key: plain.get(key, value) for key, value in weights.items()})
    return weights


def rank_state(content: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """What a checkpoint holds for this rank, by the names of the parts."""
    ranks = content.get("ranks", ())
    of_rank = ranks[rank] if rank < len(ranks) else {}
    loop = {
        f"loop.{key}": x for key, x in (content.get("loop", {}) | of_rank.get("loop", {})).items()
    }
    return {**content, **of_rank, **loop}


def saved_modules(content: Mapping[str, Any]) -> list[str]:
    """The trainer's attributes that a checkpoint has weights for."""
    return [
        key.removeprefix(files.ATTRIBUTE)
        for key, state in content.items()
        if key.startswith(files.ATTRIBUTE) and holds_tensors(state)
    ]


def _choose(run_dir: Location, which: str) -> Found:
    """The best or the last of a run's checkpoints that is not damaged."""
    (folder, last), newest = _folder_and_last_name(run_dir), None
    if which not in ("last", "newest"):
        names, newest = _ranking(folder, last, which)
        if newest and names[:1] == [newest[0].name]:
            return newest
        if names:
            for best in _undamaged(folder, names):
                return best
            raise CheckpointError(
                f"the best checkpoints of {run_dir} are damaged. Try which='last'."
            )
        log.warning("%s has no best checkpoint, so its newest is used.", run_dir)
    newest = newest or newest_good(folder, load_mapped)
    assert newest is not None
    return newest


def _to_average(run_dir: Location, which: str) -> list[Location]:
    if files.reading(run_dir, run_dir.kind) != "folder":
        raise ConfigError(f"an average is of a run's best checkpoints, but {run_dir} is no folder.")
    folder, last = _folder_and_last_name(run_dir)
    paths = [path for path, _ in _undamaged(folder, _ranking(folder, last, which)[0])]
    if len(paths) < 2:
        raise ConfigError(
            f"an average needs two or more best checkpoints, but {run_dir} has {len(paths)}. "
            "Train with a top_k of 2 or more, and as many validations."
        )
    return paths


def _folder_and_last_name(run_dir: Location) -> tuple[Location, str]:
    if not (paths := files.newest_first(folder := files.folder_of(run_dir))):
        raise CheckpointError(
            f"{run_dir} has no checkpoint, and no file such as model.safetensors."
        )
    return folder, paths[0].name


def has_best(run_dir: WeightsPath) -> bool:
    folder = locate(run_dir) / files.CHECKPOINTS
    paths = files.reading(folder, lambda: files.newest_first(folder))
    return bool(paths and _ranking(folder, paths[0].name)[0])


def _ranking(folder: Location, last: str, which: str = "best") -> tuple[list[str], Found | None]:
    """The names of the best checkpoints, and the newest checkpoint if that had to be read."""
    newest, index = None, None if isinstance(folder, Local) else files.read_index(folder)
    # The newest checkpoint has the truth. The index saves fetching that, if it is up to date.
    if not index or index["newest"][:1] != [last]:
        newest = newest_good(folder, load_mapped)
        assert newest is not None
        index = newest[1]["ledger"]
    ranked = {metric: top for metric, top in index["best"].items() if top}
    if which == "best" and not ranked:
        return [], newest
    wanted = index["monitor"] if which == "best" and index["monitor"] in ranked else which
    metrics = [m for m in ranked if wanted in (m, "best")]
    if not (metrics := metrics or [m for m in ranked if m.startswith(f"{wanted}/")]):
        choices = listing(["best", "last", AVERAGE, *ranked])
        raise ConfigError(f"which={which!r} is not one of: {choices}.")
    return [entry["name"] for entry in ranked[metrics[0]]], newest


def _undamaged(folder: Location, names: list[str]) -> Iterator[Found]:
    for path in (folder / name for name in names):
        try:
            yield path, files.read_checkpoint(path, load=load_mapped)
        except CheckpointError as error:
            if path.kind() and not isinstance(error, files.DamagedError):
                raise
            log.warning("Passing over a checkpoint: %s", error)


def describe_weights(content: Mapping[str, Any]) -> str:
    """Say in words which step's weights a checkpoint has."""
    if steps := content.get("averaged_steps"):
        return f"the average of steps {listing(map(str, steps), 10)}"
    return f"step {content['step']}" if "step" in content else "no run"


def average_checkpoints(
    paths: Sequence[Location], read: Callable[[Location], Checkpoint]
) -> Checkpoint:
    """The first checkpoint, with the mean of all in place of its floating-point weights.

    It is read last, so that only one is ever in memory beside the means.
    """
    means: dict[Place, Tensor] = {}
    steps, first_forms = [], None
    for count, path in enumerate(reversed(paths), 1):
        checkpoint = {}  # The one before must go first.
        checkpoint = read(path)
        steps.append(checkpoint["step"])
        first_forms = first_forms or _forms(checkpoint)
        if odd := {key for (_, key), _ in first_forms ^ _forms(checkpoint)}:
            raise CheckpointError(
                "the best checkpoints cannot be averaged, since they do not all hold "
                f"{listing(sorted(odd), 3)} alike. The model was edited between them, or "
                "save_frozen: false has left out a layer that was thawed later. Use the best."
            )
        _add(means, _weights_of(checkpoint), count)
    for (root, key), mean in means.items():
        checkpoint[root][key] = mean.to(realised(checkpoint[root][key]).dtype)
    return checkpoint | {"averaged_steps": sorted(steps)}


def _weights_of(checkpoint: Checkpoint) -> dict[Place, Any]:
    """The weights of the model, of its EMA and of the other modules that the run has trained."""
    roots = ["model", "ema", *(files.ATTRIBUTE + name for name in checkpoint.get("trained", ()))]
    return {(root, key): x for root in roots for key, x in (checkpoint.get(root) or {}).items()}


def _forms(checkpoint: Checkpoint) -> set[tuple[Place, Any]]:
    return {(place, getattr(x, "shape", None)) for place, x in _weights_of(checkpoint).items()}


def _add(means: dict[Place, Tensor], weights: dict[Place, Any], count: int) -> None:
    """Take the `count`th checkpoint into the running means."""
    for (root, key), saved in weights.items():
        # The mask of a pruned weight must stay one of zeros and ones.
        is_mask = key.endswith("_mask") and (root, key.removesuffix("mask") + "orig") in weights
        if is_mask or not _is_inexact(value := realised(saved)):
            continue
        value = value.to(torch.promote_types(value.dtype, torch.float32), copy=count == 1)
        mean = means.setdefault((root, key), value)
        if not torch.equal(mean, value):  # Infinities would become NaN.
            mean.lerp_(value, 1 / count)


def _is_inexact(value: Any) -> bool:
    return is_dense(value) and (value.is_floating_point() or value.is_complex())


def find_weights_in(folder: Location) -> Location | None:
    """The file that has a folder's weights, or that lists their shards."""
    for pattern in _IN_FOLDERS:
        files_there = list(folder.matching(pattern))
        if len(files_there) > 1:
            names = listing(sorted(path.name for path in files_there))
            raise CheckpointError(f"{folder} has several files of weights. Name one of: {names}.")
        if files_there:
            return files_there[0]
    return None


def read_any(path: Location, verify: bool | None = None) -> Any:
    """Files are mapped to memory, so that a tensor is read only when it is used."""
    if path.name.endswith(".index.json"):
        return {k: value for part in _shards(path) for k, value in read_any(part, verify).items()}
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


def load_mapped(path: Path) -> Any:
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
        return load_mapped(path)


def _without_objects(path: Path) -> Any:
    is_archive = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    try:
        content = _with_stand_ins(path, names, guesses_dicts=False)
    except (pickle.UnpicklingError, TypeError):  # One of the objects may be a dict by another name.
        content = _with_stand_ins(path, names, guesses_dicts=True)
    needed = content["model"] if files.is_checkpoint(content) else _weights_in(content)[0]
    is_whole = isinstance(needed, dict) and holds_tensors(needed)
    if names and (not is_whole or any(map(_is_stand_in, needed.values()))):
        raise ValueError("Weights only load failed")  # These are torch's own words.
    return content


def _is_stand_in(value: Any) -> bool:
    return isinstance(value, _Inert) or (type(value) is OrderedDict and not value)


def as_checkpoint(content: Any, path: Location) -> dict[str, Any]:
    """Further state dicts in it, such as an EMA, become parts that can be asked for by name."""
    weights, others = _weights_in(content)
    if not holds_tensors(weights):
        has_keys = f" It has the keys: {listing(content)}." if isinstance(content, dict) else ""
        raise CheckpointError(f"{path} is neither a Treadle checkpoint nor a state dict.{has_keys}")
    parts = {files.ATTRIBUTE + name: state for name, state in others.items()}
    if (
        path.name.startswith("adapter_model")
        and (config_path := path.parent / "adapter_config.json").kind()
    ):
        parts["adapter"] = json.loads(config_path.read_bytes())
    return {"format": files.FORMAT, "model": weights, **parts}


def _weights_in(content: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(content, dict):
        return {}, {}
    nested = {
        name: state
        for name, value in content.items()
        if isinstance(name, str) and not name.endswith(("_extra_state", "_metadata"))
        if holds_tensors(state := _weights_in(value)[0])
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
