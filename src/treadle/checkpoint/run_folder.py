"""Claims a run's folder, describes the run in it, and chooses the checkpoint to continue from."""

import contextlib
import functools
import itertools
import logging
import platform
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

import treadle
from treadle.checkpoint import files
from treadle.checkpoint.files import CHECKPOINTS
from treadle.checkpoint.storage import (
    LOCK_NAME,
    STAGING_SUFFIX,
    FolderLock,
    Local,
    Location,
    Remote,
    is_url,
    locate,
)
from treadle.checkpoint.uploads import Mirror, folder_for
from treadle.checkpoint.writer import newest_good
from treadle.config import TrainConfig
from treadle.config.schema import to_yaml
from treadle.distributed.collectives import broadcast_tree
from treadle.distributed.world import World
from treadle.errors import CheckpointError, ConfigError
from treadle.secrets import masked, masked_arguments

log = logging.getLogger(__name__)
_HEADER = "# Written by Treadle.\n"
_LOG = "metrics.jsonl"
#: The value of `resume` that sets the folder's run aside.
RESTART = "restart"
#: What a run writes into its folder, besides its config.yaml and environment.yaml.
_OF_A_RUN = (CHECKPOINTS, _LOG, "events.out.tfevents.*", "images", "wandb-id.txt", "mlflow-id.txt")
_CHUNK_BYTES = 2**24


class RunStart(NamedTuple):
    """Where a fit begins, the same on every rank. Files are written to `run_dir`."""

    run_dir: Path
    #: Only a run in an object store has a mirror.
    mirror: Mirror | None
    #: Rank 0's, on `run_dir`.
    lock: FolderLock | None
    seed: int
    checkpoint: Location | None
    saved: dict[str, Any]

    @property
    def home(self) -> Location:
        return self.mirror.url if self.mirror else Local(self.run_dir)

    @property
    def in_place(self) -> bool:
        """Whether the checkpoint is in the folder that the run goes on in."""
        return bool(self.checkpoint and self.checkpoint.parent.is_same(self.home / CHECKPOINTS))


def names_checkpoint(config: TrainConfig) -> bool:
    """Whether `resume` is a path, which means to go on from there whatever differs."""
    return isinstance(config.resume, str) and config.resume != RESTART


def find_start(
    config: TrainConfig,
    own_dir: Path | None,
    seed: int,
    world: World,
    stack: contextlib.ExitStack,
    chosen: Location | bool | None = None,
) -> RunStart:
    """Claim the folder and read its checkpoint. `own_dir` is that of this trainer's last fit.

    `chosen` overrules `resume`: it is one of the folder's own checkpoints, or True for its newest.
    """
    resume = True if chosen else config.resume
    again = own_dir is not None and (config.run_dir is not None or resume is not False)
    wanted = own_dir if again else config.run_dir
    mirror = None
    if is_url(name := world.broadcast(config.run_dir)):
        mirror = world.jointly(lambda: _mirror(str(name), config.local_dir, own_dir))
        wanted = mirror.local
    read: dict[str, Any] = {}
    held = None

    def claim() -> Path:
        nonlocal held
        run_dir, held = stack.enter_context(_claim(wanted))
        return run_dir

    def on_main() -> tuple[Location | None, int]:
        if mirror:
            mirror.open()
        home = mirror.url if mirror else Local(run_dir)
        chosen_pair: tuple[Location, dict[str, Any]] | None = None
        if resume == RESTART:
            files.reading(home, lambda: _set_aside_run(home, mirror))
        elif isinstance(chosen, Location):
            chosen_pair = chosen, files.read_checkpoint(chosen)
        else:
            chosen_pair = files.reading(home, lambda: _find_checkpoint(home, run_dir, resume))
        path, saved = chosen_pair or (None, {})
        read.update(saved)
        kept = saved["config"]["seed"] if saved else config.seed
        if config.seed not in (None, kept) and config.resume is True and chosen is not True:
            raise ConfigError(
                f"'seed' cannot change from {kept} to {config.seed} in a run. For a run of its "
                f"own, name a new run_dir or set resume: restart. To go on with this one, set "
                f"resume: {path}"
            )
        return path, next(x for x in (config.seed, kept, seed) if x is not None)

    run_dir = world.on_main(claim)
    if world.size > 1 and not mirror and resume is not False:
        fetch_latest(run_dir / CHECKPOINTS, world)
    path, seed = world.on_main(on_main)
    if path is not None and world.max([not (isinstance(path, Local) and path.kind())])[0]:
        read = broadcast_tree(read, world)  # The nodes share no file system.
    elif path is not None and not world.is_main:
        read = files.read_checkpoint(path, verify=False)
    return RunStart(mirror.local if mirror else run_dir, mirror, held, seed, path, read)


