"""`test`: scoring a set under `test/`, and adding that to the run's logs."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Mapping
from typing import Any

from treadle.checkpoint import folder
from treadle.checkpoint.history import logged_rows
from treadle.checkpoint.storage import Local
from treadle.data import opening
from treadle.errors import CheckpointError
from treadle.loop import final_weights
from treadle.loop.session import Session
from treadle.reporting.loggers import Loggers, make_loggers
from treadle.state import State

log = logging.getLogger(__name__)


def score(
    session: Session, loaders: Any, choice: final_weights.Choice, which: str
) -> dict[str, float]:
    task = session.task
    # A lone loader goes by the validation set's name meanwhile, so that hooks find their metrics.
    own = list(opening.named_sets(task.valid_loader))
    alias = None if isinstance(loaders, Mapping) else own[0] if len(own) == 1 else "test"
    with (
        final_weights.evaluating(session, choice, which) as evaluator,
        opening.open_sets({alias: loaders} if alias else loaders, task.world.data) as readers,
    ):
        found = dataclasses.replace(evaluator, in_run=False).validate(readers, [])
    start = f"{alias}/" if alias else "test/"
    metrics = {f"test/{name.removeprefix(start)}": value for name, value in found.items()}
    if session.run:
        session.run.metrics.add(metrics)
        session.run.metrics.flush()
    elif choice in final_weights.OF_THE_RUN:  # Any other weights need not be the run's.
        try:
            _add_to_logs(session, metrics)
        except CheckpointError as error:
            if task.world.is_main:
                log.warning("The scores were not added to the run's logs: %s", error)
    return metrics


def _add_to_logs(session: Session, metrics: Mapping[str, float]) -> None:
    """At the run's last step."""
    config, world = session.task.config, session.task.world

    def write() -> None:
        step = max(
            [start.saved["step"], *(row["step"] for row in logged_rows(Local(start.run_dir)))]
        )
        with contextlib.closing(Loggers(State())) as loggers:
            chosen = make_loggers(config, only_adds=True)
            loggers.start(chosen, start.run_dir, start.saved["config"], step + 1)
            loggers.scalars(step, metrics)
        if start.mirror:
            start.mirror.send_logs()
            if not config.local_dir:
                stack.callback(shutil.rmtree, start.run_dir, ignore_errors=True)

    with contextlib.ExitStack() as stack:
        start = folder.find_start(config, session.run_dir, session.seed, world, stack, True)
        world.on_main(write)
