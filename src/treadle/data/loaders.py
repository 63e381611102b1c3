"""Opens whatever is passed as a loader: a DataLoader, a function, nothing, or a dict of those."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from treadle.config import TrainConfig
from treadle.config.length import RunLength
from treadle.data import batches
from treadle.data.batches import LoadedBatch
from treadle.data.by_length import refuse_pieces
from treadle.data.fingerprints import datasets_differ
from treadle.data.indexed import IndexedReader
from treadle.data.readers import Reader
from treadle.data.sampling import length_of
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.system import seeding, torch_private
from treadle.system.snapshot import Snapshot


def make_reader(loader: Any, world: World, seed: int, name: str) -> Reader:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise ConfigError(f"{name} must be a DataLoader or an iterable of batches, not {loader!r}.")
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise ConfigError(f"{name} is a dataset. Wrap it: DataLoader(dataset, batch_size=...).")
    plain = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and torch_private.iterates_as_usual(loader)
    )
    return (IndexedReader if plain else Reader)(loader, world, seed, name)


def open_training(loader: Any, world: World, seed: int, name: str = "train_loader") -> Reader:
    """Open a training loader, which may also be a function, None, or a dict of loaders."""
    is_called = loader is None or (callable(loader) and not isinstance(loader, Iterable | Dataset))
    if not (is_called or isinstance(loader, Mapping)):
        return open_reader(loader, world, seed, name)

    if is_called:
        return CalledReader(loader, world, seeding.derive(seed, name), name)
    if not loader:
        raise ConfigError(f"{name} is an empty dict.")
    readers = {key: open_training(x, world, seed, f"{name}[{key!r}]") for key, x in loader.items()}
    return JointReader(loader, readers, world, name)


def open_reader(loader: Any, world: World, seed: int, name: str) -> Reader:
    """A reader that the ranks have compared, so all of them must call this."""
    reader = make_reader(loader, world, seeding.derive(seed, name), name)
    if world.size > 1:
        reader.compare()
        if reader.shared and datasets_differ(reader, world):
            raise ConfigError(
                f"the ranks have different datasets or splits for {name}, and each would take "
                "only a share of its own. Build the same one on every rank, with random_split and "
                "random data seeded. If each rank holds its own share, say so with "
                "sampler=DistributedSampler(dataset, num_replicas=1, rank=0)."
            )
    reader.starter.compare(world, reader.shared)
    return reader


@contextlib.contextmanager
def open_sets(loaders: Any, world: World, seed: int = 0) -> Iterator[dict[str, Reader]]:
    """The run's seed has no say by default, so that all runs are scored on the same data."""
    with contextlib.ExitStack() as stack:
        readers = {}
        for name, loader in named_sets(loaders).items():
            readers[name] = open_reader(loader, world, seed, f"validation set '{name}'")
            stack.callback(readers[name].close)
            check_not_empty(readers[name], world)
        yield readers


