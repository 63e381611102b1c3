"""Keeps two jobs out of one folder. The system frees the lock however its process dies."""

import logging
import os
from pathlib import Path

from treadle.errors import CheckpointError

log = logging.getLogger(__name__)
NAME = ".lock"


class FolderLock:
    def __init__(self, folder: Path) -> None:
        import filelock  # Slow to import.

        self._folder, self._busy = folder, filelock.Timeout
        # The fallback is a marker file, which a killed job would leave behind.
        self._lock = filelock.FileLock(folder / NAME, blocking=False, fallback_to_soft=False)

    def take(self) -> None:
        """It may be called again, if the folder has been deleted."""
        self.release()
        (self._folder / NAME).touch()  # A read-only folder is an error, unlike a missing lock.
        self._file = (self._folder / NAME).stat()
        try:
            self._lock.acquire()
        except self._busy:
            raise CheckpointError(
                f"another job is already using {self._folder}. Wait for it, stop it, or use "
                "another run_dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            log.warning("%s cannot be locked (%s): run only one job in it.", self._folder, error)

    def is_anothers(self) -> bool:
        """Whether the folder has been moved, and another job has made one of its name."""
        try:
            return self._lock.is_locked and not os.path.samestat(
                self._file, (self._folder / NAME).stat()
            )
        except OSError:
            return False

    def release(self) -> None:
        self._lock.release()
