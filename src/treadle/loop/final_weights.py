"""Which weights `validate`, `test`, `predict` and `eval_weights` use."""

import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from treadle.checkpoint import files, finding, weights
from treadle.checkpoint.folder import RESTART
from treadle.checkpoint.remote import locate
from treadle.compute import widening
from treadle.compute.modules import checksums, frozen_parameters, unfolded
from treadle.errors import ConfigError
from treadle.loop.evaluator import Evaluator
from treadle.loop.hooks import plugins_of
from treadle.loop.session import Session
from treadle.loop.user_state import UserState
from treadle.optim.optimizers import evaluation_weights
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)
OF_THE_RUN = ("best", "last", finding.AVERAGE)
#: One of those, "current" or a path. None is the usual choice.
Choice = str | os.PathLike[str] | None


@contextlib.contextmanager
def evaluating(session: Session, choice: Choice, which: str = "best") -> Iterator[Evaluator]:
    """Within a fit, this is the fit's own evaluator. Chosen weights last for the block."""
    is_inner = session.evaluator is not None
    stays = choice is None and not is_inner and _is_untrained(session)
    content = _read(session, "best" if stays else choice, which)
    with contextlib.ExitStack() as stack:
        evaluator = session.evaluator or session.start_evaluating(stack, content, stays)
        if content is not None:
            undo = Snapshot() if stays else stack.enter_context(Snapshot())
            _load(session, content, undo, lent=not stays)
            evaluator = dataclasses.replace(evaluator, ema=None, optimizers=(), in_run=False)
        if stays:  # Like weights that the user has loaded.
            weights.mark_as_trained(session.task.model)
            if session.task.world.is_main:
                log.info(
                    "Loaded the weights of %s from %s.",
                    finding.described(content or {}),
                    session.home,
                )
        if not is_inner:
            session.prepare_plugins()
        yield evaluator


def _is_untrained(session: Session) -> bool:
    """Whether the model is as it was built, and the trainer's folder holds a run."""
    task, home = session.task, session.home
    if home is None or task.config.resume in (False, RESTART) or weights.is_trained(task.model):
        return task.world.broadcast(False)

    def look() -> bool:
        folder = locate(home) / files.CHECKPOINTS
        holds_run = files.reading(folder, lambda: files.newest_first(folder))
        return bool(holds_run) and session.weights.are_as_built()

    return task.world.broadcast(task.world.is_main and look())


def to_publish(session: Session) -> Choice:
    """The run's best weights, unless the user has given the model others. None is those."""
    task, home = session.task, session.home
    if session.evaluator is not None or session.is_lending or home is None:
        return None
    if not session.weights.has_had_fit:
        return "best" if _is_untrained(session) else None
    if not task.world.on_main(lambda: finding.has_best(home)):
        return None
    if not task.world.max([not session.weights.are_as_left()])[0]:
        return "best"
    if task.world.is_main:
        log.warning(
            "The model has changed since its fit, so its weights are written as they stand. For "
            'the best ones, which test scores, pass weights="best".'
        )
    return None


def _read(session: Session, choice: Choice, which: str) -> dict[str, Any] | None:
    if choice is None or choice == "current":
        return None
    source: Any = choice
    if choice in OF_THE_RUN:
        source, which = session.home, "last" if choice == "last" else which
        if source is None:
            raise ConfigError(
                f"the {choice} weights are a run's. Call fit first, set run_dir, or choose "
                'weights="current".'
            )
    if session.run is not None and session.finish_saving is not None:
        session.finish_saving()
    content = finding.read_source(source, which, session.task.world, choice == finding.AVERAGE)
    return content | {"source": str(locate(source))}


def _load(session: Session, content: dict[str, Any], undo: Snapshot, lent: bool) -> None:
    task, origin = session.task, content["source"]
    assert session.strategy is not None
    user = session.run.user if session.run else UserState(task, session.strategy.modules)
    modes = unfolded(task.model)
    undo.on_restore(modes.restore)
    model = weights.resolve(content, task.model, origin)
    saved = finding.rank_state(content, task.world.rank) | {"model": model}
    if lent:
        undo.on_restore(user.before_loading(saved).restore)
    for plugin in plugins_of(task):
        plugin.on_init_from(task, dict(content))
    user.scoring_parts(origin).load_state_dict(saved)
    user.lend_values(saved, undo)
    if not lent:
        modes.restore()


@contextlib.contextmanager
def lent(session: Session, choice: Choice) -> Iterator[str]:
    """It needs no other rank, unless weights are to be loaded or the model is sharded.

    Gives a description of the weights.
    """
    may_load = choice is None and not weights.is_trained(session.task.model)
    if session.evaluator is None and (may_load or not session.weights.are_settled()):
        with evaluating(session, choice):
            pass
    assert session.strategy is not None
    sharded, modules, ema = session.strategy.sharded, session.strategy.modules, session.ema
    if ema and session.evaluator is None:
        edited = session.weights.were_edited()
        ema = None if (session.task.world.max([edited])[0] if sharded else edited) else ema
    optimizers = session.run.optimizers if session.run else ()
    widened = widening.widened(modules.submodules)
    content = _read(session, choice, "best")
    has_others = ema or content is not None or widened or any(x.with_modes for x in optimizers)
    frozen = [*frozen_parameters(modules.submodules).values()] if has_others and not sharded else []
    before = checksums(frozen)
    with contextlib.ExitStack() as stack:
        if content is not None:
            _load(session, content, stack.enter_context(Snapshot()), lent=True)
        else:
            stack.enter_context(evaluation_weights(optimizers))
            stack.enter_context(ema.apply() if ema else contextlib.nullcontext())
        stack.enter_context(modules.eval())
        # A validation in the block must take the weights as it finds them.
        for holder in filter(None, (session, session.evaluator)):
            stack.enter_context(Snapshot().attributes([(holder, "ema")]))
            vars(holder)["ema"] = None
        stack.enter_context(Snapshot().attributes([(session, "is_lending")]))
        session.is_lending = True
        if sharded:
            stack.enter_context(sharded.whole())
        elif has_others:
            sums = zip(frozen, before, checksums(frozen), strict=True)
            unchanged = {id(param) for param, old, new in sums if old == new}
            stack.enter_context(_copies(list(modules.submodules.values()), unchanged))
            widening.narrow_again(modules.submodules, widened)
        yield _description(session, choice, content)


def _description(session: Session, choice: Choice, content: dict[str, Any] | None) -> str:
    if content is not None:
        which = f"{choice} " if choice in ("best", "last") else ""
        origin = finding.described(content) if "step" in content else content["source"]
        return f"the {which}weights, of {origin},"
    if session.run or session.weights.are_as_left():
        return f"the last weights, of step {session.task.state.step},"
    return "the model's weights as they stand"


def _copies(modules: list[nn.Module], unchanged: set[int]) -> Snapshot:
    """Give them new tensors, so that a state dict or an export from the block keeps its values.

    Those whose ids are `unchanged` will keep theirs anyway, and share their memory.
    """
    places = [
        (module, name)
        for module in modules
        for kind in (module.named_parameters, module.named_buffers)
        for name, _ in kind(recurse=False, remove_duplicate=False)
    ]
    before, copies = Snapshot().attributes(places), {}
    for module, name in places:
        if id(tensor := getattr(module, name)) not in copies:
            copies[id(tensor)] = _copy_of(tensor, id(tensor) in unchanged)
        setattr(module, name, copies[id(tensor)])
    return before


def _copy_of(tensor: Tensor, is_unchanged: bool) -> Tensor:
    if is_unchanged:
        return nn.Parameter(tensor.data, requires_grad=False)
    return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()
