"""One pass over a loader, of which more may have been loaded than has been used."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.data.readers import Loaded, Reader
from treadle.distributed.collectives import checksum
from treadle.errors import ConfigError
from treadle.system import trees
from treadle.system.signals import Interrupted, interruptible


class ReadAhead:
    """What lies ahead stays there: the loader's later state, and any exception of its own."""

    def __init__(self, reader: Reader, source: Iterator[Loaded], checks: bool = False) -> None:
        """With `checks`, a loader that reuses a batch's memory is refused."""
        self._reader, self._source, self._checks = reader, source, checks
        self.waiting: list[Loaded] = []
        #: The loader's state after the last batch that was taken, and after each that is waiting.
        self._states: list[Any] = [None]
        self._exhausted = False
        self.failure: BaseException | None = None
        #: Until it has been seen to outlast the loading of the next.
        self._first: Loaded | None = None

    def fill(self, count: int) -> None:
        """Load until so many are waiting."""
        while len(self.waiting) < count and not (self._exhausted or self.failure):
            try:
                self._load()
            except (Exception, Interrupted) as error:
                self.failure = error

    def take(self, count: int) -> list[Loaded]:
        taken = self.waiting[:count]
        del self.waiting[:count], self._states[: len(taken)]
        return taken

    def fails_within(self, count: int) -> bool:
        """Whether the loader raises before so many are waiting."""
        self.fill(count)
        return self.failure is not None and len(self.waiting) < count

    def has_more(self) -> bool:
        """True too if that is not known yet."""
        return bool(self.waiting) or not self._exhausted

    def loader_state(self) -> Any:
        return self._states[0] if self.has_more() else self._reader.loader_state()

    def _load(self) -> None:
        first, self._first = self._first, None
        before = first and checksums(first.batch)
        with interruptible:
            loaded = next(self._source, None)
        if loaded is None:
            self._exhausted = True
            return
        if first and before != checksums(first.batch):
            raise ConfigError(
                "train_loader overwrites a batch when it makes the next, and Treadle holds both. "
                "Have it yield new tensors, as with .clone()."
            )
        if self._checks:
            self._first, self._checks = loaded, False
        self.waiting.append(loaded)
        self._states.append(self._reader.loader_state() if self._reader.stateful else None)


def checksums(batch: Any) -> list[int]:
    tensors = [leaf for leaf in trees.leaves(batch) if type(leaf) is Tensor]
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested)]
    return [int(checksum(tensor)) for tensor in dense]
