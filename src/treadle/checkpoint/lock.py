"""One job for each run folder."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import CheckpointError

log = logging.getLogger(__name__)
# The system's lock belongs to the whole process, so it cannot keep two threads apart.
_held: dict[Path, object] = {}


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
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
