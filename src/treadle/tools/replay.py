"""Repeating one step of a stored run, to look at it."""

import contextlib
import dataclasses
import logging
import math
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from treadle.checkpoint import files
from treadle.checkpoint.history import logged_rows
from treadle.checkpoint.identity import Identity
from treadle.checkpoint.manager import Checkpointer
from treadle.checkpoint.run_folder import RunStart
from treadle.checkpoint.storage import Local, Location, locate
from treadle.config.edits import EarlierJobs
from treadle.data import batches
from treadle.data.by_length import Pieces
from treadle.data.stream import Window
from treadle.engine.loop import Loop
from treadle.engine.run import Run
from treadle.engine.session import Session
from treadle.engine.step import PhaseUpdate
from treadle.errors import CheckpointError, ConfigError, DivergedError, listing
from treadle.system import trees
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import local
from treadle.tools import trials
from treadle.weights.load import is_trained


@dataclasses.dataclass(frozen=True)
class Replay:
    step: int
    #: The dataset indices of all ranks' samples, in order. A stream has none.
    indices: list[Any]
    #: The loss and the reason are those of the first phase that was skipped, or else of the first
    #: phase.
    loss: float
    skip_reason: str | None
    #: The name, within the model, of the first module whose output or gradient was not finite.
    first_nonfinite: str | None
    #: The indices of those samples that themselves hold a value that is not finite.
    nonfinite_samples: list[Any]
    #: This rank's batches, as the loader gave them.
    batches: list[Any] = dataclasses.field(repr=False)

    @property
    def batch(self) -> Any:
        """The step's one batch, or a list if it has several."""
        return self.batches[0] if len(self.batches) == 1 else self.batches

    def __str__(self) -> str:
        skipped = f", and it is skipped because {self.skip_reason}" if self.skip_reason else ""
        lines = [f"Step {self.step}: the loss is {self.loss:.6g}{skipped}."]
        lines += [f"  Dataset indices: {listing(self.indices, 64)}"] * bool(self.indices)
        if self.nonfinite_samples:
            lines.append(f"  Samples that are not finite: {listing(self.nonfinite_samples)}")
        if self.first_nonfinite is not None:
            lines.append(
                f"  First module that is not finite: {f'model.{self.first_nonfinite}'.rstrip('.')}"
            )
        return "\n".join(lines)


class _Done(BaseException):
    """Leaves the loop, with the report."""


