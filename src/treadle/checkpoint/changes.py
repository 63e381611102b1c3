"""How a run's settings differ from those of its checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # An option that a later version added was no change of the user's.
    old = dict(_flat(before))
    new = dict(_flat({key: value for key, value in now.items() if key in before}))
    return [
        f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
        and key not in ("run_dir", "resume")
        and {} not in (old.get(key), new.get(key))
    ]
