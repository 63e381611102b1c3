"""Curves as PNG files. Needs the `plot` extra."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import ConfigError, import_extra, listing
from treadle.reporting.progress import is_detail

Rows = Sequence[Mapping[str, Any]]
_MOST_PANELS, _STYLES = 24, ("-", "--", ":", "-.")
_HOUSEKEEPING = (
    "epoch samples skipped_steps samples_per_second data_wait seconds_left memory_mb "
    "device_memory_mb tokens tokens_per_second"
)


def new_figure(width: float, height: float) -> Any:
    figures = import_extra("matplotlib.figure", "plot")  # Not pyplot, which has global state.
    return figures.Figure(figsize=(width, height), dpi=100, layout="constrained")


def _panel_of(name: str) -> str:
    """Training and validation share one, as do the learning rates of all groups."""
    if name.startswith("watch/"):
        return f"watch/{name.rpartition('/')[2]}"
    return re.sub(r"(^|/)lr/.*", r"\1lr", name.partition("/")[2] or name)


def plot_runs(
    runs: Mapping[str, Rows], path: Path, metrics: Sequence[str] = (), first: str | None = None
) -> list[str]:
    """Returns the names that were left out, apart from counters and speeds."""
    logged = [name for rows in runs.values() for row in rows for name in row if name != "step"]
    logged = list(dict.fromkeys(logged))
    dull = {f"train/{name}" for name in _HOUSEKEEPING.split()}
    wanted = list(metrics) or [name for name in logged if name not in dull]
    if not wanted or (absent := set(wanted) - set(logged)):
        lacking = listing(absent) if wanted else "metrics"
        raise ConfigError(f"there is no {lacking} to plot. The runs logged: {listing(logged, 30)}.")
    panels: dict[str, list[str]] = {}
    if not metrics:
        wanted.sort(
            key=lambda x: (x != first, not x.endswith("loss"), x.startswith(("train/", "watch/")))
        )
    for name in wanted:
        if metrics or name == first or not is_detail(name):
            panels.setdefault(_panel_of(name), []).append(name)
    shown = list(panels.items())[: None if metrics else _MOST_PANELS]
    columns = min(len(shown), 3)
    lines = math.ceil(len(shown) / max(columns, 1))
    figure = new_figure(4.2 * max(columns, 1), 3 * max(lines, 1))
    for place, (title, names) in enumerate(shown, 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="step")
        axes.set_title(title if len(names) > 1 else names[0], parse_math=False)
        _draw(axes, runs, names)
    figure.savefig(path)
    return [name for name in wanted if not any(name in names for _, names in shown)]


def _draw(axes: Any, runs: Mapping[str, Rows], names: list[str]) -> None:
    """Several runs have a colour each, and their curves a style each."""
    for number, (run, rows) in enumerate(runs.items()):
        for place, name in enumerate(names):
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                look = (
                    f"C{place % 10}-" if len(runs) == 1 else f"C{number % 10}{_STYLES[place % 4]}"
                )
                label = (name if len(runs) == 1 else f"{run}: {name}").replace("$", r"\$")
                marker = "." if len(points) < 40 else ""
                axes.plot(*zip(*points, strict=True), look, marker=marker, label=label)
    axes.grid(alpha=0.3)
    if 1 < len(axes.lines) <= 12:
        axes.legend(fontsize="small")
