"""Saves checkpoints in the background, one at a time, and finds the newest good one."""

import json
import logging
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.ledger import Ledger
from treadle.checkpoint.staging import Staging
from treadle.distributed.world import World
from treadle.errors import CheckpointError, DivergedError, TreadleError

log = logging.getLogger(__name__)
Payload = dict[str, Any]


def newest_good(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """None only if the folder never had a checkpoint."""
    problems = []
    for path in files.newest_first(folder):
        try:
            return path, files.read_checkpoint(path)
        except files.DamagedError as error:
            log.warning("Passing over a checkpoint: %s", error)
            problems.append(str(error))
    if problems or (folder / files.INDEX).exists():
        raise CheckpointError(
            f"every checkpoint in {folder} is damaged or missing. Restore one, or use another "
            f"run_dir to start afresh. {' '.join(problems[:3])}".strip()
        )
    return None


class Store:
    """Every rank keeps the ledger and calls every method. Rank 0 writes.

    `on_failure` is called from the writer's thread. The next `wait` then raises.
    """

    def __init__(
        self, folder: Path, ledger: Ledger, world: World, on_failure: Callable[[], None]
    ) -> None:
        self.folder, self._ledger, self._world = folder, ledger, world
        self._on_failure = on_failure
        self._staging = Staging()
        self._writer: threading.Thread | None = None
        self._failure: TreadleError | None = None

    def adopt(self) -> None:
        """After a restore: drop what is not on disk, and finish what a kill left undone."""

        def look() -> set[str]:
            for leftover in self.folder.glob(f".*{files.STAGING_SUFFIX}"):
                leftover.unlink()
            return {path.name for path in files.newest_first(self.folder)}

        present = self._world.on_main(look)
        self._ledger.forget(lambda name: name not in present)
        if self._ledger.kept() and self._world.is_main:
            self._attempt(lambda: self._tidy(self._ledger.index(), self._ledger.obsolete()))
        self.wait()

    def save(
        self, step: int, collect: Callable[[], Payload], check: Callable[[Payload], None]
    ) -> None:
        """Returns once the state is copied. `collect` is called only if the file is wanted.

        `check` sees the copy in the background, and raises to keep it from being written.
        """
        self.wait()
        if not self._ledger.enter(step):
            return
        state = collect() | {"ledger": self._ledger.state_dict()}
        payload = self._world.jointly(lambda: self._staging.take(state, self._world.is_main))
        path = self.folder / files.name_for(step)
        index, obsolete = self._ledger.index(), set(self._ledger.obsolete())
        self._ledger.forget(obsolete.__contains__)
        finish_shards = None
        if self._staging.sharded:
            from treadle.distributed import shards

            # A new name each time, so that saving a step again leaves its earlier shards whole.
            name = f"{path.stem}-{self._world.broadcast(uuid.uuid4().hex[:8])}{files.SHARDS_SUFFIX}"
            sharded = self._staging.sharded
            finish_shards = shards.start_saving(sharded, self.folder / name, self._world)

        def write() -> None:
            if finish_shards:
                payload["shards"] = finish_shards()
            if self._world.is_main:
                check(payload)
                files.write_checkpoint(path, payload)
                self._tidy(index, sorted(obsolete))
                if finish_shards:
                    self._remove_shards(path.name, but=payload["shards"]["folder"])

        self._writer = threading.Thread(target=self._attempt, args=(write,), name="treadle-save")
        self._writer.start()

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            write()
        except DivergedError as error:
            self._failure = error
        except BaseException as error:  # Distributed checkpoints do not raise an Exception.
            # torch.save hides the system's reason behind an error of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._failure = CheckpointError(
                f"could not save a checkpoint in {self.folder}: {cause}. Earlier checkpoints are "
                "intact. Check the disk's space and permissions, then run the same command again."
            )
            self._failure.__cause__ = error
        if self._failure is not None:
            self._on_failure()

    def _tidy(self, index: dict[str, Any], obsolete: list[str]) -> None:
        if files.read_index(self.folder) != index:
            files.write_text(self.folder / files.INDEX, json.dumps(index, indent=1))
        for name in obsolete:
            files.patiently((self.folder / name).unlink, True)
            self._remove_shards(name)

    def _remove_shards(self, name: str, but: str = "") -> None:
        for folder in self.folder.glob(f"{Path(name).stem}-*{files.SHARDS_SUFFIX}"):
            if folder.name != but:
                shutil.rmtree(folder)

    def wait(self) -> None:
        """Block until the last save is durable. If it failed, raise on every rank."""
        self._world.jointly(self._finish)

    def _finish(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """For a run that is already failing: no rank is waited for, and nothing is raised."""
        try:
            self._finish()
        except TreadleError as error:
            log.error("%s", error)
