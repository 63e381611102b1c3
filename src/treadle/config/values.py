"""The kinds of value that options take, each with its check."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from treadle.config import quantities
from treadle.config.quantities import parse_count, parse_number, refuse_comma
from treadle.config.schema import OptionError, convert, parse_bool, parse_path
from treadle.errors import suggest


def _within(
    parse: Callable[[object], float], allowed: Callable[[float], bool], wording: str
) -> Callable[[object], float]:
    def check(value: object) -> float:
        if not allowed(number := parse(value)):
            raise ValueError(f"it must be {wording}")
        return number

    return check


def _real(value: object) -> float:
    return float(parse_number(value))


def _keep(value: object) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    if (count := parse_count(value)) < 0:
        raise ValueError("it must be 0 or more, or 'all'")
    return count


def _device(value: object) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|meta|cuda(:\d+)?", name):
        import torch  # It knows the rarer ones.

        try:
            torch.device(name)
        except RuntimeError:
            raise ValueError(
                "expected auto, cpu, cuda, cuda:N, mps, xpu, meta, or the device of a plug-in "
                "that has been imported"
            ) from None
    return name


def _progress(value: object) -> str:
    name = str(value).strip().lower()
    if name in ("auto", "bar", "lines"):
        return name
    try:
        return "auto" if name != "none" and parse_bool(value) else "off"
    except ValueError:
        raise ValueError("expected auto, bar, lines or off") from None


def _logger(value: Any) -> Any:
    names = ("tensorboard", "jsonl", "wandb", "mlflow")
    if isinstance(value, str) and value.strip().lower() in names:
        return value.strip().lower()
    if callable(getattr(value, "log_scalars", None)):
        return value
    raise ValueError(f"expected {', '.join(names)}, or an object with log_scalars(step, values)")


def _argument(value: Any) -> Any:
    """An argument of an optimiser or a scheduler, whose type only that class knows."""
    if isinstance(value, Mapping):
        return {key: convert(Argument, item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_argument(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    refuse_comma(word)
    if re.fullmatch(r"\(.*\)", word):
        raise ValueError(f"YAML takes that for text. Write a list, as in [{value.strip()[1:-1]}]")
    try:
        return parse_number(value)
    except ValueError:
        return parse_bool(word) if word in ("true", "false", "yes", "no", "on", "off") else value


def _component(value: Any) -> dict[str, Any]:
    """`{class: name, argument: value, ...}`, or the name alone."""
    if isinstance(value, str | type):
        value = {"class": value}
    if not isinstance(value, Mapping):
        raise ValueError("expected a name, or a section with 'class' and its arguments")
    own = ("class", "groups", "frequency", "monitor", "lr")
    section: dict[str, Any] = {}
    for key, item in _from_hydra(value):
        name = str(key).lower() if str(key).lower() in own else str(key)
        if name.lower() in map(str.lower, section):
            raise OptionError(name, "duplicate option", "Keep one of them.")
        if name == "groups" and isinstance(item, list):
            item = [dict(_from_hydra(x)) if isinstance(x, Mapping) else x for x in item]
        section[name] = convert(Argument, item, name)
    return section


def _from_hydra(section: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """`_target_` is the class. Hydra's other marks say how to call it, which is known here."""
    marks = ("_partial_", "_convert_", "_recursive_")
    return [("class" if k == "_target_" else k, v) for k, v in section.items() if k not in marks]


def _optimizer(value: Any) -> dict[str, Any]:
    section = _component(value)
    return section if "class" in section else {"class": "AdamW", "lr": 1e-3, **section}


def _scheduler(value: Any) -> Any:
    if isinstance(value, list | tuple):
        sections = [convert(SchedulerSection, x, str(n)) or {} for n, x in enumerate(value)]
        return sections or None
    own = ("frequency", "monitor")
    section = {k: v for k, v in _component(value).items() if v is not None or k not in own}
    if not section:
        return None
    if "class" not in section and set(section) - set(own):
        raise ValueError("it needs a 'class', such as CosineAnnealingLR")
    if "frequency" in section:
        section["frequency"] = frequency = str(section["frequency"]).lower()
        if frequency not in FREQUENCIES:
            remedy = suggest(frequency, FREQUENCIES)
            raise OptionError("frequency", f"bad value '{frequency}' for", remedy)
    return section


FREQUENCIES = ("step", "epoch", "validation")

Count = Annotated[int, _within(parse_count, lambda n: n >= 1, "1 or more")]
Index = Annotated[int, _within(parse_count, lambda n: n >= 0, "0 or more")]
Positive = Annotated[float, _within(_real, lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, _within(_real, lambda x: 0 <= x < math.inf, "0 or more")]
Fraction = Annotated[float, _within(_real, lambda x: 0 <= x < 1, "at least 0 and below 1")]
AboveOne = Annotated[float, _within(_real, lambda x: x > 1, "above 1")]
Keep = Annotated[int | str, _keep]
Every = Annotated[str, quantities.recurring]
Duration = Annotated[str, quantities.duration]
Stretch = Annotated[str, quantities.stretch]
FilePath = Annotated[str, parse_path]
Resume = bool | FilePath
Device = Annotated[str, _device]
Progress = Annotated[str, _progress]
LoggerChoice = Annotated[Any, _logger]
Argument = Annotated[Any, _argument]
Component = Annotated[dict[str, Any], _component]
OptimizerSection = Annotated[dict[str, Any], _optimizer]
#: One section, or a list of them.
SchedulerSection = Annotated[Any, _scheduler]
