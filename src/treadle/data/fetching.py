"""Loads one batch from its indices, in whichever process is asked."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from treadle.system import seeding, signals

Rows = NDArray[np.int64]
Columns = tuple[Tensor, ...] | dict[str, Tensor]
# The pass that each dataset last heard of. Validation may share one with training.
_announced: dict[int, int] = {}


class Request(NamedTuple):
    indices: list[Any]
    seed: int
    pass_number: int


class Fetcher(Dataset[Any]):
    """A dataset whose items are whole batches. It pickles, for spawned workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._collated = loader.batch_sampler is not None
        self._fetches_many = _fetches_many(type(self.dataset))
        self._pass_number: int | None = None
        self._gather: tuple[Columns, Rows | None] | None = None

    def begin_pass(self, number: int) -> None:
        self._pass_number = number
        if callable(getattr(self.dataset, "set_epoch", None)):
            self.dataset.set_epoch(number)
        _announced[id(self.dataset)] = number
        plain = self._collated and self._collate is default_collate
        self._gather = _underlying_tensors(self.dataset) if plain else None

    def __getitem__(self, request: Request) -> Any:
        indices, seed, number = request
        if number != self._pass_number or number != _announced.get(id(self.dataset)):
            self.begin_pass(number)
        if self._gather is not None:
            tensors, lookup = self._gather
            rows = np.array(indices, dtype=np.int64)
            rows = rows if lookup is None else lookup[rows]
            return _rows_of(tensors, torch.from_numpy(rows))
        seeding.seed_loading(seed)
        dataset = self.dataset
        if not self._collated:
            return self._collate(dataset[indices[0]])
        if self._fetches_many:
            return self._collate(dataset.__getitems__(indices))
        return self._collate([dataset[index] for index in indices])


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


class WorkerStart:
    """Runs first in each worker, and then the user's own `worker_init_fn`."""

    def __init__(self, users: Callable[[int], None] | None, rank: int) -> None:
        self._users, self._rank = users, rank

    def __call__(self, worker: int) -> None:
        signals.shield_worker()
        if self._rank:
            seeding.seed_host(seeding.nth(torch.initial_seed(), self._rank))
        info = torch.utils.data.get_worker_info()
        if info is not None and isinstance(info.dataset, Fetcher):
            object.__setattr__(info, "dataset", info.dataset.dataset)  # Users expect their own.
        if self._users is not None:
            self._users(worker)


def start_workers(loader: DataLoader[Any], rank: int = 0) -> Any:
    """`iter(loader)`, with workers that outlive a signal to the job. End with `stop_workers`.

    Their random numbers differ with `rank`.
    """
    users = loader.worker_init_fn
    loader.worker_init_fn = WorkerStart(users, rank)
    try:
        with signals.blocked():
            return iter(loader)
    finally:
        loader.worker_init_fn = users


def stop_workers(iterator: Any) -> None:
    """Torch leaves this to the garbage collector, which a held traceback can delay for ever."""
    if hasattr(iterator, "_shutdown_workers"):
        with contextlib.suppress(RuntimeError):  # A worker that died has been reported already.
            iterator._shutdown_workers()
        for worker in iterator._workers:
            if worker.is_alive():
                with contextlib.suppress(RuntimeError):
                    worker.kill()
                    worker.join()
