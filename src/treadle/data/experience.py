"""The `Source` of on-policy training: it collects from a window, and deals out minibatches."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.config.length import RunLength
from treadle.data import batches
from treadle.data.batches import Loaded
from treadle.data.source import Window
from treadle.data.stream import DataStream
from treadle.distributed.reducers import Tally
from treadle.distributed.world import World, block_of, is_counted
from treadle.errors import ConfigError
from treadle.state import State
from treadle.system import trees


class Options(Protocol):
    passes: int
    minibatch: int | None
    steps_per_epoch: int | None


class Experience:
    """Every rank holds all of it, so a run can go on with any number of them.

    `collect` gives what this rank has made of each of a window's batches. Its second
    argument counts the windows that have given nothing since the last step.
    """

    def __init__(
        self,
        stream: DataStream,
        collect: Callable[[Window, int], list[Any]],
        options: Options,
        state: State,
        world: World,
        seed: int,
    ) -> None:
        self._stream, self._collect, self._options = stream, collect, options
        self._state, self._world, self._seed = state, world, seed
        #: One for each of the loader's batches, unless they could be joined; and their samples.
        self._chunks: list[Any] = []
        self._sizes: list[int] = []
        #: The step at which they were collected, the samples used since, and whether they are last.
        self._step, self._used, self._ends_pass = 0, 0, False

    def measure(self, length: RunLength) -> RunLength:
        """Only `collect` knows how many samples it makes, and so how many minibatches."""
        options = self._options
        steps = (
            None
            if options.minibatch or not length.pass_steps
            else length.pass_steps * options.passes
        )
        return RunLength(length.config, steps, None, options.minibatch)

    def next_window(self) -> Window | None:
        began, world, ends = time.perf_counter(), self._world, 0
        for attempt in itertools.takewhile(lambda _: not self._sizes, itertools.count()):
            if (window := self._stream.next_window()) is None:
                return None
            self._fill(window, attempt)
            ends += self._ends_pass
            # An epoch in steps goes on into the next pass, unless all of that gives nothing.
            if not self._sizes and ends > bool(self._options.steps_per_epoch):
                return None
        total = sum(self._sizes)
        number, start = divmod(self._used, total)
        rows = _order(self._seed, self._step, number, total)[
            start : start + (self._options.minibatch or total)
        ]
        block = block_of(world.rank, world.size, len(rows))
        own, loaded, first = rows[block.start : block.stop], [], 0
        for chunk, size in zip(self._chunks, self._sizes, strict=True):
            if len(chosen := own[(first <= own) & (own < first + size)] - first):
                loaded.append(Loaded(_take(chunk, chosen), 1, len(chosen), 0, None))
            first += size
        turns = range(world.rank * len(self._sizes), (world.rank + 1) * len(self._sizes))
        counts: Tally = {"samples": len(own) * is_counted(world)}
        return Window(loaded, turns, counts, began, time.perf_counter())

    def _fill(self, window: Window, attempt: int) -> None:
        def own() -> list[tuple[int, Any]]:
            pairs = zip(window.turns, self._collect(window, attempt), strict=False)
            return [(turn, _on_host(chunk)) for turn, chunk in pairs if chunk is not None]

        everyones = self._world.gather((self._world.jointly(own), window.counts))
        found = sorted([pair for theirs, _ in everyones for pair in theirs], key=lambda x: x[0])
        tally: Counter[str] = Counter()
        for _, counts in everyones:
            tally.update(counts)
        chunks = batches.joined([chunk for _, chunk in found if _size(chunk)])
        self._stream.prefetch()  # As an update does, so that it knows where its pass ends.
        self._ends_pass = self._stream.commit(window, dict(tally))
        self._chunks, self._sizes = chunks, list(map(_size, chunks))
        self._step, self._used = self._state.step, 0

    def prefetch(self) -> Loaded | None:
        return None

    def commit(self, window: Window, tally: Tally) -> bool:
        self._used += int(tally["samples"])
        if self._used < self._options.passes * sum(self._sizes):
            return False
        self._chunks, self._sizes = [], []
        return self._ends_pass

    def state_dict(self) -> dict[str, Any]:
        return {"chunks": self._chunks, "position": (self._step, self._used, self._ends_pass)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._chunks, self._sizes = state["chunks"], list(map(_size, state["chunks"]))
        self._step, self._used, self._ends_pass = state["position"]


@functools.lru_cache(maxsize=1)
def _order(seed: int, step: int, number: int, total: int) -> Any:
    return np.random.default_rng([seed, step, number]).permutation(total)


def _on_host(node: Any) -> Any:
    """A copy that a checkpoint can hold."""
    if isinstance(node, Tensor | np.ndarray | np.generic):
        return torch.as_tensor(node).detach().to("cpu", copy=True)
    if isinstance(node, Mapping):
        return {key: _on_host(value) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(_on_host, node))
    if type(node) not in (int, float, bool, str, type(None)):
        raise ConfigError(
            f"collect gave a {type(node).__name__}, which a checkpoint cannot hold. Return tensors "
            "in a dict, a list or a plain tuple."
        )
    return node


def _size(chunk: Any) -> int:
    found = list(trees.leaves(chunk, batches.is_column))
    sizes = {len(x) for x in found if batches.is_column(x) or (isinstance(x, Tensor) and x.ndim)}
    if len(sizes) != 1:
        raise ConfigError(
            f"collect gave {batches.describe(chunk)}. Each tensor needs a row for each sample."
        )
    return sizes.pop()


def _take(chunk: Any, rows: Any) -> Any:
    def take(leaf: Any) -> Any:
        if batches.is_column(leaf):
            return type(leaf)(leaf[row] for row in rows)
        has_rows = isinstance(leaf, Tensor) and leaf.ndim
        return leaf.index_select(0, torch.from_numpy(rows)) if has_rows else leaf

    return trees.map_leaves(take, chunk, batches.is_column)
