"""Checks and converts values by the type annotations of a dataclass.

`Annotated[type, check]` hands the raw value to `check`, which returns the clean value or raises
ValueError with the reason.
"""

import dataclasses
import enum
import functools
import os
import pickle
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml

from treadle.config.quantities import parse_count, parse_number
from treadle.errors import ConfigError, listing, suggest
from treadle.secrets import masked

T = TypeVar("T")
Keys = tuple[str, ...]
PLAIN_TYPES = {type(None), bool, int, float, str}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_UNCHANGED = (bool, int, str)
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class OptionError(ConfigError):
    """A fault at a dotted path. Enclosing sections and the file add themselves on the way up."""

    def __init__(self, path: str, problem: str, remedy: str) -> None:
        super().__init__(path, problem, remedy)
        self.path, self.problem, self.remedy = path, problem, remedy

    def __str__(self) -> str:
        return self.wording("")

    def wording(self, origin: str) -> str:
        where = f" in {origin}" if origin else ""
        return f"{self.problem} '{self.path}'{where}. {self.remedy}"


def bad_value(path: str, value: object, reason: str) -> OptionError:
    shown = masked(value, path)
    return OptionError(path, f"bad value {shown!r:.60} for", f"{reason[0].upper()}{reason[1:]}.")


def build(cls: type[T], values: Mapping[Any, Any]) -> T:
    """Make a dataclass from a mapping. Key case is free, and an empty value means the default."""
    hints = hints_of(cls)
    names = {name.lower(): name for name in hints}
    given: dict[str, Any] = {}
    for key, value in values.items():
        name = names.get(str(key).lower())
        if name is None:
            raise OptionError(repr(str(key))[1:-1], "unknown option", suggest(key, hints))
        if name in given:
            raise OptionError(name, "duplicate option", "Keep one of them.")
        given[name] = value
    return cls(
        **{
            name: convert(hints[name], value, name)
            for name, value in given.items()
            if value is not None or type(None) in typing.get_args(hints[name])
        }
    )


def clean_fields(instance: Any) -> None:
    for name, hint in hints_of(type(instance)).items():
        setattr(instance, name, convert(hint, getattr(instance, name), name))


def hints_of(cls: Any) -> dict[str, Any]:
    return _hints_of(cls)


