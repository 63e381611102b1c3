"""Builds a run from the features that are on, and says what it has decided."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from treadle.checkpoint import failures
from treadle.checkpoint.failures import Restart
from treadle.checkpoint.identity import Identity
from treadle.checkpoint.manager import Checkpointer
from treadle.checkpoint.resume import Rewind
from treadle.checkpoint.run_folder import RunStart, find_start, names_checkpoint
from treadle.checkpoint.user_state import UserState
from treadle.config.edits import EarlierJobs
from treadle.config.length import limits
from treadle.config.monitored import Monitored
from treadle.data import loaders
from treadle.data.readers import Reader
from treadle.data.stream import DataStream
from treadle.distributed.reducers import Reducer
from treadle.distributed.world import waits_are_for
from treadle.engine import checks
from treadle.engine.checks import check_methods, check_optimizer_attributes, checking_options
from treadle.engine.control import Control
from treadle.engine.guard import BufferBackup, Guard
from treadle.engine.hook_effects import HookEffects
from treadle.engine.hooks import Hooks, overrides, plugins_of, slicer_of
from treadle.engine.loop import Loop
from treadle.engine.loss import MicroBatcher, Weigher
from treadle.engine.run import Run
from treadle.engine.session import Session
from treadle.engine.step import (
    Accumulate,
    Apply,
    ApplyOnHost,
    Backprop,
    EagerBackprop,
    Gradient,
    PhaseContext,
    PhaseUpdate,
)
from treadle.errors import ConfigError, listing
from treadle.evaluation.evaluator import Evaluator
from treadle.evaluation.monitor import Monitor
from treadle.features.split_check import FirstUpdateChecks, Job
from treadle.loggers.dispatch import make_loggers
from treadle.model import precision
from treadle.model.strategy import Strategy
from treadle.optim import factory
from treadle.optim.factory import can_skip_on_device, has_sparse_gradients
from treadle.optim.groups import members_of
from treadle.optim.optimizer import OptimizerAdapter, is_fused
from treadle.optim.phase import Phase
from treadle.optim.scheduler import SchedulerRules, attach_schedulers
from treadle.optim.schedules import Schedules
from treadle.system import backends, signals
from treadle.system.seeding import PhaseSeeds
from treadle.task import Task
from treadle.weights.ema import Ema
from treadle.weights.initial import refusing_those_left_behind
from treadle.weights.load import mark_as_trained
from treadle.weights.sources import with_stand_ins

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_loop(session: Session, rewind: Rewind | None) -> Iterator[Loop]:
    """Lock the run folder, build the parts, restore them, and start the logs."""
    task, config, world = session.task, session.task.config, session.task.world
    with session.call() as stack:
        checks.check_training(config, task.train_loader)
        chosen = rewind.checkpoint if rewind else None
        start = find_start(config, session.run_dir, session.seed, world, stack, chosen)
        session.seed = start.seed
        strategy = _place_for_fit(session, start, rewind is not None, stack)
        valid_sets = stack.enter_context(loaders.open_sets(task.valid_loader, world.data))
        run = build_run(session, strategy, valid_sets, stack)
        loggers = world.jointly(lambda: make_loggers(config) if world.is_main else [])

        stack.push(functools.partial(_leave_if_signalled, run))
        stack.enter_context(run.control.signals.watching())
        identity = Identity(
            run, start, session.torch_seed, session.weights.source_digest, session.prepare_plugins
        )
        checkpointer = Checkpointer(run, start, identity, rewind)
        stack.callback(identity.note_ending)
        session.weights.were_overtaken = identity.is_overtaken
        session.finish_saving = checkpointer.store.wait
        stack.push(checkpointer.close)
        stack.callback(run.metrics.loggers.close)
        session.run_dir = start.run_dir
        if world.is_main:
            recorded = checkpointer.contents.description["config"]
            first_new = run.state.step + (start.checkpoint is not None)
            run.metrics.loggers.start(loggers, start.run_dir, recorded, first_new)
            if start.lock:
                run.metrics.loggers.has_lost_folder = start.lock.is_anothers
            announce(run, start.home)
        last_step = task.total_steps and round(task.total_steps - run.schedules.offset)
        stack.enter_context(run.metrics.showing(config, last_step))
        if config.profile and world.is_main:
            from treadle.features.profiling import profiled

            stack.enter_context(profiled(run, config.profile, start.run_dir))
        with failures.handling_failures(run, checkpointer):
            session.prepare_plugins()
            with waits_are_for("a step"):
                yield Loop(run, checkpointer)


def _place_for_fit(session: Session, start: RunStart, rewinds: bool, stack: ExitStack) -> Strategy:
    task, weights, path = session.task, session.weights, start.checkpoint
    edited = not rewinds and task.world.max([weights.were_edited()])[0]
    is_named = path and names_checkpoint(task.config) and path.name in str(task.config.resume)
    is_own = start.in_place or not names_checkpoint(task.config)
    goes_on = path is not None and is_own and not (rewinds or is_named)
    if goes_on and edited and start.run_dir != session.run_dir:
        raise ConfigError(
            f"the model's weights were changed since the last fit, and continuing {start.home} "
            "would undo that. To train from them, set config.run_dir to a new folder. To go on "
            f"without the change, set config.resume to {path}"
        )
    if goes_on and start.run_dir == session.run_dir and (edited or not session.failed_after):
        weights.keep_edits(start.saved)
    if path is None and session.failed_after and start.run_dir == session.run_dir and not edited:
        raise ConfigError(
            f"the last fit failed after {session.failed_after} steps, before its first checkpoint, "
            "and this one would start again from the weights that it left. Build the model and the "
            "trainer again; or set config.resume to the rescue checkpoint, if it made one."
        )
    # What a checkpoint has left out may have come from `init_from`.
    weights.loaded |= path is not None and not start.saved.get("frozen")
    task._treadle.earlier = EarlierJobs.of(start.saved)
    session.set_dtypes()
    strategy = session.place_modules(
        stack, None if path is None else lambda: with_stand_ins(start.saved, path)
    )

    def note_end(kind: type[BaseException] | None, *_: object) -> None:
        if session.run and session.finish_saving:  # The fit has got as far as training.
            session.failed_after = session.run.control.steps_taken if kind else 0
            mark_as_trained(task.model)
            with contextlib.suppress(RuntimeError):  # The device may be what has failed.
                weights.note_as_left(session.run.optimizers)

    stack.push(note_end)
    return strategy


def _leave_if_signalled(run: Run, kind: type[BaseException] | None, *_: object) -> None:
    """A signal may come after the loop has last looked, while the logs and the store are being
    closed.
    """
    if kind in (None, Restart) and run.control.signals.received:
        signals.leave(run.control.signals.received)


def build_run(
    session: Session,
    strategy: Strategy,
    valid_sets: dict[str, Reader],
    stack: ExitStack,
    always_measures: bool = False,
) -> Run:
    task, link = session.task, session.task._treadle
    config, state, world, modules = task.config, task.state, task.world, strategy.modules
    state.reset()
    stack.callback(setattr, state, "phase", None)
    if not task.model.training:  # Otherwise its submodules keep the modes they were given.
        task.model.train()

    reader, earlier = session.open_train_reader(), link.earlier
    if not (earlier.defaults.deals_batches or reader.shared):
        reader.is_dealt = False
    slicer = slicer_of(task)
    data = DataStream(
        reader,
        config,
        state,
        world.data,
        slicer.batch_weight,
        strategy.queues,
        earlier.defaults.read_ahead,
    )
    stack.callback(data.close)
    loaders.check_not_empty(reader, world.data)
    source = task.build_source(data, strategy, session.seed)
    length = link.length = source.measure(loaders.measure_run(config, reader, world.data))
    task.total_steps = length.total("steps")

    sets = list(valid_sets)
    monitored = link.monitored = Monitored(config, sets, _known_modes(task), earlier.modes)
    phases = _build_phases(task, strategy)
    own_step = task.step_scheduler if overrides(task, "step_scheduler") else None
    rules = SchedulerRules(own_step, length, monitored, earlier, link.is_shortened)
    adapters = _adapt_optimizers(phases, rules, strategy, stack)
    optimizers = link.optimizers = list(dict.fromkeys(adapters))
    schedules = Schedules(config.schedules, length, optimizers, task.scheduled)
    schedules.apply(state)
    ema = session.ema = _build_ema(task)
    for optimizer in optimizers:
        stack.callback(optimizer.switch, "eval")  # A fit leaves the weights that are meant for use.

    for_plateaus = [
        s.metric for optimizer in optimizers for s in optimizer.schedulers if s.on_plateau
    ]
    if valid_sets or task.valid_loader is None:  # A trial does without the sets.
        checks.check_validation(
            config, length, monitored, for_plateaus, earlier.defaults.refuses_idle
        )
    control = Control(config, state, world, Monitor(config, state, monitored, for_plateaus))
    link.requests = control.requests
    link.metrics.watch(control.monitor.training_values)
    hooks = Hooks(task, session.seed, control.sync)
    one_backward = len(phases) == 1 and not phases[0].has_closure
    if config.cuda_graph:
        _start_recording(strategy, stack)
    reducer = _build_reducer(task, strategy, reader, phases, one_backward)
    stack.callback(reducer.close)
    usual_weight = length.step_samples or 1
    batcher = MicroBatcher(source, strategy, reducer, slicer, usual_weight, not one_backward)
    stack.callback(batcher.free_device)

    runners = []
    job = Job(
        owner=task,
        plugins=plugins_of(task),
        requests=control.requests,
        data=data if source is data else None,
        is_at_start=lambda: (
            control.steps_taken == control.steps_without_loss and not earlier.has_split
        ),
        is_declared=slicer.is_users or any(plugin.makes_means for plugin in plugins_of(task)),
        has_hooks=bool(hooks),
        always_measures=always_measures,
        writers={},
    )
    hook = functools.partial(hooks.call, "before_update") if "before_update" in hooks else None
    for index, (phase, adapter) in enumerate(zip(phases, adapters, strict=True)):
        context = PhaseContext(
            phase=phase,
            is_only_phase=len(phases) == 1,
            config=config,
            state=state,
            strategy=strategy,
            batcher=batcher,
            optimizer=adapter,
            reducer=reducer,
            guard=Guard(phase.name, config, world.is_main, bool(modules.buffer_places)),
            buffers=BufferBackup(modules, world, config.distributed.buffers == "average"),
            seeds=PhaseSeeds(session.seed, state, (index, len(phases)), task.device),
            metrics=link.metrics,
            flags=control.flags,
            may_log=functools.partial(control.may_log, length),
        )
        runners.append(compose(context, job, hook))

    hook_effects = HookEffects(task, strategy, hooks, runners, schedules, length, ema)
    hook_effects.on_weights_loaded()
    if names := session.weights.take_earlier_copies():
        trained = {
            id(param)
            for optimizer in optimizers
            for param in optimizer.params
            if param.requires_grad
        }
        runners[0].once.append(refusing_those_left_behind(task, names, trained))
    twice = any(phase.double_backward for phase in phases)
    user = UserState(task, modules, optimizers)
    session.evaluator = Evaluator(
        task, strategy, hooks, ema, session.seed, twice, optimizers, True, user.noting_writes
    )
    session.run = Run(
        task=task,
        state=state,
        user=user,
        length=length,
        control=control,
        data=data,
        source=source,
        batcher=batcher,
        strategy=strategy,
        reducer=reducer,
        phases=runners,
        optimizers=optimizers,
        schedules=schedules,
        ema=ema,
        evaluator=session.evaluator,
        valid_sets=valid_sets,
        metrics=link.metrics,
        hooks=hooks,
        hook_effects=hook_effects,
        open_reader=session.open_train_reader,
    )
    return session.run


def _known_modes(task: Task) -> dict[str, str]:
    """A term of the loss falls, whatever its name. Torchmetrics' objects say which way they go."""
    metrics = {} if task.valid_loader is None else task.valid_metrics()
    told = {name: getattr(metric, "higher_is_better", None) for name, metric in metrics.items()}
    losses = getattr(task, "losses", None)
    terms = [
        *(losses if isinstance(losses, dict) else ()),
        *getattr(task.config, "loss_weights", ()),
    ]
    modes = {name: "max" if rises else "min" for name, rises in told.items() if rises is not None}
    return modes | dict.fromkeys(terms, "min")


