"""The run folder: claiming it, describing the run in it, and choosing where to continue."""

import contextlib
import errno
import itertools
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import treadle
from treadle.checkpoint import files
from treadle.checkpoint.files import CHECKPOINTS
from treadle.checkpoint.store import newest_good
from treadle.config import TrainConfig
from treadle.config.schema import to_yaml
from treadle.distributed.world import World
from treadle.errors import CheckpointError, ConfigError

log = logging.getLogger(__name__)
_HEADER = "# Written by Treadle.\n"
# The system's lock belongs to the whole process, so it cannot keep two threads apart.
_held: dict[Path, object] = {}


class Start(NamedTuple):
    """Where a fit begins, the same on every rank."""

    run_dir: Path
    seed: int
    checkpoint: Path | None
    saved: dict[str, Any]


def find_start(
    config: TrainConfig, own_dir: Path | None, seed: int, world: World, stack: contextlib.ExitStack
) -> Start:
    """Claim the folder and read its checkpoint. `own_dir` is that of this trainer's last fit."""
    again = own_dir is not None and config.run_dir is None and config.resume is not False
    read: dict[str, Any] = {}

    def on_main() -> tuple[Path, Path | None, int]:
        run_dir = stack.enter_context(_claim(own_dir if again else config.run_dir))
        path, saved = _find_checkpoint(run_dir, config.resume) or (None, {})
        read.update(saved)
        kept = saved["config"]["seed"] if saved else config.seed
        if config.seed not in (None, kept):
            raise ConfigError(
                f"'seed' cannot change from {kept} to {config.seed} in a run. Use a new run_dir."
            )
        return run_dir, path, seed if kept is None else kept

    run_dir, path, seed = world.on_main(on_main)
    if path is not None and world.max([not path.exists()])[0]:
        read = world.broadcast(read)  # The nodes share no file system.
    elif path is not None and not world.is_main:
        read = files.read_checkpoint(path, verify=False)
    return Start(run_dir, seed, path, read)


@contextlib.contextmanager
def _claim(run_dir: str | Path | None) -> Iterator[Path]:
    """Make and lock the named folder, or a new `runs/version_N`."""
    with contextlib.ExitStack() as stack:
        try:
            path = Path(run_dir).absolute() if run_dir else _new_version(Path("runs").absolute())
            (path / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            if not run_dir:
                stack.callback(_remove_if_unused, path)
            stack.enter_context(_locked(path))
            probe = path / CHECKPOINTS / f".probe{files.STAGING_SUFFIX}"
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise CheckpointError(
                f"cannot write to the run folder {run_dir or 'runs'}: {error.strerror}. Set "
                "run_dir to a writable folder."
            ) from None
        yield path


def _remove_if_unused(path: Path) -> None:
    """A run that was refused before it began should not use up a version."""
    with contextlib.suppress(OSError):
        if {entry.name for entry in path.iterdir()} == {CHECKPOINTS, ".lock"}:
            (path / CHECKPOINTS).rmdir()
            (path / ".lock").unlink()
            path.rmdir()


def _new_version(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    taken = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    for number in itertools.count(max((int(n) + 1 for n in taken if n.isdecimal()), default=0)):
        with contextlib.suppress(FileExistsError):  # Another job was quicker.
            (path := parent / f"version_{number}").mkdir()
            break
    return path


def _find_checkpoint(run_dir: Path, resume: bool | str) -> tuple[Path, dict[str, Any]] | None:
    """The checkpoint to continue from, if there is one."""
    folder = run_dir / CHECKPOINTS
    logged = (run_dir / "metrics.jsonl").exists() and (run_dir / "metrics.jsonl").stat().st_size
    if resume is False:
        if logged or files.newest_first(folder) or (folder / files.INDEX).exists():
            raise ConfigError(
                f"{run_dir} already holds a run, and resume is false. Use another run_dir, or "
                "resume: true to continue it."
            )
        return None
    own = newest_good(folder)
    # A requeued job still names the checkpoint it first came from, but has got further since.
    if resume is True or (own and own[1]["config"]["resume"] == resume):
        if own is None and logged:
            log.warning("%s has logs but no checkpoint, so the run starts again.", run_dir)
        return own
    named = Path(resume).absolute()
    if named.is_dir():
        found = newest_good(files.folder_of(named))
        if found is None:
            raise CheckpointError(f"resume names the folder {named}, which has no checkpoint.")
    else:
        found = named, files.read_checkpoint(named)
    if own and found[0].resolve().parent != folder.resolve():
        raise ConfigError(
            f"resume names {named}, but {run_dir} holds a run of its own. Use a new run_dir."
        )
    return found


def set_aside_later(run_dir: Path, step: int) -> None:
    """Going back to `step` must neither lose the later checkpoints nor leave them as newest."""
    folder = run_dir / CHECKPOINTS
    if later := [p for p in files.newest_first(folder) if (files.step_of(p.name) or 0) > step]:
        aside = next(p for n in itertools.count() if not (p := folder / f"set-aside-{n}").exists())
        aside.mkdir()
        for path in later:
            for part in [path, *folder.glob(f"{path.stem}-*{files.SHARDS_SUFFIX}")]:
                part.rename(aside / part.name)
        log.warning("Moved %d later checkpoint(s) to %s.", len(later), aside)


def describe(run_dir: Path, config: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    environment = {
        "treadle": treadle.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        **facts,
        "command": list(sys.orig_argv),
        "git": _git_state(),
    }
    for name, content in (("config", config), ("environment", environment)):
        path = run_dir / f"{name}.yaml"
        try:
            if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
                path = run_dir / f"{name}.treadle.yaml"  # That one is the user's.
            text = to_yaml(content)
            files.write_text(path, _HEADER + text)
        except OSError as error:
            raise CheckpointError(f"cannot write {path}: {error.strerror}.") from None


def _git_state() -> dict[str, Any] | None:
    """Of the repository that holds the script, or else the working directory."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    script = Path(sys.argv[0] if sys.argv else "").resolve()
    installed = script.is_relative_to(Path(sys.prefix).resolve()) or not script.is_file()
    for place in [Path.cwd()] if installed else [script.parent, Path.cwd()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, cwd=place, capture_output=True, timeout=10, check=True)
            lines = done.stdout.decode(errors="replace").splitlines()
            return {"commit": lines[0].split()[-1], "dirty": any(s[0] != "#" for s in lines)}
    return None


@contextlib.contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, however that happens."""
    busy = CheckpointError(
        f"another job is already using {run_dir}. Wait for it, stop it, or use another run_dir."
    )
    path, claim = run_dir.resolve() / ".lock", object()
    if _held.setdefault(path, claim) is not claim:
        raise busy
    with contextlib.ExitStack() as undo:
        undo.callback(_held.pop, path)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        undo.callback(os.close, descriptor)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                raise busy from None
            log.warning("%s cannot be locked (%s): run only one job in it.", run_dir, error)
        yield


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock: forked workers would inherit that, and hold it after the job is killed.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
