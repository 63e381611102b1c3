"""Says so when this rank has long been waiting for the others, and for what."""

import logging
import os
import sys
import threading
import time
import traceback
from pathlib import Path

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 60.0
# What the ranks are doing together, by the innermost of these files that is on the stack.
_PURPOSES = {
    "updater.py": "the gradients of a step",
    "queued.py": "the gradients of a step",
    "evaluator.py": "a validation or a prediction",
    "stream.py": "the training data",
    "hooks.py": "a hook",
    "checkpointer.py": "a checkpoint",
    "metrics.py": "the logged metrics",
    "build.py": "the start of a call",
}


class _Waiting:
    """A context around anything that blocks until the other ranks arrive."""

    def __init__(self) -> None:
        #: When the outermost wait began, and on which thread.
        self._wait: tuple[float, int] | None = None
        self._depth = 0
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._wait = time.monotonic(), threading.get_ident()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="treadle-watch", daemon=True)
            self._watcher.start()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._wait = None

    def _watch(self) -> None:
        reported = None
        while True:
            time.sleep(PATIENCE_SECONDS / 10)
            wait = self._wait
            if wait and wait != reported and time.monotonic() - wait[0] > PATIENCE_SECONDS:
                reported = wait
                _report(wait[1])


def _report(thread: int) -> None:
    stack = traceback.extract_stack(sys._current_frames()[thread])
    package = str(Path(__file__).parents[1])
    ours = [Path(frame.filename).name for frame in stack if frame.filename.startswith(package)]
    purpose = next((_PURPOSES[name] for name in reversed(ours) if name in _PURPOSES), "a meeting")
    plumbing = (str(Path(__file__).parent), str(Path(sys.modules["torch"].__path__[0])))
    caller = [frame for frame in stack if not frame.filename.startswith(plumbing)][-1]
    log.warning(
        "Rank %s has waited %.0f s for the other ranks, for %s (%s, line %d). A rank that does not "
        "say this is the late one: look at its loader and its hooks.",
        *(os.environ.get("RANK", "?"), PATIENCE_SECONDS, purpose, caller.filename, caller.lineno),
    )


waiting = _Waiting()
