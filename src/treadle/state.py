"""A run's counters, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class State:
    """Where a run stands. Counters are of what has been completed, over all ranks."""

    step: int = 0
    epoch: int = 0
    samples: int = 0
    tokens: float = 0
    seconds: float = 0.0
    epoch_step: int = 0
    skipped_steps: int = 0
    phase: str | None = None
    valid_set: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    def count(self, unit: str) -> float:
        """The counter behind an interval's unit."""
        value: float = getattr(self, COUNTER_OF_UNIT[unit])
        return value

    def reset(self) -> None:
        """Back to the start. `extra` stays, as a trainer's `__init__` may have filled it."""
        vars(self).update(vars(State(extra=self.extra)))

    def state_dict(self) -> dict[str, float]:
        """The counters."""
        return {name: getattr(self, name) for name in _SAVED_COUNTERS}

    def load_state_dict(self, counters: Mapping[str, float]) -> None:
        vars(self).update(counters)


COUNTER_OF_UNIT = {"steps": "step", "epochs": "epoch", "samples": "samples", "seconds": "seconds"}
COUNTER_OF_UNIT["tokens"] = "tokens"
_SAVED_COUNTERS = (*COUNTER_OF_UNIT.values(), "epoch_step", "skipped_steps")


@dataclass
class Requests:
    """What the user's code on this rank has asked for. The loop tells the other ranks."""

    stop: bool = False
    save: bool = False
    keep: bool = False


@dataclass(frozen=True)
class Result:
    """What `fit` returns. `history` has one dict for each logged step."""

    metrics: dict[str, float]
    history: list[dict[str, float]] = field(repr=False)
    steps: int
    skipped_steps: int
    #: The limit that was reached, such as `max_epochs`; or `patience`, or `requested`.
    stop_reason: str
    best_metric: float | None
    #: Each path is a `Path`, or a URL as a string if the run is in an object store.
    best_checkpoint: Any
    last_checkpoint: Any
    run_dir: Any
    #: The `top_k`, from the best down.
    best_checkpoints: list[Any] = field(default_factory=list)
