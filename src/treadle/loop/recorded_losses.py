"""Two losses that a run stores, by which a finished run tells that its script has been edited.

They are the loss of its first step, and of its last validation's first batch. Each is compared only
if it can be computed again under the same conditions, so a difference is proof of an edit.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from treadle.checkpoint.comparing import checksum
from treadle.compute.modules import checksums
from treadle.errors import TreadleError
from treadle.loop.run import Run
from treadle.system import backends
from treadle.system.snapshot import Snapshot

#: The first step cannot be repeated without these, and they cannot safely be called twice.
_BEFORE_FIRST_STEP = ("on_fit_start", "on_epoch_start", "on_step_start")
_BETWEEN_STEPS = ("on_epoch_start", "on_step_start", "on_step_end", "on_valid_end", "on_epoch_end")
#: These options may change a step's random numbers or its rounding, and yet define no other run.
_HARDWARE = ("compile", "cuda_graph", "strategy", "precision", "accumulate", "micro_batch")
_CLEAR_DIFFERENCE, _CLEAR_IN_16_BITS = 1e-3, 2e-2


class RecordedLosses:
    """`state` goes into the checkpoint. `prepare` readies the plugins for a step."""

    def __init__(self, run: Run, is_new: bool, prepare: Callable[[], None]) -> None:
        self._run, self._prepare = run, prepare
        self.state: dict[str, Any] = {}
        self._initial_inputs = self._inputs() if is_new and self._can_repeat_first() else None

    def _can_repeat_first(self) -> bool:
        run, reader = self._run, self._run.data.reader
        has_hooks = any(name in run.hooks for name in _BEFORE_FIRST_STEP)
        is_on_policy = reader.holds_model or run.task.config.read_ahead is False
        return reader.can_repeat and run.source is run.data and not (has_hooks or is_on_policy)

    def _inputs(self) -> int | None:
        """A checksum of the parameters, the buffers and the attributes that a step could read."""
        roots = self._run.strategy.modules.roots.values()
        tensors = [tensor for root in roots for tensor in (*root.parameters(), *root.buffers())]
        return checksum([checksums(tensors), self._run.user.variables.fingerprint()])

    def _hardware(self) -> int | None:
        task, reader = self._run.task, self._run.data.reader
        device = backends.call(task.device, "get_device_name", task.device) or task.device.type
        machine = [device, torch.backends.cpu.get_cpu_capability(), str(torch.__version__)]
        workers = getattr(reader.loader, "num_workers", 0)  # They share out a stream.
        loading = [reader.batch_size, None if reader.shared else workers]
        options = [getattr(task.config, name) for name in _HARDWARE]
        return checksum([machine, task.world.size, loading, options])

    def _conditions(self) -> int | None:
        """A checksum of all that the run has changed, and that a validation step could read."""
        user = self._run.user
        changes = [user.edits.state_dict(), user.objects().state_dict()]
        return checksum([self._hardware(), self._inputs(), changes])

    # Recording

    def note_first_step(self) -> None:
        """Follows the run's first step, on all ranks."""
        initial, self._initial_inputs = self._initial_inputs, None
        has_validated = any(one.last_step == 0 for one in self._run.control.validation.values())
        if initial is not None and not has_validated:
            conditions = [self._hardware(), initial]
            self.state["first"] = {"conditions": conditions, "losses": self._step_losses()}

    def _step_losses(self) -> dict[str, float]:
        means = self._run.metrics.means.compute(self._run.task.world.data)
        return {name: value for name, value in means.items() if name.endswith("/loss")}

    @contextlib.contextmanager
    def noting_validation(self) -> Iterator[None]:
        """Surrounds a validation. Only one that may be the run's last costs any time."""
        run = self._run
        may_be_last = run.control.stop_reason() or run.task.config.patience is not None
        self.state.pop("validation", None)
        if not may_be_last or "on_valid_start" in run.hooks:
            yield
            return
        conditions = self._conditions()
        with run.evaluator.noting_first_batch() as first:
            yield
        if first:
            self.state["validation"] = first | {"conditions": conditions}

    # Comparing. All ranks call these, and get rank 0's answer.

    def first_step_difference(self) -> str | None:
        """Call it before the checkpoint is loaded."""
        stored, world = self.state.get("first"), self._run.task.world
        if not (stored and self._can_repeat_first()):
            return None
        if not world.broadcast(stored["conditions"] == [self._hardware(), self._inputs()]):
            return None
        return self._difference("first step's", stored["losses"], self._repeat_first_step)

    def _repeat_first_step(self) -> dict[str, float]:
        run = self._run
        with (
            run.user.all_weights().snapshot(),
            run.user.variables.private_snapshot(),
            run.parts(weights=False).snapshot(),
            Snapshot().entries(vars(run.control)).entries(vars(run.control.requests)),
        ):
            self._prepare()
            with run.data.reader.snapshot(), contextlib.closing(run.data):
                run.take_step()
            return self._step_losses()

    def validation_difference(self) -> str | None:
        """Call it once the checkpoint is loaded, and the starting hooks have been repeated."""
        run, stored = self._run, self.state.get("validation")
        reader = stored and run.valid_sets.get(stored["set"])
        if not (stored and reader and reader.can_repeat) or "on_valid_start" in run.hooks:
            return None
        if not run.task.world.broadcast(stored["conditions"] == self._conditions()):
            return None

        def repeat() -> dict[str, float]:
            with run.user.parts(weights=False).snapshot(), run.user.variables.private_snapshot():
                first = run.evaluator.score_first_batch(stored["set"], reader)
            # A hook may have changed the data in the course of the run.
            has_hooks = any(name in run.hooks for name in _BETWEEN_STEPS)
            is_other_batch = has_hooks and first.get("batch") != stored["batch"]
            return {} if is_other_batch else first.get("losses", {})

        return self._difference("last validation's first", stored["losses"], repeat)

    def _difference(
        self, which: str, stored: Mapping[str, float], repeat: Callable[[], dict[str, float]]
    ) -> str | None:
        task = self._run.task
        is_wide = task.config.precision == "fp32" and all(
            param.element_size() > 2 for param in task.model.parameters()
        )
        clear = _CLEAR_DIFFERENCE if is_wide else _CLEAR_IN_16_BITS

        def differing(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
            finite = [name for name in old if math.isfinite(old[name] + new.get(name, math.nan))]
            return [
                n for n in finite if not math.isclose(old[n], new[n], rel_tol=clear, abs_tol=1e-6)
            ]

        # A step that fails, as for lack of memory, proves nothing. Ranks raise our errors together.
        with contextlib.suppress(Exception if task.world.size == 1 else TreadleError):
            now = task.world.broadcast(repeat())
            # A loss that differs from itself has noise that no seed governs.
            names = differing(stored, now)
            if names and not differing(now, task.world.broadcast(repeat())):
                new, old = now[names[0]], stored[names[0]]
                return f"this script's {which} loss is {new:.4g}, where that run's was {old:.4g}"
        return None
