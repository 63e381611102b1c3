"""Compares runs, for `treadle show` with several folders and for `treadle diff`."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

#: A longer value is cut in the table, though not in JSON.
_WIDEST_OPTION = 40
Rows = Sequence[Mapping[str, Any]]
#: These options differ even between two runs of the same thing.
PLACES = {"run_dir", "local_dir", "resume", "command"}
_TIMINGS = ("_per_second", "/data_wait", "/seconds_left", "memory_mb")
_ABSENT = "(absent)"


class Row(NamedTuple):
    run: str
    state: str
    step: int | None = None
    options: Mapping[str, Any] = {}
    #: The monitored metric, whether it is to rise or fall, its best value and the step of that.
    monitor: str | None = None
    mode: str | None = None
    best: float | None = None
    best_step: int | None = None


def row_of(run: str, state: str, saved: Mapping[str, Any]) -> Row:
    """Make a run's row from the entries that checkpoints of every format have."""
    monitor = saved["monitor"]
    top: Mapping[str, Any] = next(iter(saved["ledger"]["best"].get(monitor["main"], ())), {})
    options = {name: x for name, x in saved["config"].items() if name not in PLACES}
    best, mode = top.get("score", monitor["best"]), monitor["modes"].get(monitor["main"])
    return Row(run, state, saved["step"], options, monitor["main"], mode, best, top.get("step"))


def _differing(values: Mapping[int, Any], name: str) -> Iterator[tuple[str, Mapping[int, Any]]]:
    """Find where runs differ, given one option's value in each run that has it.

    A section that some runs lack counts once.
    """
    sections = {run: value for run, value in values.items() if isinstance(value, dict)}
    shown = {run: "on" if run in sections else value for run, value in values.items()}
    if len(set(map(repr, shown.values()))) > 1:
        yield name, shown
    for key in dict.fromkeys(key for section in sections.values() for key in section):
        yield from _differing({run: x.get(key) for run, x in sections.items()}, f"{name}.{key}")


def compare_rows(rows: Sequence[Row]) -> list[Row]:
    """Best first, within each monitored metric; and with only the options that differ."""
    differing: dict[str, Mapping[int, Any]] = {}
    for name in dict.fromkeys(name for row in rows for name in row.options):
        # An option that a later release has added is no difference.
        values = {run: row.options[name] for run, row in enumerate(rows) if name in row.options}
        differing.update(_differing(values, name))
    counts = Counter((row.monitor, row.mode) for row in rows if row.best is not None)
    groups = [group for group, _ in counts.most_common()]

    def place(row: Row) -> tuple[float, float]:
        if row.best is None:
            return math.inf, row.step is None
        return groups.index((row.monitor, row.mode)), -row.best if row.mode == "max" else row.best

    differing_options = [
        {name: x[run] for name, x in differing.items() if run in x} for run in range(len(rows))
    ]
    return sorted(
        (row._replace(options=x) for row, x in zip(rows, differing_options, strict=True)), key=place
    )


def as_json(rows: Sequence[Row]) -> str:
    """JSON has no infinity, so that becomes a string."""
    text = json.dumps([row._asdict() for row in rows], default=str)
    return json.dumps(json.loads(text, parse_constant=str), indent=1)


def as_text(rows: Sequence[Row]) -> str:
    """Lay the rows out as a table, with a column for each monitored metric and each option."""
    metrics = [*dict.fromkeys(row.monitor for row in rows if row.best is not None)]
    options = [*dict.fromkeys(name for row in rows for name in row.options)]
    lines = [["run", "state", "step", *(f"best {metric}" for metric in metrics), *options]]
    for row in rows:
        scores = [row.best if row.monitor == metric else None for metric in metrics]
        values = [row.step, *scores, *map(row.options.get, options)]
        lines.append([row.run, row.state, *map(_cell, values)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.6g}" if type(value) is float else str(value)
    text = " ".join(text.split())
    # The end is kept, since that is where two paths differ.
    return text if len(text) <= _WIDEST_OPTION else f"...{text[3 - _WIDEST_OPTION :]}"


def differing_settings(
    first: Mapping[str, Any], second: Mapping[str, Any], path: str = ""
) -> Iterator[str]:
    for key in {**first, **second}:
        ours, theirs = first.get(key, _ABSENT), second.get(key, _ABSENT)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differing_settings(ours, theirs, f"{path}{key}.")
        elif repr(ours) != repr(theirs) and ours != theirs and f"{path}{key}" not in PLACES:
            yield f"{path}{key}: {ours} -> {theirs}"


def differing_logs(first: Rows, second: Rows) -> tuple[int, list[str]] | None:
    """The first step at which they differ, and how. A value that both have comes first."""
    runs = [
        {row["step"]: {k: x for k, x in row.items() if not k.endswith(_TIMINGS)} for row in rows}
        for rows in (first, second)
    ]
    lone = None
    for step in sorted(runs[0].keys() | runs[1].keys()):
        lines = list(
            differing_settings(runs[0].get(step, {"step": step}), runs[1].get(step, {"step": step}))
        )
        if shared := [line for line in lines if _ABSENT not in line]:
            return step, shared
        lone = lone or ((step, lines) if lines else None)
    return lone
