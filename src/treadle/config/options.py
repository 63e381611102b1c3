"""Every option of the base trainer, with its `Traits`. docs/reference/config.md explains them."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from treadle.config import quantities
from treadle.config.quantities import Interval, parse_count, parse_number, refuse_comma, stretch
from treadle.config.schema import (
    OptionError,
    bad_value,
    clean_fields,
    convert,
    parse_bool,
    parse_path,
)
from treadle.errors import suggest

FREQUENCIES = ("step", "epoch", "validation")
Every = Annotated[str, quantities.recurring]
Duration = Annotated[str, quantities.duration]
Stretch = Annotated[str, quantities.stretch]
FilePath = Annotated[str, parse_path]
Resume = bool | FilePath
DEFAULT_OPTIMIZER = {"class": "AdamW", "lr": 1e-3}


class Traits(NamedTuple):
    #: A hook may change it during a run. Any other option is read when the run starts.
    live: bool = False
    #: Each rank keeps its own value. For any other option, rank 0's holds.
    local: bool = False
    #: The option may hold a password or a token, which is masked wherever the config is recorded.
    secret: bool = False
    #: The option bears on the result, unlike logging, saving and the choice of hardware.
    defines_run: bool = True


# Nothing is known of the options that users add, so their code alone decides what they do.
_USERS = Traits(live=True, local=True, secret=True)


def option(default: Any = None, **traits: bool) -> Any:
    """A field with traits other than the usual. A callable `default` makes the value."""
    kind = "default_factory" if callable(default) else "default"
    return dataclasses.field(**{kind: default}, metadata={"traits": Traits(**traits)})


def traits_of(config: Any) -> dict[str, Traits]:
    """The traits of each option.

    An option that a user's subclass declares again keeps Treadle's traits.
    """
    return _of_class(config.__class__)


@functools.cache
def _of_class(cls: Any) -> dict[str, Traits]:
    traits = dict.fromkeys((field.name for field in dataclasses.fields(cls)), _USERS)
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("treadle."):
            traits |= {f.name: f.metadata.get("traits", Traits()) for f in dataclasses.fields(base)}
    return traits


def _within(
    parse: Callable[[object], float], allowed: Callable[[float], bool], wording: str
) -> Callable[[object], float]:
    def check(value: object) -> float:
        if not allowed(number := parse(value)):
            raise ValueError(f"it must be {wording}")
        return number

    return check


def _real(value: object) -> float:
    return float(parse_number(value))


def _keep(value: object) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    if (count := parse_count(value)) < 0:
        raise ValueError("it must be 0 or more, or 'all'")
    return count


def _device(value: object) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|meta|cuda(:\d+)?", name):
        import torch  # Torch knows the rarer devices.

        try:
            torch.device(name)
        except RuntimeError:
            raise ValueError(
                "expected auto, cpu, cuda, cuda:N, mps, xpu, meta, or the device of a plug-in "
                "that has been imported"
            ) from None
    return name


def _progress(value: object) -> str:
    name = str(value).strip().lower()
    if name in ("auto", "bar", "lines"):
        return name
    try:
        return "auto" if name != "none" and parse_bool(value) else "off"
    except ValueError:
        raise ValueError("expected auto, bar, lines or off") from None


def _logger(value: Any) -> Any:
    names = ("tensorboard", "jsonl", "wandb", "mlflow")
    if isinstance(value, str) and value.strip().lower() in names:
        return value.strip().lower()
    if callable(getattr(value, "log_scalars", None)):
        return value
    raise ValueError(f"expected {', '.join(names)}, or an object with log_scalars(step, values)")


def _argument(value: Any) -> Any:
    """An argument of an optimiser or a scheduler, whose type only that class knows."""
    if isinstance(value, Mapping):
        return {key: convert(Argument, item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_argument(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    refuse_comma(word)
    if re.fullmatch(r"\(.*\)", word):
        raise ValueError(f"YAML takes that for text. Write a list, as in [{value.strip()[1:-1]}]")
    try:
        return parse_number(value)
    except ValueError:
        return parse_bool(word) if word in ("true", "false", "yes", "no", "on", "off") else value


def _component(value: Any) -> dict[str, Any]:
    """`{class: name, argument: value, ...}`, or the name alone."""
    if isinstance(value, str | type):
        value = {"class": value}
    if not isinstance(value, Mapping):
        raise ValueError("expected a name, or a section with 'class' and its arguments")
    known_keys = ("class", "groups", "frequency", "monitor", "lr")
    section: dict[str, Any] = {}
    for key, item in _from_hydra(value):
        name = str(key).lower() if str(key).lower() in known_keys else str(key)
        if name.lower() in map(str.lower, section):
            raise OptionError(name, "duplicate option", "Keep one of them.")
        if name == "groups" and isinstance(item, list):
            item = [dict(_from_hydra(x)) if isinstance(x, Mapping) else x for x in item]
        section[name] = convert(Argument, item, name)
    return section


def _from_hydra(section: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """`_target_` is the class. Hydra's other marks say how to call it, which is known here."""
    marks = ("_partial_", "_convert_", "_recursive_")
    return [("class" if k == "_target_" else k, v) for k, v in section.items() if k not in marks]


