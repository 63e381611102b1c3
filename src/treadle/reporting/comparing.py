"""`treadle diff`: where two runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]
#: They differ between two runs of one thing.
PLACES = {"run_dir", "local_dir", "resume", "command"}
_TIMINGS = ("_per_second", "/data_wait", "/seconds_left", "memory_mb")
_ABSENT = "(absent)"


def settings(first: Mapping[str, Any], second: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for key in {**first, **second}:
        ours, theirs = first.get(key, _ABSENT), second.get(key, _ABSENT)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from settings(ours, theirs, f"{path}{key}.")
        elif repr(ours) != repr(theirs) and ours != theirs and f"{path}{key}" not in PLACES:
            yield f"{path}{key}: {ours} -> {theirs}"


def logs(first: Rows, second: Rows) -> tuple[int, list[str]] | None:
    """The first step at which they differ, and how. A value that both have comes first."""
    runs = [
        {row["step"]: {k: x for k, x in row.items() if not k.endswith(_TIMINGS)} for row in rows}
        for rows in (first, second)
    ]
    lone = None
    for step in sorted(runs[0].keys() | runs[1].keys()):
        found = list(settings(runs[0].get(step, {"step": step}), runs[1].get(step, {"step": step})))
        if shared := [line for line in found if _ABSENT not in line]:
            return step, shared
        lone = lone or ((step, found) if found else None)
    return lone
