"""Every option of the base trainer. docs/reference/config.md explains them."""

import functools
from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast

from treadle.config.quantities import Interval, stretch
from treadle.config.schema import OptionError, bad_value, clean_fields
from treadle.config.values import (
    AboveOne,
    Count,
    Device,
    Duration,
    Every,
    FilePath,
    Fraction,
    Index,
    Keep,
    LoggerChoice,
    NonNegative,
    OptimizerSection,
    Positive,
    Progress,
    Resume,
    SchedulerSection,
    Stretch,
)

DEFAULT_OPTIMIZER = {"class": "AdamW", "lr": 1e-3}


@dataclass
class ScalerConfig:
    init_scale: Positive = 65536.0
    growth_factor: AboveOne = 2.0
    backoff_factor: Fraction = 0.5
    growth_interval: Count = 2000


@dataclass
class SpikeConfig:
    factor: AboveOne = 10.0
    window: Count = 50


@dataclass
class ScheduleConfig:
    start: float = 0.0
    peak: float | None = None
    end: float = 0.0
    warmup: Stretch = "0 steps"
    hold: Stretch = "0 steps"
    decay: Literal["cosine", "linear", "sqrt", "constant"] = "cosine"
    cooldown: Stretch | None = None

    def __post_init__(self) -> None:
        if self.cooldown is not None and Interval.parse(stretch(self.hold)).amount:
            raise OptionError("cooldown", "conflicting option", "Give hold or cooldown.")
        if self.cooldown is not None and self.decay == "constant":
            raise OptionError("cooldown", "unusable option", "A constant does not decay.")


@dataclass
class EmaConfig:
    decay: Fraction | None = None
    half_life: Positive | None = None
    rampup: Positive | None = None
    start: Index = 0
    warmup: bool | None = None
    every: Count = 1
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
    max_batches: Count | None = None
    at_start: bool = False


@dataclass
class DistributedConfig:
    timeout: Duration = "30 min"
    gradient_dtype: Literal["fp16", "bf16"] | None = None
    buffers: Literal["broadcast", "average"] = "broadcast"
    sync_batchnorm: bool = False
    blocks: list[str] = field(default_factory=list)
    reduce_each_batch: bool = False
    requeue: bool = False
    replicate: Count = 1
    tensor_parallel: Count = 1
    param_dtype: Literal["bf16"] | None = None
    same_blocks: bool = False


@dataclass
class PicturesConfig:
    batches: list[Index] = field(default_factory=lambda: [0])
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


@dataclass
class TrainConfig:
    """The options of a run. Extend it with a dataclass and name that in `config_class`."""

    max_epochs: Count | None = None
    max_steps: Count | None = None
    max_samples: Count | None = None
    max_time: Duration | None = None
    steps_per_epoch: Count | None = None

    run_dir: FilePath | None = None
    resume: Resume = True
    init_from: FilePath | None = None
    init_strict: bool = True
    seed: Index | None = None

    device: Device = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    grad_scaler: ScalerConfig = field(default_factory=ScalerConfig)
    accumulate: Count = 1
    micro_batch: Count | None = None
    grad_clip: Positive | None = None
    optimizer: OptimizerSection = field(default_factory=DEFAULT_OPTIMIZER.copy)
    scheduler: SchedulerSection | None = None
    schedules: dict[str, ScheduleConfig] = field(default_factory=dict)
    ema: EmaConfig | None = None

    log_every: Every = "50 steps"
    validate_every: Every = "1 epoch"
    save_every: Every = "10 min"
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    patience: Count | None = None
    min_delta: NonNegative = 0.0
    top_k: Keep = 1
    keep_last: Keep = 1
    validation: dict[str, SetConfig] = field(default_factory=dict)
    mean_over_sets: list[str] = field(default_factory=list)

    on_oom: Literal["raise", "skip", "split"] = "raise"
    max_bad_steps: Count = 20
    spike_guard: SpikeConfig | None = None

    strategy: Literal["auto", "ddp", "allreduce", "fsdp"] = "auto"
    distributed: DistributedConfig = field(default_factory=DistributedConfig)

    compile: Literal["step"] | bool = False
    channels_last: bool = False
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    deterministic: bool = False

    loggers: list[LoggerChoice] = field(default_factory=lambda: ["tensorboard", "jsonl"])
    wandb: dict[str, Any] = field(default_factory=dict)
    progress: Progress = "auto"
    pictures: PicturesConfig = field(default_factory=PicturesConfig)
    profile: ProfileConfig | None = None
    extra: dict[Any, Any] = field(default_factory=dict)

    # Options since 0.1 are keyword-only, so that a subclass's own keep their positions. Read them
    # with `later`.
    read_ahead: bool = field(default=True, kw_only=True)
    local_dir: FilePath | None = field(default=None, kw_only=True)
    upload_timeout: Duration = field(default="10 min", kw_only=True)
    keep_every: Every = field(default="never", kw_only=True)
    on_diverge: Literal["raise", "rewind"] = field(default="raise", kw_only=True)
    max_rewinds: Count = field(default=3, kw_only=True)
    max_tokens: Count | None = field(default=None, kw_only=True)
    global_batch: Count | None = field(default=None, kw_only=True)
    drop_last_step: bool = field(default=False, kw_only=True)
    save_frozen: bool = field(default=True, kw_only=True)
    mlflow: MlflowConfig | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        clean_fields(self)


def later(config: TrainConfig, name: str) -> Any:
    """An option's value; or its default, if a subclass has an option of its own by that name."""
    ours = _later_options(cast(Any, type(config)))[name]
    return getattr(config, name) if config.__dataclass_fields__[name] is ours else ours.default


def shadowed(config: TrainConfig) -> list[str]:
    options = _later_options(cast(Any, type(config))).items()
    return [name for name, ours in options if config.__dataclass_fields__[name] is not ours]


@functools.cache
def _later_options(cls: Any) -> dict[str, Any]:
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("treadle."))
    return {option.name: option for option in fields(ours) if option.kw_only}
