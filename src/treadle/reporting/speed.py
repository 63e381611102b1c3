"""Throughput, the wait for data, and the time left."""

import logging

from treadle.state import State

log = logging.getLogger(__name__)
_SECONDS_BEFORE_JUDGING = 10.0


class Speed:
    def __init__(
        self, state: State, limits: list[tuple[str, str, float]], total: int | None
    ) -> None:
        self._state = state
        self._goals = [(unit, amount) for _, unit, amount in limits]
        self._goals += [("steps", total)] if total else []
        self._began = {unit: state.count(unit) for unit in ("seconds", *dict(self._goals))}
        self._samples = 0
        self._busy = self._waiting = self._all_busy = self._all_waiting = 0.0
        self._warned = False

    def add(self, samples: int, seconds: float, waiting: float) -> None:
        self._samples += samples
        self._busy += seconds
        self._waiting += waiting

    def figures(self) -> dict[str, float]:
        """Rates over the training steps since the last call."""
        if not self._busy:
            return {}
        figures = {
            "samples_per_second": self._samples / self._busy,
            "data_wait": self._waiting / self._busy,
        }
        elapsed = self._state.seconds - self._began["seconds"]
        estimates = [
            max(0.0, amount - self._state.count(unit)) * elapsed / gained
            for unit, amount in self._goals
            if (gained := self._state.count(unit) - self._began[unit]) > 0
        ]
        if estimates:
            figures["seconds_left"] = min(estimates)
        self._judge()
        self._samples, self._busy, self._waiting = 0, 0.0, 0.0
        return figures

    def _judge(self) -> None:
        self._all_busy += self._busy
        self._all_waiting += self._waiting
        share = self._all_waiting / self._all_busy
        if self._all_busy > _SECONDS_BEFORE_JUDGING and share > 0.5 and not self._warned:
            self._warned = True
            log.warning(
                "The run spends %.0f%% of its time waiting for data. Give the DataLoader more "
                "num_workers, or prepare the samples beforehand.",
                100 * share,
            )
