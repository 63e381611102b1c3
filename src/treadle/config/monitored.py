"""Which metric a config monitors, and whether lower or higher is better."""

from collections.abc import Sequence

from treadle.config.options import SetConfig, TrainConfig


def main_metric(config: TrainConfig, sets: Sequence[str]) -> str | None:
    if config.monitor or not sets:
        return config.monitor
    return metric_of(sets[0], config.validation.get(sets[0], SetConfig()))


def main_mode(config: TrainConfig, sets: Sequence[str]) -> str:
    main = main_metric(config, sets)
    own = (c.mode for name, c in config.validation.items() if c.mode and metric_of(name, c) == main)
    return next(own, config.mode)


def metric_of(name: str, config: SetConfig) -> str:
    key = config.monitor or "loss"
    return key if key.startswith(f"{name}/") else f"{name}/{key}"
