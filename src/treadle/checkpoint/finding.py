"""Finds the weights that are asked for: in a run folder, in a checkpoint, and in a part of it."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.store import newest_good
from treadle.checkpoint.urls import Location, locate
from treadle.errors import CheckpointError, ConfigError, listing, suggest

log = logging.getLogger(__name__)
WeightsPath = str | os.PathLike[str]


def read_source(source: WeightsPath, which: str = "best") -> dict[str, Any]:
    """A checkpoint, with the model and its EMA whole. A plain state dict is dressed as one."""
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"weights come from a checkpoint's or a run's path, not from {source!r}.")
    path = locate(source)
    if files.reading(path, path.is_dir):
        path, content = _choose(path, which)
    else:
        content = files.read_file(path, verify=None)
    if not files.is_checkpoint(content):
        if not _holds_tensors(content):
            raise CheckpointError(f"{path} is neither a Treadle checkpoint nor a state dict.")
        content = {"format": files.FORMAT, "model": content}
    if files.check_format(content, path).get("shards"):
        from treadle.distributed import shards

        content = files.read_checkpoint(path)
        shards.load([content["model"], content["ema"]], path, content)
    checkpoint: dict[str, Any] = content
    return checkpoint


def select_weights(
    content: Mapping[str, Any], source: str, ema: bool, part: str | None
) -> dict[str, Any]:
    weights: dict[str, Any] = content["model"]
    averaged = content.get("ema") or {}
    if ema and not averaged:
        raise CheckpointError(f"{source} has no averaged weights: its run had no 'ema' option.")
    if part is not None and part in saved_modules(content):
        weights, averaged = content[files.ATTRIBUTE + part], {}
    elif part is not None:
        if not within(weights, part):
            advice = suggest(part, [*saved_modules(content), *children(content["model"])])
            raise CheckpointError(f"{source} has no part '{part}'. {advice}")
        weights, averaged = within(weights, part), within(averaged, part)
    if ema and not averaged:
        raise CheckpointError(f"'{part}' is not averaged in {source}. Load it without ema.")
    if ema:
        weights.update({key: value for key, value in averaged.items() if key in weights})
    return weights


def within(state: Mapping[str, Any], path: str) -> dict[str, Any]:
    """A submodule's own state dict."""
    head = f"{path}."
    return {key.removeprefix(head): value for key, value in state.items() if key.startswith(head)}


def children(state: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in state if "." in key))


def saved_modules(content: Mapping[str, Any]) -> list[str]:
    """The trainer's attributes that a checkpoint has weights for."""
    return [
        key.removeprefix(files.ATTRIBUTE)
        for key, state in content.items()
        if key.startswith(files.ATTRIBUTE) and _holds_tensors(state)
    ]


def _holds_tensors(state: Any) -> bool:
    return isinstance(state, dict) and any(isinstance(value, Tensor) for value in state.values())


def _choose(run_dir: Location, which: str) -> tuple[Location, dict[str, Any]]:
    folder = files.folder_of(run_dir)
    if not files.newest_first(folder):
        raise CheckpointError(f"{run_dir} has no checkpoint.")
    index = files.read_index(folder)
    if which in ("last", "newest") or index is None:
        newest = newest_good(folder)
        assert newest is not None
        if which in ("last", "newest"):
            return newest
        index = newest[1]["ledger"]
    ranked = {metric: top for metric, top in index["best"].items() if top}
    if which == "best" and not ranked:
        log.warning("%s has no best checkpoint, so its newest is used.", run_dir)
        return _choose(run_dir, "last")
    wanted = index["monitor"] if which == "best" and index["monitor"] in ranked else which
    metrics = [m for m in ranked if wanted in (m, "best")]
    if not (metrics := metrics or [m for m in ranked if m.startswith(f"{wanted}/")]):
        raise ConfigError(f"which={which!r} is not one of: {listing(['best', 'last', *ranked])}.")
    for entry in ranked[metrics[0]]:
        try:
            return folder / entry["name"], files.read_checkpoint(folder / entry["name"])
        except CheckpointError as error:
            if (folder / entry["name"]).exists() and not isinstance(error, files.DamagedError):
                raise
            log.warning("Passing over a checkpoint: %s", error)
    raise CheckpointError(f"the best checkpoints of {run_dir} are damaged. Try which='last'.")
