"""The class to subclass. It joins the user's side, in `task.py`, to the loop, in `engine/`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from treadle.checkpoint.failures import Restart
from treadle.config import Interval, make_config
from treadle.config.loading import ConfigSource
from treadle.data.loaders import open_reader, open_sets, unshuffled
from treadle.distributed import world
from treadle.distributed.rendezvous import is_without_the_others
from treadle.engine import checks
from treadle.engine.session import Session
from treadle.engine.setup import open_loop
from treadle.errors import ConfigError
from treadle.loggers.means import MetricLogger
from treadle.optim import reuse
from treadle.optim.groups import as_one
from treadle.optim.schedules import ScheduledValues
from treadle.state import Result, State
from treadle.system import devices, torch_private
from treadle.task import CurrentCall, Loader, Task, ValidLoaders
from treadle.weights.choice import Choice, evaluating, lent_weights, score_test_set

if TYPE_CHECKING:
    from treadle.tools.dry_run import DryRun
    from treadle.tools.replay import Replay
    from treadle.tools.trials import RangeTest


class Trainer(Task):
    """Subclass it and write `train_step`.

    A *window* is the batches of one step: `accumulate` of them on each rank. A *phase* is one
    optimiser's update from that window, and a *step* runs every phase that is due.

    Its own private names begin with `_treadle`, so all others are yours.
    """

    def __init__(
        self,
        model: nn.Module,
        train_loader: Loader | None = None,
        valid_loader: ValidLoaders | None = None,
        config: ConfigSource = None,
        *,
        optimizer: Any = None,
        scheduler: Any = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self.config = make_config(config, self.config_class)
        model = torch_private.without_compiled_wrapper(model)
        self.model, self.train_loader, self.valid_loader = model, train_loader, valid_loader
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self.optimizer = as_one(optimizer) or reuse.optimizer_of(scheduler)
        self.scheduler = scheduler
        self.device = devices.choose_device(self.config.device, world.local_rank())
        self.state, self.total_steps, self.scheduled = State(), None, ScheduledValues()
        reuse.refuse_two(self.config, self.optimizer, self.scheduler)
        checks.check_attributes(vars(self))
        checks.check_task(self)
        options = self.config.distributed
        self.world = world.join(self.device, Interval.parse(options.timeout).amount)
        if is_without_the_others(self.world):
            self.world = world.World()
        world.lay_out(self.world, options.replicate, options.tensor_parallel)
        if self.config.strategy != "fsdp":
            paths = [path for path in self.config.keep_on_cpu if path.split(".")[0] == "model"]
            devices.move(model, self.device, devices.kept_modules({"model": model}, paths))
        self._treadle = CurrentCall(
            reuse.GivenOptimizer(self), MetricLogger(self.state, self.world.data)
        )
        self._treadle.known_parameters = {id(param): param for param in model.parameters()}
        self._treadle_session = Session(self)

    def fit(self) -> Result:
        """Train until a limit is reached, continuing from the run's checkpoint if it has one."""
        rewind, session = None, self._treadle_session
        while True:
            try:
                with session.on_the_ranks_that_are_here(), open_loop(session, rewind) as loop:
                    loop.train()
                    return loop.finish()
            except Restart as restart:  # A rewind is a resume from an earlier checkpoint.
                rewind = restart.rewind

    def validate(
        self, loader: ValidLoaders | None = None, *, weights: Choice = None
    ) -> dict[str, float]:
        """The metrics of a loader or a dict of loaders. By default, of `valid_loader`.

        `weights` is "best", "last", "average", "current" or a path. By default they are the current
        ones; or the run's best, if the model has been neither fitted, loaded nor edited.
        """
        loaders = self.valid_loader if loader is None else loader
        with (
            evaluating(self._treadle_session, weights) as evaluator,
            open_sets(loaders, self.world.data) as readers,
        ):
            if not readers:
                raise ConfigError("there is nothing to validate on. Pass a loader.")
            return evaluator.validate(readers, list(readers) if loader is None else [])

    def predict(self, loader: ValidLoaders, *, weights: Choice = None) -> Any:
        """`predict_step`'s outputs on the CPU, joined along the samples, in dataset order.

        A dict of loaders gives a dict, and `state.valid_set` has each one's name meanwhile.
        `weights` is as for `validate`.
        """
        seed = self._treadle_session.prediction_seed()
        with evaluating(self._treadle_session, weights) as evaluator:
            if isinstance(loader, Mapping):
                loaders = {name: unshuffled(named) for name, named in loader.items()}
                with open_sets(loaders, self.world.data, seed) as sets:
                    return {k: evaluator.predict(sets[str(k)], str(k), seed) for k in loader}
            reader = open_reader(unshuffled(loader), self.world.data, seed, "the loader")
            with contextlib.closing(reader):
                return evaluator.predict(reader, None, seed)

    def test(
        self, loader: ValidLoaders, which: str = "best", *, weights: Choice = "best"
    ) -> dict[str, float]:
        """Score the run's best checkpoint under `test/`, and log that to the run.

        `weights` may also be "last", "average", "current" or a path, and `which` a set or a metric
        with best checkpoints of its own. It is a validation in all else. The model stays as it was.
        """
        return score_test_set(self._treadle_session, loader, weights or "best", which)

    @contextlib.contextmanager
    def eval_weights(self, weights: Choice = None) -> Iterator[None]:
        """A block in which the model has the weights that validation uses, whole, in eval mode."""
        with lent_weights(self._treadle_session, weights):
            yield

    def save_pretrained(
        self,
        folder: str | Path,
        merge: bool = False,
        *,
        weights: Choice = None,
        tokenizer: Any = None,
    ) -> None:
        """Write a Hugging Face folder. All ranks must call it.

        By default it has the run's best weights, which `test` scores, or the last if there is no
        best. Weights that you have loaded or edited are written as they stand, and so are those of
        a fit that is running. Of a PEFT model it writes the adapter; or with `merge`, the whole
        model with that folded in.

        `tokenizer` may also be a processor, or False for none. By default it is the collator's.
        """
        from treadle.weights.choice import save_pretrained

        save_pretrained(self._treadle_session, folder, merge, weights, tokenizer)

    def dry_run(self) -> "DryRun":
        """Take two steps, validate, save and reload, with every hook. It leaves no trace."""
        from treadle.tools.dry_run import dry_run

        return dry_run(self._treadle_session)

    def replay(self, step: int, *, debug: bool = False) -> "Replay":
        """Repeat one step of the run in `run_dir`, counted from 0, with its data and its noise.

        It starts from the nearest earlier checkpoint, and changes no file and not the trainer. With
        `debug`, the debugger stops just before that step.
        """
        from treadle.tools.replay import replay

        return replay(self._treadle_session, step, debug)

    def benchmark(self, steps: int = 20, warmup: int = 5) -> dict[str, float]:
        """Time a few steps, and leave the trainer as it was."""
        from treadle.tools import trials

        with trials.trial(self._treadle_session) as run:
            return trials.benchmark(run, steps, warmup)

    def find_lr(
        self,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        plot: str | Path | None = None,
    ) -> "RangeTest":
        """Raise the learning rate until the loss turns, and leave the trainer as it was."""
        from treadle.tools import trials

        with trials.trial(self._treadle_session) as run:
            result = trials.find_lr(run, start, end, steps)
        if plot is not None and self.world.is_main:
            result.plot(plot)
        return result
