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
    """The training loop. Subclass it, write `train_step`, and call `fit`.

    Treadle's private attributes begin with `_treadle`, so you may use any other private name.

    Args:
        model: A plain module, which Treadle moves to the device. Do not wrap it in DDP.
        train_loader: A `DataLoader`, another iterable of batches, a dict of those, or a function
            that returns a batch. Without one, `train_step` gets None.
        valid_loader: A loader, or a dict that names several.
        config: The options, as a dict, a `TrainConfig` or the path of a YAML or JSON file.
        optimizer: An optimiser, a list of them, or a function that makes one from the parameters.
            By default the config names it.
        scheduler: A scheduler, a pair of one and its frequency, a list of those, or a function that
            makes one from the optimiser.
        callbacks: Objects with hooks, each of which gets the trainer as its first argument.

    Attributes:
        model: Your own module. It is never wrapped, even on several ranks.
        config: The run's options.
        state: The run's counters, such as `state.step` and `state.epoch`.
        device: Where the model and the batches are.
        world: This process's rank, and the calls through which ranks agree.
        optimizer: The optimiser, once `fit` has built it or if you have passed one.
        scheduler: The scheduler, likewise.
        total_steps: The run's length in steps, once `fit` has started and if it can be known.
        scheduled: The current value of each of the config's `schedules`, by its name.

    Example:
        ```python
        class Classifier(Trainer):
            def train_step(self, batch):
                x, y = batch
                return F.cross_entropy(self.model(x), y)


        config = {"max_epochs": 10, "run_dir": "runs/first"}
        result = Classifier(model, train_loader, valid_loader, config).fit()
        ```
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
        """Train until a limit is reached. If the run has a checkpoint, continue from that.

        Returns:
            The last metrics, their history, and the paths of the checkpoints.

        Raises:
            ConfigError: An option, a loader or a step is not what the run needs.
            CheckpointError: The run's folder cannot be written, or holds another run.
            DivergedError: Too many updates had to be skipped.
        """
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
        """Run `valid_step` over a loader. The results are returned, and not logged.

        Args:
            loader: A loader, or a dict of loaders. By default it is `valid_loader`.
            weights: "best", "last", "average", "current" or a path. The default is the model's
                present weights, or their EMA. If you have neither fitted, loaded nor edited the
                model, it is the best checkpoint in `run_dir`.

        Returns:
            The metrics, under names such as "valid/loss".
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
        """Run `predict_step` over a loader, and join its outputs.

        Args:
            loader: A loader, or a dict of loaders. `state.valid_set` names the current one.
            weights: Which weights to use, as for `validate`.

        Returns:
            The outputs of all samples, on the CPU and in the dataset's order. A dict of loaders
            gives a dict of those.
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
        """Score the run's best checkpoint with `valid_step`, and log that to the run.

        The model keeps the weights that it had.

        Args:
            loader: A loader, or a dict of loaders.
            which: A validation set or a metric that has best checkpoints of its own.
            weights: "best", "last", "average", "current" or a path.

        Returns:
            The metrics, under names such as "test/loss".
        """
        return score_test_set(self._treadle_session, loader, weights or "best", which)

    @contextlib.contextmanager
    def eval_weights(self, weights: Choice = None) -> Iterator[None]:
        """Lend the model the weights that validation uses, for the length of a `with` block.

        The model is in eval mode there, and whole even if it was sharded.

        Args:
            weights: Which weights to use, as for `validate`.

        Example:
            ```python
            with trainer.eval_weights("best"):
                torch.save(trainer.model.state_dict(), "best.pt")
            ```
        """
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
        """Write a Hugging Face model's folder. All ranks must call it.

        Args:
            folder: Where to write.
            merge: For a PEFT model, whether to write the whole model with the adapter folded in.
                Otherwise only the adapter is written.
            weights: "best", "last", "average", "current" or a path. The default is the run's best,
                or its last if it has no best. Weights that you have loaded or edited are written as
                they stand, and so are those of a fit that is running.
            tokenizer: A tokenizer, a processor, or False for none. By default it is the one in your
                loader's collator.
        """
        from treadle.weights.choice import save_pretrained

        save_pretrained(self._treadle_session, folder, merge, weights, tokenizer)

    def dry_run(self) -> "DryRun":
        """Take two steps, validate, save and reload, with every hook. It leaves no trace.

        Returns:
            A report of the layers, the parameters without a gradient, the projected time, the peak
            memory, and whether the loss can be split.
        """
        from treadle.tools.dry_run import dry_run

        return dry_run(self._treadle_session)

    def replay(self, step: int, *, debug: bool = False) -> "Replay":
        """Repeat one step of the run in `run_dir`, with its data and its random numbers.

        It starts from the nearest earlier checkpoint, and changes neither a file nor the trainer.

        Args:
            step: The step's number, counted from 0.
            debug: Whether to stop in the debugger just before that step.

        Returns:
            A report with the step's batch, its loss, and the first samples and module that are not
            finite.
        """
        from treadle.tools.replay import replay

        return replay(self._treadle_session, step, debug)

    def benchmark(self, steps: int = 20, warmup: int = 5) -> dict[str, float]:
        """Time a few steps, and leave the trainer as it was.

        Args:
            steps: How many steps to time.
            warmup: How many steps to take before that.

        Returns:
            The steps and samples per second, each stage's share of the time, and the peak memory.
        """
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
        """Raise the learning rate until the loss turns upward, and leave the trainer as it was.

        Args:
            start: The first rate.
            end: The highest rate.
            steps: How many steps lie between those two.
            plot: A file to draw the curve in. That needs the `plot` extra.

        Returns:
            The `rates`, the smoothed `losses`, and a `suggestion`, which is a tenth of the best
            rate.
        """
        from treadle.tools import trials

        with trials.trial(self._treadle_session) as run:
            result = trials.find_lr(run, start, end, steps)
        if plot is not None and self.world.is_main:
            result.plot(plot)
        return result
