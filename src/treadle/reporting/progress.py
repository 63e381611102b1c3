"""What a person sees: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

log = logging.getLogger(__name__)


class _Console(logging.Handler):
    bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        text = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        # A notebook shows stderr as an alarm, and out of order with stdout.
        stream = sys.stdout if _in_notebook() else sys.stderr
        with contextlib.suppress(OSError, ValueError):  # A closed pipe must not end the run.
            if self.bar is None:
                print(text, file=stream, flush=True)
            else:
                self.bar.write(text, file=stream)


_console = _Console()


@contextlib.contextmanager
def messages(verbose: bool) -> Iterator[None]:
    """Show Treadle's messages, unless the program has set up logging for itself."""
    logger = logging.getLogger("treadle")
    with contextlib.ExitStack() as undo:
        if not logger.hasHandlers():
            logger.addHandler(_console)
            undo.callback(logger.removeHandler, _console)
        if logger.level == logging.NOTSET and verbose:
            logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
            undo.callback(logger.setLevel, logging.NOTSET)
        yield


def is_detail(name: str) -> bool:
    """One of a numbered series, such as a class's IoU or a rollout's step: too many to show."""
    return re.fullmatch(r"(?!train/).+/.+/(step)?\d+", name) is not None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Progress:
    def __init__(self, mode: str, step: int, total: int | None) -> None:
        if mode == "auto":
            terminal = sys.stderr is not None and sys.stderr.isatty()
            mode = "bar" if terminal or _in_notebook() else "lines"
        self._mode, self._total = mode, total
        self._bar: Any = None
        if mode == "bar" and step != total:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Without ipywidgets it warns, and draws text.
                from tqdm.auto import tqdm
            self._bar = _console.bar = tqdm(
                initial=step, total=total, unit="step", dynamic_ncols=True, smoothing=0.05
            )

    def step(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, step: int, epoch: int, row: Mapping[str, float]) -> None:
        trained = {k: v for k, v in row.items() if k.startswith("train/") and k.endswith("/loss")}
        validated = {
            k: v for k, v in row.items() if not k.startswith("train/") and not is_detail(k)
        }
        if self._bar is not None and trained:
            self._bar.set_description_str(f"epoch {epoch}", refresh=False)
            self._bar.set_postfix_str(_figures(trained).replace("train/", ""), refresh=False)
        if self._mode == "lines" or (self._mode == "bar" and validated):
            position = f"step {step}" + (f"/{self._total}" if self._total else "")
            parts = [position, f"epoch {epoch}", _figures(trained | validated)]
            if self._mode == "lines" and "train/samples_per_second" in row:
                parts.append(f"{row['train/samples_per_second']:.0f} samples/s")
            if self._mode == "lines" and "train/seconds_left" in row:
                parts.append(f"{datetime.timedelta(seconds=round(row['train/seconds_left']))} left")
            log.info("%s", "  ".join(part for part in parts if part))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = _console.bar = None


def _figures(values: Mapping[str, float], most: int = 12) -> str:
    shown = [f"{name} {value:.4g}" for name, value in list(values.items())[:most]]
    return "  ".join(shown + [f"and {len(values) - most} more"] * (len(values) > most))
