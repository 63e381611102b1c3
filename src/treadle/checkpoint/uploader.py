"""Sends a run's files to its object store in the background, through any outage that passes."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.mirror import Mirror, TakenOverError
from treadle.checkpoint.storage import Local
from treadle.errors import CheckpointError
from treadle.system.retrying import retry

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LOGS = 30.0


def _pauses(patience: float) -> Iterator[float]:
    """Ever longer, until `patience` seconds have passed since the first."""
    deadline = time.monotonic() + patience
    for attempt in itertools.count():
        if (left := deadline - time.monotonic()) <= 0:
            return
        yield min(0.25 * 2 ** min(attempt, 7), left)


def retrying(upload: Callable[[], None], patience: float, mirror: Mirror) -> None:
    failures = itertools.count()

    def report(error: OSError) -> bool:
        if not next(failures):
            log.warning(
                "Could not upload to %s, and will try again: %s", mirror.url, error.strerror
            )
        return True

    try:
        retry(upload, _pauses(patience), report)
    except OSError as error:
        raise CheckpointError(
            f"could not upload to {mirror.url} for {patience:g} s: {error.strerror}. The local "
            f"copy is in {mirror.local}. Once the store works, run the same command on this "
            "machine, and it is uploaded and continued."
        ) from error


class Uploader:
    """Makes the store match the latest save. A checkpoint that is displaced meanwhile is not sent.

    `on_stored` gets each one's name, and `on_failure` the error that has ended the uploading.
    """

    def __init__(
        self,
        mirror: Mirror,
        patience: float,
        on_stored: Callable[[str], None],
        on_failure: Callable[[CheckpointError], None],
    ) -> None:
        self._mirror, self._patience = mirror, patience
        self._on_stored, self._on_failure = on_stored, on_failure
        self._local, self._remote = mirror.local / files.CHECKPOINTS, mirror.url / files.CHECKPOINTS
        #: Held while a checkpoint is written, which may replace one that is being sent.
        self.lock = threading.Condition()
        #: Each unsent checkpoint, with the number of the save that wrote it.
        self._unsent: dict[str, int] = {}
        #: Those that the thread is sending, or is about to.
        self._sending: set[str] = set()
        self._obsolete: set[str] = set()
        self._index: dict[str, Any] | None = None
        self._deleted: set[str] = set()
        self._saves = self._saves_sent = 0
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="treadle-upload", daemon=True)
        self._thread.start()

    def submit(self, name: str, index: dict[str, Any] | None, obsolete: list[str]) -> None:
        with self.lock:
            self._saves += 1
            self._unsent[name] = self._saves
            self._index = index or self._index
            self._obsolete.update(obsolete)
            self._drop_displaced()
            self.lock.notify_all()

    def _drop_displaced(self) -> None:
        for name in self._obsolete & self._unsent.keys() - self._sending:
            files.remove(Local(self._local / name))
            del self._unsent[name]

    def take_deleted(self) -> set[str]:
        """The names that have gone from the store since the last call."""
        with self.lock:
            deleted, self._deleted = self._deleted, set()
        return deleted

    def wait(self) -> None:
        with self.lock:
            while not (self._ended or self._saves_sent == self._saves):
                self.lock.wait(0.5)

    def close(self) -> bool:
        """Returns whether the store has everything."""
        with self.lock:
            is_idle = not self._ended and self._saves_sent == self._saves
            self._ended = True
            self.lock.notify_all()
        if is_idle:
            self._thread.join()
        return is_idle and self._send_logs()

    def _run(self) -> None:
        interval = _SECONDS_BETWEEN_LOGS
        try:
            while True:
                with self.lock:
                    self.lock.wait_for(
                        lambda: self._ended or self._saves > self._saves_sent, interval
                    )
                    if self._ended:
                        return
                    has_work = self._saves > self._saves_sent
                if has_work:
                    retrying(self._send_checkpoints, self._patience, self._mirror)
                else:
                    began = time.monotonic()
                    self._send_logs()
                    interval = max(_SECONDS_BETWEEN_LOGS, 10 * (time.monotonic() - began))
        except CheckpointError as error:
            self._on_failure(error)
        finally:
            with self.lock:
                self._ended = True
                self.lock.notify_all()

    def _send_logs(self) -> bool:
        try:
            self._mirror.check_claim()
            self._mirror.send_logs()
        except (OSError, TakenOverError) as error:
            log.warning("Could not upload the logs from %s: %s", self._mirror.local, error)
            return False
        return True

    def _send_checkpoints(self) -> None:
        with self.lock:
            if self._ended:
                return
            saves, index, obsolete = self._saves, self._index, set(self._obsolete)
            self._sending = set()
            self._drop_displaced()
            unsent, self._sending = dict(self._unsent), set(self._unsent)
        self._mirror.check_claim()
        self._mirror.send_logs()  # First, since a checkpoint refers to its history.
        for name, save in unsent.items():
            if not (self._local / name).exists():
                raise CheckpointError(
                    f"{self._local / name} was deleted before it was uploaded. Run the same "
                    f"command to continue from the newest checkpoint in {self._mirror.url}."
                )
            self._mirror.send(self._local / name)
            with self.lock:
                if self._unsent[name] == save:
                    files.remove(Local(self._local / name))
                    del self._unsent[name]
            self._on_stored(name)
        if index is not None:
            self._mirror.check_claim()
            files.tidy(self._remote, index, sorted(obsolete))
        with self.lock:
            self._obsolete -= obsolete
            self._deleted |= obsolete
            self._saves_sent = saves
            self.lock.notify_all()
