"""From a file, a mapping or an OmegaConf node to a checked config."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from treadle.config import parsing
from treadle.config.options import TrainConfig
from treadle.config.quantities import Word, untyped
from treadle.config.schema import OptionError, build, parse_path
from treadle.errors import ConfigError

C = TypeVar("C", bound=TrainConfig)
ConfigSource = TrainConfig | Mapping[Any, Any] | str | os.PathLike[str] | None
Keys = tuple[str, ...]
_MISPLACED = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
}


@overload
def load_config(path: ConfigSource, overrides: Iterable[str] = ()) -> TrainConfig: ...
@overload
def load_config(
    path: ConfigSource, overrides: Iterable[str] = (), *, config_class: type[C]
) -> C: ...
def load_config(
    path: ConfigSource, overrides: Iterable[str] = (), *, config_class: Any = TrainConfig
) -> Any:
    """Read a YAML or JSON file (or a mapping), then apply `key.subkey=value` overrides.

    For a trainer with options of its own, pass its `config_class`.
    """
    origin = ""
    if isinstance(path, str | os.PathLike):
        origin = parse_path(path) if str(path).strip() else "''"
        values = parsing.read_file(Path(origin))
    elif isinstance(path, TrainConfig):
        values = {f.name: getattr(path, f.name) for f in dataclasses.fields(path) if f.init}
    elif isinstance(path, Mapping | None):
        values = dict(_unwrap(path or {}))
    else:
        raise ConfigError(
            f"config must be a TrainConfig, a mapping or a file's path, not {type(path).__name__}."
        )
    values = _unwrap(values)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _apply(values, override)
        origin = origin and origin.removesuffix(" or its overrides") + " or its overrides"
    try:
        return build(config_class, _interpolate(values, origin or "the config"))
    except OptionError as error:
        if error.problem == "unknown option" and (owner := _owner(error.path, config_class)):
            error.remedy = f"It is an option of {owner}: use its trainer, or config_class={owner}."
        elif error.problem == "unknown option" and error.path in _MISPLACED:
            error.remedy = f"Did you mean '{_MISPLACED[error.path]}'?"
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


def _owner(option: str, parent: type) -> str | None:
    subclasses: list[type] = parent.__subclasses__()
    for cls in subclasses:
        if option in getattr(cls, "__dataclass_fields__", ()):
            return cls.__name__
    return None


def _unwrap(value: Any) -> Any:
    """A copy in plain containers. An OmegaConf node resolves against its own root."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return _resolve(value, "the config")
    if isinstance(value, Mapping):
        return {key: _unwrap(item) for key, item in value.items()}
    return [_unwrap(item) for item in value] if isinstance(value, list) else value


def _apply(values: dict[Any, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not path.strip():
        raise ConfigError(f"the override '{override}' must look like key=value or key.sub=value.")
    *parents, last = re.sub(r"\[(-?\w+)\]", r".\1", path.strip()).split(".")
    node: Any = values
    for part in parents:
        key = _existing(node, part, override)
        section = node[key] if isinstance(node, list) else node.get(key)
        if dataclasses.is_dataclass(section):
            section = _unwrap(vars(section))
        elif isinstance(section, tuple):
            section = list(section)
        elif isinstance(section, str) and part.lower().endswith(("optimizer", "scheduler")):
            section = {"class": section}
        node[key] = section if isinstance(section, dict | list) else {}
        node = node[key]
    node[_existing(node, last, override)] = parsing.parse_text(text, f"the override '{override}'")


def _existing(node: Any, name: str, override: str) -> Any:
    if isinstance(node, dict):
        return next((key for key in node if str(key).lower() == name.lower()), name)
    if name not in map(str, range(-len(node), len(node))):
        raise ConfigError(
            f"the override '{override}' asks for item {name} of a list of {len(node)}. Count from "
            "0, or give the whole list."
        )
    return int(name)


def _interpolate(values: dict[Any, Any], origin: str) -> Any:
    leaves = list(leaves_of(values, into_lists=True))
    for path, leaf in leaves:
        if isinstance(leaf, str) and leaf == "???":
            key = ".".join(path)
            raise ConfigError(f"'{key}' is still ??? in {origin}. Set it, as with {key}=VALUE.")
    if not any(isinstance(leaf, str) and "${" in leaf for _, leaf in leaves):
        return values
    from omegaconf import OmegaConf  # Slow to import, and seldom needed.

    _refuse_explosion(leaves, origin)
    try:
        node = OmegaConf.create(untyped(values), flags={"allow_objects": True})
    except Exception as error:
        raise _unresolved(error, origin) from None
    return _with_words(values, _resolve(node, origin))


def _with_words(written: Any, resolved: Any) -> Any:
    """Typed options are still to see how a word was spelt."""
    if isinstance(written, dict) and len(written) == len(resolved):
        return dict(
            zip(written, map(_with_words, written.values(), resolved.values()), strict=True)
        )
    if isinstance(written, list):
        return list(map(_with_words, written, resolved))
    return written if isinstance(written, Word) else resolved


def _resolve(node: Any, origin: str) -> Any:
    from omegaconf import OmegaConf

    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except Exception as error:
        raise _unresolved(error, origin) from None


def _unresolved(error: Exception, origin: str) -> ConfigError:
    key, reason = getattr(error, "full_key", ""), str(error).partition("\n")[0]
    return ConfigError(f"cannot resolve '{key}' in {origin}: {reason}")


def leaves_of(node: Any, path: Keys = (), into_lists: bool = False) -> Iterator[tuple[Keys, Any]]:
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(item, dict) or (into_lists and isinstance(item, list)):
            yield from leaves_of(item, (*path, str(key)), into_lists)
        else:
            yield (*path, str(key)), item


def _refuse_explosion(leaves: list[tuple[Keys, Any]], origin: str) -> None:
    """Follow references by counting alone: a few lines can expand without practical end."""
    references: dict[Keys, list[Keys]] = {}
    for path, leaf in leaves:
        for dots, name in re.findall(r"\$\{(?:oc\.select:)?\s*(\.*)([^${}:,]+)[,}]", str(leaf)):
            target = (path[: -len(dots)] if dots else ()) + tuple(re.findall(r"[^.\[\]\s]+", name))
            for length in range(len(path) + 1):
                references.setdefault(path[:length], []).append(target)
    pending, followed = list(references.get((), [])), 0
    while pending:
        followed += 1
        if followed > 5000:
            raise ConfigError(
                f"the interpolations in {origin} refer to themselves or expand too far, "
                f"at '{'.'.join(pending[-1])}'."
            )
        pending.extend(references.get(pending.pop(), ()))
