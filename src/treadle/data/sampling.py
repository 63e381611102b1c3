"""The order of a pass over a loader, and the random generators that the loader's parts keep."""

import contextlib
import copy
import functools
import itertools
import pickle
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from treadle.distributed.world import World
from treadle.system import seeding
from treadle.system.snapshot import Snapshot

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_OPAQUE = (torch.Tensor, np.ndarray, str, bytes, int, float, type, types.ModuleType)
_DEPTH, _MOST_ENTRIES = 6, 64
#: Torch's own, which give all of a dataset's indices or draw from them alike on every rank.
_WHOLE = (SequentialSampler, RandomSampler, WeightedRandomSampler)
_COMPARED, _PEEKED = 256, 4096


def find_generators(owners: Sequence[Any]) -> dict[tuple[int, str], Any]:
    """Find the generators that these objects keep, by the owner's place and the path from it.

    They may lie within a list of transforms.
    """
    seen = set(map(id, owners))
    return {
        (index, path): generator
        for index, owner in enumerate(owners)
        for path, generator in _search(owner, "", _DEPTH, seen)
    }


def _search(node: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if type(node) in (list, tuple, dict):
        entries = node if type(node) is dict else dict(enumerate(node[: _MOST_ENTRIES + 1]))
        entries = entries if len(entries) <= _MOST_ENTRIES else {}
    else:
        classes = [cls for cls in type(node).__mro__ if not _is_library(cls.__module__)]
        shared = {
            k: x for cls in classes for k, x in vars(cls).items() if _is_generator(x.__class__)
        }
        entries = shared | dict(getattr(node, "__dict__", {}))
    for name, value in entries.items():
        if value is None or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if _is_generator(value.__class__):
            yield f"{path}{name}", value
        elif depth and not hasattr(value, "train_step"):  # A trainer's are saved, and not reseeded.
            yield from _search(value, f"{path}{name}.", depth - 1, seen)


@functools.lru_cache(maxsize=1024)
def _is_generator(kind: Any) -> bool:
    return issubclass(kind, _KINDS)


def _is_library(module: str | None) -> bool:
    """Python's and torch's own classes keep no generators."""
    return (module or "").partition(".")[0] in ("builtins", "typing", "torch")


@functools.lru_cache(maxsize=1024)
def first_state(generator: Any) -> int:
    """Remembered, as ranks that began alike may have drawn more or less by the next call."""
    state: Any
    if isinstance(generator, torch.Generator):
        state = generator.get_state().tolist()
    elif isinstance(generator, random.Random):
        state = random.Random.getstate(generator)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return zlib.crc32(pickle.dumps(state))


def seed_generator(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value)


def nested_samplers(sampler: Any) -> list[Any]:
    samplers: list[Any] = []
    while sampler is not None and not any(sampler is other for other in samplers):
        samplers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return samplers


def nested_datasets(dataset: Any, into: Callable[[Any], bool] = lambda part: True) -> list[Any]:
    """A dataset, and all that it wraps as a Subset or a ConcatDataset does."""
    datasets, pending = {}, [dataset]
    while pending:
        part = pending.pop(0)
        if id(part) not in datasets:
            datasets[id(part)] = part
            held = getattr(part, "__dict__", {}) if into(part) else {}
            several = held.get("datasets", ())
            several = several.values() if isinstance(several, dict) else several
            pending += [held["dataset"]] if "dataset" in held else []
            pending += several if isinstance(several, Collection) else ()
    return list(datasets.values())


def epoch_listeners(dataset: Any) -> list[Any]:
    """The outermost datasets with `set_epoch`. Each is trusted to pass it on."""

    def listens(part: Any) -> bool:
        return callable(getattr(part, "set_epoch", None))

    return list(filter(listens, nested_datasets(dataset, into=lambda part: not listens(part))))


class Order:
    """Draws index batches from a loader's own sampler, from any position."""

    def __init__(self, loader: DataLoader[Any], world_size: int, seed: int) -> None:
        self._seed = seed
        self.collated = loader.batch_sampler is not None
        batching: Any = loader.batch_sampler
        #: This is None where a custom batch sampler decides.
        self.batch_size: int | None = None
        self._drop_last = False
        if type(batching) is BatchSampler:
            sampler: Any = batching.sampler
            self.batch_size, self._drop_last = batching.batch_size, batching.drop_last
        elif batching is None:
            sampler, self.batch_size = loader.sampler, 1
        else:
            sampler = batching
        #: `DistributedSampler(own, 1, 0)` says that the dataset is this rank's share already.
        self.declares_share = (
            type(sampler) is DistributedSampler and sampler.num_replicas == 1 < world_size
        )
        if type(sampler) is DistributedSampler and sampler.num_replicas == world_size:
            # The sampler pads or cuts its shards, so this takes its whole order and deals that
            # instead.
            sampler = copy.copy(sampler)
            sampler.num_replicas, sampler.rank = 1, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        self.sampler, parts = sampler, nested_samplers(sampler)
        self._dataset = loader.dataset
        #: Whether the user has written the order out.
        self.is_listed = isinstance(parts[-1], list | tuple | range | np.ndarray | torch.Tensor)
        #: A custom sampler may count its passes or shuffle in place. Only replay restores that.
        self.remembers = any(
            type(part).__module__.partition(".")[0] not in ("builtins", "torch", "treadle")
            and not hasattr(part, "set_epoch")
            for part in parts
        )
        self.starter = PassStarter(parts)
        self._passes_drawn = 0

    def first_indices(self) -> list[Any] | None:
        """The first indices of a copy of the sampler, for the ranks to compare.

        Returns None if the sampler draws from the whole dataset.
        """
        if type(nested_samplers(self.sampler)[-1]) in _WHOLE and self.batch_size:
            return None
        with contextlib.suppress(Exception):
            return [repr(np.asarray(x).tolist()) for x in self._peek(_COMPARED)]
        # The sampler cannot be copied, or needs what a hook has yet to set up.
        return [getattr(part, "rank", None) for part in nested_samplers(self.sampler)]

    def some_indices(self) -> Sequence[Any]:
        """Indices that a pass draws, from as much of it as is quick to see."""
        if type(self.sampler) in (SequentialSampler, RandomSampler):
            return range(len(self.sampler.data_source))
        drawn = self._peek(_PEEKED)
        return drawn if self.batch_size else list(itertools.chain.from_iterable(drawn))

    def _peek(self, count: int) -> list[Any]:
        """What a copy of the sampler draws first, which leaves the sampler itself as it is."""
        order = copy.copy(self)
        with Snapshot().generators(torch.device("cpu")):
            order.sampler = copy.deepcopy(self.sampler, {id(self._dataset): self._dataset})
            return list(itertools.islice(order._draw(0), count))

    def batch_count(self) -> int | None:
        count = length_of(self.sampler)
        if count is None or self.batch_size is None:
            return count
        return count // self.batch_size if self._drop_last else -(-count // self.batch_size)

    def index_count(self) -> int | None:
        count = length_of(self.sampler)
        if count is None or self.batch_size is None:
            return None
        return count - count % self.batch_size if self._drop_last else count

    def begin_at(self, number: int) -> None:
        """The passes before this one were another loader's."""
        self._passes_drawn = max(self._passes_drawn, number)

    def batches(self, number: int, position: int) -> Iterator[list[Any]]:
        """The batches of pass `number` that follow its first `position` indices."""
        if self.remembers:
            for earlier in range(self._passes_drawn, number):
                deque(self._draw(earlier), maxlen=0)
        self._passes_drawn = number + 1
        drawn = self._draw(number)
        if self.batch_size is None:
            return _after(position, drawn)
        rest = itertools.islice(drawn, position, None)
        return iter(BatchSampler(rest, self.batch_size, self._drop_last))

    def _draw(self, number: int) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._chunks(number))

    def _chunks(self, number: int) -> Iterator[list[Any]]:
        """Samplers draw lazily, and some never end: so each chunk is drawn under its own seed."""
        stream = seeding.derive(self._seed, "order", number)
        self.starter.start(nested_samplers(self.sampler), number, stream)
        seeding.seed_loading(stream)
        items, size = iter(self.sampler), 4096
        if self.batch_size is None:
            items, size = map(list, items), 64  # A copy, as some reuse their list.
        for index in itertools.count(1):
            yield (chunk := list(itertools.islice(items, size)))
            if len(chunk) < size:
                return
            seeding.seed_loading(seeding.nth(stream, index))


