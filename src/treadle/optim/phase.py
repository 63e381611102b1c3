"""A phase: one optimiser's turn within a step."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from treadle.config.options import FREQUENCIES, Count, Positive
from treadle.config.schema import convert
from treadle.errors import ConfigError, listing, suggest
from treadle.optim.groups import as_one, members_of


class SchedulerSpec(NamedTuple):
    """A scheduler, how often it is stepped, and with which metric. None is the usual."""

    scheduler: Any
    frequency: str | None = None
    monitor: str | None = None


def stepped(given: Any, sections: Any = None) -> list[SchedulerSpec]:
    """Read a scheduler or a list of them.

    An entry may be a pair, or a dict with `SchedulerSpec`'s fields.

    The config's `sections`, one for each, fill in what they leave out.
    """
    is_pair = isinstance(given, tuple) and len(given) > 1 and isinstance(given[1], str | None)
    entries = list(given) if isinstance(given, list | tuple) and not is_pair else [given]
    sections = sections if isinstance(sections, list) else [sections or {}] * len(entries)
    if given is None:
        return []
    if len(sections) != len(entries):
        raise ConfigError(
            f"'scheduler' has {len(sections)} sections for {len(entries)} schedulers."
        )
    specs = []
    for entry, section in zip(entries, sections, strict=True):
        fields = zip(
            SchedulerSpec._fields, entry if isinstance(entry, tuple) else [entry], strict=False
        )
        given_fields = entry if isinstance(entry, dict) else dict(fields)
        if "scheduler" not in given_fields or given_fields.keys() - {*SchedulerSpec._fields}:
            wanted = listing(SchedulerSpec._fields)
            raise ConfigError(f"a scheduler's dict has {wanted}, not {listing(given_fields)}.")
        frequency, monitor = (
            given_fields.get(key) or section.get(key) for key in SchedulerSpec._fields[1:]
        )
        if frequency not in (None, *FREQUENCIES):
            raise ConfigError(f"bad frequency {frequency!r}. {suggest(frequency, FREQUENCIES)}")
        specs.append(SchedulerSpec(given_fields["scheduler"], frequency, monitor))
    return specs


@dataclass
class Phase:
    """One of several updates within a step, with an optimiser of its own.

    Return a list of them from `phases`. `train_step` is called for each, and can tell them apart by
    `self.state.phase`. While a phase runs, only its parameters take gradients.

    Args:
        name: The phase's name, under which its values are logged.
        optimizer: An optimiser, or a list of optimisers that share the loss.
        every: The phase runs on the steps where `step % every == 0`.
        grad_clip: The largest gradient norm. By default it is the config's.
        scheduler: A scheduler for this optimiser.
        frequency: When that scheduler is stepped: each "step", "epoch" or "validation".
        double_backward: Whether the loss holds a gradient, as a gradient penalty does. Such a phase
            runs eagerly under `compile: true`.
        closure: Whether the optimiser's `step` gets a function that makes the step's gradient
            again, as SAM needs.
        when: In place of `every`, a function of the step's number that says whether to run.
        embed: With `joint_loss`, it takes the place of `train_step`, as in `ContrastiveTrainer`.
        joint_loss: The loss of all rows that `embed` has given for a step.

    Example:
        ```python
        def phases(self):
            actor, critic = (Adam(part.parameters()) for part in self.model)
            return [Phase("critic", critic), Phase("actor", actor, every=2)]
        ```
    """

    name: str
    optimizer: Any
    every: int = 1
    grad_clip: float | None = None
    _: KW_ONLY
    scheduler: Any = None
    frequency: str | None = None
    double_backward: bool = False
    closure: bool = False
    when: Callable[[int], bool] | None = None
    embed: Callable[[Any], Any] | None = None
    joint_loss: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        where = f"Phase({self.name})"
        self.optimizer = as_one(self.optimizer)
        if not hasattr(self.optimizer, "param_groups"):
            raise ConfigError(
                f"phase '{self.name}' needs an optimiser, but got {self.optimizer!r:.80}. Pass an "
                "instance, and check that build_optimizer returns it."
            )
        if (self.embed is None) != (self.joint_loss is None):
            raise ConfigError(f"{where} needs both embed and joint_loss, or neither.")
        members = members_of(self.optimizer)
        if len(members) > 1 and (self.closure or any(map(needs_closure, members))):
            raise ConfigError(f"{where} cannot hand a closure to one of several optimisers.")
        self.every = convert(Count, self.every, f"{where}.every")
        self.grad_clip = convert(Positive | None, self.grad_clip, f"{where}.grad_clip")
        if self.frequency not in (None, *FREQUENCIES):
            advice = suggest(self.frequency, FREQUENCIES)
            raise ConfigError(f"bad value {self.frequency!r} for '{where}.frequency'. {advice}")

    @property
    def schedulers(self) -> list[SchedulerSpec]:
        return stepped(self.scheduler, {"frequency": self.frequency})

    @property
    def has_closure(self) -> bool:
        return self.closure or needs_closure(self.optimizer)


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
