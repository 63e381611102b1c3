"""The class to subclass. `fit` is the whole loop."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from treadle.checkpoint import attributes
from treadle.checkpoint.weights import load_weights
from treadle.compute.calling import call_with_its_keys
from treadle.compute.runtime import Runtime
from treadle.config import Interval, TrainConfig, make_config
from treadle.config.loading import Source as ConfigSource
from treadle.data import batches
from treadle.data.transfer import Transfer
from treadle.distributed import world
from treadle.errors import ConfigError
from treadle.loop import hooks, preflight, trials
from treadle.loop.evaluation import Evaluator, Interrupted
from treadle.loop.monitor import main_mode
from treadle.loop.run import Run, find_start
from treadle.loop.session import Session
from treadle.loop.training import Recipe, Training, measure_run
from treadle.loop.validation import Checks, Validator
from treadle.optim import factory
from treadle.optim.optimizers import attach_schedulers
from treadle.optim.phase import Phase
from treadle.optim.schedules import ScheduledValues, final_values
from treadle.reporting import progress
from treadle.state import Result, State
from treadle.system import devices, seeding

Loader = Iterable[Any]
ValidLoaders = Loader | Mapping[Any, Loader]


class Trainer:
    """Subclass it and write `train_step`. The order of calls is::

    on_fit_start
    until a limit, patience or stop():
        on_epoch_start                      before an epoch's first step
        for each phase that is due:
            train_step                      for each micro-batch
            before_update
        on_step_end
        on_valid_start, valid_step, on_valid_end     when due
        on_epoch_end                        after an epoch's last step
        log and save                        when due
    on_fit_end
    """

    config_class: ClassVar[type[TrainConfig]] = TrainConfig

    def __init__(
        self,
        model: nn.Module,
        train_loader: Loader | None = None,
        valid_loader: ValidLoaders | None = None,
        config: ConfigSource = None,
        *,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self.config = make_config(config, self.config_class)
        self.model, self.train_loader, self.valid_loader = model, train_loader, valid_loader
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self.optimizer = optimizer or getattr(scheduler, "optimizer", None)
        self.scheduler = scheduler
        self._given_optimizer, self._given_scheduler = self.optimizer, scheduler
        self._check()
        self.device = devices.choose_device(self.config.device, world.local_rank())
        self.world = world.join(self.device, Interval.parse(self.config.distributed.timeout).amount)
        if self.config.strategy != "fsdp":
            model.to(self.device)
        self.state = State()
        #: The run's length, once `fit` has started and if it can be known.
        self.total_steps: int | None = None
        #: The current value of each of the config's `schedules`.
        self.scheduled = ScheduledValues()
        seed = self.world.broadcast(int(torch.randint(2**31, (), device="cpu")))
        self._session = Session(self.world, seed)

    # What to compute

    def train_step(self, batch: Any) -> Any:
        """Return the batch's mean loss, a dict with "loss" and more to log, or None to skip it."""
        raise ConfigError(f"{type(self).__name__} must define train_step(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """Return a mean, or a dict of means. Runs under `no_grad`."""
        return self.train_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """Return one batch's output. By default, the model's for the batch's first element."""
        if isinstance(batch, Mapping):
            return call_with_its_keys(self.model, batch)
        return self.model(batch[0] if isinstance(batch, list | tuple) else batch)

    def batch_weight(self, batch: Any) -> Any:
        """What a step's means are over. It sees the batch before that moves to the device."""
        if (count := batches.sample_count(batch)) is None:
            raise ConfigError(
                f"cannot tell how many samples are in {batches.describe(batch)}. Define "
                "batch_weight(self, batch) to return what the loss is a mean over."
            )
        return count

    def valid_metrics(self) -> Mapping[str, Any]:
        """Objects that `valid_step` updates. Each is `reset` before a set and `compute`d after."""
        return {}

    def log_pictures(self, batch: Any, name: str) -> None:
        """Call `log_images` under `name`. Runs like validation, on the batches of `pictures`."""

    def build_optimizer(self) -> Optimizer:
        return self._given_optimizer or factory.build_optimizer(self.config.optimizer, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        if (given := self._given_scheduler) is not None:
            return given if getattr(given, "optimizer", optimizer) is optimizer else None
        return self._scheduler_from("scheduler", optimizer)

    def phases(self) -> list[Phase]:
        """The updates within one step, in order."""
        return [Phase("train", self.build_optimizer())]

    # Hooks. They run on every rank, and before the callbacks' methods of the same name.

    def on_fit_start(self) -> None: ...
    def on_epoch_start(self) -> None: ...
    def before_update(self) -> None: ...
    def on_step_end(self) -> None: ...
    def on_valid_start(self) -> None: ...
    def on_valid_end(self, metrics: dict[str, float]) -> None: ...
    def on_epoch_end(self) -> None: ...
    def on_fit_end(self) -> None: ...

    # For use in steps and hooks

    def log(self, name: str, value: Any) -> None:
        """Add a scalar to the averages of training, or of the set being validated."""
        self._session.notes.add(name, value)

    def log_images(
        self,
        name: str,
        images: Any,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log (N, C, H, W), (C, H, W) or (H, W) as one grid, and save it under `images/`."""
        self._session.loggers.images(self._logged_step(), name, images, columns, value_range)

    def log_histogram(self, name: str, values: Any) -> None:
        self._session.loggers.histogram(self._logged_step(), name, values)

    def log_text(self, name: str, text: str) -> None:
        self._session.loggers.text(self._logged_step(), name, text)

    def stop(self) -> None:
        """End the run after this step. One rank's call is enough."""
        if self._session.training is not None:
            self._session.training.decisions.wants_to_stop = True

    # The loop

    def fit(self) -> Result:
        """Train until a limit is reached, continuing from the run's checkpoint if it has one."""
        with self._open_run() as run:
            run.training.reseed("fit")
            self._hooks.call("on_fit_start")
            run.begin()
            self._recall_epoch_start(run)
            while (stop_reason := self._between_steps(run)) is None:
                if self.state.epoch_step == 0:
                    self._start_epoch(run.training)
                if self._step(run.training):
                    run.reporter.progress.step()
                    if "on_step_end" in self._hooks:
                        self._hooks.call("on_step_end")
                        run.decisions.agree()
            result = run.finish(stop_reason)
            self._hooks.call("on_fit_end")
            run.decisions.agree()
            run.leave_if_signalled()
            return result

    def _start_epoch(self, training: Training, again: bool = False) -> None:
        training.reseed("epoch start", self.state.epoch)
        self._hooks.call("on_epoch_start")
        if self.train_loader is not training.feed.source.loader:
            source = self._session.open_training(self.train_loader)
            training.feed.switch(source, keep_position=again)

    def _recall_epoch_start(self, run: Run) -> None:
        """On resuming within an epoch, redo what the hook did to things that are not saved."""
        if self.state.epoch_step and "on_epoch_start" in self._hooks and not run.stop_reason():
            with run.persistence.at_epoch_start(), self._session.muted():
                self._start_epoch(run.training, again=True)

    def _step(self, training: Training) -> bool:
        if (due := training.begin_step()) is None:
            return False
        for updater in due:
            self.state.phase = updater.phase.name
            seed = training.seed_for(updater)
            outcome = updater.update(training.window, self.state.step, seed, training.ballot)
            training.record(updater, outcome)
        self.state.phase = None
        training.end_step()
        self._after_step()
        return True

    def _between_steps(self, run: Run) -> str | None:
        """Do whatever is due. After a resume, that is what the interruption left undone."""
        if run.is_quiet():
            return None
        self._validate_due(run, closing=run.stop_reason() is not None)
        if run.epoch_end.due() and not run.decisions.signal:
            run.training.reseed("epoch end", self.state.epoch)
            self._hooks.call("on_epoch_end")
            run.mark_done(run.epoch_end)
            run.decisions.agree()
        stop_reason = run.stop_reason()
        if closing := stop_reason is not None:
            self._validate_due(run, closing)
        if run.pictures_due(closing):
            self._validator.draw_training(run.training.window)
        run.log(closing)
        run.save(closing)
        run.leave_if_signalled()
        run.look_ahead()
        return stop_reason

    def _validate_due(self, run: Run, closing: bool) -> None:
        if sources := run.sets_due(closing):
            with contextlib.suppress(Interrupted):  # The sets stay due, for the resumed run.
                metrics = self._validator.run(
                    sources,
                    run.reporter.latest,
                    list(run.sets),
                    lambda: run.decisions.signals.received,
                )
                run.record_validation(list(sources), metrics)
            run.decisions.agree()

    # Evaluation and trial runs

    def validate(self, loader: ValidLoaders | None = None) -> dict[str, float]:
        """The figures of a loader or a dict of loaders. By default, of `valid_loader`."""
        loaders = self.valid_loader if loader is None else loader
        with self._standing_by(), self._session.open_sets(loaders) as sources:
            if not sources:
                raise ConfigError("there is nothing to validate on. Pass a loader.")
            return self._validator.run(sources, {}, list(sources) if loader is None else [])

    def predict(self, loader: Loader) -> Any:
        """`predict_step`'s outputs on the CPU, joined along the samples, in dataset order."""
        with self._standing_by():
            source = self._session.open(loader, "the loader")
            with contextlib.closing(source), self._validator.evaluator.session():
                return self._validator.evaluator.outputs(source, self.predict_step)

    def benchmark(self, steps: int = 20, warmup: int = 5) -> dict[str, float]:
        """Time a few steps, and leave the trainer as it was."""
        with self._trial() as training:
            return trials.benchmark(lambda: self._step(training), training, steps, warmup)

    def find_lr(
        self,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        plot: str | Path | None = None,
    ) -> trials.RangeTest:
        """Raise the learning rate until the loss turns, and leave the trainer as it was."""
        with self._trial() as training:
            found = trials.find_lr(lambda: self._step(training), training, start, end, steps)
        if plot is not None and self.world.is_main:
            found.plot(plot)
        return found

    # Setting up

    @contextlib.contextmanager
    def _open_run(self) -> Iterator[Run]:
        session = self._session
        with contextlib.ExitStack() as stack:
            self._enter(stack)
            preflight.check_training(self.config, self.train_loader)
            start = find_start(self.config, session.run_dir, session.seed, self.world, stack)
            session.seed = start.seed
            session.has_weights |= start.checkpoint is not None
            training = self._make_training(self._make_runtime(stack))
            sets = stack.enter_context(session.open_sets(self.valid_loader))
            members = functools.partial(attributes.find_stateful, vars(self), self.callbacks)
            run = stack.enter_context(Run(start.run_dir, self.model, training, sets, members))
            run.open(start)
            session.run_dir, session.loggers = start.run_dir, run.reporter.loggers
            self._prepare_from_data()
            yield run

    @contextlib.contextmanager
    def _standing_by(self) -> Iterator[None]:
        """Ready to evaluate, whether within `fit` or not."""
        with contextlib.ExitStack() as stack:
            if self._session.validator is None:
                self._enter(stack)
                self._make_validator(self._make_runtime(stack))
                self.scheduled.update(final_values(self.config.schedules) | self.scheduled)
                self._prepare_from_data()
            yield

    @contextlib.contextmanager
    def _trial(self) -> Iterator[Training]:
        with contextlib.ExitStack() as stack:
            self._enter(stack)
            preflight.check_training(self.config, self.train_loader)
            runtime = self._make_runtime(stack)
            stack.enter_context(trials.undone(vars(self), self.callbacks, runtime.modules))
            self._session, self.state = copy.copy(self._session), copy.deepcopy(self.state)
            self.scheduled = ScheduledValues()
            stack.callback(self._session.end_call)
            training = self._make_training(runtime)
            stack.enter_context(training.feed.source.untouched())
            self._prepare_from_data()
            training.reseed("fit")
            self.on_fit_start()
            self.on_epoch_start()
            yield training

    def _check(self) -> None:
        preflight.check_model(self.model)
        for step in (self.train_step, self.valid_step, self.predict_step):
            preflight.check_step(step)
        preflight.check_callbacks(self.callbacks)
        preflight.check_optimizer(self.config, self._given_optimizer, self._given_scheduler)
        preflight.named_sets(self.valid_loader)
        if self.train_loader is not None:
            preflight.check_training(self.config, self.train_loader)

    def _enter(self, stack: contextlib.ExitStack) -> None:
        """Check again, as the config and the attributes may have been edited since `__init__`."""
        if self._session.validator is not None:
            raise ConfigError("this trainer is already running. Call this outside its hooks.")
        config = self.config
        vars(config).update(vars(make_config(config, self.config_class)))
        self._check()
        if config.seed is not None:
            self._session.seed = config.seed
        stack.enter_context(progress.messages(verbose=config.progress != "off"))
        stack.enter_context(seeding.preserved(self.device))
        stack.enter_context(devices.global_settings(config.matmul_precision, config.deterministic))
        stack.enter_context(torch.enable_grad())
        stack.callback(self._session.end_call)

    def _make_runtime(self, stack: contextlib.ExitStack) -> Runtime:
        if self.config.init_from and not self._session.has_weights:
            load_weights(self.model, self.config.init_from, strict=self.config.init_strict)
        self._session.has_weights = True
        roots = {"model": self.model} | attributes.find_modules(vars(self), self.callbacks)
        runtime = Runtime(self.config, self.device, self.world, roots)
        stack.enter_context(runtime.compiled(self.model))
        self._hooks = hooks.Hooks(
            {name: self._hook_methods(name) for name in hooks.NAMES}, self.world
        )
        return runtime

    def _hook_methods(self, name: str) -> list[Callable[..., Any]]:
        own = [] if self._inherits(name, Trainer) else [getattr(self, name)]
        theirs = [getattr(callback, name) for callback in self.callbacks if hasattr(callback, name)]
        return own + [functools.partial(method, self) for method in theirs]

    def _make_training(self, runtime: Runtime) -> Training:
        session = self._session
        source = session.open_training(self.train_loader)
        preflight.check_not_empty(source.name, source.loader, self.world.size)
        self._length = measure_run(runtime, source)
        self.total_steps = self._length.total("steps")
        self.state.reset()
        if not self.model.training:  # Otherwise its submodules keep the modes that they were given.
            self.model.train()
        phases = preflight.check_phases(self.phases(), self.config)
        attach_schedulers(phases, self.build_scheduler, self.config.scheduler)
        if len(phases) == 1:
            self.optimizer, self.scheduler = phases[0].optimizer, phases[0].scheduler
        recipe = Recipe(
            self.model,
            self._averaged_module(),
            phases,
            self.train_step,
            self.batch_weight,
            self._hooks,
            self.scheduled,
        )
        training = Training(runtime, self.state, session.seed, source, self._length, recipe)
        if self.world.is_main:
            preflight.warn_of_foreign_methods([self, *self.callbacks])
            preflight.warn_of_oversights(phases, self.config, runtime.modules)
        session.training, session.ema, session.notes = training, training.ema, training.notes
        self._make_validator(runtime)
        return training

    def _make_validator(self, runtime: Runtime) -> None:
        session, training = self._session, self._session.training
        if session.ema and not training and self.world.max([session.ema.outdated()])[0]:
            session.ema = None  # Other weights were loaded since, and those are the ones meant.
        evaluator = Evaluator(runtime, session.notes, session.seed, session.ema)
        draws = training is not None and not self._inherits("log_pictures", Trainer)
        checks = Checks(
            self.valid_step,
            self.batch_weight,
            self.valid_metrics,
            self.log_pictures if draws else None,
            self._whole_set_figures(),
            self._after_set,
        )
        session.validator = Validator(runtime, evaluator, self.state, self._hooks, checks)

    @property
    def _validator(self) -> Validator:
        assert self._session.validator is not None
        return self._session.validator

    def _logged_step(self) -> int:
        """What happens within a step belongs to the row that follows it."""
        return self.state.step + (self.state.phase is not None)

    # For the built-in subclasses, so that the public hooks stay free for their users

    def _prepare_from_data(self) -> None: ...
    def _after_step(self) -> None: ...
    def _after_set(self, name: str, figures: Mapping[str, float]) -> None: ...

    def _averaged_module(self) -> nn.Module:
        return self.model

    def _whole_set_figures(self) -> Callable[[Iterable[Any]], Any] | None:
        return None

    def _inherits(self, method: str, base: type) -> bool:
        return getattr(getattr(self, method), "__func__", None) is getattr(base, method)

    def _scheduler_from(self, option: str, optimizer: Optimizer) -> Any:
        lengths = {"step": self.total_steps, "epoch": self._length.total("epochs")}
        section = getattr(self.config, option)
        mode = main_mode(self.config, list(preflight.named_sets(self.valid_loader)))
        return factory.build_scheduler(section, optimizer, lengths, mode, option)

    def _survey(self) -> Iterator[tuple[int, Any]]:
        """This rank's numbered batches of one training epoch, leaving the loader where it stood."""
        source = self._session.open_training(self.train_loader)
        steps, transfer = self.config.steps_per_epoch, Transfer(self.device, channels_last=False)
        with contextlib.closing(source), source.untouched():
            for loaded in itertools.islice(
                source.batches(0), steps and steps * self.config.accumulate
            ):
                yield loaded.number, transfer(loaded.batch)