def _after(position: int, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Leave out the first `position` indices of a custom sampler's batches."""
    for batch in batches:
        if position < len(batch):
            yield batch[position:]
        position = max(0, position - len(batch))


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # PyG's DynamicBatchSampler, for one, raises a ValueError.
        return None


class PassStarter:
    """Tells a loader's parts which pass begins, and reseeds the generators that they keep."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._states = {
            place: first_state(generator) for place, generator in find_generators(owners).items()
        }
        self._offsets = dict.fromkeys(self._states, 0)

    def compare(self, world: World, shared: bool) -> None:
        """A generator that the ranks had seeded alike stays alike, and any other stays apart.

        The first kind shuffles before each rank takes its share. The second makes a rank's own
        data, unless all ranks are dealt batches of one `shared` order.
        """
        everyones = world.gather(self._states)
        for place, state in self._states.items():
            if not shared and any(theirs.get(place) != state for theirs in everyones):
                self._offsets[place] = world.rank

    def start(self, owners: Sequence[Any], number: int, seed: int) -> None:
        for place, generator in find_generators(owners).items():
            if place in self._offsets:
                seed_generator(
                    generator, seeding.nth(seeding.derive(seed, place[1]), self._offsets[place])
                )
        for owner in owners:
            if callable(getattr(owner, "set_epoch", None)):
                owner.set_epoch(number)
