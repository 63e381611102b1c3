"""YAML and JSON text to plain values, without YAML's surprises.

Only the node tree comes from PyYAML. No tag is ever constructed, `1e-4` is a number, and `no`,
`010` and `12:30` stay text for the option's own type to judge.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from treadle.config.quantities import NUMBER, parse_number
from treadle.errors import ConfigError

MOST_BYTES = 256 * 1024
MOST_VALUES = 50_000
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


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
        node = yaml.compose(text, yaml.BaseLoader)
        for event in yaml.parse(text, yaml.BaseLoader):
            if tag := getattr(event, "tag", None):
                raise _refusal(event, f"the tag {tag} is not allowed. Write a plain value")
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
                own[key.value] = value
                continue
            for section in value if isinstance(value, list) else [value]:
                if not isinstance(section, dict):
                    raise _refusal(key, "'<<' can merge sections only")
                merged = section | merged
        return merged | own


def _scalar(node: yaml.ScalarNode) -> Any:
    text: str = node.value
    if node.style:
        # JSON writes characters beyond U+FFFF as pairs, which YAML leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) < 100 and re.fullmatch(NUMBER, text) and not re.match(r"[-+]?0[\d_]", text):
        return parse_number(text)
    return text
