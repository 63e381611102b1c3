"""Curves as PNG files. Needs the `plot` extra."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import ConfigError, import_extra, listing
from treadle.reporting.progress import is_detail

Rows = Sequence[Mapping[str, Any]]
_HOUSEKEEPING = (
    "epoch samples skipped_steps samples_per_second data_wait seconds_left memory_mb "
    "device_memory_mb tokens tokens_per_second"
)


def new_figure(width: float, height: float) -> Any:
    figures = import_extra("matplotlib.figure", "plot")  # Not pyplot, which has global state.
    return figures.Figure(figsize=(width, height), dpi=100, layout="constrained")


def plot_runs(runs: Mapping[str, Rows], path: Path, metrics: Sequence[str] = ()) -> None:
    """One panel for each metric, with a line for each run."""
    logged = [name for rows in runs.values() for row in rows for name in row if name != "step"]
    logged = list(dict.fromkeys(logged))
    dull = {f"train/{name}" for name in _HOUSEKEEPING.split()}
    names = (
        list(metrics) or [name for name in logged if name not in dull and not is_detail(name)][:24]
    )
    if not names or (absent := set(names) - set(logged)):
        wanted = listing(absent) if names else "metrics"
        raise ConfigError(f"there is no {wanted} to plot. The runs logged: {listing(logged, 30)}.")
    columns = min(len(names), 3)
    lines = math.ceil(len(names) / columns)
    figure = new_figure(4.2 * columns, 3 * lines)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="step")
        axes.set_title(name, parse_math=False)
        for number, (label, rows) in enumerate(runs.items()):
            points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
            marker = "." if len(points) < 40 else ""
            axes.plot(*zip(*points, strict=True), f"C{number}{marker}-", label=label)
        axes.grid(alpha=0.3)
        if len(runs) > 1 and place == 1:
            axes.legend()
    figure.savefig(path)
