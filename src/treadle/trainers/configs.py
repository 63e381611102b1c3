"""The options that the built-in trainers add. docs/reference/config.md explains them."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.config import TrainConfig
from treadle.config.options import (
    Component,
    Count,
    Fraction,
    Index,
    NonNegative,
    Positive,
    SchedulerSection,
    option,
)


@dataclass(kw_only=True)
class SupervisedConfig(TrainConfig):
    """The options of `TrainConfig`, and those that `SupervisedTrainer` adds."""

    input_keys: list[str] = option(list, live=True)
    target_key: str | None = option(live=True)
    output_key: int | str | None = option(live=True)
    loss_weights: dict[str, float] = option(dict, live=True)


@dataclass(kw_only=True)
class GANConfig(TrainConfig):
    """The options of `TrainConfig`, and those that `GANTrainer` adds."""

    latent_dim: Count | None = option(live=True)
    loss: Literal["non_saturating", "hinge", "least_squares", "wasserstein"] = option(
        "non_saturating", live=True
    )
    d_steps: Count = 1
    optimizer: Component = option(dict, local=True)
    g_optimizer: Component = option(dict, local=True)
    d_optimizer: Component = option(dict, local=True)
    g_scheduler: SchedulerSection | None = option(local=True)
    d_scheduler: SchedulerSection | None = option(local=True)
    g_grad_clip: Positive | None = None
    d_grad_clip: Positive | None = None
    gp_weight: NonNegative = option(10.0, live=True)
    r1_gamma: NonNegative = option(0.0, live=True)
    r1_every: Count = option(16, live=True)
    drift: NonNegative = option(0.0, live=True)
    path_length: NonNegative = option(0.0, live=True)
    path_length_every: Count = option(4, live=True)
    path_length_decay: Fraction = 0.01
    lazy_adam: bool = False
    sample_count: Count = option(64, live=True, defines_run=False)
    truncation: Positive = option(1.0, live=True, defines_run=False)
    d_start: Index = 0


@dataclass
class RolloutConfig:
    horizon: Count | None = option(live=True)


@dataclass(kw_only=True)
class OperatorConfig(TrainConfig):
    """The options of `TrainConfig`, and those that `OperatorTrainer` adds."""

    target_key: str = option("y", live=True)
    input_keys: list[str] = option(list, live=True)
    loss_keys: list[str] = option(list, live=True)
    normalize: list[str] = field(default_factory=list)
    input_gradients: bool = option(False, live=True)
    rollout: dict[str, RolloutConfig] = option(dict, live=True)
    unroll: Count | None = option(live=True)
    unroll_gradients: bool = option(True, live=True)
    time_axis: Literal[1, 2] = option(1, live=True)


@dataclass(kw_only=True)
class OnPolicyConfig(TrainConfig):
    """The options of `TrainConfig`, and those that `OnPolicyTrainer` adds."""

    passes: Count = 1
    minibatch: Count | None = None
