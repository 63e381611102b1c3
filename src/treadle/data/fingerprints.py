"""Digests of batches, to tell when a resumed run's loader does not go on where it was."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.data import batches
from treadle.data.batches import Loaded
from treadle.data.digests import digest
from treadle.data.readers import Reader
from treadle.distributed.world import World

log = logging.getLogger(__name__)


class Fingerprints:
    """Of the batch at a checkpoint's position, and of the first batch of its latest pass."""

    def __init__(self, world: World) -> None:
        self._world = world
        #: Each with the batch's size, since another size gives another digest of the same data.
        self._next: list[int] | None = None
        self._first: list[int] | None = None
        self._first_layout: list[int] = []
        self._warned = False

    def note_first(self, first: Loaded | None, reader: Reader) -> None:
        self._first, self._first_layout = _of(first), self._layout(reader)

    def _layout(self, reader: Reader) -> list[int]:
        """A stream may begin otherwise if it is shared out otherwise."""
        return [self._world.size, getattr(reader.loader, "num_workers", 0)]

    def differs(self, loaded: Loaded | None, reader: Reader, position: int) -> bool:
        """Whether the first batch after a resume is not the one that was about to come."""
        expected, self._next = self._next, None
        first, reader.first_replayed = reader.first_replayed, None
        if expected is None and first and not (reader.holds_model or self._warned):
            return self._first_layout == self._layout(reader) and self._is_other(
                self._first, first, reader
            )
        return position > 0 and self._is_other(expected, loaded, reader)

    def _is_other(self, expected: list[int] | None, loaded: Loaded | None, reader: Reader) -> bool:
        if expected is None or (reader.shared and not self._world.is_main):
            return False
        found = _of(loaded)
        return found is None or (found[0] == expected[0] and found[1] != expected[1])

    def warn(self) -> None:
        if self._world.is_main and not self._warned:
            log.warning(
                "The batch at the saved position is not the one that was about to come, so the "
                "resume is not exact. Sort lists of files, seed any augmentation from the global "
                "generators, and set up a dataset from state.epoch, in on_epoch_start."
            )
        self._warned = True

    def state_dict(self, waiting: Sequence[Loaded]) -> dict[str, Any]:
        following = _of(waiting[0]) if waiting else self._next
        return {"next": following, "first": self._first, "layout": self._first_layout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next, self._first = state.get("next"), state.get("first")
        self._first_layout = state.get("layout", [])


def _of(loaded: Loaded | None) -> list[int] | None:
    if loaded is None:
        return None
    return [loaded.samples or batches.sample_count(loaded.batch) or 0, digest(loaded.batch)]
