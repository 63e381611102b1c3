"""Masks passwords and tokens in whatever is recorded or printed."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
# Names are matched as lower-case words that are joined by underscores.
_BETWEEN_WORDS = re.compile(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+")
_HOLDS_SECRETS = re.compile(r"passw(or)?d|pass_?phrase|(secrets?|credentials?|api_?keys?)(_|\d|$)")
_IS_SECRET = re.compile(
    r"(token|pwd|_pass|_pw|^auth|authori[sz]ation|cookie)(_?\d+)?$|(api|access|auth)_?tokens?(_|$)"
    r"|(access|secret|private|licen[cs]e|wandb|comet|neptune|openai|hf)_?key(_?\d+)?$"
)
_IS_ORDINARY = re.compile(
    r"(pad|bos|eos|unk|sep|cls|mask|start|end|stop|image|placeholder|initiali[sz]er)_token$"
    r"|(forward|backward|first|second|low|high|band)_pass$|_(file|path|dir|env|name)$"
)
# Such a name may also be that of a dict's entry, so its value counts only if it looks generated.
_MAY_BE_SECRET = re.compile(r"(^|_)(keys?|tokens?|auth|pat)(_|$)")
_GENERATED = re.compile(r"(?=[a-z]*\d)[a-z\d]{16}|[a-z]{32}|[\da-f]{8}(-[\da-f]{4}){3}", re.I)
_HEADER = r"(?:authori[sz]ation|x-api-key)"
# Each pattern's one group is the text before the secret.
_IN_TEXT = [
    re.compile(r"(https?://)[^/\s:@]+(?=(?::|:x-oauth-basic)?@)"),
    re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"),
    re.compile(r"([?&#][\w-]*(?:sig|token|key|passw|pwd|secret|auth)\w*=)[^&\s'\"]+", re.I),
    re.compile(r"(\b(?:password|pwd)=)[^&;\s'\"]+", re.I),
    re.compile(rf"({_HEADER}['\"]?: *['\"]?(?:[a-z]+ )?)[^\s'\"]+", re.I),
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
]
# A shorter value could be part of any text.
_SHORTEST_IN_ENVIRONMENT = 8


@functools.lru_cache(maxsize=4096)
def _matches(name: str) -> tuple[bool, bool, bool]:
    """Whether the name is of a section of secrets, of a secret, and of what may be one."""
    words = _BETWEEN_WORDS.sub("_", name).lower()
    # PWD and OLDPWD are the shell's folders.
    if _IS_ORDINARY.search(words) or name in ("PWD", "OLDPWD"):
        return False, False, False
    section, secret, maybe = (p.search(words) for p in (_HOLDS_SECRETS, _IS_SECRET, _MAY_BE_SECRET))
    return bool(section), bool(section or secret), bool(maybe)


def is_secret(name: str, value: Any) -> bool:
    """Whether a value must be masked, because of the name that it is kept under."""
    if not isinstance(value, str):  # YAML reads a password of digits as a number.
        return type(value) is int and name.lower().endswith(("password", "api_key"))
    _, is_certain, is_possible = _matches(name)
    return bool(value) and (is_certain or (is_possible and bool(_GENERATED.search(value))))


def masked(value: Any, name: str = "") -> Any:
    """A copy of text, or of plain containers, that is kept under the key `name`."""
    variables = [variable for variable in os.environ if any(_matches(variable))]
    known = [os.environ[x] for x in variables if is_secret(x, os.environ[x])]
    return _masked(value, name, [text for text in known if len(text) >= _SHORTEST_IN_ENVIRONMENT])


def _name_within(section: str, key: str) -> str:
    """The entries of a section such as `credentials` or `tokens` go by the section's name."""
    holds_secrets, _, may_hold_secrets = _matches(section)
    return section if holds_secrets or (may_hold_secrets and not any(_matches(key))) else key


def _masked(value: Any, name: str, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(x, _name_within(name, str(key)), known) for key, x in value.items()}
    if type(value) in (list, tuple):
        is_header = len(value) == 2 and re.fullmatch(_HEADER, str(value[0]), re.I)
        entries = [value[0], MASK] if is_header else [_masked(x, name, known) for x in value]
        return type(value)(entries)
    if is_secret(name, value):
        return MASK
    if isinstance(value, str):
        for text in known:
            value = value.replace(text, MASK)
        for pattern in _IN_TEXT:
            value = pattern.sub(rf"\1{MASK}", value)
    return value


def was_masked(value: Any, name: str) -> bool:
    """Whether the value is what `masked` leaves of a secret, and not text with some asterisks."""
    has_mask = isinstance(value, str) and MASK in value
    return has_mask and bool(masked(value.replace(MASK, "0" * 40), name) == value)


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line or overrides, with `--key value`, `--key=value` and `key=value`."""
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, text = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_secret(before, argument):
            argument = MASK
        elif equals and is_secret(key.strip(), text):
            argument = f"{key}={MASK}"
        shown.append(argument)
    return masked(shown)  # type: ignore[no-any-return]