def _build_phases(task: Task, strategy: Strategy) -> list[Phase]:
    passed, phases = task._treadle.passed, list[Phase]()
    passed.reset_attributes()
    sections = factory.with_frequencies(task.config.scheduler)
    refuses_idle = task._treadle.earlier.defaults.refuses_idle
    with checking_options(task, phases) if refuses_idle else contextlib.nullcontext():
        phases += checks.check_phases(task.phases(), task.config, task.world)
        if len(phases) == 1:
            passed.keep_edits(phases[0].optimizer)
        attach_schedulers(phases, task.build_scheduler, sections, task._treadle.earlier)
    if refuses_idle:
        passed.check_used(phases)
        check_methods(task)
        check_optimizer_attributes(task, phases)
    if len(phases) == 1:
        schedulers = [scheduler.scheduler for scheduler in phases[0].schedulers]
        task.optimizer, task.scheduler = (
            phases[0].optimizer,
            schedulers[0] if len(schedulers) == 1 else schedulers or None,
        )
    passed.note_attributes()
    if strategy.sharded:  # An optimiser may have been made before the model was sharded.
        for group in (group for phase in phases for group in phase.optimizer.param_groups):
            group["params"][:] = map(strategy.sharded.current, group["params"])
    return phases


def _start_recording(strategy: Strategy, stack: ExitStack) -> None:
    if backends.lookup(strategy.device, "CUDAGraph") and not strategy.sharded:
        from treadle.features.graph_recording import Recorder

        strategy.records = Recorder(strategy.device)
        stack.callback(strategy.records.free)
    elif strategy.world.is_main:
        cause = "the model is sharded" if strategy.sharded else f"the device is {strategy.device}"
        log.warning("cuda_graph is ignored, since %s.", cause)


