"""The weights that a run is for: lending them to the user, and scoring a checkpoint of them."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.checkpoint import finding, folder
from treadle.data import opening
from treadle.errors import ConfigError
from treadle.loop.session import Session
from treadle.loop.user_state import UserState
from treadle.optim.optimizers import evaluation_weights
from treadle.reporting.loggers import Loggers, make_loggers
from treadle.state import State
from treadle.system.snapshot import Snapshot


@contextlib.contextmanager
def lent(session: Session) -> Iterator[None]:
    """It needs no other rank, unless the model is sharded or has yet to get its weights."""
    if not session.weights.loaded:
        with session.evaluating():
            pass
    assert session.strategy is not None
    sharded = session.strategy.sharded
    outdated = session.ema is None or (session.evaluator is None and session.ema.outdated())
    ema = None if (session.task.world.max([outdated])[0] if sharded else outdated) else session.ema
    with (
        session.strategy.modules.eval(),
        evaluation_weights(session.run.optimizers if session.run else ()),
        ema.apply() if ema else contextlib.nullcontext(),
        sharded.whole() if sharded else contextlib.nullcontext(),
        Snapshot().attributes([(session, "ema")]),
    ):
        session.ema = (
            None  # Or a validation in the block would take these for newly loaded weights.
        )
        yield


def score(session: Session, loaders: Any, which: str) -> dict[str, float]:
    task, world = session.task, session.task.world
    if (home := task.config.run_dir or session.run_dir) is None:
        raise ConfigError("test scores a run's checkpoint. Call fit first, or set run_dir.")
    content = finding.read_source(home, which, world)
    # A lone loader goes by the validation set's name meanwhile, so that hooks find their metrics.
    own = list(opening.named_sets(task.valid_loader))
    alias = None if isinstance(loaders, Mapping) else own[0] if len(own) == 1 else "test"
    with (
        session.evaluating(loads_weights=True) as usual,
        opening.open_sets({alias: loaders} if alias else loaders, world.data) as readers,
    ):
        parts = UserState(task, usual.strategy.modules).all_weights(str(home))
        weights = finding.select_weights(content, str(home), bool(content.get("ema")), None)
        with parts.snapshot():
            parts.load_state_dict(content | {"model": weights})
            evaluator = dataclasses.replace(usual, ema=None, optimizers=(), in_run=False)
            found = evaluator.validate(readers, [])
    start = f"{alias}/" if alias else "test/"
    metrics = {f"test/{name.removeprefix(start)}": value for name, value in found.items()}
    if session.run:
        session.run.metrics.add(metrics)
        session.run.metrics.flush()
    else:
        _log_to_run(session, metrics)
    return metrics


def _log_to_run(session: Session, metrics: Mapping[str, float]) -> None:
    """At its newest checkpoint's step, which a resume keeps."""
    config, world = session.task.config, session.task.world

    def write() -> None:
        step, loggers = start.saved["step"], Loggers(State())
        with contextlib.closing(loggers):
            loggers.start(make_loggers(config), start.run_dir, start.saved["config"], step + 1)
            loggers.scalars(step, metrics)
        if start.mirror:
            start.mirror.send_logs()
            if not config.local_dir:
                stack.callback(shutil.rmtree, start.run_dir, ignore_errors=True)

    with contextlib.ExitStack() as stack:
        start = folder.find_start(config, session.run_dir, session.seed, world, stack, True)
        world.on_main(write)