def replay(session: Session, step: int, debug: bool) -> Replay:
    task, config = session.task, session.task.config
    if session.home is None or type(step) is not int or step < 0:
        raise ConfigError("replay needs a step's number, from 0, and the run's folder in run_dir.")
    home = locate(session.home)
    path, is_earlier = task.world.on_main(lambda: _nearest(home / files.CHECKPOINTS, step))
    saved = task.world.jointly(lambda: files.read_checkpoint(path))
    if not is_earlier and is_trained(task.model):
        raise CheckpointError(
            f"{home} has no checkpoint from before step {step}, and this model has been trained "
            "since. Build the model and the trainer again, and replay starts from the beginning."
        )
    changed = {"resume": True, "compile": False, "cuda_graph": False, "progress": "off"}
    with contextlib.ExitStack() as stack:
        undo = stack.enter_context(Snapshot().attributes((config, name) for name in changed))
        undo.attributes([(session, "seed")]).entries(vars(task._treadle))
        vars(config).update(changed)
        session.seed = saved["config"]["seed"]
        task._treadle.earlier = EarlierJobs.of(saved)
        run = stack.enter_context(trials.building(session, validates=True))
        if (before := saved["facts"]["global_batch"]) != run.length.step_samples:
            raise ConfigError(
                f"the run had {before} samples in a step, and this has {run.length.step_samples}. "
                "Replay it on as many ranks as it had."
            )
        scratch = Path(task.world.broadcast(stack.enter_context(tempfile.TemporaryDirectory())))
        (scratch / files.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        start = RunStart(
            scratch, None, None, session.seed, *((path, saved) if is_earlier else (None, {}))
        )
        in_home = start._replace(run_dir=home.path) if isinstance(home, Local) else start
        logger = logging.getLogger("treadle")  # The run has said all that before.
        undo.on_restore(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        checkpointer = Checkpointer(run, start, Identity(run, in_home, None), None)
        vars(checkpointer.store)["save"] = lambda *_, **__: None
        stack.push(checkpointer.close)
        run.before_step.append(
            lambda: _watch(run, stack, debug) if run.state.step == step else None
        )
        try:
            Loop(run, checkpointer).train()
        except _Done as done:
            if not is_earlier:
                _check_beginning(run, home)
            report: Replay = done.args[0]
            return report
        except DivergedError as error:
            raise CheckpointError(
                f"the run diverges at step {run.state.step}, and {home} has no checkpoint between "
                f"that and step {step}. To replay what follows a rewind, set keep_every."
            ) from error
        raise ConfigError(f"the run ends after {run.state.step} steps, so it has no step {step}.")


def _nearest(folder: Location, step: int) -> tuple[Location, bool]:
    """The latest checkpoint from before the step; or else any, for the run's description."""
    candidates = [
        (files.step_of(path.name) or 0, True, path) for path in files.newest_first(folder)
    ]
    candidates += [
        (int(path.name[-11:-3]), False, path) for path in folder.matching(files.BEFORE_SKIPS)
    ]
    if not candidates:
        raise CheckpointError(f"{folder} has no checkpoint, so there is no run to replay.")
    earlier = sorted(
        [candidate for candidate in candidates if candidate[0] <= step],
        key=lambda candidate: candidate[:2],
    )
    return (earlier[-1][2], True) if earlier else (candidates[0][2], False)


def _check_beginning(run: Run, home: Location) -> None:
    logged = {row["step"]: row for row in run.task.world.on_main(lambda: logged_rows(home))}
    for row in run.metrics.history():
        for name in [name for name in row if name.endswith("/loss")]:
            if not math.isclose(
                row[name], logged.get(row["step"], {}).get(name) or row[name], rel_tol=1e-2
            ):
                raise CheckpointError(
                    f"{home} has no checkpoint from before that step, and from the beginning this "
                    f"trainer gets another {name} at step {row['step']}. Build its model as the "
                    "run's was, with the same seed."
                )


def _watch(run: Run, stack: contextlib.ExitStack, debug: bool) -> None:
    """The step that is about to begin ends the replay."""
    tracer, phase = _Tracer(run.task.model, stack), next(x for x in run.phases if x.is_due())
    as_loaded: list[Any] = []

    def note_batches() -> None:
        as_loaded.extend(batches.clone(loaded.batch) for loaded in phase.window.loaded)
        if debug:
            breakpoint()

    def commit(window: Window, updated: list[PhaseUpdate]) -> None:
        outcomes = [phase.read_outcome() for phase in updated]
        outcome = next((outcome for outcome in outcomes if outcome.skip_reason), outcomes[0])
        is_finite = math.isfinite(outcome.loss + outcome.grad_norm)
        name = None if is_finite else tracer.culprit(updated)
        local_batches = [
            (turn, loaded.indices or [], _nonfinite_rows(batch, loaded.indices or []))
            for turn, loaded, batch in zip(window.turns, window.loaded, as_loaded, strict=False)
        ]
        everyones = run.task.world.data.gather((local_batches, name, tracer.in_forward is not None))
        in_order = sorted(
            [entry for theirs, _, _ in everyones for entry in theirs], key=lambda x: x[0]
        )
        names = [
            x for _, x, _ in sorted(everyones, key=lambda entry: not entry[2]) if x is not None
        ]
        indices = [index for _, of_batch, _ in in_order for index in of_batch]
        spoilt = [index for _, _, of_batch in in_order for index in of_batch]
        facts = outcome.loss, outcome.skip_reason, next(iter(names), None)
        raise _Done(Replay(run.state.step, indices, *facts, spoilt, as_loaded))

    phase.once.append(note_batches)
    vars(run)["commit"] = commit


def _nonfinite_rows(batch: Any, indices: list[Any]) -> list[Any]:
    if type(batch) is Pieces and indices:
        pieces = zip(batch.batches, batch.rows, strict=True)
        rows = sorted(
            row for piece, piece_rows in pieces for row in _nonfinite_rows(piece, piece_rows)
        )
        return [indices[row] for row in rows]
    tensors = [x for x in _tensors(batch) if x.ndim and len(x) == len(indices)]
    return [index for row, index in enumerate(indices) if any(_is_bad(x[row]) for x in tensors)]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]


def _is_bad(tensor: Tensor) -> bool:
    return not local(tensor).isfinite().all()


class _Tracer:
    """Notes the first output that is not finite, and the first such gradient."""

    def __init__(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        self._model = model
        self.in_forward: str | None = None
        #: The module that made the first tensor with such a gradient, and a module that took that
        #: tensor.
        self._maker: str | None = None
        self._taker: str | None = None
        self._first: Tensor | None = None
        for name, module in model.named_modules():
            if not isinstance(module, ScriptModule):
                hook = module.register_forward_hook(lambda *given, n=name: self._after(n, *given))
                stack.enter_context(hook)

    def _after(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs = _tensors(output)
        if self.in_forward is None and any(map(_is_bad, outputs)):
            self.in_forward = name
        is_layer = not any(module.children())
        taken = [x for x in _tensors(inputs) if is_layer and not any(x is y for y in outputs)]
        for role, tensors in (("_maker", outputs), ("_taker", taken)):
            for tensor in [x for x in tensors if x.grad_fn is not None]:
                tensor.register_hook(lambda grad, r=role: self._note(r, name, grad))

    def _note(self, role: str, name: str, grad: Tensor | None) -> None:
        if grad is not None and (self._first is grad or (self._first is None and _is_bad(grad))):
            self._first = grad
            setattr(self, role, name if getattr(self, role) is None else getattr(self, role))

    def culprit(self, phases: list[PhaseUpdate]) -> str | None:
        names = {
            id(param): name.rpartition(".")[0] for name, param in self._model.named_parameters()
        }
        owners = [
            names.get(id(param))
            for phase in phases
            for param, grad in zip(phase.context.optimizer.params, phase.gradients, strict=False)
            if grad is not None and _is_bad(grad.to_dense() if grad.is_sparse else grad)
        ]
        suspects = [self.in_forward, self._taker, self._maker, *reversed(owners)]
        return next((name for name in suspects if name is not None), None)
