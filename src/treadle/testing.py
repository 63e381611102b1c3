"""Checks that a trainer of your own keeps Treadle's promises."""

import contextlib
import dataclasses
import math
import random
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint import attributes, files
from treadle.checkpoint.storage import Local
from treadle.config.length import LIMITS
from treadle.config.options import SetConfig
from treadle.data import pieces
from treadle.data.opening import named_sets
from treadle.errors import ConfigError, listing
from treadle.system import backends, devices, seeding
from treadle.system.snapshot import Snapshot
from treadle.trainer import Trainer
from treadle.trainers.contrastive import ContrastiveTrainer

__all__ = ["Report", "check_trainer"]
_COMPARED = ("model", "ema", "optimizers", "guards", "extra", "step", "epoch", "samples")
_ROUNDING = 1e-3
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.MultiheadAttention, *(getattr(nn, name) for name in dir(nn) if "Dropout" in name))


@dataclasses.dataclass(frozen=True)
class Report:
    """True if nothing is known to be wrong. `split_exact` is None where that cannot be told."""

    resume_exact: bool
    #: The state that differs after a resume, with unsaved attributes first.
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
    """Run a few steps of fresh trainers, in one process and in a temporary folder.

    `make_trainer` must build a new model and trainer each time. Their limits are replaced.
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
            seeding.seed_host(0)
            trainer = make_trainer()
            if any(trainer.model is earlier.model for earlier in made):
                raise ConfigError("make_trainer must build a new model each time it is called.")
            made.append(trainer)
            if backends.is_accelerator(trainer.device):  # Or no two runs would have equal bits.
                before.on_restore(devices.switched(None, "warn").restore)
            _shorten(trainer, Path(scratch) / name, steps, **{"max_steps": steps, **options})
            trainer.callbacks += [callback or _Halt(None)]
            return trainer

        differences = _check_resume(make, steps)
        return Report(not differences, differences, *_check_split(make))


def _shorten(trainer: Trainer, run_dir: Path, steps: int, **options: Any) -> None:
    config, trainer._treadle.is_shortened = trainer.config, True
    vars(config).update(loggers=[], progress="off", profile=None, resume=True, keep_last=1)
    vars(config).update(dict.fromkeys([*LIMITS, "patience"]))
    vars(config).update(options, run_dir=str(run_dir))
    # Short epochs and validations, so that every hook runs before and after the break.
    config.steps_per_epoch = min(config.steps_per_epoch or steps, max(1, steps // 3))
    for name in named_sets(trainer.valid_loader):
        own = config.validation.setdefault(name, SetConfig())
        own.max_batches = min(own.max_batches or 4, 4)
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
        return 0 if a == b else math.inf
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


class _FirstGradients:
    def __init__(self) -> None:
        self.gradients: list[Tensor] = []

    def before_update(self, trainer: Trainer) -> None:
        found = [p.grad for p in trainer.model.parameters() if p.grad is not None]
        self.gradients += [grad.to_dense().flatten().cpu().clone() for grad in found]
        trainer.stop()


def _check_split(make: Callable[..., Trainer]) -> tuple[bool | None, str]:
    sizes: list[int | None] = []
    noisy: list[bool] = []

    def gradient(name: str, micro_batch: int | None) -> tuple[Tensor, Trainer]:
        trainer = make(name, probe := _FirstGradients(), micro_batch=micro_batch, precision="fp32")
        method = "embed" if isinstance(trainer, ContrastiveTrainer) else "train_step"
        step = getattr(trainer, method)

        def watched(batch: Any) -> Any:
            run = trainer._treadle_session.run
            assert run is not None
            piece = pieces.whole(run.data.latest[0])
            sizes.append(piece.samples if run.feeder.slicer.can_slice(piece) else None)
            before = _random_state(trainer.device)
            _switch_off_dropout(trainer.model)  # For backward too, which may run the forward again.
            output = step(batch)
            noisy.append(_random_state(trainer.device) != before)
            return output

        setattr(trainer, method, watched)
        trainer.fit()
        return torch.cat([torch.zeros(1), *probe.gradients]), trainer

    whole, trainer = gradient("whole", None)
    if sizes[0] is None or sizes[0] < 2:
        return None, "not checked, since the batch cannot be sliced."
    if any(noisy):
        return None, "not checked, since the step draws random numbers, which differ by slice."
    # Unequal slices, so that a wrong weight shows.
    try:
        split, _ = gradient("split", min(sizes[0] // 2 + 1, sizes[0] - 1))
    except ConfigError as refusal:
        return False, str(refusal)
    error = float((split - whole).norm() / whole.norm()) if split.shape == whole.shape else math.inf
    if not error > 1e-4:
        return True, "the update is the same."
    mixing = [
        name
        for name, module in trainer.model.named_modules()
        if isinstance(module, _BATCH_NORMS) and module.training
    ]
    cause = (
        "train_step must return a mean over what batch_weight counts. For a mean over tokens or "
        "the like, define batch_weight, with a dict for several terms. For a loss that compares "
        "samples with each other, use ContrastiveTrainer"
    )
    if mixing:
        cause = (
            f"BatchNorm ({listing(mixing)}) mixes samples. Use GroupNorm or LayerNorm, or freeze it"
        )
    return False, f"the gradient changes by {error:.2%}: {cause}."


def _random_state(device: torch.device) -> tuple[Any, ...]:
    states = [torch.get_rng_state(), backends.generator_state(device)]
    listed = [state.tolist() for state in states if state is not None]
    return random.getstate(), repr(np.random.get_state()), listed


def _switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        module.training &= not isinstance(module, _DROPOUTS)
