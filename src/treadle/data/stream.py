"""The training data, one window at a time, and the position that a checkpoint keeps."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.config import TrainConfig
from treadle.data import batches
from treadle.data.readers import Loaded, Reader
from treadle.distributed.collectives import checksum
from treadle.distributed.world import World
from treadle.errors import ConfigError

log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """What a window amounts to. The ranks' counts are summed along with the gradients."""

    samples: float
    #: How far it advances the position.
    length: float
    #: Whether the pass has batches left after it.
    more: float


class Window(NamedTuple):
    """This rank's batches for one step: `accumulate` of them, or fewer at the end of a pass."""

    loaded: list[Loaded]
    counts: Counts
    #: When its loading began and ended, by `time.perf_counter`.
    began: float
    ready: float


class DataStream:
    """Reads one batch ahead, so that the last step of a pass is known to be the last."""

    def __init__(
        self, reader: Reader, config: TrainConfig, world: World, batch_weight: Callable[[Any], Any]
    ) -> None:
        self.reader = reader
        self._config, self._world, self._batch_weight = config, world, batch_weight
        #: The most samples in a micro-batch. `on_oom: split` lowers it.
        self.micro_batch = config.micro_batch
        #: The batches of the latest window.
        self.latest: list[Loaded] = []
        self._pass_number = 0
        #: Whether this loader took over from another; and with which pass, if that matters to it.
        self._switched = False
        self._first_pass: int | None = None
        self._position = 0
        #: Whether this rank's share of the pass is used up, while others still have data.
        self._finished = False
        self._loader_state: Any = None
        #: What a restored position counts, until the loader is opened at it.
        self._saved_unit: str | None = None
        self._batches: Iterator[Loaded] | None = None
        #: The batch that has been read ahead.
        self.following: Loaded | None = None
        #: Whether a batch has been seen to outlast the loading of the next.
        self._holds_still = False

    def next_window(self) -> Window | None:
        """None if the epoch is over without another step, as after a resume with less data."""
        began = time.perf_counter()
        while self._batches is None and not self._open():
            if not self._config.steps_per_epoch:
                return None
        self.latest = self._take(self._config.accumulate)
        samples = length = 0
        for loaded in self.latest:
            samples += loaded.samples or self._count_samples(loaded.batch)
            length += loaded.length
        counts = Counts(samples, length, self.following is not None)
        return Window(self.latest, counts, began, time.perf_counter())

    def micro_batches(self, window: Window) -> list[tuple[Any, float]]:
        """The window's batches, in slices of `micro_batch` if that is set, with their weights."""
        found = []
        for loaded in window.loaded:
            for piece in batches.split(loaded.batch, self.micro_batch):
                # A mean over nothing is NaN, so a piece without weight is never run.
                if weight := batches.weight_of(piece, self._batch_weight):
                    found.append((piece, weight))
        return found

    def advance(self, window: Window, everyones: Counts) -> None:
        """Count a window as consumed."""
        self._position += int(everyones.length if self.reader.shared else window.counts.length)
        if not everyones.more:
            self._end_pass()

    def _take(self, count: int) -> list[Loaded]:
        assert self._batches is not None
        if self.following is None:
            return []
        loaded = [self.following]
        before = None if self._holds_still else _checksums(loaded[0])
        loaded += itertools.islice(self._batches, count - 1)
        stateful = self.reader.stateful
        # Taken before reading ahead, since that batch must come again after a resume.
        self._loader_state = self.reader.loader_state() if stateful else None
        self.following = next(self._batches, None)
        if self.following is None:
            self._loader_state, self._finished = self.reader.loader_state(), True
        if before is not None and before != _checksums(loaded[0]):
            raise ConfigError(
                "train_loader overwrites a batch when it makes the next, and Treadle reads ahead. "
                "Have it yield new tensors, as with .clone()."
            )
        self._holds_still = True
        return loaded

    def _count_samples(self, batch: Any) -> int:
        count = batches.sample_count(batch)
        return round(float(self._batch_weight(batch))) if count is None else count

    def _end_pass(self) -> None:
        self._pass_number += 1
        self._position, self._batches, self._finished = 0, None, False

    def _open(self) -> bool:
        saved = self._take_up_saved()
        self.reader.begin_at(self._first_pass or 0)
        if saved is not None and self._finished:  # Iterating would start its next pass.
            self.reader.restore_finished(saved)
            self._batches = iter(())
        else:
            self._batches = self.reader.batches(self._pass_number, self._position, saved)
        self.following = next(self._batches, None)
        has_data, midway = self._world.max([self.following is not None, self._position > 0])
        if has_data:
            if self._pass_number == 0 and not midway:
                warn_if_duplicated(self.reader, self.following, self._world)
            return True
        if midway:
            self._end_pass()
            return False
        if self._pass_number:
            raise ConfigError(
                "train_loader gave no batches when asked for another epoch: it is a one-shot "
                "iterator. Pass a DataLoader, a list or an object whose __iter__ starts again."
            )
        raise ConfigError(
            "train_loader is empty. Check the dataset, and that drop_last does not drop its only "
            "batch."
        )

    def _take_up_saved(self) -> Any:
        """The loader's restored state. Only now is the loader known, as a hook may replace it."""
        unit, self._saved_unit = self._saved_unit, None
        if unit in (None, self._unit()):
            return self._loader_state if unit else None
        if self._position and self._world.is_main:
            log.warning(
                "The saved position counts %s, but this loader counts %s. "
                "The current pass over the data starts again.",
                unit,
                self._unit(),
            )
        self._position, self._loader_state, self._finished = 0, None, False
        return None

    def switch(self, reader: Reader, keep_position: bool) -> None:
        """Continue with another loader: from the start of a pass, unless it is being restored."""
        if not keep_position:
            self._loader_state = self._saved_unit = None
            if self._world.max([self._position])[0]:
                self._end_pass()
            self._switched = True
            self._first_pass = self._pass_number if reader.remembers else None
        self.close()
        self.reader, self._holds_still = reader, False

    @property
    def switch_matters(self) -> bool:
        """Whether going on with this loader differs from switching to it now."""
        return self._first_pass is not None or (self._switched and self._position > 0)

    def close(self) -> None:
        self._batches = self.following = None
        self.reader.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass": self._pass_number,
            "switched": self._switched,
            "first_pass": self._first_pass,
            "position": self._position,
            "finished": self._finished,
            "loader": self._loader_state,
            "unit": self._saved_unit or self._unit(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_number, self._position = state["pass"], state["position"]
        self._switched, self._first_pass = state["switched"], state["first_pass"]
        self._finished = state["finished"]
        self._loader_state, self._saved_unit = state["loader"], state["unit"]

    def _unit(self) -> str:
        if self.reader.shared:
            return "samples"
        return f"its own share on {self._world.size} rank(s)"


def _checksums(loaded: Loaded) -> list[int]:
    tensors = [leaf for leaf in batches.leaves(loaded.batch) if type(leaf) is Tensor]
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested)]
    return [int(checksum(tensor)) for tensor in dense]


def warn_if_duplicated(reader: Reader, first: Loaded | None, world: World) -> None:
    if world.size == 1 or reader.shared:
        return
    sums = _checksums(first) if first else []
    if all(other == sums for other in world.gather(sums)) and sums and world.is_main:
        log.warning(
            "%s gives every rank the same data. Treadle shards only a plain DataLoader: make this "
            "one yield each rank's share, by the RANK and WORLD_SIZE environment variables.",
            reader.name,
        )
