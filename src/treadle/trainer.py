"""The class to subclass. `fit` is the whole loop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from treadle.checkpoint import weights
from treadle.compute import meta
from treadle.compute.calling import Signature
from treadle.config import Interval, TrainConfig, make_config
from treadle.config.loading import ConfigSource
from treadle.data import batches, opening
from treadle.data.source import Window
from treadle.distributed import world
from treadle.errors import ConfigError
from treadle.loop import build, checks, failures, final_weights, hooks, starting_hooks, trials
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.monitor import main_mode
from treadle.loop.run import Carryover, Run
from treadle.optim import factory, given
from treadle.optim.phase import Phase
from treadle.optim.schedulers import step_as_usual
from treadle.optim.schedules import ScheduledValues
from treadle.optim.several import as_one
from treadle.reporting.metrics import MetricLogger
from treadle.state import Result, State
from treadle.system import devices, seeding
from treadle.system.signals import Interrupted
from treadle.system.snapshot import Snapshot
from treadle.update.guard import NO_LOSS

Loader = Iterable[Any]
ValidLoaders = Loader | Mapping[Any, Loader]


class Trainer:
    """Subclass it and write `train_step`. `fit` shows the order of all calls.

    A *window* is the batches of one step: `accumulate` of them on each rank. A *phase* is one
    optimiser's update from that window, and a *step* runs every phase that is due.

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
        optimizer: Any = None,
        scheduler: Any = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self.config = make_config(config, self.config_class)
        self.model, self.train_loader, self.valid_loader = model, train_loader, valid_loader
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self.optimizer = as_one(optimizer) or getattr(scheduler, "optimizer", None)
        self.scheduler = scheduler
        self.device = devices.choose_device(self.config.device, world.local_rank())
        self.state = State()
        #: The run's length, once `fit` has started and if it can be known.
        self.total_steps: int | None = None
        #: The current value of each of the config's `schedules`.
        self.scheduled = ScheduledValues()
        given.refuse_two(self.config, self.optimizer, self.scheduler)
        given.check_scheduler(scheduler, hooks.overrides(self, "step_scheduler"))
        checks.check_attributes(vars(self))
        checks.check_trainer(self)
        self.world = world.join(self.device, Interval.parse(self.config.distributed.timeout).amount)
        build.lay_out_ranks(self)
        checks.warn_of_shared_device(self.device, self.world)
        if self.config.strategy != "fsdp":
            devices.move(model, self.device)
        self._treadle = Carryover(
            seed=self.__draw_seed(),
            given=given.Given(self),
            fixed_options={"device": self.config.device},
            made_at=weights.moment(),
            metrics=MetricLogger(self.state, self.world.data),
        )

    # What to compute

    def train_step(self, batch: Any) -> Any:
        """Return the batch's mean loss, a dict with "loss" and more to log, or None to skip it."""
        raise ConfigError(f"{type(self).__name__} must define train_step(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """Return a mean, or a dict of means. Runs under `no_grad`."""
        return self.train_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """Return one batch's output. By default, the model's for the inputs that it needs."""
        if isinstance(batch, Mapping):
            return Signature(self.model).call_with_its_keys(self.model, batch)
        if not isinstance(batch, list | tuple):
            return self.model(batch)
        return self.model(*batch[: len(Signature(self.model).required) or 1])

    def batch_weight(self, batch: Any) -> Any:
        """What a step's means are over, or a dict for its terms. The batch is not yet moved."""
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

    def build_optimizer(self) -> Any:
        """Return an optimiser, or a list of them for one loss."""
        return factory.optimizer_for(self.config, self._treadle.given.optimizer, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """Return a scheduler or None. `self.total_steps` is set by now."""
        scheduler = self._treadle.given.scheduler_of(self)
        given.refuse_two(self.config, scheduler=scheduler)
        if given.is_factory(scheduler):
            return scheduler(optimizer)
        if scheduler is not None:
            return scheduler if given.belongs_to(scheduler, optimizer) else None
        mode = main_mode(self.config, list(opening.named_sets(self.valid_loader)))
        return factory.build_scheduler(self.config.scheduler, optimizer, self._treadle.length, mode)

    def step_scheduler(self, scheduler: Any, metric: float | None) -> None:
        """Override it for another kind of scheduler. `metric` is the latest monitored value."""
        adapters = self._treadle.run.optimizers if self._treadle.run else []
        count = next((one.scheduler.steps for one in adapters if one.scheduler.raw is scheduler), 0)
        step_as_usual(scheduler, count, metric)

    def phases(self) -> list[Phase]:
        """The updates within one step, in order."""
        return [Phase("train", self.build_optimizer())]

    def init_weights(self) -> None:
        """Fill a model that was built on the meta device, as if its tensors were whole.

        By default with its own `init_weights`, or else each module's `reset_parameters`.
        """
        meta.initialize(self.model)

    def parallelize(self, mesh: Any) -> None:
        """Under `distributed.tensor_parallel`, call torch's `parallelize_module` with this mesh."""
        raise ConfigError(
            f"distributed.tensor_parallel needs {type(self).__name__}.parallelize(self, mesh), "
            "which calls torch's parallelize_module on the model."
        )

    # Hooks. They run on every rank, and before the callbacks' methods of the same name.

    def on_fit_start(self) -> None:
        """After any checkpoint is restored."""

    def on_epoch_start(self) -> None:
        """The place to change the data, or to freeze layers, by `state.epoch`."""

    def before_update(self) -> None:
        """The gradients are reduced and unscaled, but not yet clipped."""

    def on_step_end(self) -> None:
        """The counters include this step, even if its update was skipped."""

    def on_valid_start(self) -> None:
        """In eval mode, with the EMA weights if there are any."""

    def on_valid_end(self, metrics: dict[str, float]) -> None:
        """What you add to `metrics` is logged, and can be monitored."""

    def on_epoch_end(self) -> None:
        """After the epoch's last step, and any validation that is due."""

    def on_fit_end(self) -> None:
        """Once the checkpoints are stored. An exception or a signal skips it."""

    def on_checkpoint(self, path: Any) -> None:
        """On rank 0 alone, between steps, once the checkpoint at `path` is safely stored."""

    # For use in steps and hooks

    def log(self, name: str, value: Any) -> None:
        """Add a scalar to the means of training, or of the set being validated."""
        self._treadle.metrics.log(name, value)

    def log_images(
        self,
        name: str,
        images: Any,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log (N, C, H, W), (C, H, W) or (H, W) as one grid, and save it under `images/`."""
        self._treadle.metrics.loggers.images(name, images, columns, value_range)

    def log_histogram(self, name: str, values: Any) -> None:
        """From rank 0."""
        self._treadle.metrics.loggers.histogram(name, values)

    def log_text(self, name: str, text: str) -> None:
        """From rank 0."""
        self._treadle.metrics.loggers.text(name, text)

    def stop(self) -> None:
        """End the run after this step. One rank's call is enough."""
        if self._treadle.run is not None:
            self._treadle.run.control.wants_to_stop = True

    def save(self, keep: bool = False) -> None:
        """Ask, on any rank, for a checkpoint at the end of this step; with `keep`, for good."""
        if self._treadle.run is None:
            raise ConfigError("save needs a running fit. Call it in a step or a hook.")
        self._treadle.run.control.wants_to_save = True
        self._treadle.run.control.wants_to_keep |= keep

    # The loop

    @failures.again_after_rewind
    def fit(self) -> Result:
        """Train until a limit is reached, continuing from the run's checkpoint if it has one."""
        with build.for_fit(self) as (run, checkpointer):
            with starting_hooks.fit_start(self, run, checkpointer):
                run.hooks.call("on_fit_start")
            self.__do_what_is_due(run, checkpointer)  # Whatever an interruption left undone.

            while run.control.stop_reason() is None:
                if run.control.between_epochs():
                    run.control.begin_epoch()
                    run.hooks.call("on_epoch_start")
                    starting_hooks.after_epoch_start(self, run)
                window = run.data.next_window()
                if window is None:  # The last step could not know that it was the last.
                    self.__end_epoch(run)
                else:
                    # For each phase: train_step, backward, before_update and the optimiser's step.
                    self.__step(run, window)
                    run.hooks.call("on_step_end")
                self.__do_what_is_due(run, checkpointer)  # Validate, on_epoch_end, log, save.

            result = checkpointer.finish()
            run.hooks.call("on_fit_end")
            checkpointer.save_if_asked()
            return result

    def __step(self, run: Run, window: Window) -> None:
        state, control = self.state, run.control
        due = [runner for runner in run.updaters if runner.phase.is_due(state.step)]
        pending = []
        for runner in due:
            with runner.running(window):
                pending.append(runner.update(window))
        outcomes = [runner.finish(one) for runner, one in zip(due, pending, strict=True)]
        if outcomes:
            tally = outcomes[-1].tally | {"tokens": outcomes[0].tally["tokens"]}
        else:
            own = {**window.counts, "tokens": run.feeder.tokens(window), **control.flags()}
            tally = world.sum_by_name(self.world, own)
        control.accept(tally)
        pass_is_over, samples = run.data.commit(window, tally), int(tally["samples"])
        for runner, outcome in zip(due, outcomes, strict=True):
            runner.context.guard.record(outcome.skip_reason, outcome.loss, state.step)

        # The step counts as skipped if any phase's update was refused, or if none had a loss.
        reasons = {outcome.skip_reason for outcome in outcomes}
        skipped = reasons == {NO_LOSS} or bool(reasons - {None, NO_LOSS})
        control.count_step(samples, tally["tokens"], skipped, bool(reasons - {NO_LOSS}))
        self.__step_schedulers(run, "step")
        per_epoch = self.config.steps_per_epoch
        if state.epoch_step >= per_epoch if per_epoch else pass_is_over:
            self.__end_epoch(run)
        if self.config.schedules:
            run.schedules.apply(state, after_step=True)
        if run.ema:
            moved = [
                r.context.optimizer
                for r, o in zip(due, outcomes, strict=True)
                if o.skip_reason is None
            ]
            if any(run.ema.follows(optimizer.params) for optimizer in moved):
                run.ema.update(state.step, samples, state.samples)
            if control.copy_back.due():
                run.ema.copy_back()
                control.copy_back.done()
        run.metrics.count_step(samples, tally["tokens"], window.began, window.ready)

    def __end_epoch(self, run: Run) -> None:
        self.state.epoch += 1
        self.state.epoch_step = 0
        self.__step_schedulers(run, "epoch")

    def __step_schedulers(self, run: Run, frequency: str) -> None:
        for optimizer in run.optimizers:
            if optimizer.scheduler.frequency == frequency:
                optimizer.scheduler.step(run.control.monitor.latest)

    def __do_what_is_due(self, run: Run, checkpointer: Checkpointer) -> None:
        control = run.control
        if checkpointer.store.stored:
            checkpointer.call_hooks()
        if not control.anything_due():
            return
        checks.check_not_replaced(self, run.began_with)
        checkpointer.contents.edits.check()
        run.checks.check_rows(run.data.latest)
        if self.state.epoch_step:
            run.checks.check_modes()

        # After a signal only the checkpoint is made. The rest stays due, for the resumed run.
        self.__validate_due_sets(run, checkpointer)
        if control.epoch_end.due() and not control.signal:
            if run.control.monitor.count_epoch(run.metrics, self.state):
                self.__step_schedulers(run, "validation")
            run.hooks.call("on_epoch_end")
            control.epoch_end.done()
        if control.stop_reason():  # The last step is validated, even if that was only just decided.
            self.__validate_due_sets(run, checkpointer)
        if not control.pictures.never and control.is_due(control.pictures):
            run.evaluator.draw_training(run.data.latest)
            control.pictures.done()
        if control.is_due(control.log) and not control.signal:
            self.__log_training(run)
        run.metrics.flush()
        checkpointer.save_if_due()
        checkpointer.leave_if_signalled()

    def __validate_due_sets(self, run: Run, checkpointer: Checkpointer) -> None:
        control, sets = run.control, run.valid_sets
        due = {name: sets[name] for name in sets if control.is_due(control.validation[name])}
        if not due or control.signal:
            return
        try:
            with failures.undone_if_abandoned(self, checkpointer, run):
                metrics = run.evaluator.validate(due, list(sets), control.signals)
                control.monitor.check(metrics, due)
        except Interrupted:
            control.sync()
            return
        monitored = control.count_validation(list(due), metrics)
        if monitored is not None and self.state.step:
            self.__step_schedulers(run, "validation")
        run.metrics.add(metrics)
        control.sync()

    def __log_training(self, run: Run) -> None:
        settings = run.schedules.settings()
        for updater in run.updaters:
            settings |= updater.settings()
        run.metrics.add_training(settings, self.device)
        if run.control.log.due():  # A row that only closes the run leaves the means to a resume.
            run.metrics.means.clear()
        run.control.log.done()

    # Evaluation and trial runs

    def validate(self, loader: ValidLoaders | None = None) -> dict[str, float]:
        """The metrics of a loader or a dict of loaders. By default, of `valid_loader`."""
        loaders = self.valid_loader if loader is None else loader
        with (
            build.for_evaluation(self) as evaluator,
            opening.open_sets(loaders, self.world.data) as readers,
        ):
            if not readers:
                raise ConfigError("there is nothing to validate on. Pass a loader.")
            return evaluator.validate(readers, list(readers) if loader is None else [])

    def predict(self, loader: ValidLoaders) -> Any:
        """`predict_step`'s outputs on the CPU, joined along the samples, in dataset order.

        A dict of loaders gives a dict, and `state.valid_set` has each one's name meanwhile.
        """
        seed = self.__prediction_seed()
        with build.for_evaluation(self) as evaluator:
            if isinstance(loader, Mapping):
                with opening.open_sets(loader, self.world.data, seed) as sets:
                    return {k: evaluator.predict(sets[str(k)], str(k), seed) for k in loader}
            reader = opening.open_reader(loader, self.world.data, seed, "the loader")
            with contextlib.closing(reader):
                return evaluator.predict(reader, None, seed)

    def test(self, loader: ValidLoaders, which: str = "best") -> dict[str, float]:
        """Score the run's `best` or `last` checkpoint under `test/`, and log that to the run.

        It is a validation in all else. The live weights stay as they were.
        """
        return final_weights.score(self, loader, which)

    def eval_weights(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the model has the weights that validation uses, whole, in eval mode."""
        return final_weights.lent(self)

    def benchmark(self, steps: int = 20, warmup: int = 5) -> dict[str, float]:
        """Time a few steps, and leave the trainer as it was."""
        with self.__trial() as (run, step):
            return trials.benchmark(step, run, self.total_steps, steps, warmup)

    def find_lr(
        self,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        plot: str | Path | None = None,
    ) -> trials.RangeTest:
        """Raise the learning rate until the loss turns, and leave the trainer as it was."""
        with self.__trial() as (run, step):
            found = trials.find_lr(step, run, start, end, steps)
        if plot is not None and self.world.is_main:
            found.plot(plot)
        return found

    @contextlib.contextmanager
    def __trial(self) -> Iterator[tuple[Run, Callable[[], None]]]:
        """A run that has started as in `fit`, and a function that takes one bare step of it."""
        with build.for_trial(self) as run:
            run.hooks.call("on_fit_start")
            starting_hooks.after_fit_start(self, run)
            run.hooks.call("on_epoch_start")
            starting_hooks.after_epoch_start(self, run)

            def step() -> None:
                window = run.data.next_window()
                assert window is not None
                self.__step(run, window)

            with run.data.reader.snapshot():
                yield run, step

    def __draw_seed(self) -> int:
        return self.world.broadcast(int(torch.randint(2**31, (), device="cpu")))

    def __prediction_seed(self) -> int:
        """New for each call. In a hook it follows from the position, which a resume repeats."""
        kept, seed = self._treadle, getattr(self.config, "seed", None)
        if kept.evaluator is None and seed is None:
            return self.__draw_seed()
        calls, place = kept.predictions, [seed or 0]
        if kept.evaluator is not None:
            with Snapshot().generators(self.device):  # Each hook has seeded it in its own way.
                calls, place = kept.evaluator.predictions, [self.state.step, self.__draw_seed()]
        calls[tuple(place)] += 1
        return seeding.derive(*place, calls[tuple(place)])
