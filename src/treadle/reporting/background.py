"""A logger that talks to a server from a thread, so that a dead one never holds a run up."""

import logging
import queue
import threading
from typing import Any

from treadle.secrets import masked

log = logging.getLogger(__name__)
#: How long a run's end waits for the server's next answer.
PATIENCE_SECONDS = 5.0
_TRIES, _MOST_WAITING = 3, 100_000


class InBackground:
    """Calls are made in order. While `start` fails, the others wait for it."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._name = logger, type(logger).__name__
        self._calls: queue.Queue[tuple[str, tuple[Any, ...]]] = queue.Queue(_MOST_WAITING)
        self._answers, self._has_warned, self._given_up = 0, False, threading.Event()
        self._thread = threading.Thread(target=self._work, name="treadle-tracker", daemon=True)

    def __getattr__(self, method: str) -> Any:
        getattr(self._logger, method)
        return lambda *arguments: self._calls.put_nowait((method, arguments))

    def start(self, *arguments: Any) -> None:
        self._calls.put(("start", arguments))
        self._thread.start()

    def _work(self) -> None:
        method = ""
        while method != "close" and not self._given_up.is_set():
            (method, arguments), tries = self._calls.get(), 0
            while not self._try(method, arguments):
                tries += 1
                if (tries == _TRIES and method != "start") or self._given_up.wait(min(tries, 30)):
                    break

    def _try(self, method: str, arguments: tuple[Any, ...]) -> bool:
        try:
            getattr(self._logger, method)(*arguments)
        except Exception as error:
            if not (self._has_warned or self._given_up.is_set()):
                log.warning(
                    "%s.%s failed, and is tried again: %s", self._name, method, masked(repr(error))
                )
            self._has_warned = True
            return False
        self._answers += 1
        return True

    def close(self, *arguments: Any) -> None:
        self._calls.put_nowait(("close", arguments))
        answers = -1
        while self._thread.is_alive() and answers != self._answers:
            answers = self._answers
            self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._given_up.set()
            log.warning("%s gets no answer, so its server lacks the latest rows.", self._name)
