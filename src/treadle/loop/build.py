"""Builds the parts of the loop for each call of a trainer, and takes them down afterwards."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from treadle.checkpoint import attributes
from treadle.checkpoint.folder import Start, find_start
from treadle.compute import precision
from treadle.compute.buffers import BufferBackup
from treadle.compute.feeder import Feeder
from treadle.compute.strategy import Strategy
from treadle.config import edits, make_config
from treadle.config.traits import traits_of
from treadle.data import opening
from treadle.data.readers import Reader
from treadle.data.stream import DataStream
from treadle.data.transfer import Transfer
from treadle.distributed.watchdog import waits_are_for
from treadle.distributed.world import lay_out
from treadle.errors import ConfigError
from treadle.loop import checks, failures, hooks, initial_weights, trials
from treadle.loop.checkpoint_contents import Contents
from treadle.loop.checkpointer import Checkpointer
from treadle.loop.control import Control
from treadle.loop.evaluator import Evaluator
from treadle.loop.hooks import Hooks
from treadle.loop.monitor import Monitor
from treadle.loop.run import Run
from treadle.optim import given, schedules
from treadle.optim.ema import Ema
from treadle.optim.fusing import has_sparse_gradients
from treadle.optim.optimizers import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.optim.schedulers import SchedulerRules, attach_schedulers
from treadle.reporting import progress
from treadle.reporting.loggers import make_loggers
from treadle.reporting.metrics import MetricLogger
from treadle.system import devices, signals
from treadle.system.seeding import PhaseSeeds
from treadle.system.snapshot import Snapshot
from treadle.update.compose import compose
from treadle.update.guard import Guard
from treadle.update.pieces import PhaseContext
from treadle.update.runner import PhaseRunner

if TYPE_CHECKING:
    from treadle.trainer import Trainer


@contextlib.contextmanager
def for_fit(trainer: "Trainer") -> Iterator[tuple[Run, Checkpointer]]:
    """Lock the run folder, build the parts, restore them, and start the logs."""
    config, world, kept = trainer.config, trainer.world, trainer._treadle
    with _call(trainer) as stack:
        checks.check_training(config, trainer.train_loader)
        resume = kept.rewound or config.resume
        start = find_start(config, kept.run_dir, resume, kept.seed, world, stack)
        if kept.failed_at and start.checkpoint is None and world.is_main:
            checks.warn_of_trained_weights(kept.failed_at)
        kept.failed_at = None
        kept.seed = start.seed
        # What a checkpoint has left out may have come from `init_from`.
        kept.has_weights |= start.checkpoint is not None and not start.saved.get("frozen")
        strategy = _build_strategy(trainer, stack, start)
        valid_sets = stack.enter_context(opening.open_sets(trainer.valid_loader, world.data))
        run = _build_run(trainer, strategy, valid_sets, stack)
        plateau = any(optimizer.scheduler.on_plateau for optimizer in run.optimizers)
        checks.check_validation(config, list(valid_sets), plateau)
        loggers = world.jointly(lambda: make_loggers(config) if world.is_main else [])

        stack.enter_context(run.control.signals.watching())
        contents = Contents(trainer, run)
        checkpointer = Checkpointer(
            start, contents, run, hooks.methods_of(trainer, "on_checkpoint")
        )
        stack.push(checkpointer.close)
        stack.callback(run.metrics.loggers.close)
        kept.run_dir = start.run_dir
        if world.is_main:
            first_new = trainer.state.step + (start.checkpoint is not None)
            run.metrics.loggers.start(loggers, start.run_dir, contents.config, first_new)
            checkpointer.announce()
            for metric, mode in run.control.monitor.modes().items():
                checks.warn_of_mode(metric, mode)
        last_step = trainer.total_steps and round(trainer.total_steps - run.schedules.offset)
        stack.enter_context(run.metrics.showing(config, last_step))
        if config.profile and world.is_main:
            stack.enter_context(trials.profiled(run, config.profile, start.run_dir))
        with failures.handled(trainer, run, checkpointer):
            _prepare_plugins(trainer)
            stack.enter_context(waits_are_for("a step"))
            yield run, checkpointer


@contextlib.contextmanager
def for_trial(trainer: "Trainer") -> Iterator[Run]:
    """A run without a folder, after which the trainer is put back as it was."""
    with _call(trainer) as stack:
        checks.check_training(trainer.config, trainer.train_loader)
        strategy = _build_strategy(trainer, stack)
        kept, state = trainer._treadle, trainer.state
        before = stack.enter_context(strategy.modules.snapshot())
        for owner in (trainer, state, kept, kept.given):
            before.entries(vars(owner))
        before.entries(trainer.scheduled)
        before.state(edits.ConfigEdits(trainer.config))
        state.extra = copy.deepcopy(state.extra)
        run = _build_run(trainer, strategy, {}, stack)
        stack.enter_context(attributes.snapshot(Contents(trainer, run).stateful_attributes()))
        for optimizer in run.optimizers:
            stack.enter_context(optimizer.snapshot())
        _prepare_plugins(trainer)
        yield run


@contextlib.contextmanager
def for_evaluation(trainer: "Trainer", loads_weights: bool = False) -> Iterator[Evaluator]:
    """Within a fit, this is the fit's own evaluator."""
    config, world, kept = trainer.config, trainer.world, trainer._treadle
    if kept.evaluator is not None:
        yield kept.evaluator
        return
    with _call(trainer) as stack:
        if world.is_main and not (kept.has_weights or config.init_from or loads_weights):
            checks.warn_of_unloaded_run(config.run_dir, trainer.model)
        strategy = _build_strategy(trainer, stack)
        if kept.ema and world.max([kept.ema.outdated()])[0]:
            kept.ema = None  # Other weights were loaded since, and those are the ones meant.
        own_hooks = Hooks(trainer, kept.seed, sync=None)
        kept.evaluator = Evaluator(trainer, strategy, kept.metrics, own_hooks, kept.ema, kept.seed)
        trainer.scheduled.update(schedules.final_values(config.schedules) | trainer.scheduled)
        _prepare_plugins(trainer)
        yield kept.evaluator


