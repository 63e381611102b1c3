"""What the loop asks of its training data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from treadle.config.length import RunLength
from treadle.data.batches import Loaded
from treadle.distributed.reducers import Tally


class Window(NamedTuple):
    """This rank's batches for one step: one for each turn, or fewer at the end of a pass."""

    loaded: list[Loaded]
    #: Their places among the step's batches of all ranks.
    turns: Sequence[int]
    #: Its "samples", and whatever else the source wants summed over the ranks.
    counts: Tally
    #: When its loading began and ended, by `time.perf_counter`.
    began: float
    ready: float


class Source(Protocol):
    """Its state is the position after the last window that was committed."""

    def measure(self, length: RunLength) -> RunLength:
        """The run's length, given what it would be with a step for each of the loader's windows."""

    def next_window(self) -> Window | None:
        """None if the epoch turns out to be over without another step."""

    def prefetch(self) -> Loaded | None:
        """Load the next window while the device works, and return its first batch."""

    def commit(self, window: Window, tally: Tally) -> bool:
        """Count a window as used, given all ranks' sums. Returns whether that ends the pass."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
