"""Picks the pieces of a phase's update. Those that a plain run lacks are imported when used."""

from collections.abc import Callable

from treadle.optim.kernels import can_skip_on_device
from treadle.system import backends
from treadle.update.checks import Checks
from treadle.update.pieces import Apply, Backprop, Gradient, PhaseContext
from treadle.update.runner import PhaseRunner
from treadle.update.split_check import Job
from treadle.update.update import Accumulate, Eager, OnHost
from treadle.update.weighing import Weigher


def compose(
    context: PhaseContext, job: Job, before_update: Callable[[], None] | None
) -> PhaseRunner:
    owner = job.owner
    eager = Eager(context, context.strategy.wrap(owner.train_step), Weigher(context.strategy))
    backprop: Backprop = eager
    if context.config.compile == "step":
        from treadle.update.compiled import Compiled

        backprop = Compiled(eager, owner.scheduled)
    if context.strategy.records:
        from treadle.update.recording.backprop import Recorded

        backprop = Recorded(context, backprop, eager.weigher, job, before_update is not None)
    if context.reducer.is_ordered:
        from treadle.update.leaves import AsLeaves

        backprop = AsLeaves(context, backprop)
    gradient, checks = _gradient(context, backprop), Checks(eager, job)
    return PhaseRunner(context, gradient, _apply(context, gradient, before_update), checks)


def _gradient(context: PhaseContext, backprop: Backprop) -> Gradient:
    gradient: Gradient = Accumulate(context, backprop)
    if context.phase.joint_loss is not None:
        from treadle.update.gradient_cache import CacheEmbeddings

        gradient = CacheEmbeddings(context)
    if context.config.on_oom != "raise":
        from treadle.update.out_of_memory import RetryOnOom

        gradient = RetryOnOom(context, gradient)
    strategy = context.strategy
    if strategy.world.size > 1 and not (strategy.sharded or context.phase.has_closure):
        from treadle.update.written import MergeWrites

        gradient = MergeWrites(context, gradient)
    return gradient


def _apply(
    context: PhaseContext, gradient: Gradient, before_update: Callable[[], None] | None
) -> Apply:
    apply = _unwatched(context, gradient, before_update)
    if context.config.watch:
        from treadle.update.layer_watch import Watching

        apply = Watching(context, apply, context.may_log)
        context.figures.append(apply.figures)
    return apply


def _unwatched(
    context: PhaseContext, gradient: Gradient, before_update: Callable[[], None] | None
) -> Apply:
    strategy, on_host = context.strategy, OnHost(context, before_update)
    if context.phase.has_closure:
        from treadle.update.closure import WithClosure

        return WithClosure(on_host, gradient)
    # A hook may change the gradient, and must not see a bad one.
    can_judge = strategy.queues and backends.has_float64(strategy.device) and not before_update
    can_judge &= not (strategy.kept or context.reducer.is_ordered)
    if can_judge and can_skip_on_device(context.optimizer.raw):
        from treadle.update.on_device import OnDevice

        return OnDevice(context)
    return on_host
