"""One pass over a loader, of which more may have been loaded than has been used."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import Loaded
from treadle.data.readers import Reader
from treadle.distributed.collectives import checksum
from treadle.errors import ConfigError
from treadle.system import trees
from treadle.system.signals import Interrupted, interruptible


class ReadAhead:
    """One pass over a loader, of which more may have been loaded than has been used.

    The loader's later state and any exception that it raises wait here with the batches, so they
    take effect only when the run gets that far.
    """

    def __init__(self, reader: Reader, source: Iterator[Loaded], checks: bool = False) -> None:
        """With `checks`, a loader that reuses a batch's memory is refused."""
        self._reader = reader
        self._source = _refusing_reused_memory(source) if checks else source
        self.waiting: list[Loaded] = []
        #: The loader's state after the last batch that was taken, and after each that is waiting.
        self.states: list[Any] = [None]
        self.is_exhausted = False
        self.failure: BaseException | None = None

    def fill(self, count: int) -> bool:
        """Load until `count` batches are waiting. Returns whether the loader raised before that."""
        waiting, reader = self.waiting, self._reader
        while len(waiting) < count and not (self.is_exhausted or self.failure):
            interruptible.append(time.monotonic())
            try:
                if (loaded := next(self._source, None)) is None:
                    self.is_exhausted = True
                else:
                    self.states.append(reader.loader_state() if reader.stateful else None)
                    waiting.append(loaded)
            except (Exception, Interrupted) as error:
                self.failure = error
            finally:
                del interruptible[-1:]
        return self.failure is not None and len(waiting) < count

    def loader_state(self) -> Any:
        is_over = self.is_exhausted and not self.waiting
        return self._reader.loader_state() if is_over else self.states[0]


def _refusing_reused_memory(source: Iterator[Loaded]) -> Iterator[Loaded]:
    """Give the same batches, and check that loading the second leaves the first as it was."""

    def first_two() -> Iterator[Loaded]:
        for first in itertools.islice(source, 1):
            yield first
            before = _checksums(first.batch)
            for second in itertools.islice(source, 1):
                if _checksums(first.batch) != before:
                    raise ConfigError(
                        "train_loader overwrites a batch when it makes the next, and Treadle holds "
                        "both. Have it yield new tensors, as with .clone()."
                    )
                yield second

    return itertools.chain(first_two(), source)


def _checksums(batch: Any) -> list[int]:
    tensors = [leaf for leaf in trees.leaves(batch) if type(leaf) is Tensor]
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested)]
    return [int(checksum(tensor)) for tensor in dense]
