"""This rank's batches of one pass over a loader, from any position."""

import contextlib
import copy
import itertools
import logging
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
)

from treadle.data.fetching import Fetcher, Request, start_workers, stop_workers
from treadle.data.order import Order, length_of, nested_samplers
from treadle.data.passes import Announcer
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.system import seeding

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    batch: Any
    #: How far it advances the position: its indices, or 1 where those are unknown.
    length: int
    #: Its samples, if the sampler tells.
    samples: int | None
    #: Its place among the batches of all ranks, counted from where the pass was entered.
    number: int
    indices: list[Any] | None


def open_source(loader: Any, world: World, seed: int, name: str) -> "Source":
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise ConfigError(f"{name} must be a DataLoader or an iterable of batches, not {loader!r}.")
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise ConfigError(f"{name} is a dataset. Wrap it: DataLoader(dataset, batch_size=...).")
    rebuildable = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader).__iter__ is DataLoader.__iter__
        and type(loader)._get_iterator is DataLoader._get_iterator
    )
    return (IndexedSource if rebuildable else OpaqueSource)(loader, world, seed, name)


class Source:
    """A loader as the loop sees it."""

    #: Whether ranks are dealt batches of one order, so that a position means the same to all.
    shared = False
    #: Whether a pass may depend on those that the loader has made before.
    remembers = False
    batch_size: int | None = None
    announcer: Announcer

    def __init__(self, loader: Any, world: World, seed: int, name: str) -> None:
        self.loader, self.name = loader, name
        self._world, self._seed = world, seed

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[Loaded]:
        raise NotImplementedError

    def batch_count(self) -> int | None:
        """Batches in a pass for the rank that has most, as far as the loader says."""
        return length_of(self.loader)

    def sample_count(self) -> int | None:
        """Samples in a pass over all ranks, if that is known."""
        return None

    def selection(self) -> Hashable:
        """Stands for which samples it draws from, if all ranks must have the same."""
        return None

    def begin_at(self, number: int) -> None:
        """The passes before this one were another loader's."""

    def loader_state(self) -> Any:
        return None

    def restore_finished(self, saved: Any) -> None:
        """Bring the loader to the end of a pass, so that the next begins as any other."""

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """For reading that is no part of the run: the user's loader is left where it stood."""
        if isinstance(self.loader, Iterator):
            raise ConfigError(f"{self.name} is a one-shot iterator, which this would use up.")
        state = self.loader_state()
        try:
            yield
        finally:
            if state is not None:
                self.loader.load_state_dict(state)

    def close(self) -> None:
        """Stop the workers."""


