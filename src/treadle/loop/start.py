"""Where a fit begins: its folder, its seed and its checkpoint, the same on every rank."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoint import files, folder
from treadle.config import TrainConfig
from treadle.distributed.world import World
from treadle.errors import ConfigError


class Start(NamedTuple):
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
        run_dir = stack.enter_context(folder.claim(own_dir if again else config.run_dir))
        path, saved = folder.find_start(run_dir, config.resume) or (None, {})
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
