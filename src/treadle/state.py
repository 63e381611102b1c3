"""A run's counters, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class State:
    """Where a run stands. A trainer has it as `self.state`, and a resume restores it.

    Each counter says what has been completed, on all ranks together.

    Attributes:
        step: The steps so far, skipped ones included. It is 0 within the first step.
        epoch: The epochs so far. It is 0 within the first epoch, and 1 in its `on_epoch_end`.
        samples: The samples that have been trained on.
        tokens: The sum of what the losses were means over, such as labels.
        seconds: The time in training, over all resumes.
        epoch_step: The steps so far in the current epoch.
        skipped_steps: The steps whose update was skipped, as for a NaN.
        phase: The name of the phase that is running, if one is.
        valid_set: The name of the validation set that is running, if one is.
        extra: A dict for values of your own, which is saved in each checkpoint.
    """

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
        """The counter of a unit, such as "epochs"."""
        value: float = getattr(self, COUNTER_OF_UNIT[unit])
        return value

    def reset(self) -> None:
        """Set the counters to zero. `extra` stays, as a trainer's `__init__` may have filled it."""
        vars(self).update(vars(State(extra=self.extra)))

    def state_dict(self) -> dict[str, float]:
        """The counters."""
        return {name: getattr(self, name) for name in _SAVED_COUNTERS}

    def load_state_dict(self, counters: Mapping[str, float]) -> None:
        """Take up the counters that `state_dict` has returned."""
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
    """What `fit` returns.

    Each path is a `Path`, or a URL as a string if the run is in an object store.

    Attributes:
        metrics: The latest value of each metric, under names such as "valid/loss".
        history: A dict of values for each step that was logged.
        steps: The steps of the whole run.
        skipped_steps: The steps whose update was skipped.
        stop_reason: The limit that was reached, such as "max_epochs"; or "patience"; or "requested"
            after a call of `stop`.
        best_metric: The best value of the monitored metric, if there is one.
        best_checkpoint: The path of the checkpoint that has that value.
        last_checkpoint: The path of the newest checkpoint.
        run_dir: The run's folder.
        best_checkpoints: The paths of the `top_k` best checkpoints, from the best down.
    """

    metrics: dict[str, float]
    history: list[dict[str, float]] = field(repr=False)
    steps: int
    skipped_steps: int
    stop_reason: str
    best_metric: float | None
    best_checkpoint: Any
    last_checkpoint: Any
    run_dir: Any
    best_checkpoints: list[Any] = field(default_factory=list)
