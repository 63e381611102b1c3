"""Which checkpoints are kept, and why."""

import copy
import math
from collections.abc import Callable
from typing import Any

from treadle.checkpoint.files import FORMAT, name_for, step_of


def _first(items: list[Any], count: int | str) -> list[Any]:
    return items if isinstance(count, str) else items[:count]


class Ledger:
    """The newest checkpoints, and the best for each monitored metric, in that order.

    Only names that entered here are ever deleted. Each checkpoint carries the ledger, so the
    index is a convenience that can be rebuilt.
    """

    def __init__(self, keep_last: int | str, monitor: str | None) -> None:
        self._keep_last, self._monitor = keep_last, monitor
        self.newest: list[str] = []
        self.best: dict[str, list[dict[str, Any]]] = {}
        #: Written by us and perhaps still on disk.
        self._written: list[str] = []

    def offer(self, metric: str, mode: str, top_k: int | str, step: int, score: float) -> None:
        """Rank a score."""
        if not math.isfinite(score):
            return
        entry = {"name": name_for(step), "step": step, "score": score}
        entries = [e for e in self.best.get(metric, []) if e["step"] != step] + [entry]
        entries.sort(key=lambda e: e["score"], reverse=mode == "max")  # Ties keep the earlier.
        self.best[metric] = _first(entries, top_k)

    def is_among_best(self, step: int) -> bool:
        return any(entry["step"] == step for top in self.best.values() for entry in top)

    def trim(self, metric: str, top_k: int | str) -> None:
        if metric in self.best:
            self.best[metric] = _first(self.best[metric], top_k)

    def enter(self, step: int) -> bool:
        """Note a save. Returns whether anything wants the file."""
        name = name_for(step)
        self.newest = _first([name, *(n for n in self.newest if n != name)], self._keep_last)
        if (wanted := name in self.kept()) and name not in self._written:
            self._written.append(name)
        return wanted

    def kept(self) -> set[str]:
        return {*self.newest, *(entry["name"] for top in self.best.values() for entry in top)}

    def obsolete(self) -> list[str]:
        kept = self.kept()
        return [name for name in self._written if name not in kept]

    def forget(self, gone: Callable[[str], bool]) -> None:
        self._written = [name for name in self._written if not gone(name)]
        self.newest = [name for name in self.newest if not gone(name)]
        self.best = {m: [e for e in top if not gone(e["name"])] for m, top in self.best.items()}

    def index(self) -> dict[str, Any]:
        index = {"format": FORMAT, "monitor": self._monitor, "newest": self.newest}
        return copy.deepcopy(index) | {"best": {m: list(top) for m, top in self.best.items()}}

    def state_dict(self) -> dict[str, Any]:
        return self.index() | {"written": list(self._written)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.newest, self.best, self._written = state["newest"], state["best"], state["written"]
        self.forget(lambda name: step_of(name) is None)  # A name from a file is never a path.
