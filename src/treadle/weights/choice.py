"""Chooses and lends the weights for `validate`, `predict`, `test` and `save_pretrained`."""

import contextlib
import copy
import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.checkpoint.history import logged_rows
from treadle.checkpoint.run_folder import RESTART, find_start
from treadle.checkpoint.storage import Local, locate
from treadle.checkpoint.user_state import UserState
from treadle.data.by_length import ByLength
from treadle.data.loaders import named_sets, open_sets
from treadle.engine.hooks import plugins_of
from treadle.engine.session import Session
from treadle.errors import CheckpointError, ConfigError
from treadle.evaluation.evaluator import Evaluator
from treadle.loggers import progress
from treadle.loggers.dispatch import Loggers, make_loggers
from treadle.model import precision
from treadle.model.modules import checksums, frozen_parameters, unfolded
from treadle.optim.optimizer import evaluation_weights
from treadle.state import State
from treadle.system.snapshot import Snapshot
from treadle.task import Task
from treadle.weights import hugging_face
from treadle.weights.load import is_trained, mark_as_trained, resolve_weights
from treadle.weights.sources import AVERAGE, describe_weights, has_best, rank_state, read_source

log = logging.getLogger(__name__)
OF_THE_RUN = ("best", "last", AVERAGE)
#: A choice is one of those words, "current" or a path. None is the usual choice.
Choice = str | os.PathLike[str] | None


@contextlib.contextmanager
def evaluating(session: Session, choice: Choice, which: str = "best") -> Iterator[Evaluator]:
    """Give an evaluator with the chosen weights, which last for the block.

    Within a fit, this is the fit's own evaluator.
    """
    is_inner = session.evaluator is not None
    stays = choice is None and not is_inner and _is_untrained(session)
    content = _read(session, "best" if stays else choice, which)
    with contextlib.ExitStack() as stack:
        evaluator = session.evaluator or session.start_evaluating(stack, content, stays)
        if content is not None:
            undo = Snapshot() if stays else stack.enter_context(Snapshot())
            _load(session, content, undo, lent=not stays)
            evaluator = dataclasses.replace(evaluator, ema=None, optimizers=(), in_run=False)
        if stays:  # The weights now count like those that the user has loaded.
            mark_as_trained(session.task.model)
            if session.task.world.is_main:
                log.info(
                    "Loaded the weights of %s from %s.",
                    describe_weights(content or {}),
                    session.home,
                )
        if not is_inner:
            session.prepare_plugins()
        yield evaluator


def _is_untrained(session: Session) -> bool:
    """Whether the model is as it was built, and the trainer's folder holds a run."""
    task, home = session.task, session.home
    if home is None or task.config.resume in (False, RESTART) or is_trained(task.model):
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
    if not task.world.on_main(lambda: has_best(home)):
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
    content = read_source(source, which, session.task.world, choice == AVERAGE)
    return content | {"source": str(locate(source))}


def _load(session: Session, content: dict[str, Any], undo: Snapshot, lent: bool) -> None:
    task, origin = session.task, content["source"]
    assert session.strategy is not None
    user = session.run.user if session.run else UserState(task, session.strategy.modules)
    modes = unfolded(task.model)
    undo.on_restore(modes.restore)
    model = resolve_weights(content, task.model, origin)
    saved = rank_state(content, task.world.rank) | {"model": model}
    if lent:
        undo.on_restore(user.before_loading(saved).restore)
    for plugin in plugins_of(task):
        plugin.on_init_from(task, dict(content))
    user.scoring_parts(origin).load_state_dict(saved)
    user.lend_values(saved, undo, session.run is not None or session.weights.has_had_fit)
    if not lent:
        modes.restore()


@contextlib.contextmanager
def lent_weights(session: Session, choice: Choice) -> Iterator[str]:
    """Lend the chosen weights to the model.

    This needs no other rank, unless weights are to be loaded or the model is sharded.

    Gives a description of the weights.
    """
    may_load = choice is None and not is_trained(session.task.model)
    if session.evaluator is None and (may_load or not session.weights.are_settled()):
        with evaluating(session, choice):
            pass
    assert session.strategy is not None
    sharded, modules, ema = session.strategy.sharded, session.strategy.modules, session.ema
    if ema and session.evaluator is None:
        edited = session.weights.were_edited()
        ema = None if (session.task.world.max([edited])[0] if sharded else edited) else ema
    optimizers = session.run.optimizers if session.run else ()
    widened = precision.widened(modules.submodules)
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
            precision.narrow_again(modules.submodules, widened)
        yield _description(session, choice, content)


