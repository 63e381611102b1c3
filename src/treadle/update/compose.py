"""Picks the pieces of a phase's update. Those that a plain run lacks are imported when used."""

from collections.abc import Callable
from typing import Any

from treadle.data.source import Window
from treadle.optim.ema import Ema
from treadle.optim.fusing import can_skip_on_device
from treadle.state import State
from treadle.system import backends
from treadle.update.counting import Counter
from treadle.update.pieces import Apply, Gradient, Pending, PhaseContext
from treadle.update.update import Accumulate, Eager, OnHost, Update


def compose(
    context: PhaseContext,
    train_step: Callable[[Any], Any],
    before_update: Callable[[], None] | None,
    *,
    state: State,
    scheduled: dict[str, Any],
    ema: Ema | None,
) -> Callable[[Window], Pending]:
    """The last three are for a compiled step, whose graph reads or moves them."""
    eager = Eager(context, context.strategy.wrap(train_step), Counter(context))
    gradient = _gradient(context, eager)
    apply = _apply(context, gradient, before_update)
    if context.config.compile == "step":
        from treadle.update import compiled

        backprop = compiled.Compiled(eager, scheduled)
        if not backprop.is_eager:
            return compiled.WholeStep(backprop, apply, state, ema, before_update is not None)
    return Update(context, gradient, apply)


def _gradient(context: PhaseContext, eager: Eager) -> Gradient:
    gradient: Gradient = Accumulate(context, eager, eager.counter)
    if context.phase.joint_loss is not None:
        from treadle.update.gradient_cache import CacheEmbeddings

        gradient = CacheEmbeddings(context)
    if context.config.on_oom != "raise":
        from treadle.update.out_of_memory import RetryOnOom

        gradient = RetryOnOom(context, gradient)
    return gradient


def _apply(
    context: PhaseContext, gradient: Gradient, before_update: Callable[[], None] | None
) -> Apply:
    strategy, on_host = context.strategy, OnHost(context, before_update)
    if context.phase.has_closure:
        from treadle.update.closure import WithClosure

        return WithClosure(on_host, gradient)
    # A hook may change the gradient, and must not see a bad one.
    can_judge = strategy.queues and backends.has_float64(strategy.device) and not before_update
    if can_judge and can_skip_on_device(context.optimizer.raw):
        from treadle.update.on_device import OnDevice

        return OnDevice(context)
    return on_host
