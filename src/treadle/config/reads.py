"""A dict that knows which of its keys have been read, so that an unused setting can be named."""

from collections.abc import Iterator
from typing import Any


class ReadDict(dict[str, Any]):
    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self.read: dict[str, bool] = {}

    def __getitem__(self, key: str) -> Any:
        self.read[key] = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """With this override, `dict(self)` and `**self` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()
