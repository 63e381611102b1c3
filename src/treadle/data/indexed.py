"""Reads a plain DataLoader by index, so that its order and its augmentation can be repeated."""

import copy
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from treadle.data import batches, sampling
from treadle.data.batches import LoadedBatch
from treadle.data.readers import Reader, own_state_holder, start_workers
from treadle.data.sampling import Order, epoch_listeners, length_of, nested_samplers
from treadle.distributed.world import World
from treadle.system import seeding, signals, torch_private
from treadle.system.snapshot import Snapshot

Rows = NDArray[np.int64]
Columns = tuple[Tensor, ...] | dict[str, Tensor]
# The pass that each dataset last heard of. Validation may share one with training.
_announced: dict[int, int] = {}


class Request(NamedTuple):
    indices: list[Any]
    seed: int
    pass_number: int
    turn: int


class IndexedReader(Reader):
    """Takes indices from the loader's sampler, and loads them here or in its own worker pool."""

    shared = True

    def __init__(self, loader: DataLoader[Any], world: World, seed: int, name: str) -> None:
        self.order = Order(loader, world.size, seed)
        super().__init__(loader, world, seed, name, self.order.starter)
        self.is_listed = self.order.is_listed
        self._has_default_collate = self.order.collated and loader.collate_fn is default_collate
        self._restarts = False
        self.batch_size = self.order.batch_size if self.order.collated else None
        #: Whether each item of a batch of one may be a list of indices, and so a batch itself.
        self._may_list = self.batch_size == 1
        if self._may_list and hasattr(loader.sampler, "batch_size"):
            self.batch_size = None
        self.remembers = self.order.remembers
        self._holder = own_state_holder(loader) if self._holder is loader else self._holder
        self.stateful = self._holder is not None
        self._fetcher = Fetcher(loader, reseeds=not self.stateful)
        self._requests = _Requests()
        self._pool = self._make_pool(self._fetcher, self._requests) if loader.num_workers else None

    def _make_pool(self, fetcher: "Fetcher", requests: Any, **options: Any) -> DataLoader[Any]:
        kept = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        kept += ("multiprocessing_context", "persistent_workers")  # type: ignore[assignment]
        return DataLoader(
            fetcher,
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seeding.derive(self._seed, self._world.rank)),
            **{name: getattr(self.loader, name) for name in kept} | options,
        )

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[LoadedBatch]:
        if saved is not None and self._holder is not None:
            self._holder.load_state_dict(saved)
        self._fetcher.begin_pass(number)
        requests = self._deal(number, position)
        if self._pool is None:
            pairs: Iterable[Any] = ((request, self._fetcher[request]) for request in requests)
        else:
            pairs = self._from_workers(requests)
        rank, size = self._world.rank, self._world.size
        for request, batch in pairs:
            number = request.turn if self.shared else request.turn * size + rank
            yield self.describe(batch, request.indices, number)

    def describe(self, batch: Any, indices: list[Any], number: int) -> LoadedBatch:
        """Count the samples of a batch that was made from these indices."""
        if self._has_default_collate and not self._may_list:
            return LoadedBatch(batch, len(indices), len(indices), number, indices, True)
        is_listed = self._may_list and isinstance(indices[0], list | np.ndarray)
        samples = len(indices[0] if is_listed else indices) if self.order.collated else None
        if batch is None or (samples and not (self._has_default_collate or is_listed)):
            samples = batches.survivors(batch, samples or 0)
        return LoadedBatch(batch, len(indices), samples, number, indices, self._has_default_collate)

    def load_samples(self, groups: list[list[Any]]) -> list[list[Any]]:
        """Load the samples of each group of indices, without collating them.

        This moves no position.
        """
        if self.stateful or not self.order.collated or isinstance(groups[0][0], list | np.ndarray):
            raise ValueError("the loader's samples cannot be loaded out of turn")
        fetcher = Fetcher(self.loader, reseeds=True, collate=list)
        requests = [
            Request(indices, self._seed, self._fetcher.pass_number or 0, 0) for indices in groups
        ]
        if self._pool is None:
            return [fetcher[request] for request in requests]
        # A dataset may open files that must not be shared with the workers of later epochs.
        pool = self._make_pool(fetcher, requests, num_workers=1, persistent_workers=False)
        return list(start_workers(pool, dataset=self.loader.dataset))

    def _from_workers(self, requests: Iterator[Request]) -> Iterator[tuple[Request, Any]]:
        assert self._pool is not None
        self._requests.plan(requests)
        while True:
            self._restarts = False
            self._iterator = start_workers(self._pool, dataset=self.loader.dataset)
            for batch in self._iterator:
                yield self._requests.sent.popleft(), batch
                if self._restarts:
                    break
            else:
                return
            self.close()

    def restart_workers(self) -> None:
        self._restarts = True

    def compare(self) -> None:
        """Samplers that give the ranks other indices have made their shares."""
        drawn = self._world.gather(self.order.first_indices())
        sampler = nested_samplers(self.order.sampler)[-1]
        self.shared = all(theirs == drawn[0] for theirs in drawn)
        if isinstance(sampler, SubsetRandomSampler) and not self.shared:
            # If the shares overlap, the ranks have split the data at random, each in its own way.
            shares = self._world.gather({int(index) for index in sampler.indices})
            self.shared = len(set().union(*shares)) < sum(map(len, shares))
        self.shared &= not self.order.declares_share

    def begin_at(self, number: int) -> None:
        self.order.begin_at(number)

    def _deal(self, number: int, position: int) -> Iterator[Request]:
        """This rank's requests. Each is seeded by the position of its first sample in the pass."""
        stream = seeding.derive(self._seed, "batch", number, 0 if self.shared else self._world.rank)
        turns, count = self._own_turns() if self.shared else (range(1), 1)
        for turn, indices in enumerate(self.order.batches(number, position) if turns else ()):
            if turn % count in turns:
                yield Request(indices, seeding.nth(stream, position), number, turn)
            position += len(indices)

    def snapshot(self) -> Snapshot:
        """A sampler has no state to load back, so a copy of it is used from here on."""
        dataset = self.loader.dataset
        self.order.sampler = copy.deepcopy(self.order.sampler, {id(dataset): dataset})
        return super().snapshot()

    def batch_count(self) -> int | None:
        count = self.order.batch_count()
        return -(-count // self._world.size) if count and self.shared else count

    def dealt_count(self) -> int | None:
        return self.order.batch_count() if self.shared else None

    def sample_count(self) -> int | None:
        return self.order.index_count() if self.shared and self.batch_size else None

    def selection(self) -> tuple[Hashable, ...] | None:
        if not self.shared:
            return None
        samplers = nested_samplers(
            self.loader.batch_sampler if self.order.collated else self.loader.sampler
        )
        return tuple(map(_selection, [self.loader.dataset, *samplers]))

    def close(self) -> None:
        if self._pool is not None:
            torch_private.stop_workers(self._pool, self._iterator, at_once=signals.is_leaving())
        self._iterator = None


def _selection(part: Any) -> Hashable:
    """Describe which samples a dataset or a sampler selects, as far as that shows without loading
    any.
    """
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
        yield from list(self.sent)  # New workers are asked for what the old ones had not given.
        for request in self._planned:
            self.sent.append(request)
            yield request


def _unchanged(batch: Any) -> Any:
    return batch


class Fetcher(Dataset[Any]):
    """A dataset whose items are whole batches. It pickles, for spawned workers."""

    def __init__(self, loader: DataLoader[Any], reseeds: bool, collate: Any = None) -> None:
        """With `reseeds`, the generators that the dataset keeps are seeded for each batch."""
        self.dataset: Any = loader.dataset
        self._reseeds = reseeds
        #: These are looked for at a pass's first batch, since a worker's `worker_init_fn` may make
        #: some.
        self._generators: list[Any] | None = None
        self._collate = collate or loader.collate_fn
        self._collated = loader.batch_sampler is not None
        self._fetches_many = _fetches_many(type(self.dataset))
        # In a worker, torch's collation stacks straight into shared memory.
        self._stacks = self._collate is default_collate and not loader.num_workers
        self.pass_number: int | None = None
        self._listeners: list[Any] = []
        self._gather: tuple[Columns, Rows | None] | None = None

    def begin_pass(self, number: int) -> None:
        self.pass_number = number
        self._listeners = epoch_listeners(self.dataset)
        for dataset in self._listeners:
            dataset.set_epoch(number)
            _announced[id(dataset)] = number
        self._generators = None if self._reseeds else []
        plain = self._collated and self._collate is default_collate
        self._gather = _underlying_tensors(self.dataset) if plain else None

    def __getitem__(self, request: Request) -> Any:
        indices, seed, number, _ = request
        if number != self.pass_number or (
            self._listeners and {_announced.get(id(x)) for x in self._listeners} != {number}
        ):
            self.begin_pass(number)
        if self._gather is not None:
            tensors, lookup = self._gather
            rows = np.array(indices, dtype=np.int64)
            rows = rows if lookup is None else lookup[rows]
            return _rows_of(tensors, torch.from_numpy(rows))
        seeding.seed_loading(seed)
        dataset = self.dataset
        if self._generators is None:
            self._generators = list(sampling.find_generators([dataset, self._collate]).values())
        for place, generator in enumerate(self._generators, 1):
            sampling.seed_generator(generator, seeding.nth(seed ^ 0x2545F491, place))
        if not self._collated:
            return self._collate(dataset[indices[0]])
        if self._fetches_many:
            return self._collate(dataset.__getitems__(indices))
        samples = [dataset[index] for index in indices]
        # Most samples are tuples of plain tensors, which need none of torch's dispatch by type.
        if self._stacks and type(samples[0]) is tuple and {*map(type, samples[0])} == {Tensor}:
            try:
                return [torch.stack(column) for column in zip(*samples, strict=True)]
            except (RuntimeError, TypeError, ValueError):  # Torch's collation says what is wrong.
                pass
        return self._collate(samples)


def _rows_of(tensors: Columns, rows: Tensor) -> Any:
    if isinstance(tensors, dict):
        return dict(zip(tensors, _rows_of(tuple(tensors.values()), rows), strict=True))
    try:
        return [tensor.index_select(0, rows) for tensor in tensors]
    except (IndexError, RuntimeError):  # Slower, but takes negative rows and other devices.
        return [tensor[rows] for tensor in tensors]


def _fetches_many(kind: type) -> bool:
    """An inherited `__getitems__` would bypass a subclass's own `__getitem__`."""
    for cls in kind.__mro__:
        if "__getitems__" in vars(cls):
            return vars(cls)["__getitems__"] is not None
        if "__getitem__" in vars(cls):
            return False
    return False


def _underlying_tensors(dataset: Any) -> tuple[Columns, Rows | None] | None:
    """The tensors behind a TensorDataset, a StackDataset or Subsets of one, and their rows."""

    def behaves_as(base: type) -> bool:
        return isinstance(dataset, base) and all(
            getattr(type(dataset), name, None) is getattr(base, name, None)
            for name in ("__getitem__", "__getitems__")
        )

    lookup: Rows | None = None
    while behaves_as(Subset):
        rows = torch.as_tensor(dataset.indices, dtype=torch.long, device="cpu").numpy()
        lookup = rows if lookup is None else rows[lookup]
        dataset = dataset.dataset
    if not (behaves_as(TensorDataset) or behaves_as(StackDataset)):
        return None
    columns = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets
    tensors = columns.values() if isinstance(columns, dict) else columns
    dense = all(isinstance(t, Tensor) and t.layout == torch.strided for t in tensors)
    return (columns, lookup) if dense else None
