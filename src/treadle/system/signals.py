"""Turns termination signals into a flag that the loop reads between steps."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

log = logging.getLogger(__name__)

WATCHED: tuple[int, ...] = tuple(
    int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)
#: What a scheduler sends some time before the limit.
WARNING = getattr(signal, "SIGUSR1", None)
# A launcher forwards the Ctrl-C that the terminal has already sent to its ranks.
_ECHO_SECONDS = 0.3
_watching = False


class Signals:
    """`received` is the first watched signal to arrive while `watching`, or 0."""

    def __init__(self, launched: bool) -> None:
        self.received = 0
        self._launched = launched
        self._abort_after: float | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        global _watching
        if threading.current_thread() is not threading.main_thread():
            yield  # Python lets only the main thread handle signals.
            return
        earlier = {number: signal.signal(number, self._handle) for number in WATCHED}
        was_watching, _watching = _watching, True
        try:
            yield
        finally:
            _watching = was_watching
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._abort_after is None:
                self._abort_after = time.monotonic() + _ECHO_SECONDS * self._launched
            elif time.monotonic() >= self._abort_after:
                raise KeyboardInterrupt
        self.received = self.received or number


def leave(number: int) -> NoReturn:
    """End the program as the signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Hold the watched signals back, here and in any process that is started meanwhile."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _ignore(number: int, frame: Any) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that a worker runs."""


def shield_worker() -> None:
    """Keep a loader's worker alive through a signal to the whole job, so the run can save."""
    for number in WATCHED:
        signal.signal(number, _ignore)


def _shield_forked_child() -> None:
    """The same for workers that we never see, such as those inside a user's generator."""
    global _watching
    if _watching:
        _watching = False
        signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
        threading.Thread(target=_obey_parent_only, args=(os.getppid(),), daemon=True).start()


def _obey_parent_only(parent: int) -> None:
    while True:
        arrived = signal.sigwaitinfo(WATCHED)
        if arrived.si_signo == signal.SIGTERM and arrived.si_pid == parent:
            os._exit(0)  # Process.terminate() has to keep working.


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(after_in_child=_shield_forked_child)
