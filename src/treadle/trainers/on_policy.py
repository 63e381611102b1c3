"""Training on what the model itself has just produced, as in PPO and GRPO."""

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
from treadle.data.batches import LoadedBatch
from treadle.data.by_length import refuse_pieces
from treadle.data.stream import DataStream, Source, Window
from treadle.distributed.reducers import Tally
from treadle.distributed.world import World, block_of, is_counted
from treadle.errors import ConfigError, annotate
from treadle.model.signatures import inherits
from treadle.model.strategy import Strategy
from treadle.plugins import Plugin
from treadle.state import State
from treadle.system import seeding, trees
from treadle.trainer import Trainer
from treadle.trainers.configs import OnPolicyConfig


class OnPolicyTrainer(Trainer):
    """Trains on what the model itself collects. Subclass it, and write `collect` and `train_step`.

    It takes the arguments of `Trainer`, and the options of `OnPolicyConfig`. What is collected from
    one step's batches is used `passes` times, in shuffled minibatches of `minibatch` samples over
    all ranks. Each minibatch is a step.
    """

    config_class = OnPolicyConfig
    config: OnPolicyConfig

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.__plugin: Plugin[Trainer] = Plugin()
        self.__plugin.weighs_loader_batches = False

    def collect(self, batch: Any) -> Any:
        """Turn a batch into experience, in eval mode, under autocast and without gradients.

        Args:
            batch: What the loader gave, on the device. Each batch has its own random numbers.

        Returns:
            Tensors with a row for each sample, in a dict or a tuple; or None.
        """
        raise ConfigError(f"{type(self).__name__} must define collect(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """By default, `train_step` on what is collected from the batch."""
        experience = self.collect(batch)
        return None if experience is None else self.train_step(experience)

    def build_source(self, stream: DataStream, strategy: Strategy, seed: int) -> Source:
        if inherits(self.collect, OnPolicyTrainer):
            self.collect(None)
        collect = functools.partial(self.__collect, strategy, seed)
        order = seeding.derive(seed, "minibatches")
        return Experience(stream, collect, self.config, self.state, self.world.data, order)

    def __collect(self, strategy: Strategy, seed: int, window: Window, attempt: int) -> list[Any]:
        collected = []
        step, turns = self.state.step, self.world.max([len(window.loaded)])[0]
        with strategy.modules.eval(), torch.no_grad(), strategy.autocast():
            try:
                for loaded, turn in zip(window.loaded, window.turns, strict=False):
                    refuse_pieces(loaded.batch, "OnPolicyTrainer")
                    stream = seeding.derive(seed, "collect", turn, attempt)
                    seeding.seed_all(seeding.nth(stream, step), self.device)
                    collect = self.collect if loaded.samples != 0 else lambda batch: None
                    collected.append(strategy.wrap(collect)(strategy.place(loaded.batch)))
            except Exception as error:
                annotate(error, f"in collect, before step {step}", state_is_whole=True)
                collected.append(None)
                raise
            finally:  # A sharded model needs every rank in each pass.
                for _ in range(len(collected), int(turns)):
                    strategy.idle()
        return collected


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
        #: What was collected from each of the loader's batches, joined if possible, and the samples
        #: of each chunk.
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
        own_rows, loaded, first = rows[block.start : block.stop], [], 0
        for chunk, size in zip(self._chunks, self._sizes, strict=True):
            if len(chosen := own_rows[(first <= own_rows) & (own_rows < first + size)] - first):
                loaded.append(LoadedBatch(_take(chunk, chosen), 1, len(chosen), 0, None))
            first += size
        turns = range(world.rank * len(self._sizes), (world.rank + 1) * len(self._sizes))
        counts: Tally = {"samples": len(own_rows) * is_counted(world)}
        return Window(loaded, turns, counts, began, time.perf_counter())

    def _fill(self, window: Window, attempt: int) -> None:
        def own() -> list[tuple[int, Any]]:
            pairs = zip(window.turns, self._collect(window, attempt), strict=False)
            return [(turn, _on_host(chunk)) for turn, chunk in pairs if chunk is not None]

        everyones = self._world.gather((self._world.jointly(own), window.counts))
        numbered = sorted([pair for theirs, _ in everyones for pair in theirs], key=lambda x: x[0])
        tally: Counter[str] = Counter()
        for _, counts in everyones:
            tally.update(counts)
        chunks = batches.joined([chunk for _, chunk in numbered if _size(chunk)])
        # An update does this too, so that the stream knows where its pass ends.
        self._stream.prefetch()
        self._ends_pass = self._stream.commit(window, dict(tally))
        self._chunks, self._sizes = chunks, list(map(_size, chunks))
        self._step, self._used = self._state.step, 0

    def prefetch(self) -> LoadedBatch | None:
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
    leaves = list(trees.leaves(chunk, batches.is_column))
    sizes = {len(x) for x in leaves if batches.is_column(x) or (isinstance(x, Tensor) and x.ndim)}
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
