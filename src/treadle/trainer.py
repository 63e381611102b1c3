"""The class to subclass. `fit` is the whole loop."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from treadle.compute.calling import Signature, inherits
from treadle.config import Interval, TrainConfig, make_config
from treadle.config.length import RunLength
from treadle.config.loading import Source as ConfigSource
from treadle.data import batches
from treadle.distributed import world
from treadle.errors import ConfigError
from treadle.loop import hooks, oversights, preflight, trials
from treadle.loop.recipe import Recipe
from treadle.loop.run import Run
from treadle.loop.session import Session
from treadle.loop.training import Training
from treadle.optim.given import Given
from treadle.optim.optimizers import attach_schedulers
from treadle.optim.phase import Phase
from treadle.optim.schedules import ScheduledValues
from treadle.state import Result, State
from treadle.system import devices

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

    Its own private names are mangled or begin with `_treadle`, so all others are yours.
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
        self.device = devices.choose_device(self.config.device, world.local_rank())
        self.state = State()
        #: The run's length, once `fit` has started and if it can be known.
        self.total_steps: int | None = None
        #: The current value of each of the config's `schedules`.
        self.scheduled = ScheduledValues()
        given = Given(self.optimizer, scheduler, self.config)
        preflight.check_recipe(Trainer._treadle_recipe(self))
        self.world = world.join(self.device, Interval.parse(self.config.distributed.timeout).amount)
        if self.config.strategy != "fsdp":
            model.to(self.device)
        self._treadle = Session(self.world, given, self.config.device)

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
            return Signature(self.model).call_with_its_keys(self.model, batch)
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
        return self._treadle.given.optimizer_for(self.config, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        if self._treadle.given.scheduler is not None:
            return self._treadle.given.scheduler_for(self.config, optimizer)
        return self._treadle.build_scheduler(self.config, "scheduler", optimizer, self.valid_loader)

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
        self._treadle.notes.add(name, value)

    def log_images(
        self,
        name: str,
        images: Any,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log (N, C, H, W), (C, H, W) or (H, W) as one grid, and save it under `images/`."""
        self._treadle.loggers.images(self.__logged_step(), name, images, columns, value_range)

    def log_histogram(self, name: str, values: Any) -> None:
        self._treadle.loggers.histogram(self.__logged_step(), name, values)

    def log_text(self, name: str, text: str) -> None:
        self._treadle.loggers.text(self.__logged_step(), name, text)

    def stop(self) -> None:
        """End the run after this step. One rank's call is enough."""
        if self._treadle.training is not None:
            self._treadle.training.decisions.wants_to_stop = True

    def __logged_step(self) -> int:
        """What happens within a step belongs to the row that follows it."""
        return self.state.step + (self.state.phase is not None)

    # The loop

    def fit(self) -> Result:
        """Train until a limit is reached, continuing from the run's checkpoint if it has one."""
        with self._treadle.fitting(self._treadle_recipe()) as run:
            self.__start_fit(run)
            while (stop_reason := self.__between_steps(run)) is None:
                if self.state.epoch_step == 0:
                    self.__start_epoch(run)
                if self.__step(run.training):
                    run.reporter.progress.step()
                    if "on_step_end" in run.hooks or "before_update" in run.hooks:
                        run.training.reseed("step end", self.state.step)
                        run.hooks.call("on_step_end")
                        run.decisions.agree()
            result = run.finish(stop_reason)
            run.training.reseed("fit end")
            run.hooks.call("on_fit_end")
            run.decisions.agree()
            run.leave_if_signalled()
            return result

    def __step(self, training: Training) -> bool:
        if (due := training.begin_step()) is None:
            return False
        for updater in due:
            self.state.phase = updater.phase.name
            seeds = training.seeds_for(updater)
            outcome = updater.update(training.window, self.state.step, seeds, training.ballot)
            training.record(updater, outcome)
        self.state.phase = None
        training.end_step()
        return True

    def __between_steps(self, run: Run) -> str | None:
        """Do whatever is due. After a resume, that is what the interruption left undone."""
        if run.is_quiet():
            return None
        self.__refuse_replaced_parts(run)
        run.validate(closing=run.stop_reason() is not None)
        if run.epoch_has_ended():
            run.training.reseed("epoch end", self.state.epoch)
            run.hooks.call("on_epoch_end")
            run.close_epoch()
        stop_reason = run.stop_reason()
        if closing := stop_reason is not None:
            run.validate(closing)
        run.draw(closing)
        run.log(closing)
        run.save(closing)
        run.leave_if_signalled()
        run.look_ahead()
        return stop_reason

    def __start_fit(self, run: Run) -> None:
        """A resumed run repeats the hooks for what they set up, and keeps what was saved."""
        if "on_fit_start" in run.hooks:
            run.training.reseed("fit")
            with run.persistence.kept():
                run.hooks.call("on_fit_start")
            run.training.adopt_new_modules()
            self.__follow_loader(run, keep_position=True)
        run.begin()
        if "on_epoch_start" in run.hooks and run.needs_epoch_set_up():
            with run.persistence.at_epoch_start(), self._treadle.muted():
                self.__start_epoch(run, again=True)

    def __start_epoch(self, run: Run, again: bool = False) -> None:
        run.training.begin_epoch()
        run.hooks.call("on_epoch_start")
        self.__refuse_replaced_parts(run)
        self.__follow_loader(run, keep_position=again)

    def __follow_loader(self, run: Run, keep_position: bool) -> None:
        if self.train_loader is not run.training.feed.source.loader:
            run.training.switch(self._treadle.open_training(self.train_loader), keep_position)

    def __refuse_replaced_parts(self, run: Run) -> None:
        """The loop would go on with the old ones, and say nothing."""
        held = ("model", "valid_loader")
        name = next((n for n in held if getattr(self, n) is not getattr(run.recipe, n)), None)
        if name := name or self._treadle.given.replaced(self.optimizer, self.scheduler):
            raise ConfigError(
                f"self.{name} was replaced during the run, which goes on with the one that it "
                "began with. Set it before fit. For a second stage, make another trainer."
            )

    # Evaluation and trial runs

    def validate(self, loader: ValidLoaders | None = None) -> dict[str, float]:
        """The figures of a loader or a dict of loaders. By default, of `valid_loader`."""
        with (
            self._treadle.evaluating(self._treadle_recipe()) as validator,
            self._treadle.open_sets(self.valid_loader if loader is None else loader) as sources,
        ):
            if not sources:
                raise ConfigError("there is nothing to validate on. Pass a loader.")
            return validator.run(sources, {}, list(sources) if loader is None else [])

    def predict(self, loader: ValidLoaders) -> Any:
        """`predict_step`'s outputs on the CPU, joined along the samples, in dataset order.

        A dict of loaders gives a dict, and `state.valid_set` has each one's name meanwhile.
        """
        seed = self._treadle.prediction_seed(recipe := self._treadle_recipe())
        with self._treadle.evaluating(recipe) as validator:
            if isinstance(loader, Mapping):
                with self._treadle.open_sets(loader, seed) as sets:
                    return {
                        key: validator.predict(sets[str(key)], str(key), seed) for key in loader
                    }
            with contextlib.closing(self._treadle.open(loader, "the loader", seed)) as source:
                return validator.predict(source, None, seed)

    def benchmark(self, steps: int = 20, warmup: int = 5) -> dict[str, float]:
        """Time a few steps, and leave the trainer as it was."""
        with self.__trial() as training:
            return trials.benchmark(lambda: self.__step(training), training, steps, warmup)

    def find_lr(
        self,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        plot: str | Path | None = None,
    ) -> trials.RangeTest:
        """Raise the learning rate until the loss turns, and leave the trainer as it was."""
        with self.__trial() as training:
            found = trials.find_lr(lambda: self.__step(training), training, start, end, steps)
        if plot is not None and self.world.is_main:
            found.plot(plot)
        return found

    @contextlib.contextmanager
    def __trial(self) -> Iterator[Training]:
        with self._treadle.trying(self._treadle_recipe()) as training:
            training.reseed("fit")
            self.on_fit_start()
            training.adopt_new_modules()
            self.on_epoch_start()
            yield training

    # What the loop is given

    def _treadle_recipe(self) -> Recipe:
        preflight.check_attributes(vars(self))
        return Recipe(
            config=self.config,
            device=self.device,
            state=self.state,
            scheduled=self.scheduled,
            model=self.model,
            train_loader=self.train_loader,
            valid_loader=self.valid_loader,
            attributes=vars(self),
            callbacks=self.callbacks,
            hooks={name: self.__hook_methods(name) for name in hooks.NAMES},
            phases=self.__scheduled_phases,
            train_step=self.train_step,
            valid_step=self.valid_step,
            predict_step=self.predict_step,
            batch_weight=self.batch_weight,
            weighs_by_rows=inherits(self.batch_weight, Trainer),
            valid_metrics=self.valid_metrics,
            log_pictures=None if inherits(self.log_pictures, Trainer) else self.log_pictures,
        )

    def __hook_methods(self, name: str) -> list[Callable[..., Any]]:
        own = [] if inherits(getattr(self, name), Trainer) else [getattr(self, name)]
        theirs = [getattr(callback, name) for callback in self.callbacks if hasattr(callback, name)]
        return own + [functools.partial(method, self) for method in theirs]

    def __scheduled_phases(self, length: RunLength) -> list[Phase]:
        self.total_steps = length.total("steps")
        given = self._treadle.given
        given.warn_of_lost_edit(self.optimizer)
        given.adopt(self.optimizer, self.scheduler)
        phases = preflight.check_phases(self.phases(), self.config)
        with given.with_built(self.scheduler):
            attach_schedulers(phases, self.build_scheduler, self.config.scheduler)
            given.check_used(phases)
        if len(phases) == 1:
            self.optimizer, self.scheduler = phases[0].optimizer, phases[0].scheduler
        given.note(self.optimizer, self.scheduler)
        if self.world.is_main:
            oversights.warn_of_other_spellings([self, *self.callbacks], Trainer)
        return phases
