"""Keeps a run's object store up to date from a local folder, through any outage that passes."""

import contextlib
import fnmatch
import getpass
import hashlib
import itertools
import logging
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.storage import LOCK_NAME, Local, Remote, retry
from treadle.errors import CheckpointError
from treadle.secrets import masked

log = logging.getLogger(__name__)
_WRITER = ".writer"
#: What a continued run adds to, or must see.
_FETCHED = ("metrics.jsonl", "*-id.txt")
#: These files may be the user's, who edits them in the store. They are sent only once they have
#: been rewritten here.
_DESCRIPTIONS = (
    "config.yaml",
    "environment.yaml",
    "config.treadle.yaml",
    "environment.treadle.yaml",
)
#: Each start adds an event file, which must sort after the others and then only grows.
_EVENTS = "events.out.tfevents.*"
_SECONDS_BETWEEN_LOGS = 30.0


class TakenOverError(CheckpointError):
    """Another job has begun to write to the same URL."""


def folder_for(url: Remote, local_dir: str | None) -> Path:
    """The same for the same URL, so that a restart finds what it had not uploaded."""
    parent = Path(local_dir or Path(tempfile.gettempdir(), f"treadle-{_user()}")).absolute()
    parent.mkdir(0o777 if local_dir else 0o700, parents=True, exist_ok=True)
    return (
        parent / f"{masked(url.name)}-{hashlib.sha256(url.for_users().encode()).hexdigest()[:12]}"
    )


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "user"


class Mirror:
    """A checkpoint stays in `local` only until it is in the store. Logs stay, and are sent again.

    The store names the job that writes there, and a new job replaces that name: a machine that has
    vanished could never release a lock.
    """

    def __init__(self, url: Remote, local: Path) -> None:
        self.url, self.local = url, local
        self._token = uuid.uuid4().hex.encode()
        #: The size and time of each log, as it was sent.
        self._sent: dict[Path, tuple[int, int]] = {}

    def open(self) -> None:
        """Bring the store and the folder into step."""
        try:
            probe = self.url / files.CHECKPOINTS / f".probe-{uuid.uuid4().hex}"
            probe.write_bytes(b"")
            probe.delete()
            marker = self.local / _WRITER
            if marker.exists() and marker.read_bytes() == self._writer():
                self._send_leftovers()
            else:
                self.start_afresh()
        except OSError as error:
            raise CheckpointError(
                f"cannot use {self.url}: {error.strerror or error}. Check that its bucket exists, "
                "and the credentials and the endpoint."
            ) from error

    def _writer(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.url / _WRITER).read_bytes()
        return None

    def _send_leftovers(self) -> None:
        sizes = self.url.list()
        self._sent = {
            path: stamp
            for path, stamp in self._logs().items()
            if path.match(_EVENTS) and sizes.get(path.name) == stamp[0]
        }
        self._fetch(name for name in _DESCRIPTIONS if name in sizes)
        self.send_logs()
        for path in sorted((self.local / files.CHECKPOINTS).glob("*.pt")):
            if self._send_shards_of(path):
                log.info("Uploading %s, which an earlier job had left.", path.name)
                self.send(path)
                files.remove(Local(path))

    def _send_shards_of(self, path: Path) -> bool:
        """Returns whether the store then has them all. Other machines may have kept some."""
        if not files.shards_of(Local(path)):
            return True
        shards = files.read_checkpoint(Local(path), verify=False)["shards"]
        for file in path.with_name(shards["folder"]).glob("*"):
            self.send(file)
        stored = (self.url / files.CHECKPOINTS / shards["folder"]).list()
        return set(shards["crc32"]) <= set(stored)

    def start_afresh(self) -> None:
        """Whatever the folder holds is from before another job's work, or from another run."""
        folder = self.local / files.CHECKPOINTS
        if any(folder.glob("*.pt")):
            names = (Path(f"{self.local}-unsent-{n}") for n in itertools.count())
            folder.rename(aside := next(name for name in names if not name.exists()))
            log.warning("Another job has written to %s since %s was saved.", self.url, aside)
        for entry in self.local.iterdir():
            if entry.name != LOCK_NAME:
                Local(entry).delete()
        folder.mkdir()
        stored = self.url.list()
        self._fetch(
            n for wanted in _FETCHED + _DESCRIPTIONS for n in fnmatch.filter(stored, wanted)
        )
        if (history := self.url / files.CHECKPOINTS / files.HISTORY).kind():
            history.download(folder / files.HISTORY)
        for name in sorted(fnmatch.filter(stored, _EVENTS))[-1:]:
            (self.local / name).touch()
        self._sent = self._logs()

    def _fetch(self, names: Iterable[str]) -> None:
        for name in names:
            (self.url / name).download(path := self.local / name)
            self._sent[path] = path.stat().st_size, path.stat().st_mtime_ns

    def claim(self) -> None:
        """Name this job as the store's writer.

        An earlier job that still runs then stops at its next upload.
        """
        (self.url / _WRITER).write_bytes(self._token)
        (self.local / _WRITER).write_bytes(self._token)

    def check_claim(self) -> None:
        if self._writer() not in (self._token, None):
            raise TakenOverError(
                f"another job has taken over {self.url}, so this one stops writing there. Its "
                f"local copy is in {self.local}."
            )

    def send(self, path: Path) -> None:
        (self.url / path.relative_to(self.local).as_posix()).upload(path)

    def send_logs(self) -> None:
        for path, stamp in self._logs().items():
            if self._sent.get(path) != stamp and (stamp[0] or not path.match(_EVENTS)):
                # The upload reads a copy, since the run goes on writing to the log.
                data = path.read_bytes()
                (self.url / path.relative_to(self.local).as_posix()).write_bytes(data)
                self._sent[path] = stamp

    def _logs(self) -> dict[Path, tuple[int, int]]:
        """The size and time of every local file, apart from checkpoints and hidden files."""
        folder = self.local / files.CHECKPOINTS
        paths = [folder / files.HISTORY]
        for entry in self.local.glob("*"):
            paths += [] if entry == folder else [entry, *entry.rglob("*")]
        stamps = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink() and not path.name.startswith("."):
                    stamps[path] = path.stat().st_size, path.stat().st_mtime_ns
        return stamps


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
        #: The checkpoints that the thread is sending, or is about to send.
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
        self._mirror.send_logs()  # The logs go first, since a checkpoint refers to its history.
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
