"""The parts of the loop, and what a trainer keeps of them from one call to the next."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.compute.feeder import Feeder
from treadle.compute.strategy import Strategy
from treadle.config.length import RunLength
from treadle.data.readers import Reader
from treadle.data.stream import DataStream
from treadle.loop.checks import RunningChecks
from treadle.loop.control import Control
from treadle.loop.evaluator import Evaluator
from treadle.loop.hooks import Hooks
from treadle.optim.ema import Ema
from treadle.optim.given import Given
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.schedules import Schedules
from treadle.reporting.metrics import MetricLogger
from treadle.state import State
from treadle.update.runner import PhaseRunner


@dataclass(frozen=True)
class Run:
    """What `build.py` makes for one call of `fit`, `benchmark` or `find_lr`."""

    state: State
    control: Control
    data: DataStream
    feeder: Feeder
    strategy: Strategy
    #: One for each phase.
    updaters: list[PhaseRunner]
    #: Fewer, if phases share one.
    optimizers: list[OptimizerAdapter]
    schedules: Schedules
    ema: Ema | None
    evaluator: Evaluator
    valid_sets: dict[str, Reader]
    metrics: MetricLogger
    hooks: Hooks
    checks: RunningChecks
    #: The trainer's attributes that cannot be replaced during the run.
    began_with: dict[str, Any]


@dataclass
class Carryover:
    """What outlives one call of a trainer. It is kept in `trainer._treadle`."""

    seed: int
    given: Given
    #: Options that have had their effect, and would have none if they changed.
    fixed_options: dict[str, Any]
    #: When the trainer was made, by `weights.moment`.
    made_at: int
    #: Where `self.log` and its kin go. Outside a fit, nobody reads it.
    metrics: MetricLogger
    #: Whether `init_from` has been loaded, or overtaken by a checkpoint.
    has_weights: bool = False
    #: How often `predict` has been called at each place, so that each call gets a new seed.
    predictions: Counter[tuple[int, ...]] = field(default_factory=Counter)

    strategy: Strategy | None = None

    # Of the latest fit.
    #: The step at which it raised, if it did; and whether it follows a rewind.
    failed_at: int | None = None
    rewound: bool = False
    run_dir: Path | None = None
    length: RunLength | None = None
    ema: Ema | None = None
    train_reader: Reader | None = None

    # Of the call in progress.
    run: Run | None = None
    evaluator: Evaluator | None = None
