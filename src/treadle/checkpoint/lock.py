"""Keeps two jobs out of one folder. The system frees the lock however its process dies."""

import errno
import logging
import os
import sys
from pathlib import Path

from treadle.errors import CheckpointError

log = logging.getLogger(__name__)
_descriptors: dict[Path, int] = {}


def take(run_dir: Path) -> None:
    descriptor = os.open(run_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
            os.close(descriptor)
            raise CheckpointError(
                f"another job is already using {run_dir}. Wait for it, stop it, or use another "
                "run_dir."
            ) from None
        log.warning("%s cannot be locked (%s): run only one job in it.", run_dir, error)
    release(run_dir)  # That of a folder which has been deleted since.
    _descriptors[run_dir] = descriptor


def release(run_dir: Path) -> None:
    if run_dir in _descriptors:
        os.close(_descriptors.pop(run_dir))


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not lockf, which is lost when the process closes the file in any way, as a backup does.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release_in_child() -> None:
    """A forked worker would hold the lock after the job is killed."""
    for run_dir in list(_descriptors):
        release(run_dir)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
