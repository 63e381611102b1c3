"""Tells a loader's parts which pass begins, and reseeds the generators that they keep."""

import functools
import pickle
import random
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treadle.distributed.world import World
from treadle.system import seeding

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Announcer:
    def __init__(self, owners: Sequence[Any]) -> None:
        self._states = {place: _first_state(found) for place, found in _generators(owners).items()}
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

    def announce(self, owners: Sequence[Any], number: int, seed: int) -> None:
        for place, generator in _generators(owners).items():
            if place in self._offsets:
                _seed(generator, seeding.nth(seeding.derive(seed, place[1]), self._offsets[place]))
        for owner in owners:
            if callable(getattr(owner, "set_epoch", None)):
                owner.set_epoch(number)


def _generators(owners: Sequence[Any]) -> dict[tuple[int, str], Any]:
    return {
        (index, name): value
        for index, owner in enumerate(owners)
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, _GENERATORS)
    }


@functools.lru_cache(maxsize=1024)
def _first_state(generator: Any) -> int:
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


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)
