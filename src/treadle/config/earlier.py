"""What a run's earlier jobs have settled."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class EarlierJobs(NamedTuple):
    """A resumed run keeps these answers, so that a requeued job is asked nothing new."""

    #: Each scheduler's class and frequency, as in "StepLR per step", with its initial state.
    schedulers: Sequence[tuple[str, Any]] = ()
    #: The direction of each monitored metric.
    modes: Mapping[str, str] = {}
    #: The steps in one pass over the training data.
    pass_steps: int | None = None
    #: Whether the last job was set to split its steps.
    has_split: bool = False
    #: False if the run took the live weights of `init_from`, and not the averaged ones.
    init_from_ema: bool | None = None

    @staticmethod
    def of(checkpoint: Mapping[str, Any]) -> "EarlierJobs":
        """The checkpoint is empty for a new run."""
        schedulers = [
            (saved["scheduler_class"], saved["initial_scheduler"])
            for optimizer in checkpoint.get("optimizers", {}).values()
            for saved in (optimizer, *optimizer["more_schedulers"])
        ]
        modes = checkpoint.get("monitor", {}).get("modes", {})
        pass_steps = checkpoint.get("data", {}).get("steps_per_pass")
        config, ranks = (
            checkpoint.get("config", {}),
            checkpoint.get("facts", {}).get("world_size", 1),
        )
        has_split = (
            config.get("micro_batch")
            or config.get("global_batch")
            or config.get("accumulate", 1) * ranks > 1
        )
        source = checkpoint.get("identity", {}).get("init_from") or {}
        return EarlierJobs(schedulers, modes, pass_steps, bool(has_split), source.get("ema"))