@contextlib.contextmanager
def _call(trainer: "Trainer") -> Iterator[ExitStack]:
    """Check the trainer again, as it may have been edited, and set up the process."""
    config, kept = trainer.config, trainer._treadle
    if kept.evaluator is not None:
        raise ConfigError("this trainer is already running. Call this outside its hooks.")
    checks.check_attributes(vars(trainer))
    vars(config).update(vars(make_config(config, type(config))))
    shared = {
        name: getattr(config, name) for name, own in traits_of(config).items() if not own.local
    }
    vars(config).update(trainer.world.broadcast(shared))
    for option, value in kept.fixed_options.items():
        if getattr(config, option) != value:
            raise ConfigError(f"'{option}' cannot change any more. Make another trainer.")
    checks.check_trainer(trainer)
    if config.seed is not None:
        kept.seed = config.seed
    devices.keep_freed_host_memory()
    with (
        progress.messages(verbose=config.progress != "off"),
        Snapshot().generators(trainer.device),
        Snapshot().attributes((kept, name) for name in ("run", "evaluator", "metrics")),
        devices.switched(config.matmul_precision, config.deterministic),
        Snapshot().attributes([(trainer.world, "data")]),
        torch.enable_grad(),
        waits_are_for("the start of a call"),
        ExitStack() as stack,
    ):
        lay_out_ranks(trainer)
        kept.metrics = MetricLogger(trainer.state, trainer.world.data)
        yield stack


def lay_out_ranks(trainer: "Trainer") -> None:
    options = trainer.config.distributed
    lay_out(trainer.world, options.replicate, options.tensor_parallel)


def _build_strategy(trainer: "Trainer", stack: ExitStack, start: Start | None = None) -> Strategy:
    config, kept, roots = trainer.config, trainer._treadle, modules_of(trainer)
    with initial_weights.loading(trainer, roots, start) as fill:
        strategy = Strategy(config, trainer.device, trainer.world, roots, trainer.parallelize, fill)
    kept.strategy = strategy
    stack.enter_context(strategy.compile())
    stack.enter_context(precision.fp32_transforms(trainer.device, config.precision))
    return strategy


