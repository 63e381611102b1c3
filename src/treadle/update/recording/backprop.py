"""The `Backprop` that decides, for each micro-batch, whether to replay, record or run eagerly."""

import contextlib
import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from treadle.compute.feeder import MicroBatch, Split
from treadle.errors import TreadleError
from treadle.system import places, torch_private
from treadle.update.pieces import Backprop, Owner, PhaseContext, Result
from treadle.update.recording import scene
from treadle.update.recording.gradients import Gradients
from treadle.update.recording.operators import CannotRecordError
from treadle.update.recording.recording import Pass, Recording, Stage
from treadle.update.recording.surroundings import Probe
from treadle.update.weighing import Weigher

log = logging.getLogger(__name__)
MOST_SHAPES = 32
#: For one shape: as many ways through the step's branches, and recordings that did not pay.
_MOST_BRANCHES, _MOST_WASTED = 6, 8
_FIRST_CHECK, _LONGEST_CHECK = 100, 1600


@dataclass
class _Shape:
    #: Eager passes in a row that have changed nothing in Python.
    quiet_passes: int = 0
    #: What the latest one has changed, and how many have changed something.
    written: Probe | None = None
    writing_passes: int = 0
    recordings: list[Recording] = field(default_factory=list)
    wasted: float = 0.0
    is_eager: bool = False
    #: Where a replay finds its batch.
    inputs: list[Tensor] | None = None


