"""YAML and JSON text to the values that OmegaConf would give, with limits on their size.

`010` and `12:30` stay text, where YAML 1.1 would make them 8 and 750.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from treadle.config.quantities import NUMBER, Word, parse_number
from treadle.errors import ConfigError

MOST_BYTES = 256 * 1024
MOST_VALUES = 50_000
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


_SAFE: Any = yaml.SafeLoader("")
_TAG = "tag:yaml.org,2002:"
_TAGS = {
    yaml.ScalarNode: ("str", "int", "float", "bool", "null", "binary"),
    yaml.SequenceNode: ("seq",),
    yaml.MappingNode: ("map",),
}
# OmegaConf adds these floats, which have no dot or no sign in their exponent.
_FLOAT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+")
_AMBIGUOUS = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class _Composer(yaml.BaseLoader):
    """Tells a scalar that has no tag from one with `!!str`."""

    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]


def read_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MOST_BYTES:
        raise ConfigError(f"{path} is too large for a config: the limit is {MOST_BYTES} bytes.")
    # Text pasted from a web page may be indented with no-break spaces.
    text = re.sub(r"(?m)(^[ \xa0]+|(?<=:)\xa0)", lambda m: " " * len(m[0]), _decode(raw, path))
    if _is_json(uncommented := re.sub(r"(?m)^[ \t]*//.*", "", text)):
        text = uncommented.replace("\t", " ")  # JSON may be indented with tabs; YAML may not.
    values = parse_text(text, str(path))
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold 'option: value' lines, but holds {values!r:.60}.")
    return values or {}


def _decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))  # YAML has JSON's encodings.
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def parse_text(text: str, origin: str) -> Any:
    try:
        node = yaml.compose(text, _Composer)
        return None if node is None else _Builder().build(node)
    except RecursionError:
        raise ConfigError(f"{origin} is nested too deeply, or contains itself.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if "\\t" in problem:
            problem = "YAML does not allow a tab here. Use spaces"
        raise ConfigError(f"{origin}, line {line + 1}: {problem}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not a text file: {str(error).splitlines()[0]}.") from None


def _refusal(at: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


class _Builder:
    """Counts what it builds, because a few aliases can stand for billions of values."""

    def __init__(self) -> None:
        self.built = 0

    def build(self, node: yaml.Node) -> Any:
        self.built += 1
        if self.built > MOST_VALUES:
            raise _refusal(node, f"the config is too large: it has over {MOST_VALUES} values")
        if node.tag and node.tag.removeprefix(_TAG) not in _TAGS[type(node)]:
            raise _refusal(node, f"the tag {node.tag} is not allowed. Write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a key must be a plain name")
            if key.value in own:
                raise _refusal(key, f"duplicate key '{key.value}'. Keep one of them")
            value = self.build(item)
            if key.value != "<<":
                own[_word(key.value, self.build(key))] = value
                continue
            for section in value if isinstance(value, list) else [value]:
                if not isinstance(section, dict):
                    raise _refusal(key, "'<<' can merge sections only")
                merged = section | merged
        return merged | own


def _scalar(node: yaml.ScalarNode) -> Any:
    text: str = node.value
    if node.tag:
        return _construct(node.tag, node)
    if node.style:
        # JSON writes characters beyond U+FFFF as pairs, which YAML leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) >= 100 or _AMBIGUOUS.fullmatch(text):
        return text
    if re.fullmatch(NUMBER, text, re.ASCII) and not re.match(r"[-+]?0[\d_]", text):
        return parse_number(text)
    tag = _SAFE.resolve(yaml.ScalarNode, text, (True, False))
    tag = f"{_TAG}float" if _FLOAT.fullmatch(text) else tag
    is_value = tag.removeprefix(_TAG) in ("bool", "int", "float")
    return _word(text, _construct(tag, node)) if is_value else text


def _construct(tag: str, node: yaml.ScalarNode) -> Any:
    try:
        return _SAFE.yaml_constructors[tag](_SAFE, node)
    except (ValueError, LookupError):
        raise _refusal(node, f"'{node.value}' is no {tag.removeprefix(_TAG)}") from None


def _word(text: str, value: Any) -> str:
    if type(value) is str or isinstance(value, Word):
        return value
    word = Word(text)
    word.value = text if value is None else value
    return word
