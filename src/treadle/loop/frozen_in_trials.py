"""Lets a dry run put frozen parameters back, without copying those that it does not change."""

import contextlib
from collections.abc import Callable, Iterator

from treadle.compute.modules import checksums, frozen_parameters
from treadle.compute.strategy import Strategy
from treadle.errors import TreadleError, listing
from treadle.loop.run import Run
from treadle.system.copy_on_write import CopyOnWrite


class FrozenInTrial:
    def __init__(self) -> None:
        self._guard, self._is_on = CopyOnWrite(), False

    @contextlib.contextmanager
    def protecting(self, strategy: Strategy) -> Iterator[set[int]]:
        """Gives the ids of the parameters that it puts back. Compiled kernels write unseen."""
        is_eager = not (strategy.config.compile or strategy.config.cuda_graph or strategy.sharded)
        frozen = frozen_parameters(strategy.modules.submodules) if is_eager else {}
        self._guard, before = CopyOnWrite(frozen.values()), checksums(frozen.values())
        self._switch(bool(frozen))
        try:
            yield set(map(id, frozen.values()))
        finally:
            self._switch(False)
            self._guard.restore()
        sums = zip(frozen, before, checksums(frozen.values()), strict=True)
        if changed := [name for name, old, new in sums if old != new]:
            raise TreadleError(
                f"the dry run has changed {listing(changed, 3)}, which is frozen and was not "
                "copied. Build the model again before you train it."
            )

    def leave_untimed(self, run: Run, step: int) -> None:
        """Watching takes time, so it pauses for a timed step's passes, if none wrote before."""
        before_hook = run.hooks.before_each

        def pause() -> None:
            self._switch(run.state.step != step or self._guard.has_copied)

        def resume(name: str) -> list[Callable[[], None]]:
            self._switch(True)
            return before_hook(name)

        if self._is_on:
            run.hooks.before_each = resume
            for phase in run.phases:
                phase.on_start.append(pause)

    def _switch(self, on: bool) -> None:
        if on != self._is_on:
            self._guard.__enter__() if on else self._guard.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._is_on = on
