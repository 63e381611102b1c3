"""Every option of the base trainer, with its `Traits`. docs/reference/config.md explains them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.config.quantities import Interval, stretch
from treadle.config.schema import OptionError, bad_value, clean_fields
from treadle.config.traits import option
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
    """The options of a run. Extend it with a dataclass and name that in `config_class`."""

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