@functools.cache
def _hints_of(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def convert(hint: Any, value: Any, path: str) -> Any:
    try:
        return _convert(hint, value)
    except OptionError as error:
        inner = f"{path}.{error.path}" if error.path else path
        raise OptionError(inner, error.problem, error.remedy) from None
    except ValueError as error:
        raise bad_value(path, value, str(error)) from None


def _convert(hint: Any, value: Any) -> Any:
    if type(value) is hint and hint in _UNCHANGED:
        return value
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if value is None and origin in (typing.Union, types.UnionType) and type(None) in arguments:
        return None
    if origin is Annotated:
        return arguments[1](value) if callable(arguments[1]) else _convert(arguments[0], value)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(arguments, value)
    if origin is Literal:
        return _choose({str(choice): choice for choice in arguments}, value)
    if origin in (list, tuple, Sequence):
        if isinstance(value, bool) and arguments[:1] == (str,):
            raise ValueError("expected a list of names, such as [x, y]")
        items = value if isinstance(value, list | tuple) else [value]
        fixed = origin is tuple and arguments and arguments[-1] is not Ellipsis
        if fixed and len(items) != len(arguments):
            raise ValueError(f"expected {len(arguments)} values")
        hints = arguments if fixed else [arguments[0] if arguments else Any] * len(items)
        converted = [convert(hints[i], item, str(i)) for i, item in enumerate(items)]
        return tuple(converted) if origin is tuple else converted
    if origin in (dict, Mapping):
        key_hint, value_hint = arguments or (Any, Any)
        pairs = _mapping(value).items()
        return {_convert(key_hint, k): convert(value_hint, v, str(k)) for k, v in pairs}
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        if isinstance(value, hint):
            value = {name: getattr(value, name) for name in hints_of(hint)}
        if value is None or _switch(value):
            return build(hint, {})
        return build(hint, _mapping(value, hints_of(hint)))
    if isinstance(hint, type) and issubclass(hint, enum.Enum) and not isinstance(value, hint):
        members = {str(member.value): member for member in hint} | dict(hint.__members__)
        return _choose(members, value)
    return _SCALARS[hint](value) if hint in _SCALARS else value


def _convert_union(choices: tuple[Any, ...], value: Any) -> Any:
    others = [choice for choice in choices if choice is not type(None)]
    if len(others) < len(choices):
        word = isinstance(value, str) and value.lower() in ("none", "null") and str not in others
        switched_off = dataclasses.is_dataclass(others[0]) and (
            _switch(value) is False or value == {}
        )
        if value is None or word or switched_off:
            return None
    if len(others) > 1 and type(value) in others:
        return value
    for choice in others[:-1]:
        try:
            return _convert(choice, value)
        except (ValueError, OptionError):
            continue
    try:
        return _convert(others[-1], value)
    except ValueError as error:
        words = [w for c in others[:-1] if typing.get_origin(c) is Literal for w in c.__args__]
        raise ValueError(", or ".join(map(str, [error, *words]))) from None


def _choose(choices: dict[str, T], value: object) -> T:
    for name, choice in choices.items():
        if name.lower() == str(value).strip().lower():
            return choice
    raise ValueError(f"expected one of: {', '.join(choices)}")


def _mapping(value: Any, keys: Iterable[str] = ()) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        example = (
            f", such as {{{next(iter(keys))}: ...}}. Its keys are {listing(keys, 12)}"
            if keys
            else ""
        )
        raise ValueError(f"expected a section of 'key: value' pairs{example}")
    return value


def _switch(value: object) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def parse_bool(value: object) -> bool:
    if (switch := _switch(value)) is None:
        raise ValueError("expected true or false")
    return switch


def parse_path(value: object) -> str:
    if not (text := _text(value).strip()) or "\0" in text:
        raise ValueError("expected a path")
    if isinstance(value, os.PathLike):  # pathlib has made "s3:/bucket" of "s3://bucket".
        text = re.sub(r"^([A-Za-z][\w+.-]+):[/\\]+", r"\1://", text).replace("file://", "file:///")
    return os.path.expanduser(text)  # noqa: PTH111 (Path raises for an unknown ~name)


def _text(value: object) -> str:
    if isinstance(value, bool):
        raise ValueError("YAML takes words such as on and no for switches. Put it in quotes")
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("expected text")
    return str(value)


_SCALARS: dict[Any, Any] = {
    int: parse_count,
    float: lambda value: float(parse_number(value)),
    bool: parse_bool,
    str: _text,
    Path: lambda value: Path(parse_path(value)),
}


def to_plain(value: Any) -> Any:
    """A config as the dicts, lists and scalars that YAML and checkpoints can hold."""
    if type(value) in PLAIN_TYPES:
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in _field_names(value.__class__)}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if type(value) is dict or isinstance(value, Mapping):
        return {
            k if type(k) is str else to_plain(k): x if type(x) in PLAIN_TYPES else to_plain(x)
            for k, x in value.items()
        }
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):
        return to_plain(value.tolist())
    if isinstance(value, str | os.PathLike):
        return str(value)
    # A repr may hold an address, and would then differ on every resume. So this takes a name.
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def leaves_of(node: Any, path: Keys = (), into_lists: bool = False) -> Iterator[tuple[Keys, Any]]:
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(item, dict) or (into_lists and isinstance(item, list)):
            yield from leaves_of(item, (*path, str(key)), into_lists)
        else:
            yield (*path, str(key)), item


def to_yaml(values: Mapping[str, Any]) -> str:
    """A run writes its config both to a file and to TensorBoard, so the latest text is kept."""
    return _dump(pickle.dumps(dict(values)))


@functools.lru_cache(maxsize=2)
def _dump(pickled: bytes) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(pickle.loads(pickled), Dumper=dumper, sort_keys=False, allow_unicode=True)
