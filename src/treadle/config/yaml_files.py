"""Config files, overrides and interpolation, as OmegaConf reads them, within limits of size."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from treadle.config.schema import Keys, leaves_of
from treadle.errors import ConfigError
from treadle.secrets import masked_arguments

MOST_BYTES = 256 * 1024
MOST_VALUES = 50_000


def read_file(path: Path) -> dict[Any, Any]:
    with _explained(str(path)):
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ConfigError(f"{path} is too large for a config: the limit is {MOST_BYTES} bytes.")
        if path.suffix.lower() == ".json":
            values = json.loads(content)
        else:
            _limit_aliases(content, path)
            values = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold 'option: value' lines, but holds {values!r:.60}.")
    return values


def with_override(values: dict[Any, Any], override: str) -> Any:
    key, equals, text = override.partition("=")
    (override,) = masked_arguments([override])
    if not equals or not key.strip():
        raise ConfigError(f"the override '{override}' must look like key=value or key.sub=value.")
    with _explained(f"the override '{override}'"):
        key = _as_spelt_in(values, key.strip())
        node = OmegaConf.create(values, flags={"allow_objects": True})
        node.merge_with_dotlist([f"{key}={text}"])
        return OmegaConf.to_container(node)


def interpolated(values: Any, origin: str) -> Any:
    """Plain values from a dict, or from a node, which resolves against its own root."""
    with _explained(origin):
        if not OmegaConf.is_config(values):
            _limit_references(values, origin)
            values = OmegaConf.create(values, flags={"allow_objects": True})
        return OmegaConf.to_container(values, resolve=True, throw_on_missing=True)


def _as_spelt_in(node: Any, key: str) -> str:
    """Keys are free in case. An optimiser that is only named becomes a section on the way."""
    parts = key.split(".")
    for index, part in enumerate(parts):
        if not isinstance(node, dict):
            break
        name = next((spelling for spelling in node if str(spelling).lower() == part.lower()), part)
        is_named = isinstance(node.get(name), str) and "${" not in node[name]
        if is_named and parts[index + 1 :] and part.lower().endswith(("optimizer", "scheduler")):
            node[name] = {"class": node[name]}
        parts[index], node = str(name), node.get(name)
    return ".".join(parts)


@contextlib.contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {origin}: {error.strerror or error}.") from None
    except RecursionError:
        raise ConfigError(f"{origin} is nested too deeply, or contains itself.") from None
    except MissingMandatoryValue as error:
        key = error.full_key
        raise ConfigError(
            f"'{key}' is still ??? in {origin}. Set it, as with {key}=VALUE."
        ) from None
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"cannot resolve '{error.full_key}' in {origin}: {reason}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        problem = "YAML does not allow a tab here. Use spaces" if "\\t" in problem else problem
        raise ConfigError(f"{origin}, line {line}: {problem}.") from None
    except (yaml.YAMLError, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{origin} is not UTF-8 text ({reason}). Save it as UTF-8.") from None
    except (ValueError, TypeError, LookupError) as error:
        raise ConfigError(f"cannot read {origin}: {error}.") from None


def _limit_aliases(content: bytes, path: Path) -> None:
    """A few aliases can stand for billions of values, each of which OmegaConf would build."""
    nodes = [yaml.compose(content, yaml.SafeLoader)]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MOST_VALUES:
            raise ConfigError(f"{path} is too large: it expands to over {MOST_VALUES} values.")


def _limit_references(values: dict[Any, Any], origin: str) -> None:
    """Follow them by counting alone: a few lines can expand without practical end."""
    references: dict[Keys, list[Keys]] = {}
    for path, leaf in leaves_of(values, into_lists=True):
        for dots, name in re.findall(r"\$\{(?:oc\.select:)?\s*(\.*)([^${}:,]+)[,}]", str(leaf)):
            target = (path[: -len(dots)] if dots else ()) + tuple(re.findall(r"[^.\[\]\s]+", name))
            for length in range(len(path) + 1):
                references.setdefault(path[:length], []).append(target)
    followed = list(references.get((), []))
    for target in followed:
        followed += references.get(target, ())
        if len(followed) > 5000:
            raise ConfigError(
                f"the interpolations in {origin} refer to themselves or expand too far, "
                f"at '{'.'.join(target)}'."
            )
