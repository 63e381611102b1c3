"""What the ranks must see alike between steps: the clock, a stop, a signal, a failed save."""

import time
from collections.abc import Sequence

from treadle.checkpoint.store import Store
from treadle.distributed.world import World
from treadle.state import State
from treadle.system.signals import WATCHED, Signals

_NO_SIGNALS = [False] * len(WATCHED)


class Decisions:
    """Each rank casts a ballot, and acts only on the sum of all."""

    def __init__(self, world: World, state: State) -> None:
        self._world, self._state = world, state
        self.signals = Signals(launched=world.size > 1)
        self.wants_to_stop = False
        self.store: Store | None = None
        self.stop = self.failed_save = False
        self.signal = 0
        self.start_clock()

    def start_clock(self) -> None:
        self._origin = time.monotonic() - self._state.seconds

    def ballot(self) -> list[float]:
        seconds = time.monotonic() - self._origin if self._world.is_main else 0.0
        received = self.signals.received
        signalled = [received == number for number in WATCHED] if received else _NO_SIGNALS
        failed_save = self.store is not None and self.store.failed
        return [seconds, self.wants_to_stop, failed_save, *signalled]

    def accept(self, sums: Sequence[float]) -> None:
        self._state.seconds, stop, failed_save, *signalled = sums
        self.stop, self.failed_save = bool(stop), bool(failed_save)
        if any(signalled):
            self.signal = next(n for n, votes in zip(WATCHED, signalled, strict=True) if votes)

    def agree(self) -> None:
        self.accept(self._world.sum(self.ballot()))
