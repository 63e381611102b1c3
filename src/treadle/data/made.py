"""Readers for training data that no one loader gives: a function, nothing, or several loaders."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle.data import batches
from treadle.data.batches import Loaded
from treadle.data.by_length import refuse_pieces
from treadle.data.indexed import IndexedReader
from treadle.data.readers import Reader
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.system import seeding
from treadle.system.snapshot import Snapshot


class CalledReader(Reader):
    """An endless pass. Each call has the seed of its place among those of all ranks.

    Without a function, each batch is None and counts as one sample.
    """

    shared, is_endless = True, True

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[Loaded]:
        function: Callable[[], Any] | None = self.loader
        stream = seeding.derive(self._seed, "calls", number)
        turns, count = self._own_turns()
        for turn in (turn for turn in itertools.count() if turn % count in turns) if turns else ():
            if function is None:
                yield Loaded(None, 1, 1, turn, None)
                continue
            seeding.seed_loading(seeding.nth(stream, position + turn))
            batch = function()
            yield Loaded(batch, 1, 0 if batch is None else None, turn, None)


class JointReader(Reader):
    """A dict of loaders gives dicts of batches. The longest makes the pass; the others cycle."""

    def __init__(
        self, loaders: Mapping[Any, Any], readers: Mapping[Any, Reader], world: World, name: str
    ) -> None:
        super().__init__(loaders, world, 0, name)
        self._readers, ending = readers, [n for n, one in readers.items() if not one.is_endless]
        counts = {n: readers[n].batch_count() for n in ending}
        unknown = [n for n in ending if world.max([counts[n] is None])[0]]
        longest = dict(zip(ending, world.max([counts[n] or 0 for n in ending]), strict=True))
        #: The pass is over once each of these has ended.
        self._leaders = unknown or sorted(ending, key=lambda n: -longest[n])[:1]
        self._first = readers[next(iter(self._leaders or readers))]
        self.batch_size, self.is_endless = self._first.batch_size, not ending
        self.may_read_ahead = all(one.may_read_ahead for one in readers.values())
        for key in readers.keys() - self._leaders:
            if (readers[key].dealt_count() or world.size) < world.size:
                raise ConfigError(
                    f"{readers[key].name} has fewer batches than there are ranks. Give it a "
                    "smaller batch_size."
                )

    def batches(self, number: int, position: int = 0, saved: Any = None) -> Iterator[Loaded]:
        rank, size, ended = self._world.rank, self._world.size, set[Any]()
        cycles = {key: self._cycle(key, number, position, ended) for key in self._readers}
        try:
            for index in itertools.count():
                found = {key: next(cycles[key], None) for key in self._leaders}
                if self._leaders and ended.issuperset(self._leaders):
                    return
                parts = {key: found.get(key) or next(cycle) for key, cycle in cycles.items()}
                first = parts[next(iter(self._leaders or parts))]
                samples = (
                    batches.sample_count(first.batch) if first.samples is None else first.samples
                )
                for loaded in parts.values():
                    refuse_pieces(loaded.batch, "A dict of training loaders")
                batch = {key: loaded.batch for key, loaded in parts.items()}
                is_default = all(loaded.has_default_collate for loaded in parts.values())
                yield Loaded(batch, 1, samples, index * size + rank, first.indices, is_default)
        finally:
            self.close()

    def _cycle(self, key: Any, number: int, position: int, ended: set[Any]) -> Iterator[Loaded]:
        """After this rank's first `position` batches. Each round is a pass of its own."""
        reader, world = self._readers[key], self._world
        is_indexed = (
            isinstance(reader, IndexedReader) and reader.batch_size and not reader.remembers
        )
        count = reader.dealt_count() if is_indexed else None
        own = len(range(world.rank, count, world.size)) if count else 0
        for turn in itertools.count():
            its_pass = number if [key] == self._leaders else number * 2**20 + turn
            if reader.remembers and [key] != self._leaders:
                reader.begin_at(its_pass)
            if own and position >= own:
                position, given = position - own, True
            else:
                per_turn = world.size * (reader.batch_size or 1) if own or reader.is_endless else 0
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
