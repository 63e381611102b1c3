"""What a run's earlier jobs have settled."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Defaults(NamedTuple):
    """What a run does where its config is silent. It keeps those that held when it began."""

    ema_warms_up: bool = True
    #: False takes the live weights of `init_from`, and None takes the averaged ones if it has any.
    init_from_ema: bool | None = None
    #: None leaves it to the kind of loader.
    read_ahead: bool | None = None
    #: Whether a list or a stream that is the same on all ranks is dealt out among them.
    deals_batches: bool = True
    #: Whether an option, a method or a parameter that could have no effect is refused.
    refuses_idle: bool = True

    @staticmethod
    def of(checkpoint: Mapping[str, Any]) -> "Defaults":
        return Defaults(**checkpoint.get("identity", {}).get("defaults", {}))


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
    defaults: Defaults = Defaults()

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
        return EarlierJobs(schedulers, modes, pass_steps, bool(has_split), Defaults.of(checkpoint))
