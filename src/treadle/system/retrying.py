"""Trying again after a failure that may pass."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def retry(
    action: Callable[[], T], pauses: Iterable[float], may_pass: Callable[[OSError], bool]
) -> T:
    """Once more after each of the `pauses`, in seconds. The last error is raised as it is."""
    remaining = iter(pauses)
    while True:
        try:
            return action()
        except OSError as error:
            if not may_pass(error) or (pause := next(remaining, None)) is None:
                raise
        time.sleep(pause)
