"""Keeps what hooks write after a validation out of the checkpoints that it would spoil."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle.checkpoint.frozen import Frozen
from treadle.checkpoint.parts import Parts
from treadle.compute.modules import checksums
from treadle.loop.run import Run
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.settings import assign, settings_of
from treadle.system.snapshot import Snapshot


class ScoredState:
    """A best checkpoint has the weights that were scored. Any others of its step get a new name."""

    def __init__(
        self,
        run: Run,
        frozen: Frozen | None,
        save: Callable[[], None],
        is_saved: Callable[[], bool],
    ) -> None:
        self._run, self._ledger = run, run.control.monitor.ledger
        self._frozen, self._save, self._is_saved = frozen, save, is_saved
        #: Parts that a closing validation has changed, as they were before it.
        self._before_closing: tuple[Parts, Snapshot] | None = None

    @contextlib.contextmanager
    def protected_from(self, hook: str) -> Iterator[None]:
        """Surrounds a hook that follows the validation, and may change the weights."""
        run, step = self._run, self._run.state.step
        if hook not in run.hooks or not self._ledger.is_among_best(step):
            yield
            return
        # What the checkpoint leaves out needs no copy, even if the hook then changes it.
        left_out = self._frozen.unchanged() if self._frozen and not self._is_saved() else set()
        parts, before = self._small_parts() | run.user.weights(left_out), self._checksums()
        scored = None if self._is_saved() else parts.snapshot()
        yield
        if self._have_changed(before):
            if scored is not None:
                run.upkeep.follow_groups()  # So that the snapshot is of any new layers.
                with parts.snapshot() as undo:
                    if self._frozen:
                        undo.attributes([(self._frozen, "as_before")])
                        self._frozen.as_before = left_out
                    scored.restore()
                    self._save()
            self._ledger.revise(step)

    @contextlib.contextmanager
    def closing_validation(self) -> Iterator[None]:
        """One that is off the schedule. A run that goes on must be as if it had never been."""
        run = self._run
        if "on_valid_start" not in run.hooks and "on_valid_end" not in run.hooks:
            yield
            return
        parts, weights = self._small_parts(), run.user.weights()
        snapshot, weights_before, before = parts.snapshot(), weights.snapshot(), self._checksums()
        yield
        if self._have_changed(before):
            parts, snapshot = parts | weights, snapshot.on_restore(weights_before.restore)
            if self._ledger.is_among_best(run.state.step):
                if not self._is_saved():
                    self._save()
                self._ledger.revise(run.state.step)
        self._before_closing = parts, snapshot

    def _small_parts(self) -> Parts:
        """What hooks change, apart from the weights."""
        run = self._run
        rates = Parts({one.name: _Rates(one) for one in run.optimizers})
        return run.user.parts(weights=False) | Parts({"rates": rates, "schedules": run.schedules})

    @contextlib.contextmanager
    def to_be_saved(self) -> Iterator[None]:
        """Within it, the trainer lacks what the closing validation's hooks have written."""
        held, self._before_closing = self._before_closing, None
        with held[0].snapshot() if held else contextlib.nullcontext():
            if held:
                held[1].restore()
            yield

    def _checksums(self) -> list[float]:
        modules = self._run.user.saved_modules().values()
        return checksums(t for one in modules for t in (*one.parameters(), *one.buffers()))

    def _have_changed(self, before: list[float]) -> bool:
        return bool(self._run.task.world.max([before != self._checksums()])[0])


class _Rates:
    """An optimiser's settings and its scheduler's state, without its moments."""

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {
            "groups": settings_of(self._optimizer.raw),
            "schedulers": [one.state_dict() for one in self._optimizer.schedulers],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for group, settings in zip(self._optimizer.raw.param_groups, state["groups"], strict=False):
            for key, value in settings.items():
                assign(group, key, value)
        for scheduler, own in zip(self._optimizer.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(own)
