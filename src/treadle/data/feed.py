"""Windows of training batches, and the position that a checkpoint keeps."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.batches import leaves
from treadle.data.sources import Loaded, Source
from treadle.distributed.collectives import checksum
from treadle.distributed.world import World
from treadle.errors import ConfigError

log = logging.getLogger(__name__)


class Window(NamedTuple):
    """This rank's batches for one step, and the batch after them if there is one."""

    loaded: list[Loaded]
    following: Loaded | None


class Feed:
    """Reads one batch ahead, so that the last step of a pass is known to be the last."""

    def __init__(self, source: Source, world: World) -> None:
        self.source = source
        self._world = world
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
        self._following: Loaded | None = None
        #: Whether a batch has been seen to outlast the loading of the next.
        self._holds_still = False

    def take(self, count: int) -> Window | None:
        """The next window. None if the position was restored to the end of its pass."""
        if self._batches is None and not self._open():
            return None
        assert self._batches is not None
        if self._following is None:
            return Window([], None)
        loaded = [self._following]
        before = None if self._holds_still else _checksums(loaded[0])
        if count > 1:
            loaded += itertools.islice(self._batches, count - 1)
        # Taken before reading ahead, since that batch must come again after a resume.
        self._loader_state = self.source.loader_state()
        self._following = next(self._batches, None)
        if self._following is None:
            self._loader_state, self._finished = self.source.loader_state(), True
        if before is not None and before != _checksums(loaded[0]):
            raise ConfigError(
                "train_loader overwrites a batch when it makes the next, and Treadle reads ahead. "
                "Have it yield new tensors, as with .clone()."
            )
        self._holds_still = True
        return Window(loaded, self._following)

    def advance(self, own: int, everyones: int, more: bool) -> None:
        """Count a window as consumed. `more` says whether any rank has data left."""
        self._position += everyones if self.source.shared else own
        if not more:
            self._pass_number, self._position, self._batches = self._pass_number + 1, 0, None
            self._finished = False

    def _open(self) -> bool:
        saved = self._take_up_saved()
        self.source.begin_at(self._first_pass or 0)
        if saved is not None and self._finished:  # Iterating would start its next pass.
            self.source.restore_finished(saved)
            self._batches = iter(())
        else:
            self._batches = self.source.batches(self._pass_number, self._position, saved)
        self._following = next(self._batches, None)
        has_data, midway = self._world.max([self._following is not None, self._position > 0])
        if has_data:
            if self._pass_number == 0 and not midway:
                warn_if_duplicated(self.source, self._following, self._world)
            return True
        if midway:
            self.advance(0, 0, more=False)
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

    def switch(self, source: Source, keep_position: bool) -> None:
        """Continue with another loader: from the start of a pass, unless it is being restored."""
        if not keep_position:
            self._loader_state = self._saved_unit = None
            if self._world.max([self._position])[0]:
                self.advance(0, 0, more=False)
            self._switched = True
            self._first_pass = self._pass_number if source.remembers else None
        self.close()
        self.source, self._holds_still = source, False

    @property
    def switch_matters(self) -> bool:
        """Whether going on with this loader differs from switching to it now."""
        return self._first_pass is not None or (self._switched and self._position > 0)

    def close(self) -> None:
        self._batches = self._following = None
        self.source.close()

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
        if self.source.shared:
            return "samples"
        return f"its own share on {self._world.size} rank(s)"


def _checksums(loaded: Loaded) -> list[int]:
    tensors = [leaf for leaf in leaves(loaded.batch) if type(leaf) is Tensor]
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested)]
    return [int(checksum(tensor)) for tensor in dense]


def warn_if_duplicated(source: Source, first: Loaded | None, world: World) -> None:
    if world.size == 1 or source.shared:
        return
    sums = _checksums(first) if first else []
    if all(other == sums for other in world.gather(sums)) and sums and world.is_main:
        log.warning(
            "%s gives every rank the same data. Treadle shards only a plain DataLoader: make this "
            "one yield each rank's share, by the RANK and WORLD_SIZE environment variables.",
            source.name,
        )
