"""What surrounds a phase's update: when it is due, what it may change, and what it logs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from treadle.config import to_plain
from treadle.data.source import Window
from treadle.errors import annotate, listing
from treadle.reporting.metrics import OF_ALL
from treadle.state import State
from treadle.system import devices
from treadle.system.snapshot import Snapshot
from treadle.update.pieces import Outcome, Pending, PhaseContext
from treadle.update.split_check import SplitCheck
from treadle.update.update import Update

log = logging.getLogger(__name__)
#: Refuses the gradient of a parameter that is in no optimiser.
Unclaimed = Callable[[Any], None]


class PhaseRunner:
    """`update` is called within `running`. `finish` follows, once all phases have been queued."""

    def __init__(
        self, context: PhaseContext, update: Update, split: SplitCheck, state: State
    ) -> None:
        self.context, self.update, self.split, self._state = context, update, split, state
        self.phase, self._modules = context.phase, context.strategy.modules
        self._prefix = "train/" if context.is_only_phase else f"train/{self.phase.name}/"
        #: The learning rates of the latest update, for the log.
        self._rates: list[Any] = []
        #: Called at the start of each update.
        self.on_start: list[Callable[[], None]] = []
        #: Called before the first.
        self.once: list[Callable[[], None]] = []
        #: The optimiser's, until the step is committed.
        self.gradients: Sequence[Tensor | None] = ()
        self.refresh({})

    def refresh(self, unclaimed: Mapping[int, Unclaimed]) -> None:
        """A hook may have added modules, or parameters to the optimiser. `unclaimed` is by id."""
        self._unclaimed = unclaimed
        own = set(map(id, self.context.optimizer.params))
        self._other_params = [p for p in self._modules.parameters.values() if id(p) not in own]

    def is_due(self) -> bool:
        step, when = self._state.step, self.phase.when
        return step % self.phase.every == 0 if when is None else when(step)

    def running(self, window: Window) -> "PhaseRunner":
        """As in `with runner.running(window): runner.update(window)`."""
        self.window = window
        return self

    def __enter__(self) -> None:
        context, modules = self.context, self._modules
        while self.once:
            self.once.pop()()
        self._state.phase = self.phase.name
        for action in self.on_start:
            action()
        if modules.buffer_places:
            context.buffers.take()
        isolated = self._other_params or self.phase.double_backward or modules.synced_norms
        self._isolation = self._isolate() if isolated else None
        self._logged_by_hooks: list[tuple[str, Any]] = []
        context.metrics.captured = self._logged_by_hooks

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context = self.context
        context.metrics.captured = None
        if self._isolation:
            self._isolation.close()
        if isinstance(error, Exception):
            self._explain(error)
        elif error is None:
            self.gradients = [param.grad for param in context.optimizer.params]
            for param in context.optimizer.params:
                param.grad = None
            self._rates = context.optimizer.rates.read()
            self._state.phase = None

    def finish(self, pending: Pending) -> Outcome:
        """On an accelerator, this is the step's one wait for it."""
        terms, read = pending
        try:
            outcome, means, prefix = read(), self.context.metrics.means, self._prefix
        except RuntimeError as error:  # A kernel's, such as for a label out of range.
            self._explain(error)
            raise
        if outcome.skip_reason:
            return outcome._replace(skip_reason=terms.skip_reason or outcome.skip_reason)
        for name, value in self._logged_by_hooks:
            terms.logs.append((name, value, outcome.weight, False))
        for name, value, weight, is_in_samples in terms.logs:
            if name not in ("loss", "grad_norm"):
                total = outcome.tally["samples"] if is_in_samples else outcome.weight
                means.add(prefix + name, value, weight / total)
        means.add(f"{OF_ALL}{prefix}loss", outcome.loss, 1.0)
        means.add(f"{OF_ALL}{prefix}grad_norm", outcome.grad_norm, 1.0)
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
