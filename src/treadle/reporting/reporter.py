"""Collects each step's row of figures, and sends it to the history, loggers and screen."""

import json
from collections.abc import Mapping
from typing import Any

from treadle.reporting.loggers import Loggers
from treadle.reporting.progress import Progress


class Reporter:
    def __init__(self) -> None:
        self.loggers = Loggers()
        self.progress = Progress("off", 0, None)
        self.latest: dict[str, float] = {}
        self._row: dict[str, float] = {}
        # As text, which a checkpoint copies at once however long the run has been.
        self._history: list[str] = []
        self._last_step = -1

    def add(self, values: Mapping[str, float]) -> None:
        self._row.update(values)
        self.latest.update(values)

    def flush(self, step: int, epoch: int) -> None:
        if not self._row:
            return
        row, self._row = self._row, {}
        earlier = json.loads(self._history.pop()) if step == self._last_step else {"step": step}
        self._history.append(json.dumps(earlier | row))
        self._last_step = step
        self.loggers.scalars(step, row)
        self.progress.show(step, epoch, row)

    def history(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self._history]

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "history": "\n".join(self._history)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self._history = state["latest"], state["history"].splitlines()
        self._last_step = json.loads(self._history[-1])["step"] if self._history else -1

    def close(self) -> None:
        self.progress.close()
        self.loggers.close()
