"""Checks that a trainer of your own keeps Treadle's promises."""

import contextlib
import dataclasses
import functools
import math
import random
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint import attributes, files
from treadle.checkpoint.storage import Local
from treadle.config.length import LIMITS
from treadle.config.options import SetConfig
from treadle.data.loaders import named_sets
from treadle.errors import ConfigError, listing
from treadle.system import backends, devices, seeding
from treadle.system.snapshot import Snapshot
from treadle.tools import trials
from treadle.trainer import Trainer

__all__ = ["Report", "check_trainer"]
_COMPARED = ("model", "ema", "optimizers", "guards", "extra", "step", "epoch", "samples")
_ROUNDING = 1e-3


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check_trainer` has found. A report is true if nothing is known to be wrong.

    Attributes:
        resume_exact: Whether a resumed run ends like an unbroken one.
        resume_differences: The names of what differs, with unsaved attributes first.
        split_exact: Whether splitting a batch leaves its gradient alone, or None if that cannot be
            told.
        split_detail: That verdict in words.
    """

    resume_exact: bool
    resume_differences: list[str]
    split_exact: bool | None
    split_detail: str

    def __bool__(self) -> bool:
        return self.resume_exact and self.split_exact is not False

    def __str__(self) -> str:
        resume = "exact."
        if not self.resume_exact:
            resume = (
                f"differs in {listing(self.resume_differences)}. Keep whatever changes during a "
                "run in a small public attribute, in self.state.extra, or in an object with "
                "state_dict and load_state_dict."
            )
        return f"Resume: {resume}\nSplitting the batch: {self.split_detail}"


def check_trainer(make_trainer: Callable[[], Trainer], steps: int = 6) -> Report:
    """Check that a trainer resumes exactly, and that its batches can be split.

    It runs a few steps of fresh trainers, in one process and in a temporary folder.

    Args:
        make_trainer: A function that builds a new model and a new trainer each time.
        steps: The length of each run, which replaces the trainer's own limits.

    Example:
        ```python
        report = check_trainer(lambda: Classifier(network(), loader, config={"max_epochs": 1}))
        assert report, report
        ```
    """
    if not callable(make_trainer) or steps < 2:
        raise ConfigError(
            "check_trainer needs a function that builds a trainer, and 2 or more steps."
        )
    with (
        tempfile.TemporaryDirectory() as scratch,
        Snapshot().generators(torch.device("cpu")) as before,
    ):
        made: list[Trainer] = []

        def make(name: str, callback: Any = None, **options: Any) -> Trainer:
            torch.manual_seed(0)
            seeding.seed_all(0)
            trainer = make_trainer()
            if any(trainer.model is earlier.model for earlier in made):
                raise ConfigError("make_trainer must build a new model each time it is called.")
            made.append(trainer)
            # Otherwise no two runs would have equal bits.
            if backends.is_accelerator(trainer.device):
                before.on_restore(devices.switched(None, "warn").restore)
            _shorten(trainer, Path(scratch) / name, steps, **{"max_steps": steps, **options})
            trainer.callbacks += [callback or _Halt(None)]
            return trainer

        split = _check_split(make("split"))
        # The split has had its verdict, and must not keep the resume from having its own.
        differences = _check_resume(functools.partial(make, check_split=False), steps)
        return Report(not differences, differences, *split)


def _shorten(trainer: Trainer, run_dir: Path, steps: int, **options: Any) -> None:
    config, trainer._treadle.is_shortened = trainer.config, True
    vars(config).update(loggers=[], progress="off", profile=None, resume=True, keep_last=1)
    vars(config).update(dict.fromkeys([*LIMITS, "patience"]))
    vars(config).update(options, run_dir=str(run_dir))
    # Short epochs and validations, so that every hook runs before and after the break.
    config.steps_per_epoch = min(config.steps_per_epoch or steps, max(1, steps // 3))
    for name in named_sets(trainer.valid_loader):
        of_set = config.validation.setdefault(name, SetConfig())
        of_set.max_batches = min(of_set.max_batches or 4, 4)
    for schedule in config.schedules.values():
        schedule.warmup, schedule.hold, schedule.cooldown = "0 steps", "0 steps", None


class _Halt:
    """Ends the run as a signal would, without the closing validation of a finished one."""

    def __init__(self, step: int | None) -> None:
        self._step = step

    def on_step_end(self, trainer: Trainer) -> None:
        run = trainer._treadle_session.run
        if run and trainer.state.step == self._step:
            run.control.signals.received = signal.SIGTERM


def _check_resume(make: Callable[..., Trainer], steps: int) -> list[str]:
    def outcome(trainer: Trainer) -> dict[str, Any]:
        path = trainer.fit().last_checkpoint
        assert path is not None
        saved = files.read_checkpoint(Local(path))
        kept = {k: v for k, v in saved.items() if k in _COMPARED or k.startswith(files.ATTRIBUTE)}
        return dict(_unsaved_attributes(trainer)) | dict(_flat(kept, ""))

    unbroken = outcome(make("unbroken"))
    with contextlib.suppress(SystemExit):
        make("broken", _Halt(steps // 2)).fit()
    resumed = outcome(make("broken"))
    differing = [k for k in unbroken | resumed if _gap(unbroken.get(k), resumed.get(k))]
    if not differing:
        return []
    # Some kernels round differently at each call, which a second unbroken run shows.
    again = outcome(make("again"))
    gaps = [_gap(unbroken.get(k), again.get(k)) for k in unbroken if k.startswith(_COMPARED)]
    noise = max([gap for gap in gaps if gap < _ROUNDING], default=0)
    return [
        k for k in differing if _gap(unbroken.get(k), resumed.get(k)) > min(100 * noise, _ROUNDING)
    ]


def _unsaved_attributes(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    owners = {"self": trainer} | {type(c).__name__: c for c in trainer.callbacks[:-1]}
    owners |= {f"model.{name}".rstrip("."): m for name, m in trainer.model.named_modules()}
    for prefix, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            if not name.endswith("_loader") and name not in ("_parameters", "_buffers"):
                yield from _flat({name: value}, f"{prefix}.")
    for name, module in attributes.find_modules(vars(trainer), ()).items():
        if name.startswith("_"):
            yield from _flat(module.state_dict(), f"self.{name}.")


def _flat(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, torch.Generator):
            value = value.get_state()
        elif isinstance(value, random.Random):
            value = repr(value.getstate())
        elif isinstance(value, np.random.Generator):
            value = repr(value.bit_generator.state)
        if isinstance(value, list | tuple):
            yield f"{prefix}{key}", [leaf for _, leaf in _flat(dict(enumerate(value)), "")]
        elif isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor | np.ndarray | np.generic | int | float | str):
            yield f"{prefix}{key}", value


def _gap(a: Any, b: Any) -> float:
    """The largest difference, as a share of the largest value. 0 only if they are identical."""
    if isinstance(a, list) and isinstance(b, list):
        return max(map(_gap, a, b), default=0) if len(a) == len(b) else math.inf
    if isinstance(a, str | None) or isinstance(b, str | None):
        return 0 if isinstance(a, str | None) and isinstance(b, str | None) and a == b else math.inf
    with contextlib.suppress(AssertionError, TypeError):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        return 0
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        first, second = (
            torch.as_tensor(np.asarray(x) if type(x) is float else x).cpu() for x in (a, b)
        )
        if first.shape == second.shape and (first.is_floating_point() or first.is_complex()):
            gap = float((first - second).abs().max() / first.abs().max())
            return gap if gap > 0 else math.inf
    return math.inf


def _check_split(trainer: Trainer) -> tuple[bool | None, str]:
    with trials.trial(trainer._treadle_session, measures=True) as run:
        with contextlib.suppress(ConfigError):
            run.take_step()
        return trials.split_verdict(run)
