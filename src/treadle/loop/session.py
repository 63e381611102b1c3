"""Sets the loop up for each call of a trainer, and keeps what must last between the calls."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from treadle.checkpoint import weights
from treadle.checkpoint.finding import read_source
from treadle.compute.runtime import Runtime
from treadle.config import TrainConfig, make_config
from treadle.config.length import RunLength
from treadle.data.sources import Source, open_source
from treadle.data.transfer import Transfer
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loop import oversights, preflight, trials
from treadle.loop.evaluation import Evaluator
from treadle.loop.hooks import Hooks
from treadle.loop.monitor import main_mode
from treadle.loop.recipe import Recipe
from treadle.loop.run import Run
from treadle.loop.start import find_start
from treadle.loop.training import Training, measure_run
from treadle.loop.validation import Validator
from treadle.optim import factory
from treadle.optim.ema import Ema
from treadle.optim.given import Given
from treadle.optim.schedules import final_values
from treadle.reporting import progress
from treadle.reporting.averages import Notes
from treadle.reporting.loggers import Loggers
from treadle.system import devices, seeding


class Session:
    def __init__(self, world: World, given: Given, device_option: str) -> None:
        self._world, self.given = world, given
        self._seed = self._draw_seed()
        # How often `predict` has been called at each place.
        self._calls_outside: Counter[tuple[int, ...]] = Counter()
        self._calls_in_hooks: Counter[tuple[int, ...]] = Counter()
        self._made_at = weights.moment()
        #: Options that have had their effect, and would have none if they changed.
        self._fixed: dict[str, Any] = {"device": device_option}
        # Of the latest fit.
        self._run_dir: Path | None = None
        self._length: RunLength | None = None
        self._ema: Ema | None = None
        self._source: Source | None = None
        #: Whether `init_from` has been loaded, or overtaken by a checkpoint.
        self._has_weights = False
        # These last only as long as a call.
        self.training: Training | None = None
        self._validator: Validator | None = None
        self.notes, self.loggers = Notes(), Loggers()

    # The three kinds of call

    @contextlib.contextmanager
    def fitting(self, recipe: Recipe) -> Iterator[Run]:
        with self._call(recipe) as stack:
            preflight.check_training(recipe.config, recipe.train_loader)
            start = find_start(recipe.config, self._run_dir, self._seed, self._world, stack)
            self._seed = start.seed
            self._has_weights |= start.checkpoint is not None
            training = self._make_training(recipe, self._make_runtime(recipe, stack))
            validator = self._make_validator(recipe, training.runtime, training.hooks)
            sets = stack.enter_context(self.open_sets(recipe.valid_loader))
            run = stack.enter_context(Run(start.run_dir, recipe, training, validator, sets))
            run.open(start)
            self._run_dir, self.loggers = start.run_dir, run.reporter.loggers
            self._prepare(recipe)
            yield run

    @contextlib.contextmanager
    def evaluating(self, recipe: Recipe) -> Iterator[Validator]:
        """Within a fit, this is the fit's own validator."""
        if self._validator is not None:
            yield self._validator
            return
        with self._call(recipe) as stack:
            if self._world.is_main and not (self._has_weights or recipe.config.init_from):
                oversights.warn_of_unloaded_run(recipe)
            runtime = self._make_runtime(recipe, stack)
            if self._ema and self._world.max([self._ema.outdated()])[0]:
                self._ema = None  # Other weights were loaded since, and those are the ones meant.
            validator = self._make_validator(recipe, runtime, Hooks(recipe.hooks, self._world))
            recipe.scheduled.update(final_values(recipe.config.schedules) | recipe.scheduled)
            self._prepare(recipe)
            yield validator

    @contextlib.contextmanager
    def trying(self, recipe: Recipe) -> Iterator[Training]:
        """Training that leaves no trace, on the trainer or on this session."""
        with self._call(recipe) as stack:
            preflight.check_training(recipe.config, recipe.train_loader)
            runtime = self._make_runtime(recipe, stack)
            stack.callback(vars(self).update, vars(self) | {"given": copy.copy(self.given)})
            stack.enter_context(trials.undone(recipe, runtime.modules))
            stack.callback(self._end_call)
            training = self._make_training(recipe, runtime)
            self._make_validator(recipe, runtime, training.hooks)
            stack.enter_context(training.optimizers_kept())
            stack.enter_context(training.feed.source.untouched())
            self._prepare(recipe)
            yield training

    @contextlib.contextmanager
    def _call(self, recipe: Recipe) -> Iterator[contextlib.ExitStack]:
        if self._validator is not None:
            raise ConfigError("this trainer is already running. Call this outside its hooks.")
        config = recipe.config  # Checked again, as it may have been edited.
        vars(config).update(vars(make_config(config, type(config))))
        for option, value in self._fixed.items():
            if getattr(config, option) != value:
                raise ConfigError(f"'{option}' cannot change any more. Make another trainer.")
        preflight.check_recipe(recipe)
        if config.seed is not None:
            self._seed = config.seed
        devices.keep_freed_host_memory()
        with (
            progress.messages(verbose=config.progress != "off"),
            seeding.preserved(recipe.device),
            devices.global_settings(config.matmul_precision, config.deterministic),
            torch.enable_grad(),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(self._end_call)
            yield stack

    def _end_call(self) -> None:
        training, self.training, self._validator, self.notes = self.training, None, None, Notes()
        self._calls_in_hooks.clear()
        if training is not None:
            training.close()

    # The parts of a call

    def _make_runtime(self, recipe: Recipe, stack: contextlib.ExitStack) -> Runtime:
        config, roots = recipe.config, recipe.modules()
        if config.init_from and not self._has_weights:
            content = read_source(config.init_from)
            if recipe.inherit:
                recipe.inherit(content)
            weights.initialize(roots, content, config.init_from, config.init_strict, self._made_at)
        self._has_weights, self._fixed["init_from"] = True, config.init_from
        runtime = Runtime(config, recipe.device, self._world, roots)
        stack.enter_context(runtime.compiled(recipe.model))
        return runtime

    def _make_training(self, recipe: Recipe, runtime: Runtime) -> Training:
        source = self.open_training(recipe.train_loader)
        preflight.check_not_empty(source.name, source.loader, self._world.size)
        length = self._length = measure_run(runtime, source)
        recipe.state.reset()
        if not recipe.model.training:  # Otherwise its submodules keep the modes they were given.
            recipe.model.train()
        phases = recipe.phases(length)
        training = self.training = Training(recipe, phases, runtime, self._seed, source, length)
        if self._world.is_main:
            oversights.warn_of_setup(recipe, phases, runtime.modules, length.total("steps"))
        self._ema, self.notes = training.ema, training.notes
        return training

    def _make_validator(self, recipe: Recipe, runtime: Runtime, hooks: Hooks) -> Validator:
        evaluator = Evaluator(runtime, self.notes, self._seed, self._ema)
        draws = self.training is not None
        self._validator = Validator(recipe, self._world, evaluator, hooks, draws)
        return self._validator

    def _prepare(self, recipe: Recipe) -> None:
        def survey() -> Iterator[tuple[int, Any]]:
            config, source = recipe.config, self.open_training(recipe.train_loader)
            count = config.steps_per_epoch and config.steps_per_epoch * config.accumulate
            transfer = Transfer(recipe.device, channels_last=False)
            with contextlib.closing(source), source.untouched():
                for loaded in itertools.islice(source.batches(0), count):
                    yield loaded.number, transfer(loaded.batch)

        if recipe.prepare:
            recipe.prepare(survey)

    def build_scheduler(
        self, config: TrainConfig, option: str, optimizer: Optimizer, valid_loader: Any
    ) -> Any:
        """From the config's section `option`, with defaults from the run's length and monitor."""
        length = self._length
        totals = {"step": length.total("steps"), "epoch": length.total("epochs")} if length else {}
        mode = main_mode(config, list(preflight.named_sets(valid_loader)))
        return factory.build_scheduler(getattr(config, option), optimizer, totals, mode, option)

    # Seeds, loaders and logs

    def _draw_seed(self) -> int:
        return self._world.broadcast(int(torch.randint(2**31, (), device="cpu")))

    def prediction_seed(self, recipe: Recipe) -> int:
        """New for each call. In a hook it follows from the position, which a resume repeats."""
        place: tuple[int, ...]
        if self._validator is not None:
            with seeding.preserved(recipe.device):  # Each hook has seeded it in its own way.
                calls, place = self._calls_in_hooks, (recipe.state.step, self._draw_seed())
        elif recipe.config.seed is not None:
            calls, place = self._calls_outside, (recipe.config.seed,)
        else:
            return self._draw_seed()
        calls[place] += 1
        return seeding.derive(*place, calls[place])

    def open(self, loader: Any, name: str, seed: int) -> Source:
        source = open_source(loader, self._world, seeding.derive(seed, name), name)
        preflight.check_same_dataset(source, self._world)
        source.announcer.compare(self._world, source.shared)
        return source

    def open_training(self, loader: Any) -> Source:
        """A one-shot iterator cannot start again, so its source lasts from one fit to the next."""
        if not (isinstance(loader, Iterator) and self._source and self._source.loader is loader):
            self._source = self.open(loader, "train_loader", self._seed)
        return self._source

    @contextlib.contextmanager
    def open_sets(self, loaders: Any, seed: int = 0) -> Iterator[Mapping[str, Source]]:
        """The run's seed has no say by default, so that all runs are scored on the same data."""
        with contextlib.ExitStack() as stack:
            sources = {}
            for name, loader in preflight.named_sets(loaders).items():
                source = sources[name] = self.open(loader, f"validation set '{name}'", seed)
                stack.callback(source.close)
                preflight.check_not_empty(source.name, loader, self._world.size)
            yield sources

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        notes, loggers, self.notes, self.loggers = self.notes, self.loggers, Notes(), Loggers()
        try:
            yield
        finally:
            self.notes, self.loggers = notes, loggers