class Recorded:
    """`inner` is the eager or the compiled `Backprop`, which all of this must agree with."""

    def __init__(
        self,
        context: PhaseContext,
        inner: Backprop,
        weigher: Weigher,
        owner: Owner,
        has_hook: bool,
    ) -> None:
        self._context, self._inner, self._weigher, self._owner = context, inner, weigher, owner
        self._recorder, self._gradients = context.strategy.records, Gradients()
        self._stage = Stage(context, inner, owner, self._gradients)
        self._shapes: dict[Hashable, _Shape] = {}
        self._said: set[str] = set()
        # Inductor still tunes kernels in its second call, and that waits for the device.
        self._warm_up = 3 if context.strategy.is_compiled() else 1
        known = all(type(x).__module__.startswith("torch.") for x in context.optimizer.members)
        self._may_keep_gradients = has_hook or not known
        self._checked_at, self._check_after = owner.state.step, _FIRST_CHECK
        if context.phase.joint_loss:
            self._say("it has a joint loss")

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Result:
        result: Result = self._run(micro_batch, split, batch)
        optimizer = self._context.optimizer
        if micro_batch.last and (
            self._may_keep_gradients or any(map(torch_private.has_step_hooks, optimizer.members))
        ):
            self._gradients.release(optimizer.params)
        return result

    def _run(self, micro_batch: MicroBatch, split: Split, batch: Any) -> Any:
        if micro_batch.weight and not self._weigher.observe:
            try:
                one = Pass(micro_batch, split, batch, self._owner)
            except CannotRecordError as cause:
                self._say(str(cause))
            else:
                if (shape := self._shape(one.form)) and not shape.is_eager:
                    if recording := self._find(shape, one):
                        return recording.replay(one)
                    if shape.quiet_passes < self._warm_up:
                        return self._watch(shape, one)
        with self._recorder.warming_up():
            return self._inner(micro_batch, split, batch)

    def _shape(self, form: Hashable) -> _Shape | None:
        if form not in self._shapes and len(self._shapes) >= 8 * MOST_SHAPES:
            self._say("its batches keep taking new shapes. Pad them to a few")
            return None
        return self._shapes.get(form) or self._shapes.setdefault(form, _Shape())

    def _watch(self, shape: _Shape, one: Pass) -> Any:
        """A real pass. The first may fill a cache; one that goes on writing is not recorded."""
        context, earlier = self._context, shape.written
        seen = scene.Scene(self._owner, context.strategy.modules.submodules)
        can_trace = earlier and not context.strategy.is_compiled()
        with (
            self._recorder.warming_up(),
            seen.watching(False, context.config.compile == "step"),
            places.of_change(earlier[0]) if earlier and can_trace else _nowhere() as lines,
        ):
            result = self._inner(one.micro_batch, one.split, one.batch)
        shape.written = written = seen.written()
        shape.quiet_passes = 0 if written else shape.quiet_passes + 1
        shape.writing_passes += bool(written)
        if written and shape.writing_passes > 2:
            self._give_up(shape, f"it changes {written[2]}", *lines)
        elif cause := self._obstacle():
            self._give_up(shape, cause)
        return result

    def _obstacle(self) -> str | None:
        context = self._context
        if any(p.grad is not None and p.grad.is_sparse for p in context.optimizer.params):
            return "it has sparse gradients"
        if context.strategy.modules.synced_norms:
            return "SyncBatchNorm talks to other ranks"
        for name, module in context.strategy.modules.submodules.items():
            # Even an attempt would spoil that state.
            if isinstance(module, nn.RNNBase) and module.dropout and module.training:
                return f"cuDNN keeps the state of self.{name}'s dropout to itself"
        return None

    def _find(self, shape: _Shape, one: Pass) -> Recording | None:
        """One that may be replayed now, which is made if the time has come."""
        cause = "a failure to record another"
        for recording in shape.recordings:
            if cause := recording.trace.broken_by(one.values) or "":
                continue
            if changed := recording.read.change():
                cause = changed[2]
                shape.recordings, shape.quiet_passes, shape.writing_passes = [], 0, 0
                self._waste(shape, cause)
                return None
            if recording.failed:
                return None
            if recording.graph in self._recorder.graphs:
                shape.wasted = max(0.0, shape.wasted - 0.25)
                return self._checked(shape, recording, one)
            shape.recordings.remove(recording)
            cause = "a failure to record another"
            break
        is_again = shape.inputs is not None
        if shape.quiet_passes < self._warm_up or (is_again and self._waste(shape, cause)):
            return None
        if shape.inputs is None:
            if sum(x.inputs is not None for x in self._shapes.values()) >= MOST_SHAPES:
                self._give_up(
                    shape, f"its batches take over {MOST_SHAPES} shapes. Pad them to a few"
                )
                return None
            shape.inputs = one.new_inputs()
        return self._record(shape, one)

    def _waste(self, shape: _Shape, cause: str) -> bool:
        shape.wasted += 1
        if shape.wasted > _MOST_WASTED:
            self._give_up(shape, f"it would keep recording anew, for a change in {cause}")
        return shape.is_eager

    def _record(self, shape: _Shape, one: Pass) -> Recording | None:
        if cause := self._obstacle():
            self._give_up(shape, cause)
            return None
        assert shape.inputs is not None
        recording = self._stage.record(one, shape.inputs)
        shape.recordings = [recording, *shape.recordings[: _MOST_BRANCHES - 1]]
        if recording.failed:
            self._say(*recording.failed)
        return None if recording.failed else recording

    def _checked(self, shape: _Shape, old: Recording, one: Pass) -> Recording | None:
        """Now and then, see whether the step's Python would still queue the same."""
        step = self._owner.state.step
        if step < max(self._checked_at + self._check_after, old.step + _FIRST_CHECK):
            return old
        self._checked_at, self._check_after = step, min(2 * self._check_after, _LONGEST_CHECK)
        shape.recordings.remove(old)
        new = self._record(shape, one)
        if difference := old.difference(shape.recordings[0]) if shape.recordings else None:
            raise TreadleError(
                f"cuda_graph: train_step no longer does what was recorded at step {old.step}: "
                f"{difference}. It reads something that changes unseen, such as a global or the "
                "clock, so the steps since then may have used an old value. Keep that value in an "
                "attribute of the trainer, or set cuda_graph: false; and go back to a checkpoint "
                "from before the change."
            )
        return new

    def _give_up(self, shape: _Shape, cause: str, place: str | None = None) -> None:
        shape.is_eager, shape.recordings = True, []
        self._say(cause, place)

    def _say(self, cause: str, place: str | None = None) -> None:
        if cause not in self._said and self._context.strategy.world.is_main:
            place = place or places.of_function(self._owner.train_step)
            name = self._context.phase.name
            log.warning("cuda_graph: phase '%s' runs eagerly where %s (%s).", name, cause, place)
        self._said.add(cause)


def _nowhere() -> contextlib.AbstractContextManager[list[str]]:
    return contextlib.nullcontext([])
