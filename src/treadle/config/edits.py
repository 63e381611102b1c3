"""What becomes of a config in use: which keys are read, what is edited, and what a resume keeps."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.config.options import TrainConfig, traits_of
from treadle.config.schema import PLAIN_TYPES, convert, hints_of, leaves_of, to_plain
from treadle.errors import ConfigError
from treadle.secrets import MASK, masked


def as_recorded(config: TrainConfig) -> dict[str, Any]:
    """The config in plain values, without passwords and tokens."""
    plain: dict[str, Any] = to_plain(config)
    risky = [name for name, traits in traits_of(config).items() if traits.secret]
    return plain | dict(masked({name: plain[name] for name in risky}))


class ConfigEdits:
    """What hooks have changed since the run started, as a part of its state."""

    differs_by_rank = True

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self.initial, self._unmasked = as_recorded(config), to_plain(config)
        self._fixed = _fixed_options(config)

    def check(self) -> None:
        """Refuse an edit that could have no effect."""
        if (now := _fixed_options(self._config)) != self._fixed:
            name = next(iter(_differences(self._fixed, now)))
            raise ConfigError(
                f"config.{name} was changed during the run, but is read only when a run starts. "
                "Set it before fit. For a second stage, call stop(), change it, and fit again."
            )

    def state_dict(self) -> dict[str, Any]:
        if to_plain(self._config) == self._unmasked:
            return {}
        now = as_recorded(self._config)
        return {name: value for name, value in now.items() if value != self.initial[name]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state or self.state_dict():
            _apply(self._config, as_recorded(self._config), self.initial | dict(state))

    def carried_over(self, started_as: dict[str, Any], edits: dict[str, Any]) -> dict[str, Any]:
        """An earlier job's edits, but for those options that the user has since chosen anew."""
        edited: dict[str, Any] = _apply(to_plain(self.initial), started_as, started_as | edits)
        edited = _live_edits(self._config, edited)  # An edit that was refused does not count.
        return {name: edited[name] for name in edits if name in self.initial}


def _live_edits(node: Any, edited: Any) -> Any:
    """`node` as plain values, with those of `edited` for its live options."""
    if dataclasses.is_dataclass(node) and isinstance(edited, dict):
        return {
            name: edited[name] if traits.live else _live_edits(getattr(node, name), edited[name])
            for name, traits in traits_of(node).items()
        }
    if isinstance(node, dict) and isinstance(edited, dict):
        return {key: _live_edits(value, edited.get(key)) for key, value in node.items()}
    return to_plain(node)


def _fixed_options(config: Any) -> Any:
    """The options that a hook may not change, as plain values."""
    if isinstance(config, dict):
        entries = config
    elif hasattr(type(config), "__dataclass_fields__"):
        entries = {
            n: getattr(config, n) for n, traits in traits_of(config).items() if not traits.live
        }
    else:
        return to_plain(config)
    return {k: x if type(x) in PLAIN_TYPES else _fixed_options(x) for k, x in entries.items()}


def _apply(live: Any, before: Any, after: Any) -> Any:
    """Change `live` as `before` was changed into `after`, which are recorded values.

    Where `live` differs from `before`, it stays. Sections are edited in place, since the loop and
    the user may hold them.
    """
    is_options = dataclasses.is_dataclass(live)
    is_section = is_options or isinstance(live, dict)
    if after in (before, MASK):
        return live
    if not (is_section and isinstance(before, dict) and isinstance(after, dict)):
        return after if to_plain(live) == before else live
    entries = vars(live) if is_options else live
    for key in before.keys() - after.keys():
        if not is_options and to_plain(entries.get(key)) == before[key]:
            entries.pop(key, None)
    for key, value in after.items():
        if is_options and key not in entries:
            continue  # The trainer no longer has this option.
        edited = _apply(entries.get(key), before.get(key), value)
        if edited is not entries.get(key):
            entries[key] = convert(hints_of(type(live))[key], edited, key) if is_options else edited
    return live


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = ({".".join(path): leaf for path, leaf in leaves_of(x)} for x in (before, now))
    pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe the changes in the entries that both have.

    An option that a later version added is no change.
    """
    both = [name for name in now if name in before and before[name] != now[name]]
    # An earlier release may have masked other values than this one does.
    changed = _differences(*(masked({name: side[name] for name in both}) for side in (before, now)))
    return [
        f"{key}: {old} -> {new}"
        for key, (old, new) in changed.items()
        if old != MASK or new is None
    ]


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


class ReadDict(dict[str, Any]):
    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self.read: dict[str, bool] = {}

    def __getitem__(self, key: str) -> Any:
        self.read[key] = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """With this override, `dict(self)` and `**self` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()
