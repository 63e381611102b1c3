"""How a run is getting on: a bar on a terminal or in a notebook, plain lines elsewhere."""

import contextlib
import datetime
import logging
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.config import TrainConfig
from treadle.config.length import limits
from treadle.state import State

log = logging.getLogger(__name__)
_SECONDS_BEFORE_JUDGING = 10.0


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
    """Whether a metric is one of a numbered series, such as a class's IoU.

    Those are too many to show.
    """
    return re.fullmatch(r"(?!train/).+/.+/(step)?\d+", name) is not None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class _Bar:
    """Stands for a tqdm bar. If the terminal or the pipe has gone, the run goes on without it."""

    def __init__(self, tqdm: Any, **options: Any) -> None:
        self._bar = None
        with contextlib.suppress(OSError, ValueError):
            self._bar = tqdm(**options)

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any, **options: Any) -> None:
            if self._bar is not None:
                try:
                    getattr(self._bar, name)(*arguments, **options)
                except (OSError, ValueError):
                    self._bar.disable = True

        return call


class Progress:
    def __init__(self, mode: str, step: int, total: int | None) -> None:
        if mode == "auto":
            terminal = sys.stderr is not None and sys.stderr.isatty()
            mode = "bar" if terminal or _in_notebook() else "lines"
        self._mode, self._total = mode, total
        self.bar: Any = None
        self._refreshed = 0.0
        if mode == "bar" and step != total:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Without ipywidgets, tqdm warns and draws text.
                from tqdm.auto import tqdm
            options = {"unit": "step", "dynamic_ncols": True, "smoothing": 0.05, "miniters": 1}
            self.bar = _console.bar = _Bar(tqdm, initial=step, total=total, **options)
            self._closed = threading.Event()
            self._ticker = threading.Thread(target=self._tick, args=(self.bar,), daemon=True)
            self._ticker.start()

    def _tick(self, bar: _Bar) -> None:
        """Refresh the bar each second, so that its clock runs through a long step."""
        while not self._closed.wait(1.0):
            bar.refresh(nolock=True)  # A write that fails leaves tqdm's lock taken.

    def count_step(self, epoch: int) -> None:
        self.describe(epoch)
        self.bar.update()

    def describe(self, epoch: int, activity: str = "") -> None:
        if self.bar is not None:
            self.bar.set_description_str(f"epoch {epoch}{activity}", refresh=False)
            if activity and time.monotonic() - self._refreshed > 0.1:
                self._refreshed = time.monotonic()
                self.bar.refresh()

    def show(self, step: int, epoch: int, row: Mapping[str, float]) -> None:
        trained = {k: v for k, v in row.items() if k.startswith("train/") and k.endswith("/loss")}
        validated = {
            k: v
            for k, v in row.items()
            if not k.startswith(("train/", "watch/")) and not is_detail(k)
        }
        if self.bar is not None and trained:
            self.bar.set_postfix_str(_in_words(trained).replace("train/", ""), refresh=False)
        if self._mode == "lines" or (self._mode == "bar" and validated):
            position = f"step {step}" + (f"/{self._total}" if self._total else "")
            parts = [position, f"epoch {epoch}", _in_words(trained | validated)]
            if self._mode == "lines" and "train/samples_per_second" in row:
                parts.append(f"{row['train/samples_per_second']:.0f} samples/s")
            if self._mode == "lines" and "train/seconds_left" in row:
                parts.append(f"{datetime.timedelta(seconds=round(row['train/seconds_left']))} left")
            log.info("%s", "  ".join(part for part in parts if part))

    def close(self) -> None:
        if self.bar is not None:
            self._closed.set()
            self._ticker.join()
            self.bar.close()
            self.bar = _console.bar = None


def _in_words(values: Mapping[str, float], most: int = 12) -> str:
    shown = [f"{name} {value:.4g}" for name, value in list(values.items())[:most]]
    return "  ".join(shown + [f"and {len(values) - most} more"] * (len(values) > most))


class Speed:
    """Throughput, the wait for data, and the time left."""

    def __init__(self, state: State, config: TrainConfig, total_steps: int | None) -> None:
        self._state = state
        self._goals = [(unit, amount) for _, unit, amount in limits(config)]
        self._goals += [("steps", total_steps)] if total_steps else []
        self._began = {unit: state.count(unit) for unit in ("seconds", *dict(self._goals))}
        self._busy = self._waiting = 0.0
        self._warned = False

    def metrics(self, samples: float, busy: float, waiting: float) -> dict[str, float]:
        """The metrics of steps that took `busy` seconds, of which `waiting` went to loading."""
        metrics = {"samples_per_second": samples / busy, "data_wait": waiting / busy}
        elapsed = self._state.seconds - self._began["seconds"]
        estimates = [
            max(0.0, amount - self._state.count(unit)) * elapsed / gained
            for unit, amount in self._goals
            if (gained := self._state.count(unit) - self._began[unit]) > 0
        ]
        if estimates:
            metrics["seconds_left"] = min(estimates)
        self._busy += busy
        self._waiting += waiting
        share = self._waiting / self._busy
        if self._busy > _SECONDS_BEFORE_JUDGING and share > 0.5 and not self._warned:
            self._warned = True
            log.warning(
                "The run spends %.0f%% of its time waiting for data. Give the DataLoader more "
                "num_workers, or prepare the samples beforehand.",
                100 * share,
            )
        return metrics