class IndexedSource(Source):
    """A plain DataLoader, rebuilt so that its order and its augmentation can be repeated."""

    def __init__(self, loader: DataLoader[Any], world: World, seed: int, name: str) -> None:
        super().__init__(loader, world, seed, name)
        self.order = Order(loader, world.size, seed)
        self.shared, self.announcer = self.order.shared, self.order.announcer
        self.batch_size = self.order.batch_size if self.order.collated else None
        self.remembers = self.order.remembers
        self._fetcher = Fetcher(loader)
        self._requests = _Requests()
        self._pool = self._make_pool(loader) if loader.num_workers else None
        self._iterator: Any = None

    def _make_pool(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        kept = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        kept += ("multiprocessing_context", "persistent_workers")  # type: ignore[assignment]
        return DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seeding.derive(self._seed, self._world.rank)),
            **{name: getattr(loader, name) for name in kept},
        )

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[Loaded]:
        self._fetcher.begin_pass(number)
        requests = self._deal(number, position)
        if self._pool is None:
            pairs: Iterable[Any] = ((request, self._fetcher[request]) for request in requests)
        else:
            self._requests.plan(requests)
            self._iterator = start_workers(self._pool)
            pairs = ((self._requests.sent.popleft(), batch) for batch in self._iterator)
        numbers = itertools.count(self._world.rank, self._world.size)
        collated = self.order.collated
        for request, batch in pairs:
            count = len(request.indices)
            yield Loaded(batch, count, count if collated else None, next(numbers), request.indices)

    def begin_at(self, number: int) -> None:
        self.order.begin_at(number)

    def _deal(self, number: int, position: int) -> Iterator[Request]:
        rank, size = (self._world.rank, self._world.size) if self.shared else (0, 1)
        stream = seeding.derive(self._seed, "batch", number, self._world.rank - rank)
        for turn, indices in enumerate(self.order.batches(number, position)):
            if turn % size == rank:
                yield Request(indices, seeding.nth(stream, position), number)
            position += len(indices)

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        self.order.detach(self.loader.dataset)
        yield

    def batch_count(self) -> int | None:
        count = self.order.batch_count()
        return -(-count // self._world.size) if count and self.shared else count

    def sample_count(self) -> int | None:
        return self.order.index_count() if self.shared and self.order.collated else None

    def selection(self) -> Hashable:
        if not self.shared:
            return None
        samplers = nested_samplers(
            self.loader.batch_sampler if self.order.collated else self.loader.sampler
        )
        return tuple(map(_selection, [self.loader.dataset, *samplers]))

    def close(self) -> None:
        stop_workers(self._iterator)
        self._iterator = None
        if self._pool is not None:
            self._pool._iterator = None


def _selection(part: Any) -> Hashable:
    """Of a dataset or a sampler, as far as that shows without loading a sample."""
    if isinstance(part, ConcatDataset):
        return tuple(map(_selection, part.datasets))
    if isinstance(part, Subset | SubsetRandomSampler):
        keys: Any = part.indices
        listed = repr(keys.tolist() if hasattr(keys, "tolist") else list(keys))
        return zlib.crc32(listed.encode()), _selection(getattr(part, "dataset", None))
    return length_of(part) if isinstance(part, Dataset) else None


class _Requests:
    """The pool's sampler. It remembers what was sent, since workers return the batch alone."""

    def plan(self, requests: Iterator[Request]) -> None:
        self._planned = requests
        self.sent: deque[Request] = deque()

    def __iter__(self) -> Iterator[Request]:
        for request in self._planned:
            self.sent.append(request)
            yield request


def _unchanged(batch: Any) -> Any:
    return batch


class OpaqueSource(Source):
    """Any other iterable. It is taken as this rank's share, and positions count batches."""

    def __init__(self, loader: Any, world: World, seed: int, name: str) -> None:
        super().__init__(loader, world, seed, name)
        size = getattr(loader, "batch_size", None)
        self.batch_size = size if isinstance(size, int) else None
        self.stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._one_shot = isinstance(loader, Iterator)
        self._parts = [loader]
        if isinstance(loader, DataLoader):
            self._parts += [loader.dataset, loader.sampler, *nested_samplers(loader.batch_sampler)]
        self.announcer = Announcer(self._parts)
        self._latest: tuple[int, Any] | None = None
        self._iterator: Any = None

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[Loaded]:
        rank, size = self._world.rank, self._world.size
        stream = seeding.derive(self._seed, "iterable", number, rank)
        restored = saved is not None and self.stateful
        if restored and not position:
            self.restore_finished(saved)
        self._begin(number, saved if restored and position else None)
        if restored and position and getattr(self.loader, "num_workers", 0) and self._world.is_main:
            log.warning(
                "%s resumes its workers' random numbers only if its state has them.", self.name
            )
        first = position if restored else 0
        if self._latest is not None and number == 0 and not restored:
            # An earlier fit has drawn from this one-shot iterator, and read one batch ahead.
            index, batch = self._latest
            if index >= position:
                self._iterator = itertools.chain([batch], self._iterator)
            first = min(position, index + 1)
        if first < position and self._world.is_main:
            log.warning(
                "%s has no state_dict, so resuming replays %d batches.", self.name, position
            )
        try:
            for index in itertools.count(first):
                seeding.seed_loading(seeding.nth(stream, index))
                try:
                    batch = next(self._iterator)
                except StopIteration:
                    self._latest = None
                    return
                if self._one_shot:
                    self._latest = index, batch
                if index >= position:
                    yield Loaded(batch, 1, None, (index - position) * size + rank, None)
        finally:
            # Persistent workers too: their random state would carry over, and cannot be saved.
            self.close()

    def _begin(self, number: int, saved: Any) -> None:
        loader = self.loader
        # The same on every rank, for iterables that shuffle first and then take their share.
        seed = seeding.derive(self._seed, "order", number)
        self.announcer.announce(self._parts, number, seed)
        if saved is not None:
            loader.load_state_dict(saved)
        seeding.seed_loading(seed)
        self._iterate()

    def _iterate(self) -> None:
        loader = self.loader
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            self._iterator = iter(loader)
            return
        # As without workers, what `__iter__` draws before it returns is the same on all ranks.
        begin = getattr(type(loader.dataset), "__iter__", None)
        eager = isinstance(loader.dataset, IterableDataset) and not isgeneratorfunction(begin)
        self._iterator = start_workers(loader, 0 if eager else self._world.rank)

    def restore_finished(self, saved: Any) -> None:
        if not self.stateful:
            return
        self.loader.load_state_dict(saved)
        if isinstance(self.loader, DataLoader):  # StatefulDataLoader loads only when iterated.
            self._iterate()
            self.close()

    def loader_state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self.stateful else None

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not None and isinstance(self.loader, DataLoader):
            stop_workers(iterator)
            if self.loader.persistent_workers:
                self.loader._iterator = None
