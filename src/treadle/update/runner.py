"""What surrounds a phase's update: when it is due, what it may change, and what it logs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from treadle.config import to_plain
from treadle.data.source import Window
from treadle.errors import annotate, listing
from treadle.state import State
from treadle.system.snapshot import Snapshot
from treadle.update.pieces import Outcome, Pending, PhaseContext


class PhaseRunner:
    """`update` is called within `running`. `finish` follows, once all phases have been queued."""

    def __init__(
        self, context: PhaseContext, update: Callable[[Window], Pending], state: State
    ) -> None:
        self.context, self.update, self._state = context, update, state
        self.phase, self._modules = context.phase, context.strategy.modules
        self._prefix = "train/" if context.is_only_phase else f"train/{self.phase.name}/"
        #: The learning rates of the latest update, for the log.
        self._rates: list[Any] = []
        self._logged_by_hooks: list[tuple[str, Any]] = []
        self.refresh()

    def refresh(self) -> None:
        """A starting hook may have added modules, or parameters to the optimiser."""
        own = set(map(id, self.context.optimizer.params))
        self._other_params = [p for p in self._modules.parameters.values() if id(p) not in own]

    def is_due(self) -> bool:
        step, when = self._state.step, self.phase.when
        return step % self.phase.every == 0 if when is None else when(step)

    @contextlib.contextmanager
    def running(self, window: Window) -> Iterator[None]:
        context = self.context
        self._state.phase = self.phase.name
        context.buffers.take()
        isolated = self._other_params or self.phase.double_backward or self._modules.synced_norms
        isolation = self._isolation() if isolated else contextlib.nullcontext()
        try:
            with context.metrics.capture() as self._logged_by_hooks, isolation:
                yield
        except Exception as error:
            self._explain(error, window)
            raise
        for param in context.optimizer.params:
            param.grad = None
        self._rates = context.optimizer.rates()
        self._state.phase = None

    def finish(self, pending: Pending) -> Outcome:
        """On an accelerator, this is the step's one wait for it."""
        terms, read = pending
        outcome, means, prefix = read(), self.context.metrics.means, self._prefix
        if outcome.skip_reason:
            return outcome._replace(skip_reason=terms.skip_reason or outcome.skip_reason)
        by_hooks = [(name, value, outcome.weight) for name, value in self._logged_by_hooks]
        for name, value, weight in terms.logs + by_hooks:
            if name not in ("loss", "grad_norm"):
                means.add(prefix + name, value, weight / outcome.weight)
        if self.context.strategy.world.is_main:  # These two are over all ranks already.
            means.add(prefix + "loss", outcome.loss, 1.0)
            means.add(prefix + "grad_norm", outcome.grad_norm, 1.0)
        return outcome

    @contextlib.contextmanager
    def _isolation(self) -> Iterator[None]:
        """Only this phase's parameters take gradients."""
        thawed = [param for param in self._other_params if param.requires_grad]
        before = Snapshot().attributes((param, "requires_grad") for param in thawed)
        before.on_restore(self._modules.sync_norms, True)
        with before, self.context.strategy.eager(self.phase.double_backward):
            for param in thawed:
                param.requires_grad = False
            yield

    def _explain(self, error: Exception, window: Window) -> None:
        state, first = self._state, self._state.epoch_step * window.full_size
        numbers = listing(range(first, first + len(window.loaded)))
        place = f"in step {state.step}, on batch {numbers} of epoch {state.epoch}"
        if indices := [index for loaded in window.loaded for index in loaded.indices or ()]:
            place += f" (dataset indices {listing(indices)})"
        annotate(error, place, state_is_whole=False)

    def settings(self) -> dict[str, float]:
        """For the log: the latest update's learning rates, and the loss scale."""
        optimizer, guard, found = self.context.optimizer, self.context.guard, {}
        groups, rates = optimizer.raw.param_groups, self._rates or optimizer.rates()
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            suffix = f"/{group.get('name', index)}" if len(groups) > 1 else ""
            if rate is not None:
                found[f"{self._prefix}lr{suffix}"] = float(rate)
        if guard.scale:
            found[f"{self._prefix}loss_scale"] = guard.loss_scale
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"rates": to_plain(self._rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rates = state["rates"]