def _mirror(name: str, local_dir: str | None, own_dir: Path | None) -> Mirror:
    url = Remote(name)
    try:
        return Mirror(url, own_dir or folder_for(url, local_dir))
    except OSError as error:
        raise CheckpointError(f"cannot make local_dir: {error}. Name a writable one.") from None


@contextlib.contextmanager
def _claim(run_dir: str | Path | None) -> Iterator[tuple[Path, FolderLock]]:
    """Make and lock the named folder, or a new `runs/version_N`."""
    with contextlib.ExitStack() as stack:
        try:
            path = Path(run_dir).absolute() if run_dir else _new_version(Path("runs").absolute())
            (path / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            if not run_dir:
                stack.callback(_remove_if_unused, path)
            (held := FolderLock(path)).take()
            stack.callback(held.release)
            probe = path / CHECKPOINTS / f".probe{STAGING_SUFFIX}"
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise CheckpointError(
                f"cannot write to the run folder {run_dir or 'runs'}: {error.strerror}. Set "
                "run_dir to a writable folder."
            ) from None
        yield path, held


def _remove_if_unused(path: Path) -> None:
    """A run that was refused before it began should not use up a version."""
    with contextlib.suppress(OSError):
        if {entry.name for entry in path.iterdir()} == {CHECKPOINTS, LOCK_NAME}:
            (path / CHECKPOINTS).rmdir()
            (path / LOCK_NAME).unlink()
            path.rmdir()


def _new_version(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    taken = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    for number in itertools.count(max((int(n) + 1 for n in taken if n.isdecimal()), default=0)):
        with contextlib.suppress(FileExistsError):  # Another job was quicker.
            (path := parent / f"version_{number}").mkdir()
            break
    return path


def _find_checkpoint(
    home: Location, run_dir: Path, resume: bool | str
) -> tuple[Location, dict[str, Any]] | None:
    """The checkpoint to continue from, if there is one."""
    folder = home / CHECKPOINTS
    logged = (run_dir / _LOG).exists() and (run_dir / _LOG).stat().st_size
    if resume is False:
        if logged or files.newest_first(folder) or (folder / files.INDEX).kind():
            raise ConfigError(
                f"{home} already holds a run, and resume is false. Use another run_dir, or "
                "resume: true to continue it."
            )
        return None
    newest = newest_good(folder)
    if resume is True:
        _mention_rescue(folder, newest[1]["step"] if newest else 0)
        return newest
    named = locate(resume if is_url(resume) else Path(resume).absolute())
    if named.is_same(home) or named.is_same(folder):
        return newest
    if newest and masked(newest[1]["config"]["resume"]) == masked(resume):  # A requeued job.
        log.warning(
            "This run has gone on from %s already, so it continues from its newest checkpoint. To "
            "start from that one once more, name a new run_dir.",
            resume,
        )
        return newest
    if named.kind() == "folder":
        named_pair = newest_good(files.folder_of(named))
        if named_pair is None:
            raise CheckpointError(f"resume names the folder {named}, which has no checkpoint.")
    else:
        named_pair = named, files.read_checkpoint(named)
    if newest and not named_pair[0].parent.is_same(folder):
        raise ConfigError(
            f"resume names {named}, but {home} holds a run of its own. Use a new run_dir."
        )
    return named_pair


def _mention_rescue(folder: Location, step: int) -> None:
    for path in folder.matching(files.RESCUES):
        if path.name > files.rescue_name(step):
            log.warning(
                "This goes on from step %d. To use a later rescue, set resume: %s", step, path
            )


def set_aside_later(folder: Location, place: tuple[int, int]) -> None:
    """Going back to a step must neither lose the later checkpoints nor leave them as newest."""
    if later := [
        p for p in files.newest_first(folder) if (files.place_of(p.name) or place) > place
    ]:
        aside = next(p for n in itertools.count() if not (p := folder / f"set-aside-{n}").kind())
        for path in later:
            for part in [path, *files.shards_of(path)]:
                part.move_into(aside)
        for history in folder.matching(files.HISTORY):
            (aside / history.name).write_bytes(history.read_bytes())
        log.warning("Moved %d later checkpoint(s) to %s.", len(later), aside)


def _set_aside_run(home: Location, mirror: Mirror | None) -> None:
    """Move all of Treadle's files into a new subfolder. The user's own stay where they are."""
    if not ((home / CHECKPOINTS).list() or (home / _LOG).kind()):
        return
    aside = next(p for n in itertools.count() if not (p := home / f"earlier-{n}").kind())
    written = [path for pattern in _OF_A_RUN for path in home.matching(pattern)]
    for path in [*written, *filter(_is_ours, home.matching("*.yaml"))]:
        path.move_into(aside)
    if mirror:
        mirror.start_afresh()
    else:
        Path(str(home), CHECKPOINTS).mkdir()
    log.warning("Moved the earlier run to %s.", aside)


def _is_ours(path: Path | Location) -> bool:
    return path.read_bytes().startswith(_HEADER.encode())


def set_aside_log(run_dir: Path) -> None:
    """Rename an earlier log, which a run that begins here would cut back to its own first step."""
    if (run_dir / _LOG).exists() and (run_dir / _LOG).stat().st_size:
        names = (run_dir / f"metrics.earlier-{n}.jsonl" for n in itertools.count())
        (run_dir / _LOG).rename(aside := next(name for name in names if not name.exists()))
        log.warning("No checkpoint continues %s, so it is now %s.", _LOG, aside)


def describe_run(run_dir: Path, config: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    environment = {
        "treadle": treadle.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        **facts,
        "command": masked_arguments(sys.orig_argv),
        "git": _git_state(Path.cwd(), time.monotonic() // 10),
    }
    for name, content in (("config", config), ("environment", environment)):
        path = run_dir / f"{name}.yaml"
        try:
            if path.exists() and not _is_ours(path):
                path = run_dir / f"{name}.treadle.yaml"  # The first file is the user's own.
            Local(path).write_bytes((_HEADER + to_yaml(content)).encode())
        except OSError as error:
            raise CheckpointError(f"cannot write {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=1)
def _git_state(folder: Path, moment: float) -> dict[str, Any] | None:
    """The commit of the repository that holds the script, or else `folder`.

    The answer is cached for one `moment`.
    """
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    script = Path(sys.argv[0] if sys.argv else "").resolve()
    installed = script.is_relative_to(Path(sys.prefix).resolve()) or not script.is_file()
    for place in [folder] if installed else [script.parent, folder]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, cwd=place, capture_output=True, timeout=10, check=True)
            lines = done.stdout.decode(errors="replace").splitlines()
            return {"commit": lines[0].split()[-1], "dirty": any(s[0] != "#" for s in lines)}
    return None


def fetch_latest(folder: Path, world: World) -> None:
    """A survivor leaves a mark beside its checkpoint, until a start has considered that."""
    marks = sorted(folder.glob(f".*{files.SURVIVOR_SUFFIX}"))
    names = [mark.name[1:].removesuffix(files.SURVIVOR_SUFFIX) for mark in marks]
    names = [name for name in names if (folder / name).is_file()]
    if world.is_main:
        names += [path.name for path in files.newest_first(Local(folder))[:1]]
    local_latest = max(
        [(files.place_of(name) or (0, 0), -world.rank, name) for name in names], default=None
    )
    if (latest := max(filter(None, world.gather(local_latest)), default=None)) and (
        source := -latest[1]
    ):
        opened = (folder / latest[2]).open("rb") if world.rank == source else None

        def pass_on(target: IO[bytes] | None) -> None:
            while chunk := world.broadcast(opened and opened.read(_CHUNK_BYTES), source):
                if target:
                    target.write(chunk)

        Local(folder / latest[2]).put(pass_on) if world.is_main else pass_on(None)
        if opened:
            opened.close()
        world.max([0])  # All ranks wait here until the checkpoint is stored.
    for mark in marks:
        mark.unlink(missing_ok=True)
