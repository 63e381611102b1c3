"""What surrounds a phase's update: when it is due, what it may change, and what it logs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from treadle.config import to_plain
from treadle.data.source import Window
from treadle.errors import annotate, listing
from treadle.optim.optimizers import OptimizerAdapter
from treadle.reporting.metrics import OF_ALL
from treadle.system import devices
from treadle.system.snapshot import Snapshot
from treadle.update.pieces import Apply, Gradient, Outcome, PhaseContext, UpdateChecks
from treadle.update.update import reduced_gradient

log = logging.getLogger(__name__)
#: Refuses the gradient of a parameter that is in no optimiser.
Unclaimed = Callable[[Any], None]


class PhaseRunner:
    """Updates one phase's weights from a window, as if all ranks' micro-batches were one batch.

    It has no subclasses: set-up gives it the `gradient` and the `apply` that the run needs.
    """

    def __init__(
        self, context: PhaseContext, gradient: Gradient, apply: Apply, checks: UpdateChecks
    ) -> None:
        self.context, self.gradient, self.apply, self.checks = context, gradient, apply, checks
        self.phase, self._modules, self._state = (
            context.phase,
            context.strategy.modules,
            context.state,
        )
        self._prefix = "train/" if context.is_only_phase else f"train/{self.phase.name}/"
        self._loss_key, self._norm_key = (OF_ALL + self._prefix + x for x in ("loss", "grad_norm"))
        #: The learning rates of the latest update, for the log.
        self._rates: list[Any] = []
        #: All of the run's optimisers, and what is called if user code has edited their groups.
        self.optimizers: Sequence[OptimizerAdapter] = ()
        self.follow_groups: Callable[[], None] = lambda: None
        #: These are called at the start of each update, and at the start of the next one only.
        self.on_start: list[Callable[[], None]] = []
        self.once: list[Callable[[], None]] = []
        #: The gradients of the latest update, which explain a skip until the step is committed.
        self.gradients: Sequence[Tensor | None] = ()
        self._logged_by_hooks: list[tuple[str, Any]] = []
        self.refresh({})

    def refresh(self, unclaimed: Mapping[int, Unclaimed]) -> None:
        """A hook may have added modules, or parameters to the optimiser. `unclaimed` is by id."""
        self._unclaimed = unclaimed
        own = set(map(id, self.context.optimizer.params))
        self._other_params = [p for p in self._modules.parameters.values() if id(p) not in own]

    def is_due(self) -> bool:
        step, when = self._state.step, self.phase.when
        return step % self.phase.every == 0 if when is None else when(step)

    def update(self, window: Window) -> None:
        """Make the gradient and apply it. On an accelerator, this only queues that work."""
        context, modules, optimizer = self.context, self._modules, self.context.optimizer
        self.window = window
        while self.once:
            self.once.pop()()
        self._state.phase = self.phase.name
        for other in self.optimizers:
            if other.has_changed():
                self.follow_groups()
        for action in self.on_start:
            action()
        if modules.buffer_places:
            context.buffers.take()
        is_isolated = self._other_params or self.phase.double_backward or modules.synced_norms
        isolation = self._isolate() if is_isolated else None
        self._logged_by_hooks = context.metrics.captured = []
        try:
            # Reduce before judging, so that a NaN on one rank makes every rank skip the update.
            is_checked = self.checks.may_be_due or len(window.loaded) > 1
            reduce = self.checks if is_checked else reduced_gradient
            params, self.terms, totals = reduce(context, self.gradient, window)
            self.read_outcome = self.apply(window, params, totals)
        except Exception as error:
            self._explain(error)
            raise
        finally:
            context.metrics.captured = None
            if isolation:
                isolation.close()
        self.gradients = [param.grad for param in optimizer.params]
        for param in optimizer.params:
            param.grad = None
        self._rates, self._state.phase = optimizer.rates.read(), None

    def finish(self) -> Outcome:
        """Log the update, once all phases are queued. This is the step's one wait for a device."""
        terms, means = self.terms, self.context.metrics.means
        try:
            outcome = self.read_outcome()
        except RuntimeError as error:  # A kernel has failed, as for a label that is out of range.
            self._explain(error)
            raise
        if outcome.skip_reason:
            return outcome._replace(skip_reason=terms.skip_reason or outcome.skip_reason)
        for name, value in self._logged_by_hooks:
            terms.logs.append((name, value, outcome.weight, False))
        for name, value, weight, is_in_samples in terms.logs:
            if name not in ("loss", "grad_norm"):
                total = outcome.tally["samples"] if is_in_samples else outcome.weight
                means.add(self._prefix + name, value, weight / total)
        means.add(self._loss_key, outcome.loss, 1.0)
        means.add(self._norm_key, outcome.grad_norm, 1.0)
        return outcome

    def _isolate(self) -> ExitStack:
        """Until it is closed, only this phase's parameters take gradients."""
        thawed = [param for param in self._other_params if param.requires_grad]
        before = Snapshot().attributes((param, "requires_grad") for param in thawed)
        stack = ExitStack()
        stack.enter_context(before.on_restore(self._modules.sync_norms, True))
        stack.enter_context(self.context.strategy.eager(self.phase.double_backward))
        for param in thawed:
            if refuse := self._unclaimed.get(id(param)):
                stack.enter_context(param.register_hook(refuse))
            else:
                param.requires_grad = False
        return stack

    def _explain(self, error: Exception) -> None:
        state, window = self._state, self.window
        first = state.epoch_step * len(window.turns)
        numbers = listing(range(first, first + len(window.loaded)))
        place = f"in step {state.step}, on batch {numbers} of epoch {state.epoch}"
        if indices := [index for loaded in window.loaded for index in loaded.indices or ()]:
            place += f" (dataset indices {listing(indices)})"
        annotate(error, place, state_is_whole=False)
        if devices.has_failed(error):  # Freeing a tensor may now abort the process.
            log.error("The device failed %s: %s", place, str(error).splitlines()[0])

    def settings(self) -> dict[str, float]:
        """For the log: the latest update's learning rates, and the loss scale."""
        optimizer, guard, found = self.context.optimizer, self.context.guard, {}
        groups, rates = optimizer.raw.param_groups, self._rates or optimizer.rates.read()
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            suffix = f"/{group.get('name', index)}" if len(groups) > 1 else ""
            if rate is not None:
                found[f"{self._prefix}lr{suffix}"] = float(rate)
        for figures in self.context.figures:
            found |= figures()
        if guard.scale:
            found[f"{self._prefix}loss_scale"] = guard.loss_scale
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"rates": to_plain(self._rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rates = state["rates"]