def _description(session: Session, choice: Choice, content: dict[str, Any] | None) -> str:
    if content is not None:
        which = f"{choice} " if choice in ("best", "last") else ""
        origin = describe_weights(content) if "step" in content else content["source"]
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


def score_test_set(session: Session, loaders: Any, choice: Choice, which: str) -> dict[str, float]:
    task = session.task
    # A lone loader goes by the validation set's name meanwhile, so that hooks find their metrics.
    set_names = list(named_sets(task.valid_loader))
    alias = (
        None if isinstance(loaders, Mapping) else set_names[0] if len(set_names) == 1 else "test"
    )
    with (
        evaluating(session, choice, which) as evaluator,
        open_sets({alias: loaders} if alias else loaders, task.world.data) as readers,
    ):
        scores = dataclasses.replace(evaluator, in_run=False).validate(readers, [])
    start = f"{alias}/" if alias else "test/"
    metrics = {f"test/{name.removeprefix(start)}": value for name, value in scores.items()}
    if session.run:
        session.run.metrics.add(metrics)
        session.run.metrics.flush()
    elif choice in OF_THE_RUN:  # Any other weights need not be the run's.
        try:
            _add_to_logs(session, metrics)
        except CheckpointError as error:
            if task.world.is_main:
                log.warning("The scores were not added to the run's logs: %s", error)
    return metrics


def _add_to_logs(session: Session, metrics: Mapping[str, float]) -> None:
    """Add metrics to a finished run's logs, at its last step."""
    config, world = session.task.config, session.task.world

    def write() -> None:
        step = max(
            [start.saved["step"], *(row["step"] for row in logged_rows(Local(start.run_dir)))]
        )
        with contextlib.closing(Loggers(State())) as loggers:
            chosen = make_loggers(config, only_adds=True)
            loggers.start(chosen, start.run_dir, start.saved["config"], step + 1)
            loggers.scalars(step, metrics)
        if start.mirror:
            start.mirror.send_logs()
            if not config.local_dir:
                stack.callback(shutil.rmtree, start.run_dir, ignore_errors=True)

    with contextlib.ExitStack() as stack:
        start = find_start(config, session.run_dir, session.seed, world, stack, True)
        world.on_main(write)


def save_pretrained(
    session: Session, folder: str | Path, merge: bool, choice: Choice, tokenizer: Any
) -> None:
    task, place = session.task, locate(folder)
    hugging_face.check_savable(task.model, merge)
    if tokenizer not in (None, False) and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(
            f"tokenizer must be a tokenizer or a processor, but is a {type(tokenizer).__name__}. "
            "Load it first, as with AutoTokenizer.from_pretrained."
        )
    processor = _collators_own(task) if tokenizer is None else tokenizer
    with progress.messages(verbose=task.config.progress != "off"):
        with lent_weights(session, choice or to_publish(session)) as which:
            task.world.on_main(lambda: hugging_face.save(task.model, place, merge, processor))
        if task.world.is_main:
            log.info("Wrote %s to %s.", which, place)
        if task.world.is_main and processor is None:
            log.warning(
                "%s has no tokenizer or processor from this run, which a pipeline needs. Pass "
                "tokenizer=, or tokenizer=False if the model takes none.",
                place,
            )


def _collators_own(task: Task) -> Any:
    """A processor comes first, since it holds its tokenizer."""
    loaders = [*named_sets(task.valid_loader).values()]
    train_loader = task.train_loader
    for loader in [
        *(train_loader.values() if isinstance(train_loader, dict) else [train_loader]),
        *loaders,
    ]:
        collator = getattr(loader, "collate_fn", None)
        collator = collator.collate_fn if isinstance(collator, ByLength) else collator
        given = getattr(collator, "keywords", {})  # A `functools.partial` has keywords.
        function = getattr(collator, "func", collator)
        owner = getattr(function, "__self__", function)  # The collator may be `tokenizer.pad`.
        held = [given.get(name, getattr(owner, name, None)) for name in ("processor", "tokenizer")]
        for candidate in [*held, owner]:
            if hasattr(candidate, "save_pretrained"):
                return candidate
    return None