def unshuffled(loader: Any) -> Any:
    """Replace a loader that has `shuffle=True` with one that keeps the dataset's order."""
    sampler: Any = getattr(loader, "sampler", None)
    is_plain = type(loader) is DataLoader and type(sampler) is RandomSampler and loader.batch_size
    if not is_plain or sampler.replacement or len(sampler) != len(loader.dataset):
        return loader
    kept = ("batch_size", "collate_fn", "drop_last", "num_workers", "pin_memory", "timeout")
    more = ("worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in kept + more})


def named_sets(loaders: Any) -> dict[str, Any]:
    if loaders is None:
        return {}
    sets = loaders if isinstance(loaders, Mapping) else {"valid": loaders}
    named = {str(name): loader for name, loader in sets.items()}
    if len(named) < len(sets) or {"", "train"} & set(named):
        raise ConfigError(
            f"validation sets need distinct names other than 'train', but have {list(sets)}."
        )
    return named


def check_not_empty(reader: Reader, world: World) -> None:
    """A length of zero is the one that can be believed, unless it is one rank's share."""
    loader = reader.loader
    if (
        world.size == 1
        and not reader.is_endless
        and length_of(loader) == 0
        and next(iter(loader), None) is None
    ):
        raise ConfigError(f"{reader.name} is empty. Check the dataset, and drop_last.")


def deal(config: TrainConfig, reader: Reader, world: World) -> int | None:
    """Under `global_batch`, have the reader deal by steps. Returns this rank's batches in each."""
    samples, size = config.global_batch, reader.batch_size
    if samples is None:
        return None
    if size is None or samples % size:
        raise ConfigError(
            f"global_batch is {samples}, and must be a multiple of train_loader's batch_size, "
            f"which is {size or 'unknown'}. For batches of varying size, use accumulate."
        )
    reader.batches_per_step = samples // size
    return len(reader.turns())


def measure_run(config: TrainConfig, reader: Reader, world: World) -> RunLength:
    own_share = deal(config, reader, world)
    share = config.accumulate if own_share is None else own_share
    per_step = reader.batches_per_step or share * world.size
    count, size = reader.dealt_count(), per_step
    if not reader.shared:
        count, size = (reader.batch_count(), share) if share else (0, 1)
    unknown, most = world.max([count is None, -(-(count or 0) // size)])
    step_samples = world.broadcast(reader.batch_size and reader.batch_size * per_step)
    steps, samples = int(most), reader.sample_count()
    if config.drop_last_step and not unknown:
        whole = samples // step_samples if samples and step_samples else (count or 0) // size
        steps = -int(world.max([-whole if share else -steps])[0])
        samples = samples and step_samples and steps * step_samples
    return RunLength(config, None if unknown or not steps else steps, samples, step_samples)


class CalledReader(Reader):
    """An endless pass. Each call has the seed of its place among those of all ranks.

    Without a function, each batch is None and counts as one sample.
    """

    shared, is_endless = True, True

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[LoadedBatch]:
        function: Callable[[], Any] | None = self.loader
        stream = seeding.derive(self._seed, "calls", number)
        turns, count = self._own_turns()
        for turn in (turn for turn in itertools.count() if turn % count in turns) if turns else ():
            if function is None:
                yield LoadedBatch(None, 1, 1, turn, None)
                continue
            seeding.seed_loading(seeding.nth(stream, position + turn))
            batch = function()
            yield LoadedBatch(batch, 1, 0 if batch is None else None, turn, None)


class JointReader(Reader):
    """A dict of loaders gives dicts of batches. The longest makes the pass; the others cycle."""

    def __init__(
        self, loaders: Mapping[Any, Any], readers: Mapping[Any, Reader], world: World, name: str
    ) -> None:
        super().__init__(loaders, world, 0, name)
        self._readers, ending = (
            readers,
            [n for n, reader in readers.items() if not reader.is_endless],
        )
        counts = {n: readers[n].batch_count() for n in ending}
        unknown = [n for n in ending if world.max([counts[n] is None])[0]]
        longest = dict(zip(ending, world.max([counts[n] or 0 for n in ending]), strict=True))
        #: The pass is over once each of these has ended.
        self._leaders = unknown or sorted(ending, key=lambda n: -longest[n])[:1]
        self._first = readers[next(iter(self._leaders or readers))]
        self.batch_size, self.is_endless = self._first.batch_size, not ending
        self.may_read_ahead = all(reader.may_read_ahead for reader in readers.values())
        for key in readers.keys() - self._leaders:
            if (readers[key].dealt_count() or world.size) < world.size:
                raise ConfigError(
                    f"{readers[key].name} has fewer batches than there are ranks. Give it a "
                    "smaller batch_size."
                )

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[LoadedBatch]:
        rank, size, ended = self._world.rank, self._world.size, set[Any]()
        cycles = {key: self._cycle(key, number, position, ended) for key in self._readers}
        try:
            for index in itertools.count():
                leading = {key: next(cycles[key], None) for key in self._leaders}
                if self._leaders and ended.issuperset(self._leaders):
                    return
                parts = {key: leading.get(key) or next(cycle) for key, cycle in cycles.items()}
                first = parts[next(iter(self._leaders or parts))]
                samples = (
                    batches.sample_count(first.batch) if first.samples is None else first.samples
                )
                for loaded in parts.values():
                    refuse_pieces(loaded.batch, "A dict of training loaders")
                batch = {key: loaded.batch for key, loaded in parts.items()}
                is_default = all(loaded.has_default_collate for loaded in parts.values())
                yield LoadedBatch(batch, 1, samples, index * size + rank, first.indices, is_default)
        finally:
            self.close()

    def _cycle(
        self, key: Any, number: int, position: int, ended: set[Any]
    ) -> Iterator[LoadedBatch]:
        """Repeat one loader, from after this rank's first `position` batches.

        Each round is a pass of its own.
        """
        reader, world = self._readers[key], self._world
        is_indexed = (
            isinstance(reader, IndexedReader) and reader.batch_size and not reader.remembers
        )
        count = reader.dealt_count() if is_indexed else None
        own_batches = len(range(world.rank, count, world.size)) if count else 0
        for turn in itertools.count():
            its_pass = number if [key] == self._leaders else number * 2**20 + turn
            if reader.remembers and [key] != self._leaders:
                reader.begin_at(its_pass)
            if own_batches and position >= own_batches:
                position, given = position - own_batches, True
            else:
                per_turn = (
                    world.size * (reader.batch_size or 1) if own_batches or reader.is_endless else 0
                )
                start, position = (position * per_turn, 0) if per_turn else (0, position)
                given = bool(start)
                for loaded in reader.batches(its_pass, start):
                    given, position = True, position - 1
                    if position < 0:
                        yield loaded
                position = max(position, 0)
            ended.add(key)
            if ended.issuperset(self._leaders) and key in self._leaders:
                return
            if not given:
                raise ConfigError(
                    f"{reader.name} is empty, or is a one-shot iterator that has ended."
                )

    def share_out(self, number: int = 0, has_begun: bool = False) -> None:
        for key, reader in self._readers.items():
            reader.share_out(number if [key] == self._leaders else number * 2**20)

    def restart_workers(self) -> None:
        for reader in self._readers.values():
            reader.restart_workers()

    def batch_count(self) -> int | None:
        return self._first.batch_count() if len(self._leaders) == 1 else None

    def dealt_count(self) -> int | None:
        return self._first.dealt_count() if len(self._leaders) == 1 else None

    @property
    def can_repeat(self) -> bool:
        return all(reader.can_repeat for reader in self._readers.values())

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        for reader in self._readers.values():
            snapshot.on_restore(reader.snapshot().restore)
        return snapshot

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