def _build_reducer(
    task: Task, strategy: Strategy, reader: Reader, phases: list[Phase], one_backward: bool
) -> Reducer:
    own_backward, reducer = task.backward if overrides(task, "backward") else None, None
    if reader.deals_in_blocks:
        from treadle.features import same_bits

        reducer = same_bits.make_reducer(strategy, reader, phases, overrides(task, "build_source"))
    suits_ddp = one_backward and not own_backward and not has_sparse_gradients(task.model)
    optimizers = [member for phase in phases for member in members_of(phase.optimizer)]
    chosen = reducer or strategy.make_reducer(suits_ddp, optimizers)
    chosen.own_backward = own_backward
    return chosen


def _adapt_optimizers(
    phases: list[Phase], rules: SchedulerRules, strategy: Strategy, stack: ExitStack
) -> list[OptimizerAdapter]:
    """Give each phase an adapter. Phases that share an optimiser share its adapter."""
    adapters: dict[int, OptimizerAdapter] = {}
    for phase in phases:
        if id(phase.optimizer) not in adapters:
            adapter = OptimizerAdapter(phase, strategy.modules, rules)
            adapters[id(phase.optimizer)] = stack.enter_context(contextlib.closing(adapter))
    return [adapters[id(phase.optimizer)] for phase in phases]


