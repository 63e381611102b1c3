"""Decides which checkpoints are kept, and keeps broken weights from displacing them."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from treadle.checkpoint.files import FORMAT, name_for, step_of
from treadle.distributed.world import World
from treadle.errors import DivergedError, listing
from treadle.system.tensors import is_dense
from treadle.system.torch_private import is_sharded, local

#: A module's key in a checkpoint, and a parameter's key in that module.
Key = tuple[str, str]


def _first(items: list[Any], count: int | str) -> list[Any]:
    return items if isinstance(count, str) else items[:count]


class Health(NamedTuple):
    #: No update is being skipped, and no loss has jumped.
    healthy: bool
    #: No loss has crept up from its lowest level either.
    steady: bool


class Ledger:
    """The newest checkpoints, the newest healthy ones, an older spare, and each metric's best.

    Only names that entered here are ever deleted. Each checkpoint carries the ledger, so the
    index is a convenience that can be rebuilt.
    """

    def __init__(self, keep_last: int | str, monitor: str | None) -> None:
        self._keep_last, self._monitor = keep_last, monitor
        self.newest: list[str] = []
        self.healthy: list[str] = []
        #: A blow-up starts before it shows, so the healthy ones may have it in them already.
        self.spare: str | None = None
        self.best: dict[str, list[dict[str, Any]]] = {}
        #: The newest steady one, which is the next spare; and the newest that is kept for good.
        self._steady: str | None = None
        self._milestone: str | None = None
        #: Written by us, perhaps still on disk, and ours to delete.
        self._written: list[str] = []
        self._revised = -1, 1

    def place(self, step: int) -> tuple[int, int]:
        return self._revised if self._revised[0] == step else (step, 1)

    def name(self, step: int) -> str:
        return name_for(*self.place(step))

    def revise(self, step: int) -> None:
        """The weights have changed within a step, so its next checkpoint gets another name."""
        self._revised = step, self.place(step)[1] + 1

    def offer(
        self, metric: str, mode: str, top_k: int | str, step: int, score: float, batches: int | None
    ) -> None:
        """Rank a score. One from only so many `batches` never outranks one from more of them."""
        if not math.isfinite(score):
            return
        entry = {"name": self.name(step), "step": step, "score": score}
        entry |= {"batches": batches} if batches else {}
        entries = [e for e in self.best.get(metric, []) if e["step"] != step] + [entry]
        entries.sort(key=lambda e: e["score"], reverse=mode == "max")  # Ties keep the earlier.
        entries.sort(key=lambda e: e.get("batches", math.inf), reverse=True)
        self.best[metric] = _first(entries, top_k)

    def is_among_best(self, step: int) -> bool:
        name = self.name(step)
        return any(entry["name"] == name for top in self.best.values() for entry in top)

    def trim(self, metric: str, top_k: int | str) -> None:
        if metric in self.best:
            self.best[metric] = _first(self.best[metric], top_k)

    def enter(self, step: int, health: Health, for_good: bool, ends_run: bool) -> bool:
        """Note a save. Returns whether anything wants the file."""
        name = self.name(step)
        self.newest = _first([name, *(n for n in self.newest if n != name)], self._keep_last)
        if health.healthy and self._keep_last:
            earlier = [n for n in self.healthy if n != name]
            self.healthy = [name] if self._keep_last == "all" else [name, *earlier]
            self.healthy = _first(self.healthy, self._keep_last)
            if self._steady not in (None, name):
                self.spare = self._steady
            if health.steady:
                self._steady = name
                self.spare = None if ends_run else self.spare
        if for_good:
            self._milestone = name
        self._written = [n for n in self._written if n != name]
        if name != self._milestone and name in self.kept():
            self._written.append(name)
        return name == self._milestone or name in self.kept()

    def keep_for_good(self, name: str) -> None:
        self._written = [other for other in self._written if other != name]

    def claim(self, name: str) -> None:
        """Count a checkpoint that another rank may have written as ours, so that it is deleted in
        turn.
        """
        if name not in (*self._written, self._milestone):
            self._written.append(name)

    def kept(self) -> set[str]:
        best = [entry["name"] for top in self.best.values() for entry in top]
        return {*self.newest, *self.healthy, *best, *filter(None, [self.spare])}

    def obsolete(self) -> list[str]:
        kept = self.kept()
        return [name for name in self._written if name not in kept]

    def forget(self, gone: Callable[[str], bool]) -> None:
        for names in (self._written, self.newest, self.healthy):
            names[:] = [name for name in names if not gone(name)]
        self.spare, self._steady = (
            None if not n or gone(n) else n for n in (self.spare, self._steady)
        )
        self.best = {m: [e for e in top if not gone(e["name"])] for m, top in self.best.items()}

    def index(self) -> dict[str, Any]:
        index = {"format": FORMAT, "monitor": self._monitor, "newest": self.newest}
        index |= {"healthy": self.healthy, "spare": self.spare}
        return copy.deepcopy(index) | {"best": {m: list(top) for m, top in self.best.items()}}

    def state_dict(self) -> dict[str, Any]:
        private = {
            "written": list(self._written),
            "steady": self._steady,
            "milestone": self._milestone,
        }
        return self.index() | private | {"revised": self._revised}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.newest, self.best, self._written = state["newest"], state["best"], state["written"]
        self.healthy, self._steady = state["healthy"], state["steady"]
        self.spare, self._milestone = state["spare"], state["milestone"]
        self._revised = state["revised"]
        self.forget(lambda name: step_of(name) is None)  # A name from a file is never a path.


class FiniteWeights:
    """Watches the tensors that are finite now. Some models hold -inf on purpose, as a mask."""

    def __init__(self, roots: Mapping[str, nn.Module], world: World) -> None:
        self._world = world
        params = {
            (name, key): param
            for name, root in roots.items()
            for key, param in [*root.named_parameters(), *root.named_buffers()]
        }
        masks = self._on_any_rank(key for key, p in params.items() if not _is_finite(local(p)))
        self._keys = [key for key in params if key not in masks]

    def check(self, checkpoint: Mapping[str, Any]) -> None:
        _refuse(self._broken(checkpoint), checkpoint["step"])

    def check_shards(self, weights: Mapping[str, Any], step: int) -> None:
        """Check each rank's own shards, since the rank that writes the checkpoint never sees the
        others.
        """
        shards = {key: local(value) for key, value in weights.items() if is_sharded(value)}
        _refuse(sorted(self._on_any_rank(self._broken({"model": shards}))), step)

    def _broken(self, states: Mapping[str, Any]) -> list[Key]:
        return [(n, k) for n, k in self._keys if not _is_finite(states.get(n, {}).get(k))]

    def _on_any_rank(self, keys: Iterable[Key]) -> set[Key]:
        return set().union(*self._world.gather(list(keys)))


def _refuse(keys: list[Key], step: int) -> None:
    if broken := [key if name == "model" else f"{name}.{key}" for name, key in keys]:
        raise DivergedError(
            f"the weights are not finite at step {step} ({listing(broken, 3)}), so they were not "
            "saved. Earlier checkpoints are kept. Lower the learning rate, or keep the parameters "
            "in a wider dtype."
        )


def _is_finite(value: Any) -> bool:
    # Torch cannot ask this of a float8 tensor.
    if type(value) not in (Tensor, nn.Parameter) or not is_dense(value) or value.itemsize == 1:
        return True
    return bool(value.detach().sum().isfinite() or value.isfinite().all())  # A sum needs no memory.
