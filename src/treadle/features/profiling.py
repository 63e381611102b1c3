"""Watching the stages of a step, for `benchmark` and for torch's profiler."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from treadle.config.options import ProfileConfig
from treadle.engine.run import Run
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)


def watch_stages(run: Run, around: Callable[[str], AbstractContextManager[Any]]) -> Snapshot:
    """Run each stage within `around(stage)`, until the snapshot is restored."""
    watched: list[tuple[Any, str, str]] = [(run.data, "next_window", "data")]
    watched += [(run.batcher, "prefetch", "data")] if run.strategy.queues else []
    watched += [(run.reducer, "backward", "backward"), (run.reducer, "finish", "reduce")]
    for runner in run.phases:  # What the other stages leave of a gradient is its forward.
        watched += [(runner, "gradient", "forward"), (runner, "apply", "update")]

    def within(stage: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with around(stage):
            return method(*arguments, **options)

    undo = Snapshot().attributes((owner, name) for owner, name, _ in watched)
    for owner, name, stage in watched:
        setattr(owner, name, functools.partial(within, stage, getattr(owner, name)))
    return undo


@contextlib.contextmanager
def profiled(run: Run, config: ProfileConfig, run_dir: Path) -> Iterator[None]:
    """Trace steps `start` up to, but without, `stop` with torch.profiler."""
    state = run.state
    unused = [torch.profiler.profile(on_trace_ready=lambda trace: _write(trace, config, run_dir))]

    def around(stage: str) -> AbstractContextManager[Any]:
        if not config.start <= state.step < config.stop:
            tracing.close()
            return contextlib.nullcontext()
        if unused:
            tracing.enter_context(unused.pop())
        return torch.profiler.record_function(f"{state.phase}/{stage}" if state.phase else stage)

    with contextlib.ExitStack() as tracing, watch_stages(run, around):
        yield


def _write(trace: Any, config: ProfileConfig, run_dir: Path) -> None:
    path = run_dir / f"trace-{config.start}-{config.stop}.json"
    trace.export_chrome_trace(str(path))
    log.info("Wrote the trace %s. Open it in Perfetto.", path)
