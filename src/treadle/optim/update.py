"""One phase's update: measure the gradient, judge it, clip it, and step."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compute.modules import frozen
from treadle.compute.runtime import Runtime
from treadle.data.batches import map_tensors
from treadle.data.feed import Window
from treadle.distributed.collectives import equalize, local
from treadle.errors import ConfigError
from treadle.optim.fusing import is_fused
from treadle.optim.gradients import Gradients, Measured, Riders, Seeds, Task
from treadle.optim.guards import OVERFLOW, Guard
from treadle.optim.layouts import Layouts
from treadle.optim.matching import parameters_of
from treadle.optim.phase import Phase
from treadle.optim.stepping import needs_closure, take_step
from treadle.reporting.averages import Averages, Notes
from treadle.system import seeding

log = logging.getLogger(__name__)
_NOTHING = contextlib.nullcontext()
_NO_DATA = "every batch was left out"


class Outcome(NamedTuple):
    updated: bool
    #: Whether there was a gradient, or should have been, that could not be used.
    rejected: bool
    #: The riders, summed over the ranks; None if they found no ride.
    riders: list[float] | None


class _Abandon(Exception):
    """Leaves an optimiser's line search, carrying the objection."""


class Updater:
    """Runs one phase. All ranks take the same path through it, since they read the same totals."""

    def __init__(
        self,
        phase: Phase,
        prefix: str,
        runtime: Runtime,
        gradients: Gradients,
        notes: Notes,
        averages: Averages,
        before_update: Callable[[], None] | None,
    ) -> None:
        self.phase, self.prefix = phase, prefix
        self.guard = Guard(phase.name, runtime.config)
        self._runtime, self._gradients, self._before_update = runtime, gradients, before_update
        self._notes, self._averages = notes, averages
        self._clip = phase.grad_clip or runtime.config.grad_clip
        known = type(phase.optimizer).__module__.startswith(("torch.", "treadle."))
        self._may_draw = before_update is not None or not known or runtime.world.size > 1
        self.needs_closure = needs_closure(phase.optimizer)
        self._layouts = Layouts(phase.optimizer) if is_fused(phase.optimizer) else None
        params = parameters_of(phase.optimizer)
        self.owned, self._owned_count = set(map(id, params)), len(params)

    @functools.cached_property
    def _others(self) -> list[Tensor]:
        """Found at the first update, since `on_fit_start` may add modules."""
        return [p for p in self._runtime.modules.parameters.values() if id(p) not in self.owned]

    def update(self, window: Window, step: int, seeds: Seeds, riders: Riders) -> Outcome:
        runtime = self._runtime
        params = self._trainable()
        runtime.strategy.begin(self.phase.name, params)
        runtime.modules.remember_buffers()
        task = Task(params, window, seeds, self.guard.loss_scale, self.prefix)
        contained = self._others or self.phase.double_backward
        with self._contained() if contained else _NOTHING:
            measured = self._gradients.measure(task, riders)
            objection = self._apply(task, measured)
        if measured is not None and objection is None:
            self._keep_figures(measured)
        self._conclude(params, updated=objection is None)
        sums = measured.riders if measured else None
        if objection is _NO_DATA:
            return Outcome(False, False, sums)
        if objection and runtime.world.is_main:
            level = logging.INFO if objection == OVERFLOW else logging.WARNING
            log.log(
                level, "Skipped the %s update of step %d: %s.", self.phase.name, step, objection
            )
        self.guard.record(objection, step)
        return Outcome(objection is None, objection is not None, sums)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        with frozen(self._others), self._runtime.eager(self.phase.double_backward):
            yield

    def _apply(self, task: Task, measured: Measured | None) -> str | None:
        """Update the weights, or say why not."""
        if measured is not None and not measured.weight:
            return _NO_DATA
        objection = self._prepare(task, measured, self.guard.objection)
        if measured is None or objection:
            return objection
        if self.needs_closure:
            return self._search(task, measured)
        if self._layouts:
            self._layouts.step()
        else:
            take_step(self.phase.optimizer)
        return None

    def _trainable(self) -> list[Tensor]:
        owned = parameters_of(self.phase.optimizer)
        if len(owned) != self._owned_count:
            raise ConfigError(
                "the optimiser's parameters changed during the run, which could then not resume. "
                "Give it all of them from the start, and thaw some later with requires_grad_."
            )
        if not (params := [param for param in owned if param.requires_grad]):
            raise ConfigError(f"every parameter of phase '{self.phase.name}' is frozen.")
        return params

    def _prepare(
        self,
        task: Task,
        measured: Measured | None,
        judge: Callable[[float, float], str | None],
    ) -> str | None:
        """Turn the summed gradient into the clipped mean, or say why it cannot be used."""
        if measured is None:
            return "it ran out of memory"
        params, factor = task.params, measured.factor
        if self._may_draw:
            seeding.seed_all(task.seeds.shared, self._runtime.device)
        if self._before_update and math.isfinite(measured.norm + measured.loss):
            _multiply(params, factor)
            self._notes.weight = measured.weight
            self._before_update()
            factor, measured.norm = 1.0, self._gradients.norm(params)
        if objection := judge(measured.loss, measured.norm):
            return objection
        if self._clip is not None:
            factor *= min(1.0, self._clip / (measured.norm + 1e-6))
        _multiply(params, factor)
        return None

    def _search(self, task: Task, first: Measured) -> str | None:
        """Step an optimiser that evaluates the window again and again, as LBFGS does."""
        optimizer, params = self.phase.optimizer, task.params
        weights = [param.detach().clone() for param in params]
        state = {param: map_tensors(Tensor.clone, s) for param, s in optimizer.state.items()}
        noted, pending = self._notes.entries, [first]

        def closure() -> Any:
            measured: Measured | None = pending.pop() if pending else None
            if measured is None:
                self._runtime.modules.restore_buffers()
                measured = self._gradients.measure(task, riders=lambda: [])
                if objection := self._prepare(task, measured, _finite_only):
                    raise _Abandon(objection)
            assert measured is not None
            return torch.tensor(measured.loss, dtype=torch.float64)

        try:
            optimizer.step(closure)
        except _Abandon as objection:
            with torch.no_grad():
                torch._foreach_copy_(params, weights)
            optimizer.state.clear()
            optimizer.state.update(state)
            return str(objection)
        self._notes.entries = noted
        return None

    def _keep_figures(self, measured: Measured) -> None:
        add, prefix = self._averages.add, self.prefix
        own = loss, norm = prefix + "loss", prefix + "grad_norm"
        for name, value, weight in self._notes.entries:
            if name not in own:
                add(name, value, weight / measured.weight)
        if self._runtime.world.is_main:  # These two are over all ranks already.
            add(loss, measured.loss, 1.0)
            add(norm, measured.norm, 1.0)

    def _conclude(self, params: list[Tensor], updated: bool) -> None:
        runtime = self._runtime
        self._notes.close()
        for param in params:
            param.grad = None
        if not updated:
            runtime.modules.restore_buffers()
        elif runtime.world.size > 1:
            equalize(runtime.modules.buffers(), runtime.config.distributed.buffers == "average")


def _finite_only(loss: float, norm: float) -> str | None:
    return None if math.isfinite(loss + norm) else "its line search met a non-finite value"


def _multiply(params: list[Tensor], factor: float) -> None:
    if factor != 1 and (grads := [local(p.grad) for p in params if p.grad is not None]):
        torch._foreach_mul_(grads, factor)