def _build_ema(task: Task) -> Ema | None:
    if not task.config.ema:
        return None
    chosen = [plugin.ema_module(task) for plugin in plugins_of(task)]
    part = next((module for module in chosen if module is not None), task.model)
    return Ema(task.config.ema, task.model, part, task._treadle.earlier.defaults.ema_warms_up)


def compose(
    context: PhaseContext, job: Job, before_update: Callable[[], None] | None
) -> PhaseUpdate:
    owner = job.owner
    eager = EagerBackprop(
        context, context.strategy.wrap(owner.train_step), Weigher(context.strategy)
    )
    backprop: Backprop = eager
    if context.config.compile == "step":
        from treadle.features.compile import CompiledBackprop

        backprop = CompiledBackprop(eager, owner.scheduled)
    if context.strategy.records:
        from treadle.features.cuda_graph import RecordedBackprop

        backprop = RecordedBackprop(
            context, backprop, eager.weigher, job, before_update is not None
        )
    if context.reducer.is_ordered:
        from treadle.features.same_bits import AsLeaves

        backprop = AsLeaves(context, backprop)
    gradient, checks = _gradient(context, backprop), FirstUpdateChecks(eager, job)
    return PhaseUpdate(context, gradient, _apply(context, gradient, before_update), checks)


def _gradient(context: PhaseContext, backprop: Backprop) -> Gradient:
    gradient: Gradient = Accumulate(context, backprop)
    if context.phase.joint_loss is not None:
        from treadle.features.gradient_cache import CacheEmbeddings

        gradient = CacheEmbeddings(context)
    if context.config.on_oom != "raise":
        from treadle.features.oom import RetryOnOom

        gradient = RetryOnOom(context, gradient)
    strategy = context.strategy
    if strategy.world.size > 1 and not (strategy.sharded or context.phase.has_closure):
        from treadle.features.written_parameters import MergeWrites

        gradient = MergeWrites(context, gradient)
    return gradient


