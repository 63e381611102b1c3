"""Treadle: a PyTorch training loop that is exact, hard to kill and small enough to read."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from treadle.checkpoint.weights import load_weights
    from treadle.config import TrainConfig, load_config
    from treadle.distributed.launch import launch
    from treadle.errors import CheckpointError, ConfigError, DivergedError, TreadleError
    from treadle.optim.phase import Phase
    from treadle.state import Result
    from treadle.trainer import Trainer
    from treadle.trainers.gan import GANTrainer
    from treadle.trainers.operator import OperatorTrainer
    from treadle.trainers.options import GANConfig, OperatorConfig, SupervisedConfig
    from treadle.trainers.supervised import SupervisedTrainer

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DivergedError",
    "GANConfig",
    "GANTrainer",
    "OperatorConfig",
    "OperatorTrainer",
    "Phase",
    "Result",
    "SupervisedConfig",
    "SupervisedTrainer",
    "TrainConfig",
    "Trainer",
    "TreadleError",
    "launch",
    "load_config",
    "load_weights",
]

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "checkpoint.weights": ("load_weights",),
    "config": ("TrainConfig", "load_config"),
    "distributed.launch": ("launch",),
    "errors": ("CheckpointError", "ConfigError", "DivergedError", "TreadleError"),
    "optim.phase": ("Phase",),
    "state": ("Result",),
    "trainer": ("Trainer",),
    "trainers.gan": ("GANTrainer",),
    "trainers.operator": ("OperatorTrainer",),
    "trainers.options": ("GANConfig", "OperatorConfig", "SupervisedConfig"),
    "trainers.supervised": ("SupervisedTrainer",),
}
_PUBLIC_MODULES = ("callbacks", "losses", "metrics", "samplers", "testing")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"treadle.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"treadle.{home}"), name)
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES]
