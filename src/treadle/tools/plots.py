"""Curves as PNG files. Needs the `plot` extra."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import ConfigError, import_extra, listing
from treadle.loggers.progress import is_detail

Rows = Sequence[Mapping[str, Any]]
_MOST_PANELS, _STYLES = 24, ("-", "--", ":", "-.")
#: The most characters in a label within a panel, in the title of a panel, and in the name of a run.
_LABEL, _TITLE, _RUN = 32, 44, 48
#: With more runs than this, only the first have a colour and a name.
_MOST_NAMED = 20
_HOUSEKEEPING = (
    "epoch samples skipped_steps samples_per_second data_wait seconds_left memory_mb "
    "device_memory_mb reserved_memory_mb tokens tokens_per_second"
)


def new_figure(width: float, height: float) -> Any:
    figures = import_extra("matplotlib.figure", "plot")  # Pyplot would bring global state.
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
    labels = _run_labels(list(runs)) if len(runs) > 1 else []
    width = 4.2 * max(columns, 1)
    # A character of the legend takes about 0.07 inches, and its line 0.2.
    across = max(1, int(width / (0.8 + 0.07 * max(map(len, labels), default=0))))
    figure = new_figure(width, 3 * max(lines, 1) + 0.2 * math.ceil(len(labels) / across))
    colours = _colours(len(runs))
    for place, (title, names) in enumerate(shown, 1):
        axes = figure.add_subplot(lines, columns, place, xlabel="step")
        title = _shortened(title if len(names) > 1 else names[0], _TITLE)
        axes.set_title(title, parse_math=False, fontsize="medium")
        _draw(axes, runs, names, colours)
    if labels:
        handles = [_sample_line(color=colour) for colour in colours[: len(labels)]]
        options = {"loc": "outside lower center", "ncols": across, "frameon": False}
        figure.legend(handles, labels, fontsize="small", **options)
    figure.savefig(path)
    return [name for name in wanted if not any(name in names for _, names in shown)]


def _draw(axes: Any, runs: Mapping[str, Rows], names: list[str], colours: list[Any]) -> None:
    """Several runs have a colour each, and their curves a style each."""
    looks: list[dict[str, Any]] = [
        {"color": f"C{place % 10}"} if len(runs) == 1 else {"linestyle": _STYLES[place % 4]}
        for place in range(len(names))
    ]
    for number, (rows, colour) in enumerate(zip(runs.values(), colours, strict=True)):
        style = {"color": colour, "zorder": 2 if number < _MOST_NAMED else 1}
        for name, look in zip(names, looks, strict=True):
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                marker = "." if len(points) < (40 if len(runs) <= 4 else 2) else ""
                axes.plot(*zip(*points, strict=True), marker=marker, label=name, **style | look)
    axes.grid(alpha=0.3)
    if 1 < len(names) <= (10 if len(runs) == 1 else len(_STYLES)):
        handles = [_sample_line(**{"color": "black"} | look) for look in looks]
        labels = names if max(map(len, names)) <= _LABEL else _without_shared_parts(names)
        legend = axes.legend(handles, [_label(x, _LABEL) for x in labels], fontsize="small")
        legend.set_in_layout(False)


def _sample_line(**look: Any) -> Any:
    return import_extra("matplotlib.lines", "plot").Line2D([], [], **look)


def _colours(count: int) -> list[Any]:
    """The usual ten, then paler ones of the same hues, and then grey."""
    pairs = import_extra("matplotlib", "plot").colormaps["tab20"].colors
    return [*pairs[::2], *pairs[1::2], *["0.88"] * count][:count]


def _run_labels(runs: list[str]) -> list[str]:
    names = _without_shared_parts(runs)[:_MOST_NAMED]
    labels = [_label(name, _RUN) for name in names]
    if len(set(labels)) < len(labels):  # The names differ only in the middle.
        labels = [_label(name, len(name)) for name in names]
    return labels + [f"{len(runs) - _MOST_NAMED} more"] * (len(runs) > _MOST_NAMED)


def _without_shared_parts(names: list[str]) -> list[str]:
    """Drop the folders that all names begin with.

    Long names also lose the words that they share.
    """
    marks = "/" if max(map(len, names)) <= _LABEL else "/-_,"
    shared = os.path.commonprefix([name.rstrip(marks) for name in names])  # noqa: RUF071
    rests = [name[max(map(shared.rfind, marks)) + 1 :] for name in names]
    if max(map(len, rests)) <= _LABEL:
        return rests
    ending = os.path.commonprefix([rest[:0:-1] for rest in rests])  # noqa: RUF071
    return [rest[: len(rest) - max(map(ending.rfind, marks)) - 1] for rest in rests]


def _label(text: str, most: int) -> str:
    return _shortened(text, most).replace("$", r"\$")


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 1]}...{text[2 - most // 2 :]}"
