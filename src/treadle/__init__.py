"""Treadle: a PyTorch training loop that is exact and hard to kill."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from treadle.config import TrainConfig, load_config
    from treadle.data.by_length import ByLength
    from treadle.distributed.launch import launch
    from treadle.errors import CheckpointError, ConfigError, DivergedError, TreadleError
    from treadle.model.copies import Averaged, Frozen
    from treadle.optim.phase import Phase
    from treadle.state import Result
    from treadle.trainer import Trainer
    from treadle.trainers.configs import GANConfig, OnPolicyConfig, OperatorConfig, SupervisedConfig
    from treadle.trainers.contrastive import ContrastiveTrainer
    from treadle.trainers.gan import GANTrainer
    from treadle.trainers.on_policy import OnPolicyTrainer
    from treadle.trainers.operator import OperatorTrainer
    from treadle.trainers.supervised import SupervisedTrainer
    from treadle.values import Mean, Sum
    from treadle.weights.load import load_weights

__all__ = [
    "Averaged",
    "ByLength",
    "CheckpointError",
    "ConfigError",
    "ContrastiveTrainer",
    "DivergedError",
    "Frozen",
    "GANConfig",
    "GANTrainer",
    "Mean",
    "OnPolicyConfig",
    "OnPolicyTrainer",
    "OperatorConfig",
    "OperatorTrainer",
    "Phase",
    "Result",
    "Sum",
    "SupervisedConfig",
    "SupervisedTrainer",
    "TrainConfig",
    "Trainer",
    "TreadleError",
    "launch",
    "load_config",
    "load_weights",
]

# Names load on first use, so that the command line starts without torch. The quick ones come first.
_HOMES = (
    *("errors", "config", "state", "values", "weights.load", "distributed.launch"),
    *("data.by_length", "model.copies", "trainer"),
    *("trainers.configs", "trainers.supervised", "trainers.gan", "trainers.operator"),
    *("trainers.contrastive", "trainers.on_policy"),
)
_PUBLIC_MODULES = ("callbacks", "losses", "metrics", "plugins", "samplers", "testing")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"treadle.{name}")
    if name in __all__:
        homes = (importlib.import_module(f"treadle.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES]
