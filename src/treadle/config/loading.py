"""Makes a checked config from a file, a mapping or an OmegaConf node."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from treadle import wrong_names
from treadle.config.options import TrainConfig
from treadle.config.schema import OptionError, build, leaves_of, parse_path
from treadle.errors import ConfigError
from treadle.secrets import MASK, was_masked

C = TypeVar("C", bound=TrainConfig)
ConfigSource = TrainConfig | Mapping[Any, Any] | str | os.PathLike[str] | None


@overload
def load_config(path: ConfigSource, overrides: Iterable[str] = ()) -> TrainConfig: ...
@overload
def load_config(
    path: ConfigSource, overrides: Iterable[str] = (), *, config_class: type[C]
) -> C: ...
def load_config(
    path: ConfigSource, overrides: Iterable[str] = (), *, config_class: Any = TrainConfig
) -> Any:
    """Read options, apply overrides to them, and check the result.

    Args:
        path: A YAML or JSON file, or a dict of options.
        overrides: Texts such as "optimizer.lr=1e-4".
        config_class: The dataclass to fill, for a trainer that has options of its own.

    Example:
        ```python
        config = load_config("train.yaml", sys.argv[1:])
        ```
    """
    origin = ""
    if isinstance(path, str | os.PathLike):
        origin = parse_path(path) if str(path).strip() else "''"
        values = _reading().read_file(Path(origin))
    elif isinstance(path, TrainConfig):
        values = {f.name: getattr(path, f.name) for f in dataclasses.fields(path) if f.init}
    elif isinstance(path, Mapping | None):
        values = path or {}
    else:
        raise ConfigError(
            f"config must be a TrainConfig, a mapping or a file's path, not {type(path).__name__}."
        )
    values = _plain_containers(values)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        values = _reading().with_override(values, override)
        origin = origin and origin.removesuffix(" or its overrides") + " or its overrides"
    texts = [leaf for _, leaf in leaves_of(values, into_lists=True) if isinstance(leaf, str)]
    if any(text == "???" or "${" in text for text in texts):
        values = _reading().interpolated(values, origin or "the config")
    _refuse_masks(values, origin)
    try:
        return build(config_class, values)
    except OptionError as error:
        if error.problem == "unknown option" and (owner := _owner(error.path, config_class)):
            error.remedy = f"It is an option of {owner}: use its trainer, or config_class={owner}."
        elif error.problem == "unknown option":
            error.remedy = wrong_names.OPTIONS.get(error.path, error.remedy)
        raise ConfigError(error.wording(origin)) from None


def make_config(source: ConfigSource, config_class: type[C]) -> C:
    """A checked copy of `source`, as `config_class` or as the richer class that it came in."""
    if not (isinstance(config_class, type) and issubclass(config_class, TrainConfig)):
        raise ConfigError("config_class must be a dataclass that extends TrainConfig.")
    if "__dataclass_fields__" not in vars(config_class):
        raise ConfigError(f"{config_class.__name__} needs the @dataclass decorator.")
    if isinstance(source, config_class):
        config_class = type(source)
    return load_config(source, config_class=config_class)


def _refuse_masks(values: Mapping[str, Any], origin: str) -> None:
    """A run's recorded config has a mask in place of each secret, which must not be used."""
    for path, leaf in leaves_of(dict(values), into_lists=True):
        is_files_mask = origin and isinstance(leaf, str) and leaf == MASK
        if is_files_mask or any(was_masked(leaf, name) for name in path):
            raise ConfigError(
                f"'{'.'.join(path)}' in {origin or 'the config'} has {MASK} in place of a secret, "
                "as a run's own config.yaml does. Give its value there, or as an override."
            )


def _owner(option: str, parent: type) -> str | None:
    subclasses: list[type] = parent.__subclasses__()
    for cls in subclasses:
        if option in getattr(cls, "__dataclass_fields__", ()):
            return cls.__name__
    return None


def _plain_containers(value: Any) -> Any:
    """A copy in dicts and lists."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return _reading().interpolated(value, "the config")
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("treadle."):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain_containers(item) for key, item in value.items()}
    return list(map(_plain_containers, value)) if isinstance(value, list) else value


def _reading() -> Any:
    """OmegaConf is slow to import, and a plain dict does without it."""
    return importlib.import_module("treadle.config.yaml_files")
