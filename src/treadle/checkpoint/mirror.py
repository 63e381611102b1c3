"""The local folder in which a run that lives in an object store writes its files."""

import contextlib
import fnmatch
import getpass
import hashlib
import itertools
import logging
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from treadle.checkpoint import files, lock
from treadle.checkpoint.remote import Remote
from treadle.checkpoint.storage import Local
from treadle.errors import CheckpointError
from treadle.secrets import masked

log = logging.getLogger(__name__)
_WRITER = ".writer"
#: What a continued run adds to, or must see.
_FETCHED = ("metrics.jsonl", "*-id.txt")
#: These may be the user's, who edits them in the store. They are sent only once rewritten here.
_DESCRIPTIONS = (
    "config.yaml",
    "environment.yaml",
    "config.treadle.yaml",
    "environment.treadle.yaml",
)
#: Each start adds one, which must sort after the others and then only grows.
_EVENTS = "events.out.tfevents.*"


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
            if entry.name != lock.NAME:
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
        """From here on, an earlier job that still runs stops at its next upload."""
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
                # From a copy, since the run goes on writing to it.
                data = path.read_bytes()
                (self.url / path.relative_to(self.local).as_posix()).write_bytes(data)
                self._sent[path] = stamp

    def _logs(self) -> dict[Path, tuple[int, int]]:
        """All files but the checkpoints and hidden ones."""
        folder = self.local / files.CHECKPOINTS
        paths = [folder / files.HISTORY]
        for entry in self.local.glob("*"):
            paths += [] if entry == folder else [entry, *entry.rglob("*")]
        found = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink() and not path.name.startswith("."):
                    found[path] = path.stat().st_size, path.stat().st_mtime_ns
        return found
