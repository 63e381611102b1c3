"""The options that the built-in trainers add. docs/reference/config.md explains them."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.config import TrainConfig
from treadle.config.values import (
    Component,
    Count,
    Fraction,
    Index,
    NonNegative,
    Positive,
    SchedulerSection,
)


@dataclass
class SupervisedConfig(TrainConfig):
    input_keys: list[str] = field(default_factory=list)
    target_key: str | None = None
    loss_weights: dict[str, float] = field(default_factory=dict)


@dataclass
class GANConfig(TrainConfig):
    latent_dim: Count | None = None
    loss: Literal["non_saturating", "hinge", "least_squares", "wasserstein"] = "non_saturating"
    d_steps: Count = 1
    optimizer: Component = field(default_factory=dict)
    g_optimizer: Component = field(default_factory=dict)
    d_optimizer: Component = field(default_factory=dict)
    g_scheduler: SchedulerSection | None = None
    d_scheduler: SchedulerSection | None = None
    g_grad_clip: Positive | None = None
    d_grad_clip: Positive | None = None
    gp_weight: NonNegative = 10.0
    r1_gamma: NonNegative = 0.0
    r1_every: Count = 16
    drift: NonNegative = 0.0
    path_length: NonNegative = 0.0
    path_length_every: Count = 4
    path_length_decay: Fraction = 0.01
    lazy_adam: bool = False
    sample_count: Count = 64
    truncation: Positive = 1.0
    d_start: Index = field(default=0, kw_only=True)


@dataclass
class RolloutConfig:
    horizon: Count | None = None


@dataclass
class OperatorConfig(TrainConfig):
    target_key: str = "y"
    input_keys: list[str] = field(default_factory=list)
    loss_keys: list[str] = field(default_factory=list)
    normalize: list[str] = field(default_factory=list)
    input_gradients: bool = False
    rollout: dict[str, RolloutConfig] = field(default_factory=dict)
    unroll: Count | None = None
    unroll_gradients: bool = True
    time_axis: Literal[1, 2] = 1
