"""The config as it is recorded: plain values, without passwords and tokens."""

import re
from typing import Any

from treadle.config.schema import to_plain
from treadle.config.traits import traits_of

MASK = "***"
_SECRET_NAME = re.compile(r"(^|[_.-])(token|secret|passw(or)?d|(api|access|secret)[_-]?key)$", re.I)
_TOKENIZERS = re.compile(r"(pad|bos|eos|unk|sep|cls|mask|start|end|stop|image)_token$", re.I)
# A URL's password; or a signature or a key in its query.
_IN_URL = re.compile(
    r"(://[^/\s:@]*:)[^/\s]+(?=@)|([?&][\w-]*(?:sig|token|key|passw)\w*=)[^&\s]+", re.I
)


def as_recorded(config: Any) -> dict[str, Any]:
    traits = traits_of(config)
    plain = to_plain(config).items()
    return {name: masked(value, name) if traits[name].secret else value for name, value in plain}


def masked(value: Any, name: str = "") -> Any:
    """A plain value, which is kept under the key `name`."""
    if isinstance(value, dict):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if value and _SECRET_NAME.search(name) and not _TOKENIZERS.search(name):
        return MASK
    return _IN_URL.sub(rf"\1\2{MASK}", value)