def _build_run(
    trainer: "Trainer", strategy: Strategy, valid_sets: dict[str, Reader], stack: ExitStack
) -> Run:
    """Each part in turn, from those before it."""
    config, state, world, kept = trainer.config, trainer.state, trainer.world, trainer._treadle
    state.reset()
    stack.callback(setattr, state, "phase", None)
    if not trainer.model.training:  # Otherwise its submodules keep the modes they were given.
        trainer.model.train()

    reader, weigh = open_train_reader(trainer), trainer.batch_weight
    data = DataStream(reader, config, state, world.data, weigh, strategy.queues)
    stack.callback(data.close)
    opening.check_not_empty(data.reader, world.data)
    length = kept.length = opening.measure_run(config, data.reader, world.data)
    trainer.total_steps = length.total("steps")

    phases = _build_phases(trainer, strategy)
    own_step = given.own_scheduler_step(trainer)
    rules = SchedulerRules(own_step, trainer.total_steps, speaks=world.is_main)
    adapters: dict[int, OptimizerAdapter] = {}
    for phase in phases:
        if id(phase.optimizer) not in adapters:
            adapters[id(phase.optimizer)] = OptimizerAdapter(
                phase, strategy.modules.parameters, rules
            )
            stack.callback(adapters[id(phase.optimizer)].close)
    optimizers = list(adapters.values())
    scheduled = schedules.Schedules(config.schedules, length, optimizers, trainer.scheduled)
    scheduled.warns = world.is_main
    scheduled.apply(state)
    ema = kept.ema = _build_ema(trainer, stack)
    for optimizer in optimizers:
        stack.callback(optimizer.switch, "eval")  # A fit leaves the weights that are meant for use.

    plateau = any(optimizer.scheduler.on_plateau for optimizer in optimizers)
    control = Control(config, state, world, Monitor(config, list(valid_sets), plateau))
    kept.metrics.watch(control.monitor.training_value)
    own_hooks = Hooks(trainer, kept.seed, control.sync)
    before_update = functools.partial(own_hooks.call, "before_update")
    one_backward = len(phases) == 1 and not phases[0].has_closure
    reducer = strategy.make_reducer(one_backward and not has_sparse_gradients(trainer.model))
    stack.callback(reducer.close)
    reuses = len(phases) > 1 or phases[0].has_closure
    feeder = Feeder(data, strategy, reducer, trainer.batch_weight, length.step_samples or 1, reuses)
    stack.callback(feeder.free_device)
    updaters, ranks = [], (world.data.rank, world.data.size)
    for index, phase in enumerate(phases):
        context = PhaseContext(
            phase=phase,
            is_only_phase=len(phases) == 1,
            config=config,
            strategy=strategy,
            feeder=feeder,
            optimizer=adapters[id(phase.optimizer)],
            reducer=reducer,
            guard=Guard(phase.name, config, world.is_main, bool(strategy.modules.buffer_places)),
            buffers=BufferBackup(strategy.modules, world, config.distributed.buffers == "average"),
            seeds=PhaseSeeds(kept.seed, state, (index, len(phases)), ranks, trainer.device),
            metrics=kept.metrics,
            flags=control.flags,
        )
        hook = before_update if "before_update" in own_hooks else None
        update = compose(
            context, trainer.train_step, hook, state=state, scheduled=trainer.scheduled, ema=ema
        )
        updaters.append(PhaseRunner(context, update, state))
    twice = any(phase.double_backward for phase in phases)
    kept.evaluator = Evaluator(
        trainer, strategy, kept.metrics, own_hooks, ema, kept.seed, twice, optimizers, in_run=True
    )

    if world.is_main:
        checks.warn_of_setup(trainer, phases, strategy.modules)
        checks.warn_of_schedulers(optimizers, config, control.monitor.mode)
    has_schedule = bool(config.schedules) or any(phase.scheduler for phase in phases)
    fixed = ("model", "valid_loader", "optimizer", "scheduler")
    kept.run = Run(
        state=state,
        control=control,
        data=data,
        feeder=feeder,
        strategy=strategy,
        updaters=updaters,
        optimizers=optimizers,
        schedules=scheduled,
        ema=ema,
        evaluator=kept.evaluator,
        valid_sets=valid_sets,
        metrics=kept.metrics,
        hooks=own_hooks,
        checks=checks.RunningChecks(trainer, has_schedule),
        began_with={name: getattr(trainer, name) for name in fixed},
    )
    return kept.run


def _build_phases(trainer: "Trainer", strategy: Strategy) -> list[Phase]:
    users = trainer._treadle.given
    users.recall(trainer)
    phases = checks.check_phases(trainer.phases(), trainer.config, trainer.world)
    attach_schedulers(phases, trainer.build_scheduler, trainer.config.scheduler)
    users.check_used(trainer, phases)
    if len(phases) == 1:
        trainer.optimizer, trainer.scheduler = phases[0].optimizer, phases[0].scheduler
    users.note(trainer)
    if strategy.sharded:  # An optimiser may have been made before the model was sharded.
        for group in (group for phase in phases for group in phase.optimizer.param_groups):
            group["params"][:] = map(strategy.sharded.current, group["params"])
    return phases


def _build_ema(trainer: "Trainer", stack: ExitStack) -> Ema | None:
    if not trainer.config.ema:
        return None
    chosen = [plugin.ema_module(trainer) for plugin in hooks.plugins_of(trainer)]
    part = next((module for module in chosen if module is not None), trainer.model)
    ema = Ema(trainer.config.ema, trainer.model, part)
    stack.callback(ema.seal)
    return ema


def _prepare_plugins(trainer: "Trainer") -> None:
    def one_epoch() -> Generator[tuple[int, Any], None, None]:
        config, reader = trainer.config, open_train_reader(trainer)
        place = Transfer(trainer.device)
        share, steps = opening.deal(config, reader, trainer.world.data), config.steps_per_epoch
        count = steps and steps * (config.accumulate if share is None else share)
        with contextlib.closing(reader), reader.snapshot():
            for loaded in signals.until_signalled(itertools.islice(reader.batches(0), count)):
                yield loaded.number, place(loaded.batch)

    for plugin in hooks.plugins_of(trainer):
        with contextlib.closing(one_epoch()) as numbered:
            plugin.prepare(trainer, numbered)


def modules_of(trainer: "Trainer") -> dict[str, nn.Module]:
    """The model, and the modules that the trainer holds just now."""
    return {"model": trainer.model} | attributes.find_modules(vars(trainer), trainer.callbacks)


def open_train_reader(trainer: "Trainer") -> Reader:
    """A one-shot iterator cannot start again, so its reader lasts from one fit to the next."""
    kept, loader = trainer._treadle, trainer.train_loader
    reader = kept.train_reader
    if not (isinstance(loader, Iterator) and reader and reader.loader is loader):
        reader = opening.open_reader(loader, trainer.world.data, kept.seed, "train_loader")
    kept.train_reader = reader
    return reader
