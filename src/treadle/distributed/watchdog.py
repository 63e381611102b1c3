"""Says so when this rank has long been waiting for the others, and for what."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 60.0


class _Waiting:
    """A context around anything that blocks until the other ranks arrive."""

    def __init__(self) -> None:
        self.purpose = "a meeting in your own code"
        #: When the outermost wait began.
        self._since: float | None = None
        self._depth = 0
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = time.monotonic()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="treadle-watch", daemon=True)
            self._watcher.start()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._since = None

    def _watch(self) -> None:
        reported = None
        while True:
            time.sleep(PATIENCE_SECONDS / 10)
            since = self._since
            if since and since != reported and time.monotonic() - since > PATIENCE_SECONDS:
                reported = since
                log.warning(
                    "Rank %s has waited %.0f s for the other ranks, for %s. A rank that does not "
                    "say this is the late one: look at its loader and its hooks.",
                    *(os.environ.get("RANK", "?"), PATIENCE_SECONDS, self.purpose),
                )


waiting = _Waiting()


@contextlib.contextmanager
def waits_are_for(purpose: str) -> Iterator[None]:
    """Name what the ranks do together in a block. It is a decorator too."""
    outer, waiting.purpose = waiting.purpose, purpose
    try:
        yield
    finally:
        waiting.purpose = outer
