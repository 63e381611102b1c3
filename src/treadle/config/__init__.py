"""Typed options, and reading them from mappings and files."""

from treadle.config.loading import load_config, make_config
from treadle.config.options import TrainConfig
from treadle.config.quantities import Interval
from treadle.config.schema import to_plain

__all__ = ["Interval", "TrainConfig", "load_config", "make_config", "to_plain"]