def _optimizer(value: Any) -> dict[str, Any]:
    section = _component(value)
    return section if "class" in section else {"class": "AdamW", "lr": 1e-3, **section}


def _scheduler(value: Any) -> Any:
    if isinstance(value, list | tuple):
        sections = [convert(SchedulerSection, x, str(n)) or {} for n, x in enumerate(value)]
        return sections or None
    known_keys = ("frequency", "monitor")
    section = {k: v for k, v in _component(value).items() if v is not None or k not in known_keys}
    if not section:
        return None
    if "class" not in section and set(section) - set(known_keys):
        raise ValueError("it needs a 'class', such as CosineAnnealingLR")
    if "frequency" in section:
        section["frequency"] = frequency = str(section["frequency"]).lower()
        if frequency not in FREQUENCIES:
            remedy = suggest(frequency, FREQUENCIES)
            raise OptionError("frequency", f"bad value '{frequency}' for", remedy)
    return section


Count = Annotated[int, _within(parse_count, lambda n: n >= 1, "1 or more")]


Index = Annotated[int, _within(parse_count, lambda n: n >= 0, "0 or more")]


Positive = Annotated[float, _within(_real, lambda x: x > 0, "above 0")]


NonNegative = Annotated[float, _within(_real, lambda x: 0 <= x < math.inf, "0 or more")]


Fraction = Annotated[float, _within(_real, lambda x: 0 <= x < 1, "at least 0 and below 1")]


AboveOne = Annotated[float, _within(_real, lambda x: x > 1, "above 1")]


Keep = Annotated[int | str, _keep]


Device = Annotated[str, _device]


Progress = Annotated[str, _progress]


LoggerChoice = Annotated[Any, _logger]


Argument = Annotated[Any, _argument]


Component = Annotated[dict[str, Any], _component]


OptimizerSection = Annotated[dict[str, Any], _optimizer]


#: A scheduler's option holds one section, or a list of them.
SchedulerSection = Annotated[Any, _scheduler]


@dataclass
class ScalerConfig:
    init_scale: Positive = 65536.0
    growth_factor: AboveOne = option(2.0, live=True)
    backoff_factor: Fraction = option(0.5, live=True)
    growth_interval: Count = option(2000, live=True)


@dataclass
class SpikeConfig:
    factor: AboveOne = option(10.0, live=True)
    window: Count = 50


@dataclass
class ScheduleConfig:
    start: float = option(0.0, live=True)
    peak: float | None = None
    end: float = option(0.0, live=True)
    warmup: Stretch = "0 steps"
    hold: Stretch = "0 steps"
    decay: Literal["cosine", "linear", "sqrt", "constant"] = option("cosine", live=True)
    cooldown: Stretch | None = None

    def __post_init__(self) -> None:
        if self.cooldown is not None and Interval.parse(stretch(self.hold)).amount:
            raise OptionError("cooldown", "conflicting option", "Give hold or cooldown.")
        if self.cooldown is not None and self.decay == "constant":
            raise OptionError("cooldown", "unusable option", "A constant does not decay.")


@dataclass
class EmaConfig:
    decay: Fraction | None = option(live=True)
    half_life: Positive | None = option(live=True)
    rampup: Positive | None = option(live=True)
    start: Index = option(0, live=True)
    warmup: bool | None = option(live=True)
    every: Count = option(1, live=True)
    buffers: Literal["copy", "average"] = "copy"
    copy_back_every: Every = "never"

    def __post_init__(self) -> None:
        if self.decay is not None and self.half_life is not None:
            raise OptionError("half_life", "conflicting option", "Give decay or half_life.")
        if self.rampup is not None and self.half_life is None:
            raise OptionError("rampup", "unusable option", "It ramps half_life: set that too.")


@dataclass
class SetConfig:
    every: Every | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    top_k: Keep | None = None
    max_batches: Count | None = option(live=True)
    micro_batch: Count | None = None
    at_start: bool = False


@dataclass
class DistributedConfig:
    timeout: Duration = "30 min"
    gradient_dtype: Literal["fp16", "bf16"] | None = None
    buffers: Literal["broadcast", "average"] = "broadcast"
    sync_batchnorm: bool = False
    blocks: list[str] = field(default_factory=list)
    reduce_each_batch: bool = option(False, live=True)
    requeue: bool = option(False, live=True)
    replicate: Count = 1
    tensor_parallel: Count = 1
    param_dtype: Literal["bf16"] | None = None
    same_blocks: bool = option(False, live=True)