def _apply(
    context: PhaseContext, gradient: Gradient, before_update: Callable[[], None] | None
) -> Apply:
    apply = _unwatched(context, gradient, before_update)
    if context.config.watch:
        from treadle.features.layer_watch import LayerWatch

        apply = LayerWatch(context, apply, context.may_log)
        context.figures.append(apply.figures)
    return apply


def _unwatched(
    context: PhaseContext, gradient: Gradient, before_update: Callable[[], None] | None
) -> Apply:
    strategy, on_host = context.strategy, ApplyOnHost(context, before_update)
    if context.phase.has_closure:
        from treadle.features.closure import ApplyWithClosure

        return ApplyWithClosure(on_host, gradient)
    # A hook may change the gradient, and must not see a bad one.
    can_judge = strategy.queues and backends.has_float64(strategy.device) and not before_update
    can_judge &= not (strategy.kept or context.reducer.is_ordered)
    if can_judge and can_skip_on_device(context.optimizer.raw):
        from treadle.features.on_device import ApplyOnDevice

        return ApplyOnDevice(context)
    return on_host


def announce(run: Run, home: object) -> None:
    size, modules = run.task.world.size, run.strategy.modules
    trained = {id(p) for optimizer in run.optimizers for p in optimizer.params if p.requires_grad}
    sizes = {name: p.numel() for name, p in modules.parameters.items() if id(p) in trained}
    log.info(
        "Training %s of %s parameters (in %s) with %s, on %s%s. The run is in %s\n%s",
        f"{sum(sizes.values()):,}",
        f"{sum(param.numel() for param in modules.parameters.values()):,}",
        listing(dict.fromkeys(name.split(".")[0] for name in sizes)),
        " and ".join(dict.fromkeys(map(str, run.optimizers))),
        run.strategy.device,
        f" ({size} ranks, {run.reducer.name})" if size > 1 else "",
        home,
        "\n".join(f"  {name + ':':<11}{text}" for name, text in _decisions(run)),
    )
    if run.strategy.queues and (unfused := _could_be_fused(run)):
        log.info(
            "Your %s is not fused. With fused=True its update would take fewer kernels, and the "
            "host could queue it without waiting for the device.",
            unfused,
        )


def _could_be_fused(run: Run) -> str:
    """The optimisers that were made without a word on `fused` or `foreach`."""
    return " and ".join(
        {
            type(member).__name__: None
            for optimizer in run.optimizers
            for member in optimizer.members
            if not is_fused(member)
            and factory.can_fuse(type(member), run.task.model, optimizer.params)
            and member.defaults["fused"] is member.defaults["foreach"] is None
            and not member.defaults.get("dampening")
        }
    )


def _decisions(run: Run) -> Iterator[tuple[str, str]]:
    config, length, total = run.task.config, run.length, run.task.total_steps
    samples, each = length.step_samples, run.data.reader.batch_size
    if samples and each:
        parts = f", as {samples // each} batches of {each}" if samples != each else ""
        yield "Batch", f"{samples} samples in a step{parts}"
    else:
        yield "Batch", f"{config.accumulate * run.task.world.data.size} of the loader's in a step"
    widened = precision.widened(run.strategy.modules.submodules)
    yield "Precision", config.precision + ", with the trained parameters in fp32" * bool(widened)
    ends = " or ".join(f"{name} {amount:g}" for name, _, amount in limits(config))
    yield "Length", f"{total:,} steps, by {ends}" if total else ends
    lengths = {"step": total, "epoch": length.total("epochs")}
    schedules = [
        f"{scheduler}"
        + (f", {count:,} times" if (count := lengths.get(scheduler.frequency)) else "")
        for optimizer in run.optimizers
        for scheduler in optimizer.schedulers
        if scheduler.raw is not None
    ]
    schedules += [f"{name} {text}" for name, text in run.schedules.describe().items()]
    yield "Schedule", "; ".join(dict.fromkeys(schedules)) or "none"
    modes = run.control.monitor.modes().items()
    best = [f"the {'highest' if mode == 'max' else 'lowest'} {metric}" for metric, mode in modes]
    yield "Best", "; ".join(best) or "nothing is monitored"
