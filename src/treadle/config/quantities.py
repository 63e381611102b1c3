"""Numbers and intervals as people type them, such as `1e-4`, `10k steps` or `10 min`."""

import functools
import math
import numbers
import re
from dataclasses import dataclass
from decimal import Decimal

NUMBER = r"[-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_WITH_SUFFIX = re.compile(rf"({NUMBER})\s*([kKMBG]?)")
_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_WITH_COMMA = re.compile(r"[-+]?\d[\d.]*,\d[\d,.]*(?:[eE][-+]?\d+)?")
_UNITS = {
    spelling: (unit, factor)
    for spellings, unit, factor in [
        ("step steps", "steps", 1),
        ("epoch epochs", "epochs", 1),
        ("sample samples image images", "samples", 1),
        ("token tokens", "tokens", 1),
        ("s sec secs second seconds", "seconds", 1),
        ("m min mins minute minutes", "seconds", 60),
        ("h hr hrs hour hours", "seconds", 3600),
        ("d day days", "seconds", 86400),
        ("%", "percent", 1),
    ]
    for spelling in spellings.split()
}
_PATTERN = re.compile(rf"({NUMBER}(?:[kKMBG](?=\s))?)\s*([A-Za-z]+|%)")


def parse_number(value: object) -> int | float:
    """Read `1e-4`, `10_000` or `10k`. Raises ValueError with the reason."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if math.isnan(value):
            raise ValueError("expected a number")
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        if match := _WITH_SUFFIX.fullmatch(text):
            number = Decimal(match[1]) * _FACTORS[match[2]]
            written_whole = match[2] or not set(match[1]) & set(".eE")
            return int(number) if written_whole and number == int(number) else float(number)
        if text.lower() in ("inf", ".inf"):
            return math.inf
        refuse_comma(text)
    raise ValueError("expected a number, such as 3, 1e-4 or 10k")


def refuse_comma(text: str) -> None:
    if _WITH_COMMA.fullmatch(text):
        raise ValueError("a comma in a number is ambiguous. Write 0.001 or 1000")


def parse_count(value: object) -> int:
    number = parse_number(value)
    if math.isinf(number) or number != int(number):
        raise ValueError("expected a whole number")
    return int(number)


@dataclass(frozen=True)
class Interval:
    """An amount of steps, epochs, samples, tokens, seconds or percent; or the unit `never`."""

    amount: float
    unit: str

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def parse(text: str) -> "Interval":
        text = text.strip()
        if text.lower() == "never":
            return Interval(0, "never")
        if re.fullmatch(r"[\d:.-]+:\d+", text):
            raise ValueError("a clock time is ambiguous. Write a unit, as in '12.5 h' or '90 min'")
        refuse_comma(text.partition(" ")[0])
        match = _PATTERN.fullmatch(text)
        if not match or match[2].lower() not in _UNITS or match[2] == "M":
            raise ValueError(
                "expected a number with a unit, such as '100 steps', '2 epochs', "
                "'200k samples' or '10 min'"
            )
        unit, factor = _UNITS[match[2].lower()]
        amount = parse_number(match[1]) * factor
        if amount < 0:
            raise ValueError("it cannot be negative")
        return Interval(int(amount) if amount == int(amount) else amount, unit)

    def __str__(self) -> str:
        if self.unit == "never":
            return "never"
        if self.unit == "percent":
            return f"{self.amount}%"
        if self.unit == "seconds":
            return f"{int(self.amount // 60)} min" if self.amount % 60 == 0 else f"{self.amount} s"
        return f"{self.amount} {self.unit[:-1] if self.amount == 1 else self.unit}"


def recurring(value: object) -> str:
    """The standard spelling of how often something happens."""
    interval = Interval.parse(str(value))
    if interval.unit == "percent":
        raise ValueError("a percentage is for schedules only. Use steps, epochs, samples or a time")
    if interval.unit != "never" and interval.amount == 0:
        raise ValueError("it must be above zero, or 'never'")
    if interval.unit != "seconds":
        parse_count(interval.amount)
    return str(interval)


def duration(value: object) -> str:
    interval = Interval.parse(str(value))
    if interval.unit != "seconds" or interval.amount == 0:
        raise ValueError("expected a time above zero, such as '90 min' or '12 h'")
    return str(interval)


def stretch(value: object) -> str:
    """The standard spelling of a part of a schedule."""
    if isinstance(value, int | float) and value:
        raise ValueError("it needs a unit, as in '100 steps', '2 epochs', '200k samples' or '5%'")
    interval = Interval.parse("0 steps" if value in (0, "0", "never") else str(value))
    if interval.unit == "seconds":
        raise ValueError("a time cannot be repeated exactly. Use steps, epochs, samples or '5%'")
    return str(interval)
