"""Saves checkpoints in the background, one at a time, and finds the newest good one."""

import contextlib
import functools
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.ledger import Ledger
from treadle.checkpoint.mirror import Mirror
from treadle.checkpoint.staging import Staging
from treadle.checkpoint.storage import STAGING_SUFFIX, Local, Location
from treadle.checkpoint.uploader import Uploader, retrying
from treadle.distributed.world import World
from treadle.errors import CheckpointError, DivergedError, TreadleError

log = logging.getLogger(__name__)
Payload = dict[str, Any]


def newest_good(
    folder: Location, load: Callable[[Path], Any] = files.weights_only
) -> tuple[Location, dict[str, Any]] | None:
    """None only if the folder never had a checkpoint."""
    problems = []
    for path in files.reading(folder, lambda: files.newest_first(folder)):
        try:
            return path, files.read_checkpoint(path, load=load)
        except files.DamagedError as error:
            log.warning("Passing over a checkpoint: %s", error)
            problems.append(str(error))
    if problems or (folder / files.INDEX).kind():
        raise CheckpointError(
            f"every checkpoint in {folder} is damaged or missing. Restore one, or use another "
            f"run_dir to start afresh. {' '.join(problems[:3])}".strip()
        )
    return None


class Store:
    """Every rank keeps the ledger and calls every method. Rank 0 writes, into `local`.

    With a `mirror`, files are then uploaded, and given up after `patience` seconds of failures.
    `on_failure` is called from another thread. The next `wait` then raises.
    """

    def __init__(
        self,
        local: Path,
        mirror: Mirror | None,
        patience: float,
        ledger: Ledger,
        world: World,
        on_failure: Callable[[], None],
    ) -> None:
        self._local, self._mirror, self._patience = local, mirror, patience
        self._ledger, self._world, self._on_failure = ledger, world, on_failure
        #: Where checkpoints count as stored, and the names that have lately arrived there.
        self.folder: Location = mirror.url / files.CHECKPOINTS if mirror else Local(local)
        self.stored: deque[str] = deque()
        self.staging = Staging()
        self._writer: threading.Thread | None = None
        self._uploader: Uploader | None = None
        self._failure: TreadleError | None = None

    def adopt(self) -> None:
        """After a restore: drop what is not stored, and finish what a kill left undone."""

        def look() -> set[str]:
            for leftover in self._local.glob(f".*{STAGING_SUFFIX}"):
                leftover.unlink()
            if self._mirror and not self._uploader:
                retrying(self._mirror.claim, self._patience, self._mirror)
                self._uploader = Uploader(
                    self._mirror, self._patience, self.stored.append, self._fail
                )
            found = files.reading(self.folder, lambda: files.newest_first(self.folder))
            return {path.name for path in found}

        present = self._world.on_main(look)
        self._ledger.forget(lambda name: name not in present)
        if self._ledger.kept() and self._world.is_main:
            index, obsolete = self._ledger.index(), self._ledger.obsolete()
            self._attempt(lambda: files.tidy(self.folder, index, obsolete))
        self.wait()

    def save(
        self, name: str, state: Payload, before: Callable[[Payload], None], alone: bool = False
    ) -> None:
        """Returns once the state is copied. A name that is no step's displaces nothing.

        `before` sees the copy in the background, and raises to keep it from being written. With
        `alone`, this rank writes without the others, and deletes nothing.
        """
        world = World() if alone else self._world
        payload = world.jointly(lambda: self.staging.take(state, world.is_main))
        index, obsolete = None, []
        if files.step_of(name) is not None and not alone:
            index, obsolete = self._ledger.index(), self._ledger.obsolete()
            # Uploads lag. Until a file is gone, checkpoints list it, so that a resume deletes it.
            deleted = self._uploader.take_deleted() if self._uploader else set(obsolete)
            self._ledger.forget(deleted.intersection(obsolete).__contains__)
        path = self._local / name
        shards = None
        if self.staging.sharded:
            from treadle.distributed.shards import Saving

            # A new name each time, so that saving a step again leaves its earlier shards whole.
            folder = f"{path.stem}-{world.broadcast(uuid.uuid4().hex[:8])}{files.SHARDS_SUFFIX}"
            shards = Saving(self.staging.sharded, self._local / folder, world)

        def write() -> None:
            if shards:
                payload["shards"] = shards.finish()
            if shards and self._mirror:  # Each rank sends its own: they may share no disk.
                shards.on_every_rank(send_shards)
            elif world.is_main:
                before(payload)
            if world.is_main:
                self._write(path, payload, index, obsolete)

        def send_shards() -> None:
            assert shards is not None
            if world.is_main:
                before(payload)
                files.write_checkpoint(Local(path), payload)  # Should the upload fail.
            for file in shards.own_files():
                self._send(file)

        self._writer = threading.Thread(target=self._attempt, args=(write,), name="treadle-save")
        self._writer.start()

    def _send(self, path: Path) -> None:
        assert self._mirror is not None
        retrying(functools.partial(self._mirror.send, path), self._patience, self._mirror)
        path.unlink()

    def _write(
        self, path: Path, payload: Payload, index: dict[str, Any] | None, obsolete: list[str]
    ) -> None:
        with self._uploader.lock if self._uploader else contextlib.nullcontext():
            files.write_checkpoint(Local(path), payload)
            if self._uploader:
                self._uploader.submit(path.name, index, obsolete)
        if self._mirror and not self._uploader:  # A rank other than 0, saving alone.
            self._send(path)
        elif not self._mirror:
            if index is not None:
                files.tidy(self.folder, index, obsolete)
            self.stored.append(path.name)
        if "shards" in payload:
            if self._uploader:
                self._uploader.wait()
            for earlier in files.shards_of(self.folder / path.name):
                if self._failure is None and earlier.name != payload["shards"]["folder"]:
                    earlier.delete()

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            write()
        except (DivergedError, CheckpointError) as error:
            self._fail(error)
        except BaseException as error:  # Distributed checkpoints do not raise an Exception.
            failure = CheckpointError(
                f"could not save a checkpoint in {self._local}: {error}. No earlier checkpoint was "
                "touched. Check the disk's space and permissions, then run the same command again."
            )
            failure.__cause__ = error
            self._fail(failure)

    def _fail(self, failure: TreadleError) -> None:
        self._failure = self._failure or failure
        self._on_failure()

    def wait(self, for_upload: bool = True) -> None:
        """Block until the last save is durable. If it failed, raise on every rank."""
        self._world.jointly(lambda: self.wait_alone(for_upload))

    def wait_alone(self, for_upload: bool = True) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None
        if self._uploader and for_upload:
            self._uploader.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close_writer(self, for_upload: bool = True) -> None:
        """Let it end. If it has failed, its checkpoint is simply not there."""
        with contextlib.suppress(TreadleError):
            self.wait_alone(for_upload)

    def close(self, for_upload: bool) -> bool:
        """No rank is waited for, and nothing is raised. Returns whether all was uploaded."""
        try:
            self.wait_alone(for_upload)
        except TreadleError as error:
            log.error("%s", error)
        return self._uploader is not None and self._uploader.close()
