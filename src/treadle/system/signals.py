"""Turns termination signals into a flag that the loop reads between steps."""

import contextlib
import itertools
import logging
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, TypeVar

from treadle.system import torch_private
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)
T = TypeVar("T")
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
WATCHED = {name: int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)}
#: What a scheduler sends some time before the limit.
WARNING = getattr(signal, "SIGUSR1", None)
# A launcher forwards the Ctrl-C that the terminal has already sent to its ranks.
_ECHO_SECONDS = 0.3
#: How long a signalled run waits for a loader or a validation step.
_GRACE_SECONDS = 2.0


class Interrupted(BaseException):
    """Ends work that can be done again, because of a signal. `except Exception` lets it by."""


class _Interruptible(list[float]):
    """A context that a signal ends with `Interrupted`, unless the block ends soon by itself.

    The list holds the time at which each open block began.
    """

    def __enter__(self) -> None:
        self.append(time.monotonic())

    def __exit__(self, *exception: object) -> None:
        del self[-1:]


interruptible = _Interruptible()
_active: list["Signals"] = []


class Signals:
    """`received` is the first watched signal to arrive while `watching`, or 0."""

    def __init__(self, launched: bool, answer: str = "") -> None:
        """`answer` is said at once after a first Ctrl-C."""
        self.received, self.answer = 0, answer
        self._launched, self._waits = launched, False
        self._abort_after: float | None = None
        self._earlier: dict[int, Any] = {}
        self._reminder: threading.Thread | None = None
        self._done = threading.Event()
        #: This one byte tells forked workers whether the run is still watching.
        self._shared = mmap.mmap(-1, 1)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python lets only the main thread handle signals.
            return
        if _active:  # A fit within a hook ends first, so that the outer one saves a whole state.
            with Snapshot().attributes([(_active[-1], "_waits")]):
                _active[-1]._waits = True
                yield
            return
        for name, number in WATCHED.items():
            under_nohup = name == "SIGHUP" and _is_ignored(number)
            if not under_nohup:
                self._earlier[number] = signal.signal(number, self._handle)
        self._shared[0] = 1
        _active.append(self)
        try:
            yield
        finally:
            self._done.set()
            if self._reminder is not None:
                self._reminder.join()
            self._shared[0] = 0
            if self in _active:  # A forked child has removed it already.
                _active.remove(self)
                self._restore_handlers()
                self._pass_on()

    def _pass_on(self) -> None:
        """The run has saved, so the program's own handler may now requeue it or copy its files."""
        handler = self._earlier.get(self.received)
        if callable(handler) and handler is not signal.default_int_handler:
            signal.raise_signal(self.received)

    def _restore_handlers(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._abort_after is None:
                self._abort_after = time.monotonic() + _ECHO_SECONDS * self._launched
            elif time.monotonic() >= self._abort_after:
                raise KeyboardInterrupt
        self.received = self.received or number
        if self._reminder is None:
            self._reminder = threading.Thread(target=self._remind, daemon=True)
            self._reminder.start()
        if self._is_overdue():
            interruptible.clear()
            raise Interrupted

    def _is_overdue(self) -> bool:
        began = [] if self._waits else interruptible[:1]
        return any(time.monotonic() - since > _GRACE_SECONDS for since in began)

    def _remind(self) -> None:
        """Only another signal gets the main thread out of a call that blocks."""
        if self.received == signal.SIGINT and self.answer:  # A handler itself cannot safely print.
            log.warning(self.answer)
        while not self._done.wait(0.2):
            if self._is_overdue() and hasattr(signal, "pthread_kill"):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def received() -> int:
    """The signal that the running fit has had and is to act on now, or 0."""
    return _active[-1].received if _active and not _active[-1]._waits else 0


def is_leaving() -> bool:
    """Whether a signal has come, or an exception is on its way out."""
    return bool(received()) or sys.exc_info()[0] not in (None, GeneratorExit)


def until_signalled(items: Iterator[T]) -> Iterator[T]:
    """Raises `Interrupted` between two items, or while one is long in coming."""
    while not received():
        with interruptible:
            taken = list(itertools.islice(items, 1))
        if not taken:
            return
        yield taken[0]
    raise Interrupted


def leave(number: int) -> NoReturn:
    """End the program as the signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Hold the watched signals back, here and in workers until they call `shield_worker`."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED.values())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def shield_worker(run_is_watching: Any = b"\1") -> None:
    """Keep a loader's worker alive through a signal to the whole job, so that the run can save.

    A handler, unlike SIG_IGN or a mask, is not passed on to the programs that the worker runs.
    """

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGTERM and not run_is_watching[0]:
            os._exit(0)

    for number in WATCHED.values():
        signal.signal(number, handle)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED.values())
    end_with_parent()


def end_with_parent() -> None:
    """End a child of `multiprocessing` with its parent, since it would otherwise outlive a job that
    is killed.
    """
    parent, pid = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        while os.getppid() == pid and (parent is None or parent.is_alive()):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _after_fork() -> None:
    """A child gets the program's own handlers, unless it turns out to be a loader's worker.

    That covers workers that we never see, such as those inside a user's generator.
    """
    if _active:
        shared = _active[-1]._shared
        torch_private.when_worker_starts(lambda: shield_worker(shared))
    while _active:
        _active.pop()._restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
