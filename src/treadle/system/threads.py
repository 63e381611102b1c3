"""Lets one trainer at a time use the process's random generators, which each of them seeds."""

import contextlib
import os
import threading
from collections.abc import Iterator

from treadle.errors import TreadleError

_lock = threading.RLock()
#: For each call that holds the lock, whether it trains.
_holders: list[bool] = []


@contextlib.contextmanager
def alone(trains: bool) -> Iterator[None]:
    """It waits for another thread's evaluation, but not for a run, which may be waiting for it."""
    lock = _lock
    while not lock.acquire(timeout=0.05):
        if any(_holders):
            raise TreadleError(
                "another thread is running a trainer, and the two would reseed each other's random "
                "numbers. Run them one after the other, or in processes of their own."
            )
    _holders.append(trains)
    try:
        yield
    finally:
        del _holders[-1:]
        lock.release()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
