"""Numbers as people type them."""

import math
import numbers
import re
from decimal import Decimal

NUMBER = r"[-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_WITH_SUFFIX = re.compile(rf"({NUMBER})\s*([kKMBG]?)")
_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_WITH_COMMA = re.compile(r"[-+]?\d[\d.]*,\d[\d,.]*(?:[eE][-+]?\d+)?")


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
