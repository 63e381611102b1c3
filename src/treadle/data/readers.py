"""A reader gives this rank's batches of one pass over a loader, from any position."""

import contextlib
import copy
import importlib
import io
import itertools
import logging
import multiprocessing
from collections.abc import Callable, Hashable, Iterator
from inspect import isgeneratorfunction, ismethod
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from treadle.data import batches
from treadle.data.batches import LoadedBatch
from treadle.data.by_length import ByLength
from treadle.data.sampling import PassStarter, epoch_listeners, length_of, nested_samplers
from treadle.data.slices import take_rows
from treadle.distributed.world import World, before_fork, block_of
from treadle.errors import ConfigError
from treadle.system import seeding, signals, torch_private
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)
#: Equal batches before two streams count as the same. Shares may begin alike, as with silence.
_COMPARED = 8


class Reader:
    """Reads any iterable. Its positions count this rank's batches."""

    #: Whether ranks are dealt batches of one order, so that a position means the same to all.
    shared = False
    #: Whether a pass may depend on those that the loader has made before.
    remembers = False
    #: Under `global_batch`, how many batches all ranks together take in a step.
    batches_per_step: int | None = None
    #: Whether a rank's batches of a step are neighbours, as a sum in a fixed order needs them.
    deals_in_blocks = False
    is_listed = is_endless = False
    #: Whether it gives every rank the same batches, which are then dealt. None until that is known.
    is_dealt: bool | None = None
    #: The samples of the next batch that were used before a resume at another batch size.
    cut = 0
    #: The first batch of a pass that a resume has had to replay, until it has been looked at.
    first_replayed: LoadedBatch | None = None

    def __init__(
        self, loader: Any, world: World, seed: int, name: str, starter: PassStarter | None = None
    ) -> None:
        self.loader, self.name = loader, name
        self._world, self._seed = world, seed
        size = getattr(loader, "batch_size", None)
        self.batch_size = size if isinstance(size, int) else None
        collate = getattr(loader, "collate_fn", None)
        self.by_length = collate if isinstance(collate, ByLength) else None
        #: What says where the loader stands: the loader itself, its dataset, or nothing.
        self._holder = loader if _has_state(loader) else own_state_holder(loader)
        self.stateful = self._holder is not None
        self._one_shot = isinstance(loader, Iterator)
        self._parts = [] if type(loader) in (list, tuple) else [loader]  # A list draws nothing.
        if isinstance(loader, DataLoader):
            self._parts += [loader.dataset, loader.sampler, *nested_samplers(loader.batch_sampler)]
        self.starter = starter or PassStarter(self._parts)
        #: A one-shot iterator needs a count of its used batches, and those that were read beyond
        #: them.
        self._used = 0
        self._unused: list[Any] = []
        self._iterator: Any = None
        #: A pass that `share_out` has begun, with the batches that it has compared put back.
        self._begun: tuple[int, Iterator[Any]] | None = None
        stream = loader.dataset if isinstance(loader, DataLoader) else loader
        is_here = stream is loader or (
            isinstance(stream, IterableDataset) and not loader.num_workers
        )
        self.holds_model = is_here and _holds_model(stream)
        #: Any other stream may make its batches from the latest weights.
        self.may_read_ahead = isinstance(loader, list | tuple | DataLoader) and not self.holds_model

    def compare(self) -> None:
        """Compare a newly opened reader with the other ranks' readers.

        Only a list can be looked at beforehand.
        """
        if type(loader := self.loader) in (list, tuple):
            some = [*loader[:_COMPARED], *loader[:: 1 + len(loader) // _COMPARED], *loader[-1:]]
            digests = list(map(batches.digest, some))
            self.is_dealt = len({*self._world.gather((len(loader), *digests))}) == 1 and any(
                digests
            )

    def share_out(self, number: int = 0, has_begun: bool = False) -> None:
        """Find out whether ranks or workers give the same batches, before pass `number` is read.

        All ranks must call it. It reads on only while they do. One that `has_begun` is left alone.
        """
        world, workers = self._world, getattr(self.loader, "num_workers", 0)
        if self.shared or self.is_dealt is not None or type(self) is not Reader:
            return
        self.is_dealt = False
        if has_begun or (world.size == 1 and workers < 2):
            return
        source, seen, failures = self._read(number, 0, None), list[Any](), list[BaseException]()

        def digest(index: int) -> int | None:
            try:
                seen.extend(itertools.islice(source, index + 1 - len(seen)))
            except (Exception, signals.Interrupted) as error:  # The error is raised in its turn.
                failures.append(error)
            return batches.digest(seen[index]) if index < len(seen) else None

        is_alike = world.size > 1
        for index in range(_COMPARED if is_alike else 0):
            digests = set(world.gather(digest(index)))
            if not (is_alike := len(digests) == 1) or None in digests:
                break
        self.is_dealt = is_alike and any(map(batches.digest, seen))
        rounds = (
            {digest(n * workers + worker) for worker in range(workers)} for n in range(_COMPARED)
        )
        repeats = workers > 1 and all(len(of_round) == 1 for of_round in rounds)
        repeats = repeats and any(map(batches.digest, seen))
        self._begun = number, _replayed(seen, failures, source)
        if world.max([repeats])[0]:
            raise ConfigError(
                f"each worker of {self.name} gives the same samples. Have the dataset take each "
                "worker's share, by torch.utils.data.get_worker_info(), or use one worker."
            )

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[LoadedBatch]:
        rank, size = self._world.rank, self._world.size
        # Where the batches are dealt, the loader has given those of the other ranks too.
        stride = size if self.is_dealt else 1
        read = (position - 1) * stride + (rank if self.is_dealt else 0) + 1 if position else 0
        begun, self._begun = self._begun, None
        if begun and begun[0] == number and saved is None:
            source: Iterator[Any] = itertools.islice(begun[1], read, None)
        else:
            source = self._read(number, read, saved)
        start = (stride - 1 if position else rank) if self.is_dealt else 0
        collate = getattr(self.loader, "collate_fn", None) if self.batch_size else None
        is_default = collate is default_collate
        try:
            for index, batch in enumerate(itertools.islice(source, start, None, stride)):
                if self.cut and not index:
                    count, rows = batches.sample_count(batch), slice(self.cut, None)
                    rest = take_rows(batch, rows, count, None if is_default else {})
                    batch = rest if self.cut < (count or 0) else None
                samples = 0 if batch is None else None
                is_own = collate and not is_default
                if is_own and self.batch_size in (batches.possible_counts(batch) or ()):
                    samples = self.batch_size
                yield LoadedBatch(batch, 1, samples, index * size + rank, None, is_default)
        finally:
            # Persistent workers too: their random state would carry over, and cannot be saved.
            self.close()

    def _read(self, number: int, position: int, saved: Any) -> Iterator[Any]:
        """The loader's own batches, after the first `position`."""
        if type(self.loader) in (list, tuple):  # Nothing is drawn, so nothing needs a seed.
            if position and self.loader and not self.is_dealt:
                self.first_replayed = LoadedBatch(self.loader[0], 1, None, 0, None)
            return itertools.islice(self.loader, position, None)
        return self._read_stream(number, position, saved)

    def _read_stream(self, number: int, position: int, saved: Any) -> Iterator[Any]:
        stream = seeding.derive(self._seed, "iterable", number, self._world.rank)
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
        calls: list[int] = []
        for index in itertools.count(first):
            seeding.seed_loading(seeding.nth(stream, index))
            is_watched = self.holds_model and first < position and index <= position
            try:
                with _noting_calls(calls, index) if is_watched else contextlib.nullcontext():
                    batch = self._unused.pop(0) if self._unused else next(self._iterator)
            except StopIteration:
                return
            if calls and calls[-1] < index == position:
                raise ConfigError(
                    f"{self.name} keeps what the model made under earlier weights, which a resume "
                    "cannot make again. Use OnPolicyTrainer, or give it state_dict and "
                    "load_state_dict."
                )
            self._used = index + 1
            if index >= position:
                yield batch
            elif index == 0 and not self.is_dealt:
                self.first_replayed = LoadedBatch(batch, 1, None, 0, None)

    def turns(self, accumulate: int = 1) -> range:
        """This rank's places among the batches that all ranks take in a step."""
        rank, size = self._world.rank, self._world.size
        count = self.batches_per_step or accumulate * size
        if self.deals_in_blocks:
            return block_of(rank, size, count)
        return range(rank, count, size)

    def _own_turns(self) -> tuple[range, int]:
        """This rank's places in each round of dealing, and the number of batches in a round."""
        return self.turns(), self.batches_per_step or self._world.size

    def restart_workers(self) -> None:
        """Restart the workers in the middle of a pass, so that they see what a hook has changed."""

    def give_back(self, unused: list[LoadedBatch]) -> None:
        """Batches that were read ahead, which a one-shot iterator could not give again."""
        if self._one_shot and not self.is_dealt:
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
        count = length_of(self.loader)
        return -(-count // self._world.size) if count and self.is_dealt else count

    def dealt_count(self) -> int | None:
        """Batches in a pass over all ranks, if they are dealt from one order."""
        return length_of(self.loader) if self.is_dealt else None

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
        """A value that stands for the samples that the loader draws from, if all ranks must have
        the same.
        """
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


def _replayed(seen: list[Any], failures: list[BaseException], rest: Iterator[Any]) -> Iterator[Any]:
    while seen:
        yield seen.pop(0)
    for failure in failures:
        raise failure
    yield from rest


def _noting_calls(calls: list[int], index: int) -> Any:
    def note(module: torch.nn.Module, arguments: Any) -> None:
        if any(param.requires_grad for param in module.parameters(recurse=False)):
            calls.append(index)

    return torch.nn.modules.module.register_module_forward_pre_hook(note)


def _holds_model(stream: Any) -> bool:
    """Whether a stream holds a model, or a method that may reach one, as a stream of an agent's
    experience does.
    """
    held = list(getattr(stream, "__dict__", {}).values())
    held += [inner for value in held for inner in getattr(value, "__dict__", {}).values()]
    return any(
        ismethod(x) or (isinstance(x, torch.nn.Module) and any(True for _ in x.parameters()))
        for x in held
    )


def _has_shuffle_buffer(part: Any) -> bool:
    """The state of a stream from Hugging Face's datasets leaves that out."""
    held = vars(part) if type(part).__module__.startswith("datasets.") else {}
    inner = [held.get("_ex_iterable"), held.get("ex_iterable"), *held.get("ex_iterables", ())]
    return "buffer_size" in held or any(map(_has_shuffle_buffer, filter(None, inner)))


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def own_state_holder(loader: Any) -> Any:
    """A DataLoader's dataset, if it has a state that moves in this process and can be saved."""
    dataset = loader.dataset if isinstance(loader, DataLoader) and not loader.num_workers else None
    if (
        not _has_state(dataset)
        or isinstance(dataset, torch.nn.Module)
        or _has_shuffle_buffer(dataset)
    ):
        return None
    try:
        torch.save(dataset.state_dict(), file := io.BytesIO())  # type: ignore[union-attr]
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # The dataset's method may be for another use. Replaying still works.
        return None
    return dataset


class _WorkerStart:
    """Runs first in each worker, and then the user's own `worker_init_fn`."""

    def __init__(self, users: Callable[[int], None] | None, rank: int, dataset: Any) -> None:
        self._users, self._rank, self._dataset = users, rank, dataset

    def __call__(self, worker: int) -> None:
        signals.shield_worker()
        if self._rank:
            seeding.seed_all(seeding.nth(torch.initial_seed(), self._rank))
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
    context = loader.multiprocessing_context or multiprocessing
    # A fork server that starts later would keep the signals blocked for life.
    if context.get_start_method() == "forkserver":
        importlib.import_module("multiprocessing.forkserver").ensure_running()
    users = loader.worker_init_fn
    loader.worker_init_fn = _WorkerStart(users, rank, dataset)
    try:
        with signals.blocked():
            return iter(loader)
    finally:
        loader.worker_init_fn = users
