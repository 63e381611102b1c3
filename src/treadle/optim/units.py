"""Whether a scheduler's numbers count steps, where the user has not said how often to step it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import lr_scheduler

from treadle.config.length import RunLength
from treadle.errors import ConfigError
from treadle.optim.settings import nested_schedulers

_LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps")
_MARKS = ("step_size", "T_0", "milestones", "_milestones")


def _numbers(scheduler: Any, wanted: Callable[[str], Any]) -> Iterator[tuple[str, int]]:
    """Among its attributes, and the arguments that its functions are bound to."""
    for one in nested_schedulers(scheduler):
        bound = [getattr(f, "keywords", {}) for f in getattr(one, "lr_lambdas", ())]
        for name, value in [
            x for own in (getattr(one, "__dict__", {}), *bound) for x in own.items()
        ]:
            values = value if isinstance(value, list | tuple | dict) else [value]
            yield from ((name, x) for x in values if wanted(name) and type(x) is int and x > 0)


def spans(scheduler: Any, steps: int | None) -> bool:
    """Whether its length is that of a run of so many steps."""
    lengths = [x for _, x in _numbers(scheduler, _LENGTHS.__contains__)]
    return steps is not None and steps in (*lengths, sum(lengths))


def check_length(scheduler: Any, length: RunLength, batches: int | None) -> None:
    """`batches` is the loader's own length, which neither ranks nor accumulation divide."""
    total, epochs = length.total("steps"), length.config.max_epochs
    undivided = epochs * batches if epochs and batches and length.ends_with_epochs() else None
    if spans(scheduler, undivided) and not spans(scheduler, total):
        raise ConfigError(
            f"the scheduler's length is the loader's {undivided} batches over all epochs, but the "
            f"run has {total} steps, as with accumulation or several ranks. Build it in "
            "build_scheduler, with self.total_steps."
        )


def check_counts_steps(scheduler: Any, length: RunLength) -> None:
    config, total = length.config, length.total("steps")
    epochs = config.max_epochs
    is_in_epochs = epochs and (length.ends_with_epochs() or total is None)
    if not epochs or not is_in_epochs or total == epochs or spans(scheduler, total):
        return
    if sign := next(_signs_of_epochs(scheduler, epochs, total or 100 * epochs), None):
        raise ConfigError(
            f"cannot tell whether {type(scheduler).__name__} counts steps or epochs, with {sign} "
            f"in a run of {epochs} epochs. Set scheduler.frequency to epoch or step; or give that "
            "frequency to its Phase, or to its entry in a list."
        )


def _signs_of_epochs(scheduler: Any, epochs: int, steps: int) -> Iterator[str]:
    counts = dict(
        sorted(_numbers(scheduler, (*_LENGTHS, *_MARKS).__contains__), key=lambda x: x[1])
    )
    kinds = nested_schedulers(scheduler)
    if any(isinstance(one, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for one in kinds):
        return
    if counts and "num_training_steps" not in counts:
        name = max(counts, key=counts.__getitem__)
        # A trial run may have fewer epochs than the decay was written for.
        is_nearer = name in ("T_max", "milestones") and counts[name] ** 2 < epochs * steps
        collapses = (
            name == "step_size" and getattr(scheduler, "gamma", 1) ** (steps / counts[name]) < 1e-6
        )
        if counts[name] <= epochs or is_nearer or collapses:
            yield f"{name} {counts[name]}"
    named = _numbers(scheduler, lambda name: name.endswith("epochs"))
    yield from (f"{name} {count}" for name, count in named if count <= epochs)
    for one in kinds:
        if isinstance(one, lr_scheduler.ExponentialLR) and one.gamma ** (epochs - 1) < 0.99:
            yield f"gamma {one.gamma}"
        for function in getattr(one, "lr_lambdas", ()):
            compounds = isinstance(one, lr_scheduler.MultiplicativeLR)
            if _may_take_epochs(function, compounds, epochs, steps):
                yield "its function"


def _may_take_epochs(function: Any, compounds: bool, epochs: int, steps: int) -> bool:
    """By its argument's name. Otherwise, if it has run its course after as many calls as epochs."""
    name = ""
    with contextlib.suppress(TypeError, ValueError):
        name = next(iter(inspect.signature(function).parameters), "").lower()
    if "epoch" in name or re.search("step|^it|iter|update|batch", name):
        return "epoch" in name
    with contextlib.suppress(Exception):  # It may be a table, with no entry for every step.
        first, early, late = (float(function(n)) for n in (0, epochs, max(epochs, steps // 2)))
        if compounds:
            return bool(early ** (epochs - 1) < 0.99)
        return first != early and (early == late or early < 0.2 * first or late < 0.02 * first)
    return True
