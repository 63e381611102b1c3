"""The batches of one pass over a map-style loader, as a function of (seed, pass)."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from treadle.data.passes import Announcer
from treadle.system import seeding


def nested_samplers(sampler: Any) -> list[Any]:
    found: list[Any] = []
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


class Order:
    """Draws index batches from a loader's own sampler, from any position."""

    def __init__(self, loader: DataLoader[Any], world_size: int, seed: int) -> None:
        self._seed = seed
        self.collated = loader.batch_sampler is not None
        batching: Any = loader.batch_sampler
        #: None where a custom batch sampler decides.
        self.batch_size: int | None = None
        self._drop_last = False
        if type(batching) is BatchSampler:
            sampler: Any = batching.sampler
            self.batch_size, self._drop_last = batching.batch_size, batching.drop_last
        elif batching is None:
            sampler, self.batch_size = loader.sampler, 1
        else:
            sampler = batching
        if type(sampler) is DistributedSampler and sampler.num_replicas == world_size:
            # Its shards are padded or cut, so take its whole order and deal that instead.
            sampler = copy.copy(sampler)
            sampler.num_replicas, sampler.rank = 1, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        self._sampler, parts = sampler, nested_samplers(sampler)
        #: Whether all ranks see one order. If not, the sampler has made this rank's share.
        self.shared = world_size == 1 or not any(
            getattr(part, "num_replicas", 1) > 1 for part in parts
        )
        #: A custom sampler may count its passes or shuffle in place. Only replay restores that.
        self.remembers = any(
            type(part).__module__.partition(".")[0] not in ("builtins", "torch", "treadle")
            and not hasattr(part, "set_epoch")
            for part in parts
        )
        self.announcer = Announcer(parts)
        self._passes_drawn = 0

    def detach(self, dataset: Any) -> None:
        """Work on a copy of the sampler, so that the user's does not advance."""
        self._sampler = copy.deepcopy(self._sampler, {id(dataset): dataset})

    def batch_count(self) -> int | None:
        count = length_of(self._sampler)
        if count is None or self.batch_size is None:
            return count
        return count // self.batch_size if self._drop_last else -(-count // self.batch_size)

    def index_count(self) -> int | None:
        count = length_of(self._sampler)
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
            for batch in drawn:
                if position < len(batch):
                    yield batch[position:]
                position = max(0, position - len(batch))
            return
        rest = itertools.islice(drawn, position, None)
        while batch := list(itertools.islice(rest, self.batch_size)):
            if len(batch) == self.batch_size or not self._drop_last:
                yield batch

    def _draw(self, number: int) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._chunks(number))

    def _chunks(self, number: int) -> Iterator[list[Any]]:
        """Samplers draw lazily, and some never end: so each chunk is drawn under its own seed."""
        stream = seeding.derive(self._seed, "order", number)
        self.announcer.announce(nested_samplers(self._sampler), number, stream)
        seeding.seed_loading(stream)
        items, size = iter(self._sampler), 4096
        if self.batch_size is None:
            items, size = map(list, items), 64  # A copy, as some reuse their list.
        for index in itertools.count(1):
            yield (chunk := list(itertools.islice(items, size)))
            if len(chunk) < size:
                return
            seeding.seed_loading(seeding.nth(stream, index))


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
