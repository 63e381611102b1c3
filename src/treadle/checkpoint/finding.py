"""Finds the weights that are asked for: in a run folder, in a checkpoint, and in a part of it."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.checkpoint import averaging, files, foreign
from treadle.checkpoint.frozen import mark_omitted
from treadle.checkpoint.keys import children, holds_tensors, unwrapped, within
from treadle.checkpoint.remote import locate
from treadle.checkpoint.storage import Local, Location
from treadle.checkpoint.store import newest_good
from treadle.distributed.world import World
from treadle.errors import CheckpointError, ConfigError, listing, suggest

log = logging.getLogger(__name__)
WeightsPath = str | os.PathLike[str]
Found = tuple[Location, dict[str, Any]]
AVERAGE = "average"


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
        return complete(files.read_checkpoint(path, verify=False, load=foreign.mapped), path)

    if averages or which == AVERAGE:
        ranking = "best" if which == AVERAGE else which
        paths = world.on_main(lambda: _to_average(locate(source), ranking))
        return world.jointly(lambda: averaging.average(paths, read_unchecked))

    def choose() -> Location:
        path, read[0] = _read_checked(locate(source), which)
        return path

    def read_own() -> dict[str, Any]:
        content = read[0] if read else foreign.read(path, verify=False)
        if not files.is_checkpoint(content):
            return foreign.as_checkpoint(content, path)
        return complete(files.check_format(content, path), path)

    path = world.on_main(choose)
    return world.jointly(read_own)


def _read_checked(path: Location, which: str) -> tuple[Location, Any]:
    is_folder = files.reading(path, path.kind) == "folder"
    is_run = is_folder and files.newest_first(files.folder_of(path))
    file = path if not is_folder else None if is_run else foreign.find_in(path)
    if file is None:
        return _choose(path, which)
    if files.is_checkpoint(content := foreign.read(file)):
        content = files.check_shards(files.check_format(content, file), file)
    return file, content


def complete(checkpoint: dict[str, Any], path: Location) -> dict[str, Any]:
    """Put stand-ins where its file lacks a tensor that is sharded or frozen."""
    if checkpoint.get("shards"):
        from treadle.distributed import shards  # Slow to import.

        checkpoint = shards.deferred(checkpoint, path)
    mark_omitted(checkpoint)
    return checkpoint


def select_weights(
    content: Mapping[str, Any], source: str, ema: bool | None, part: str | None
) -> dict[str, Any]:
    """With `ema` None they are those that the run scored: the average, if it has one."""
    weights: dict[str, Any] = copy.copy(content["model"])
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
    if ema is not False and averaged:
        plain = {unwrapped(key): value for key, value in averaged.items()} | averaged
        weights.update({key: plain.get(key, value) for key, value in weights.items()})
    return weights


def rank_state(content: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """What a checkpoint holds for this rank, by the names of the parts."""
    ranks = content.get("ranks", ())
    own = ranks[rank] if rank < len(ranks) else {}
    loop = {f"loop.{key}": x for key, x in (content.get("loop", {}) | own.get("loop", {})).items()}
    return {**content, **own, **loop}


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
            for found in _undamaged(folder, names):
                return found
            raise CheckpointError(
                f"the best checkpoints of {run_dir} are damaged. Try which='last'."
            )
        log.warning("%s has no best checkpoint, so its newest is used.", run_dir)
    newest = newest or newest_good(folder, foreign.mapped)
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
        newest = newest_good(folder, foreign.mapped)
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
            yield path, files.read_checkpoint(path, load=foreign.mapped)
        except CheckpointError as error:
            if path.kind() and not isinstance(error, files.DamagedError):
                raise
            log.warning("Passing over a checkpoint: %s", error)


def described(content: Mapping[str, Any]) -> str:
    """Which step's weights it has, in words."""
    if steps := content.get("averaged_steps"):
        return f"the average of steps {listing(map(str, steps), 10)}"
    return f"step {content['step']}" if "step" in content else "no run"
