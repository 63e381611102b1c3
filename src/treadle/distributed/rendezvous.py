"""Finds out which ranks have failed or are elsewhere.

It uses the store, since a collective could hang.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Any

from treadle.distributed.world import World, current, waiting
from treadle.system import torch_private

_SECONDS_FOR_OTHERS = 3.0
_SECONDS_FOR_WRITING = 120.0
_SECONDS_FOR_INNER_FITS = 5.0
#: Each fit that is running has an entry.
_hosts: list["FailedRanks"] = []


def is_without_the_others(world: World) -> bool:
    """Whether a hook of a running fit uses another trainer on only some of the ranks."""
    if world.size == 1 or not _hosts:
        return False
    return current().size == 1 or not _hosts[-1].all_come_to(waiting.purpose)


class FailedRanks:
    def __init__(self, world: World) -> None:
        self._size = world.size
        self.token = world.broadcast(uuid.uuid4().hex)
        self._prefix = f"treadle/failed/{self.token}"
        self._store: Any = torch_private.default_store() if world.size > 1 else None

    def all_at(self, place: str) -> bool:
        """Whether every rank fails at this place within seconds. All get the same answer."""
        if self._store is None:
            return self._size == 1
        with contextlib.suppress(RuntimeError):  # The rank that held the store has gone.
            self._store.add(f"{self._prefix}/{place}", 1)
            arrived = self._wait(place, self._size, _SECONDS_FOR_OTHERS)
            verdict = self._store.compare_set(f"{self._prefix}/verdict", "", str(arrived))
            return bool(verdict == b"True")
        return False

    @contextlib.contextmanager
    def first(self) -> Iterator[bool]:
        """Give True on the first rank to arrive.

        The others stay meanwhile, or a launcher would end that rank too.
        """
        try:
            is_first = self._store is None or self._store.add(f"{self._prefix}/first", 1) == 1
        except RuntimeError:
            yield False
            return
        try:
            yield is_first
        finally:
            with contextlib.suppress(RuntimeError, AttributeError):
                self._store.add(f"{self._prefix}/done", int(is_first))
                self._wait("done", 1, _SECONDS_FOR_WRITING)

    @contextlib.contextmanager
    def hosting_inner_fits(self) -> Iterator[None]:
        _hosts.append(self)
        try:
            yield
        finally:
            _hosts.pop()

    def all_come_to(self, place: str) -> bool:
        """Like `all_at`, for a place that may be reached again.

        Once the answer is no, it stays no.
        """
        key = f"{self._prefix}/{place}"
        if self._store is None or self._store.add(f"{key}/apart", 0):
            return self._store is None
        visit = (self._store.add(key, 1) - 1) // self._size + 1
        arrived = self._wait(place, visit * self._size, _SECONDS_FOR_INNER_FITS)
        verdict = self._store.compare_set(f"{key}/{visit}", "", str(arrived)) == b"True"
        self._store.add(f"{key}/apart", int(not verdict))
        return bool(verdict)

    def _wait(self, key: str, count: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._store.add(f"{self._prefix}/{key}", 0) < count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True
