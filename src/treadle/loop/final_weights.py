"""The weights that a run is for: lending them to the user, and scoring a checkpoint of them."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from treadle.checkpoint import files, finding, folder
from treadle.checkpoint.state_dicts import load_into
from treadle.data import opening
from treadle.errors import ConfigError
from treadle.loop import build
from treadle.optim.optimizers import evaluation_weights
from treadle.reporting.loggers import Loggers, make_loggers
from treadle.state import State
from treadle.system.snapshot import Snapshot

if TYPE_CHECKING:
    from treadle.trainer import Trainer


@contextlib.contextmanager
def lent(trainer: "Trainer") -> Iterator[None]:
    """It needs no other rank, unless the model is sharded or has yet to get its weights."""
    kept = trainer._treadle
    if not kept.has_weights:
        with build.for_evaluation(trainer):
            pass
    assert kept.strategy is not None
    sharded = kept.strategy.sharded
    outdated = kept.ema is None or (kept.evaluator is None and kept.ema.outdated())
    ema = None if (trainer.world.max([outdated])[0] if sharded else outdated) else kept.ema
    with (
        kept.strategy.modules.eval(),
        evaluation_weights(kept.run.optimizers if kept.run else ()),
        ema.apply() if ema else contextlib.nullcontext(),
        sharded.whole() if sharded else contextlib.nullcontext(),
        Snapshot().attributes([(kept, "ema")]),
    ):
        kept.ema = None  # Or a validation in the block would take these for newly loaded weights.
        yield


def score(trainer: "Trainer", loaders: Any, which: str) -> dict[str, float]:
    kept, world = trainer._treadle, trainer.world
    if (home := trainer.config.run_dir or kept.run_dir) is None:
        raise ConfigError("test scores a run's checkpoint. Call fit first, or set run_dir.")
    content = finding.read_source(home, which, world)
    # A lone loader goes by the validation set's name meanwhile, so that hooks find their metrics.
    own = list(opening.named_sets(trainer.valid_loader))
    alias = None if isinstance(loaders, Mapping) else own[0] if len(own) == 1 else "test"
    with (
        build.for_evaluation(trainer, loads_weights=True) as usual,
        opening.open_sets({alias: loaders} if alias else loaders, world.data) as readers,
        usual.strategy.modules.snapshot(),
    ):
        weights = finding.select_weights(content, str(home), bool(content.get("ema")), None)
        load_into(trainer.model, weights, str(home))
        for name, module in build.modules_of(trainer).items():
            if files.ATTRIBUTE + name in content:
                load_into(module, content[files.ATTRIBUTE + name], f"'{name}' in {home}")
        evaluator = dataclasses.replace(usual, ema=None, optimizers=(), in_run=False)
        found = evaluator.validate(readers, [])
    start = f"{alias}/" if alias else "test/"
    metrics = {f"test/{name.removeprefix(start)}": value for name, value in found.items()}
    if kept.run:
        kept.run.metrics.add(metrics)
        kept.run.metrics.flush()
    else:
        _log_to_run(trainer, metrics)
    return metrics


def _log_to_run(trainer: "Trainer", metrics: Mapping[str, float]) -> None:
    """At its newest checkpoint's step, which a resume keeps."""
    config, kept, world = trainer.config, trainer._treadle, trainer.world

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
        start = folder.find_start(config, kept.run_dir, True, kept.seed, world, stack)
        world.on_main(write)