@dataclass
class PicturesConfig:
    batches: list[Index] = option(lambda: [0], live=True)
    train_every: Every | None = None


@dataclass
class ProfileConfig:
    start: Index = 5
    stop: Count = 10

    def __post_init__(self) -> None:
        if self.stop <= self.start:
            raise bad_value("stop", self.stop, f"it must be above start, which is {self.start}")


@dataclass
class MlflowConfig:
    tracking_uri: str | None = None
    experiment: str | None = None
    run_name: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class TrainConfig:
    """The options of a run. Each is a field, and the manual's page on options explains them.

    To add options of your own, extend it with a dataclass, and name that in the trainer's
    `config_class`.
    """

    max_epochs: Count | None = None
    max_steps: Count | None = None
    max_samples: Count | None = None
    max_tokens: Count | None = None
    max_time: Duration | None = None
    steps_per_epoch: Count | None = option(live=True)

    run_dir: FilePath | None = option(local=True, secret=True, defines_run=False)
    local_dir: FilePath | None = option(local=True, defines_run=False)
    upload_timeout: Duration = option("10 min", defines_run=False)
    resume: Resume = option(True, local=True, secret=True, defines_run=False)
    init_from: FilePath | None = option(local=True, secret=True)
    init_strict: bool = True
    seed: Index | None = None

    device: Device = option("auto", local=True, defines_run=False)
    precision: Literal["fp32", "bf16", "fp16", "bf16-true"] = "fp32"
    grad_scaler: ScalerConfig = field(default_factory=ScalerConfig)
    accumulate: Count = option(1, live=True, local=True)
    global_batch: Count | None = None
    drop_last_step: bool = False
    micro_batch: Count | None = option(local=True)
    check_split: bool = True
    read_ahead: bool | None = option(defines_run=False)
    grad_clip: Positive | None = option(live=True)
    # These two may hold classes and functions, which cannot be sent to another rank.
    optimizer: OptimizerSection = option(DEFAULT_OPTIMIZER.copy, local=True)
    scheduler: SchedulerSection | None = option(local=True)
    schedules: dict[str, ScheduleConfig] = field(default_factory=dict)
    ema: EmaConfig | None = None

    log_every: Every = option("50 steps", defines_run=False)
    validate_every: Every = "1 epoch"
    save_every: Every = option("10 min", defines_run=False)
    keep_every: Every = option("never", defines_run=False)
    monitor: str | None = None
    mode: Literal["min", "max"] | None = option(defines_run=False)  # The monitor refuses a change.
    monitor_from: Every | None = None
    patience: Count | None = option(live=True)
    min_delta: NonNegative = option(0.0, live=True)
    top_k: Keep = option(1, defines_run=False)
    keep_last: Keep = option(1, defines_run=False)
    save_frozen: bool = option(True, defines_run=False)
    validation: dict[str, SetConfig] = field(default_factory=dict)
    mean_over_sets: list[str] = option(list, live=True)

    on_oom: Literal["raise", "skip", "split"] = "raise"
    max_bad_steps: Count = option(20, live=True)
    on_diverge: Literal["raise", "rewind"] = option("raise", live=True)
    max_rewinds: Count = option(3, live=True)
    spike_guard: SpikeConfig | None = None

    strategy: Literal["auto", "ddp", "allreduce", "fsdp"] = option("auto", defines_run=False)
    distributed: DistributedConfig = option(DistributedConfig, defines_run=False)

    compile: Literal["step"] | bool = option(False, defines_run=False)
    activation_checkpointing: bool | list[str] = option(False, defines_run=False)
    cuda_graph: bool = option(False, defines_run=False)
    keep_on_cpu: list[str] = option(list, defines_run=False)
    channels_last: bool = option(False, defines_run=False)
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    deterministic: Literal["warn"] | bool = option(False, defines_run=False)

    watch: list[str] = option(list, defines_run=False)
    loggers: list[LoggerChoice] = option(
        lambda: ["tensorboard", "jsonl"], local=True, defines_run=False
    )
    wandb: dict[str, Any] = option(dict, local=True, secret=True, defines_run=False)
    mlflow: MlflowConfig | None = option(local=True, secret=True, defines_run=False)
    progress: Progress = option("auto", local=True, defines_run=False)
    pictures: PicturesConfig = option(PicturesConfig, defines_run=False)
    profile: ProfileConfig | None = option(local=True, defines_run=False)
    extra: dict[Any, Any] = option(dict, live=True, local=True, secret=True)

    def __post_init__(self) -> None:
        clean_fields(self)
