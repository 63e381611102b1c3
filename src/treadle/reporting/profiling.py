"""A torch.profiler trace over a range of steps."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import torch

from treadle.compute.runtime import Runtime, unmarked
from treadle.config.options import ProfileConfig
from treadle.state import State

log = logging.getLogger(__name__)


class Profiler:
    """Records steps `start` up to, but without, `stop`."""

    def __init__(
        self, config: ProfileConfig, runtime: Runtime, state: State, run_dir: Path
    ) -> None:
        self._config, self._runtime, self._run_dir = config, runtime, run_dir
        self._state, self._label = state, contextlib.ExitStack()
        self._profile: Any = None

    def before_step(self, step: int) -> None:
        if not self._config.start <= step < self._config.stop:
            self.close()
        elif self._profile is None:
            self._profile = torch.profiler.profile()
            self._profile.start()
            self._runtime.mark = self._mark

    def _mark(self, part: str) -> None:
        self._label.close()
        if part:
            name = f"{self._state.phase}/{part}" if self._state.phase else part
            self._label.enter_context(torch.profiler.record_function(name))

    def close(self) -> None:
        if self._profile is not None:
            profile, self._profile = self._profile, None
            self._mark("")
            self._runtime.mark = unmarked
            profile.stop()
            path = self._run_dir / f"trace-{self._config.start}-{self._config.stop}.json"
            profile.export_chrome_trace(str(path))
            log.info("Wrote the trace %s. Open it in Perfetto.", path)
