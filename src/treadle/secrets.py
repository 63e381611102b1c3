"""Masks passwords and tokens in whatever is recorded or printed."""

import os
import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
_NAME = re.compile(r"(^|[_.-])(token|secret|passw(or)?d|(api|access|secret)[_-]?key)$", re.I)
_OF_TOKENIZER = re.compile(r"(pad|bos|eos|unk|sep|cls|mask|start|end|stop|image)[_-]token$", re.I)
# A URL's password; or a signature or a key in its query.
_IN_URL = re.compile(
    r"(://[^/\s:@]*:)[^/\s]+(?=@)|([?&][\w-]*(?:sig|token|key|passw)\w*=)[^&\s'\"]+", re.I
)
# A shorter value could be part of any text.
_SHORTEST_IN_ENVIRONMENT = 8


def is_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not _OF_TOKENIZER.search(name)


def masked(value: Any, name: str = "") -> Any:
    """A copy of text, or of plain containers, that is kept under the key `name`."""
    known = [os.environ[variable] for variable in os.environ if is_secret(variable)]
    return _masked(value, name, [text for text in known if len(text) >= _SHORTEST_IN_ENVIRONMENT])


def _masked(value: Any, name: str, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, str(key), known) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, known) for item in value]
    if not isinstance(value, str):
        return value
    if value and is_secret(name):
        return MASK
    for text in known:
        value = value.replace(text, MASK)
    return _IN_URL.sub(rf"\1\2{MASK}", value)


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line or overrides, with `--key value`, `--key=value` and `key=value`."""
    found = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, text = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_secret(before):
            argument = MASK
        elif equals and text and is_secret(key.strip()):
            argument = f"{key}={MASK}"
        found.append(argument)
    return masked(found)  # type: ignore[no-any-return]
