"""Makes randomness a function of a run's position, so that no random stream has to be saved."""

import contextlib
import functools
import gc
import hashlib
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from treadle.errors import TreadleError
from treadle.state import State
from treadle.system import backends

_CPU = torch.device("cpu")
_lock = threading.RLock()
#: Each call that holds the lock has an entry, which says whether it trains.
_holders: list[bool] = []


@functools.lru_cache(maxsize=1024)
def derive(*parts: int | str) -> int:
    """A 32-bit seed that depends on every part."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def nth(stream: int, index: int) -> int:
    """Seed number `index` of a stream.

    Generators keep 32 bits, so hashed seeds would repeat within a long run. Multiplying by an
    odd number visits all 2**32 values first.
    """
    return (stream + index * 0x9E3779B1) & 0xFFFFFFFF


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python, and those of an accelerator."""
    # torch.manual_seed visits every back end, and takes a hundred times longer.
    torch.default_generator.manual_seed(seed)
    # All three are Mersenne Twisters, so the same seed would give torch and NumPy the same draws.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    if device is not None and device != _CPU:
        name = "manual_seed" if backends.lookup(device, "manual_seed") else "manual_seed_all"
        backends.call(device, name, seed)


def host_state() -> object:
    """A value that changes with each draw from a global generator on the host."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:], torch.get_rng_state().tolist()


def host_generators() -> list[Any]:
    """Every generator of Python's or NumPy's in this process, whoever holds it."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    return [x for x in gc.get_objects() if type(x) in kinds]


def seed_loading(seed: int) -> None:
    """A loader in the main process may augment on the accelerator, so that is seeded too."""
    device = backends.accelerator()
    seed_all(seed, device if device and backends.call(device, "is_initialized") else None)


class PhaseSeeds:
    """Seeds one phase's work from the step's number, so that checkpoints need no random state."""

    def __init__(
        self, seed: int, state: State, phase: tuple[int, int], device: torch.device
    ) -> None:
        """`phase` is its place, and how many there are."""
        self._state, self._phase, self._device = state, phase, device
        self._steps, self._updates = derive(seed, "step"), derive(seed, "update")

    def seed_pass(self, place: tuple[int, int]) -> None:
        """Seed a micro-batch by its place in the step's data, whichever rank has it."""
        phase, phases = self._phase
        stream = self._steps if place == (0, 0) else derive(self._steps, *place)
        seed_all(nth(stream, self._state.step * phases + phase), self._device)

    def seed_alike(self) -> None:
        """Seed all ranks alike for what follows the reduction, where noise would drive the replicas
        apart.
        """
        phase, phases = self._phase
        seed_all(nth(self._updates, self._state.step * phases + phase), self._device)


@contextlib.contextmanager
def sole_trainer(trains: bool) -> Iterator[None]:
    """Let one trainer at a time use the process's random generators.

    This waits for another thread's evaluation, but not for a run, which may be waiting for this
    thread.
    """
    lock = _lock
    while not lock.acquire(timeout=0.05):
        if any(_holders):
            raise TreadleError(
                "another thread is running a trainer, and the two would reseed each other's random "
                "numbers. Run them one after the other, or in processes of their own."
            )
    _holders.append(trains)
    try:
        yield
    finally:
        del _holders[-1:]
        lock.release()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
