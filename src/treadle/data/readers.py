"""A reader gives this rank's batches of one pass over a loader, from any position."""

import copy
import io
import itertools
import logging
from collections.abc import Callable, Hashable, Iterator
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle.data.order import PassStarter, epoch_listeners, length_of, nested_samplers
from treadle.distributed.world import World, before_fork
from treadle.errors import ConfigError
from treadle.system import seeding, signals, torch_private
from treadle.system.snapshot import Snapshot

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


class Reader:
    """For any iterable. It is taken as this rank's share, and positions count batches."""

    #: Whether ranks are dealt batches of one order, so that a position means the same to all.
    shared = False
    #: Whether a pass may depend on those that the loader has made before.
    remembers = False
    #: Under `global_batch`, how many batches all ranks together take in a step.
    batches_per_step: int | None = None

    def __init__(self, loader: Any, world: World, seed: int, name: str) -> None:
        self.loader, self.name = loader, name
        self._world, self._seed = world, seed
        size = getattr(loader, "batch_size", None)
        self.batch_size = size if isinstance(size, int) else None
        #: What says where the loader stands: the loader itself, its dataset, or nothing.
        self._holder = loader if _has_state(loader) else own_state_holder(loader)
        self.stateful = self._holder is not None
        self._one_shot = isinstance(loader, Iterator)
        self._parts = [loader]
        if isinstance(loader, DataLoader):
            self._parts += [loader.dataset, loader.sampler, *nested_samplers(loader.batch_sampler)]
        self.starter = PassStarter(self._parts)
        #: Of a one-shot iterator: how many of its batches were used, and those read beyond them.
        self._used = 0
        self._unused: list[Any] = []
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
        if restored:
            self._unused = []
        elif self._one_shot and number == 0:  # An earlier fit may have drawn from it.
            first = min(position, self._used)
        if first < position and self._world.is_main:
            log.warning(
                "%s has no state_dict, so resuming replays %d batches.", self.name, position
            )
        try:
            for index in itertools.count(first):
                seeding.seed_loading(seeding.nth(stream, index))
                try:
                    batch = self._unused.pop(0) if self._unused else next(self._iterator)
                except StopIteration:
                    return
                self._used = index + 1
                if index >= position:
                    yield Loaded(batch, 1, None, (index - position) * size + rank, None)
        finally:
            # Persistent workers too: their random state would carry over, and cannot be saved.
            self.close()

    def give_back(self, unused: list[Loaded]) -> None:
        """Batches that were read ahead, which a one-shot iterator could not give again."""
        if self._one_shot:
            self._unused[:0] = [loaded.batch for loaded in unused]
            self._used -= len(unused)

    def _begin(self, number: int, saved: Any) -> None:
        # The same on every rank, for iterables that shuffle first and then take their share.
        seed = seeding.derive(self._seed, "order", number)
        self.starter.start(self._parts, number, seed)
        for dataset in epoch_listeners(self.loader.dataset) if len(self._parts) > 1 else ():
            if dataset is not self.loader.dataset:
                dataset.set_epoch(number)
        if saved is not None:
            self._holder.load_state_dict(saved)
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

    def batch_count(self) -> int | None:
        """Batches in a pass for the rank that has most, as far as the loader says."""
        return length_of(self.loader)

    def dealt_count(self) -> int | None:
        """Batches in a pass over all ranks, if they are dealt from one order."""
        return None

    @property
    def can_repeat(self) -> bool:
        """Whether a pass can be read again, without any effect on later ones."""
        return not (self._one_shot or self.stateful or self.remembers)

    @property
    def has_plain_state(self) -> bool:
        """Whether its state can be taken and loaded between passes, without beginning one."""
        return self.stateful and not isinstance(self._holder, DataLoader)

    def sample_count(self) -> int | None:
        """Samples in a pass over all ranks, if that is known."""
        return None

    def selection(self) -> tuple[Hashable, ...] | None:
        """Stands for which samples it draws from, if all ranks must have the same."""
        return None

    def begin_at(self, number: int) -> None:
        """The passes before this one were another loader's."""

    def restore_finished(self, saved: Any) -> None:
        """Bring the loader to the end of a pass, so that the next begins as any other."""
        if not self.stateful:
            return
        self._holder.load_state_dict(saved)
        if isinstance(self._holder, DataLoader):  # StatefulDataLoader loads only when iterated.
            self._iterate()
            self.close()

    def loader_state(self) -> Any:
        return copy.deepcopy(self._holder.state_dict()) if self.stateful else None

    def snapshot(self) -> Snapshot:
        """Where the user's loader stands, for reading that is no part of the run."""
        if self._one_shot:
            raise ConfigError(f"{self.name} is a one-shot iterator, which this would use up.")
        if not self.stateful:
            return Snapshot()
        return Snapshot().on_restore(self._holder.load_state_dict, self.loader_state())

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not None and isinstance(self.loader, DataLoader):
            torch_private.stop_workers(self.loader, iterator, at_once=signals.is_leaving())


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def own_state_holder(loader: Any) -> Any:
    """A DataLoader's dataset, if it has a state that moves in this process and can be saved."""
    dataset = loader.dataset if isinstance(loader, DataLoader) and not loader.num_workers else None
    if not _has_state(dataset) or isinstance(dataset, torch.nn.Module):
        return None
    try:
        torch.save(dataset.state_dict(), file := io.BytesIO())  # type: ignore[union-attr]
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # Its method may be for another use. Replaying still works.
        return None
    return dataset


class _WorkerStart:
    """Runs first in each worker, and then the user's own `worker_init_fn`."""

    def __init__(self, users: Callable[[int], None] | None, rank: int, dataset: Any) -> None:
        self._users, self._rank, self._dataset = users, rank, dataset

    def __call__(self, worker: int) -> None:
        signals.shield_worker()
        if self._rank:
            seeding.seed_host(seeding.nth(torch.initial_seed(), self._rank))
        if self._dataset is not None:
            object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)
        if self._users is not None:
            self._users(worker)


def start_workers(loader: DataLoader[Any], rank: int = 0, dataset: Any = None) -> Any:
    """`iter(loader)`, with workers that outlive a signal to the job.

    Their random numbers differ with `rank`. If the loader's dataset wraps the user's, pass that as
    `dataset`, and `get_worker_info` will show it.
    """
    before_fork()
    users = loader.worker_init_fn
    loader.worker_init_fn = _WorkerStart(users, rank, dataset)
    try:
        with signals.blocked():
            return iter(loader)
    finally:
        loader.worker_init_fn = users
