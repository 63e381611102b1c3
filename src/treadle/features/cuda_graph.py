"""`cuda_graph: true`: decides for each micro-batch whether to replay, record or run eagerly."""

import contextlib
import functools
import logging
import math
import pickle
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batches
from treadle.engine.loss import MicroBatch, Split, Weigher
from treadle.engine.step import Backprop, PassResult, PhaseContext
from treadle.errors import TreadleError
from treadle.features.graph_attributes import GraphAttributes, Surroundings
from treadle.features.graph_recording import (
    CannotRecordError,
    LastingGradients,
    Pass,
    Recording,
    Shown,
    cause_of,
)
from treadle.features.split_check import Job
from treadle.system import devices, seeding
from treadle.system.rollback import CopyOnWrite, memory_of
from treadle.system.snapshot import Snapshot, is_writable

log = logging.getLogger(__name__)
MOST_SHAPES = 32
#: Beyond two for each shape, so many recordings may be in vain. Four replays make up for one.
_MOST_WASTED = 6
#: The steps until a graph's first check, and the most between two checks.
_FIRST_CHECK, _LONGEST_CHECK = 100, 1600
#: A tensor of so many numbers is copied before a warm-up, and a larger one when it is written.
_SMALL = 2**18
_DRAWS = "it draws from a random generator on the CPU"


@dataclass
class _Attempt:
    """The outcome of trying to record. It holds for as long as its surroundings do not change."""

    recording: Recording | None
    surroundings: Surroundings
    withheld: set[str]
    #: The tensors that may get a gradient.
    leaves: list[Tensor]
    step: int


class RecordedBackprop:
    """`inner` is the eager or the compiled `Backprop`."""

    def __init__(
        self, context: PhaseContext, inner: Backprop, weigher: Weigher, job: Job, has_hook: bool
    ) -> None:
        self._context, self._inner, self._weigher, self._owner = context, inner, weigher, job.owner
        self._recorder, self._attributes = (
            context.strategy.records,
            GraphAttributes(job.owner, job.plugins),
        )
        self._kept = LastingGradients()
        self._attempts: dict[Hashable, _Attempt] = {}
        self._passes, self._said = Counter[Hashable](), set[str]()
        self._wasted, self._eager_until = 0.0, 0
        known = all(type(x).__module__.startswith("torch.") for x in context.optimizer.members)
        self._may_keep_gradients = has_hook or not known
        #: For each key, the step of its next check and the steps from the last to that one. They
        #: outlast a recording, or one that is often replaced would never be checked.
        self._checks: dict[Hashable, tuple[int, int]] = {}
        if context.phase.joint_loss:
            self._say("it has a joint loss")

    def __call__(self, micro_batch: MicroBatch, split: Split, batch: Any) -> PassResult:
        result, is_eager = None, self._owner.state.step < self._eager_until
        if micro_batch.weight and not (is_eager or self._weigher.observe):
            try:
                result = self._run(Pass(micro_batch, split, batch, self._owner.scheduled))
            except CannotRecordError as cause:
                self._say(str(cause))
        if result is None:
            self._recorder.make_room()
            with self._recorder.on_stream():
                result = self._inner(micro_batch, split, batch)
        may_keep = self._may_keep_gradients or any(self._context.optimizer.step_hooks)
        if may_keep and micro_batch.last:
            self._kept.release()
        return result

    def _key(self, current: Pass) -> Hashable:
        needed = [x for name, x in current.values.items() if name in self._attributes.needed]
        return current.form, self._weigher.basis, self._attributes.flags(), *needed

    def _run(self, current: Pass) -> PassResult | None:
        """Replay or record a pass. Returns None if it has to run eagerly."""
        if attempt := self._attempts.get(key := self._key(current)):
            if not (changes := attempt.surroundings.changes()):
                return self._replay(key, current)
            self._attributes.changing |= {name for name, _ in changes}
            del self._attempts[key]
            self._passes[key] = 0
            if self._waste(f"it would keep recording anew, for a change in {changes[0][1]}"):
                return None
        elif len(self._attempts) >= MOST_SHAPES:
            names = ", ".join(self._attributes.needed & current.values.keys())
            cause = f"values of {names}" if names else "shapes. Pad them to a few"
            raise CannotRecordError(f"its batches have over {MOST_SHAPES} {cause}")
        return self._record(current)

    def _replay(self, key: Hashable, current: Pass) -> PassResult | None:
        attempt, step = self._attempts[key], self._owner.state.step
        if (recording := attempt.recording) is None:
            return None
        if recording.graph not in self._recorder.graphs:
            is_hopeless = self._waste("the device has too little memory to keep its graphs")
            return None if is_hopeless else self._record_again(attempt, recording, current)
        due, interval = self._checks[key]
        if step >= due and step > attempt.step:  # Nothing can have changed within its own step.
            interval = min(2 * interval, _LONGEST_CHECK)
            self._checks[key] = step + interval, interval
            return self._record_again(attempt, recording, current)
        self._wasted = max(0.0, self._wasted - 0.25)
        return recording.replay(current)

    def _record_again(self, attempt: _Attempt, old: Recording, current: Pass) -> PassResult | None:
        """The step's Python must queue the same as before, or it reads something unseen."""
        make = functools.partial(self._make, attempt.leaves, current)
        try:
            new = self._attributes.record_without(attempt.withheld, make)
        except Exception as error:
            if devices.is_out_of_memory(error):
                return None
            raise _stale(attempt.step, cause_of(error)) from error
        if difference := old.difference(new):
            raise _stale(attempt.step, difference)
        attempt.recording, new.outside = new, old.outside  # One recording alone cannot find those.
        return new.replay(current)

    def _make(self, leaves: list[Tensor], current: Pass, shown: Shown) -> Recording:
        arguments = self._context, self._inner, self._kept, leaves, current, shown
        if self._recorder.graphs:
            with contextlib.suppress(torch.OutOfMemoryError):
                return Recording(*arguments)
            self._recorder.free()  # A new pool has no blocks of the wrong sizes.
        return Recording(*arguments)

    def _record(self, current: Pass) -> PassResult:
        """Warm up, record, and replay. The warm-up is the real pass if there is no recording."""
        whole, drawn = self._attributes.surroundings(), seeding.host_state()
        trained = self._context.optimizer.trainable()
        leaves = [
            *dict.fromkeys(x for x in trained + whole.tensors if x.requires_grad and x.is_leaf)
        ]
        self._may_keep_gradients |= len(leaves) > len(trained)
        # Compiled code writes to tensors unseen, but a graph of it has the same kernels anyway.
        is_compiled, tally = self._context.strategy.is_compiled(), dict(current.split.tally)
        result, undo = self._warm_up(current, [] if is_compiled else whole.tensors, leaves)
        self._passes[self._key(current)] += 1
        if changes := whole.changes():  # The step may only have filled a cache.
            self._waste(f"it changes {changes[0][1]}")
        elif seeding.host_state() != drawn:
            self._waste(_DRAWS)
        elif cause := self._obstacle():
            self._waste(cause, math.inf)  # Another try would meet the same obstacle.
        # Inductor still tunes kernels in its second call, and that waits for the device.
        elif self._passes[self._key(current)] >= (3 if is_compiled else 1):
            recording = self._attempt(current, leaves, whole)
            # What the warm-up wrote to a global tensor could not be taken back.
            if recording and not (is_compiled or recording.outside):
                undo.restore()
                current.split.tally.update(tally)
                return recording.replay(current)
        return result

    def _attempt(
        self, current: Pass, leaves: list[Tensor], whole: Surroundings
    ) -> Recording | None:
        make = functools.partial(self._make, leaves, current)
        # These are not watched in the warm-up, when a thread that loads data may still be drawing.
        drawn = pickle.dumps(generators := seeding.host_generators())
        made, withheld = self._attributes.record(make, current.values, whole)
        if pickle.dumps(generators) != drawn:
            self._waste(_DRAWS)
            return None
        if isinstance(made, str):
            self._say(made)
            # The error's frames may still hold that pass's activations, which eager passes need.
            devices.release_memory(self._context.strategy.device)
        recording = None if isinstance(made, str) else made
        watched, step = self._attributes.surroundings(withheld), self._owner.state.step
        if recording:  # The periodic check is for the tensors that nothing else watches.
            known = {*map(memory_of, watched.tensors), *self._kept.memories()}
            recording.outside = {
                n: x for n, x in recording.outside.items() if x.address not in known
            }
        key = self._key(current)
        self._attempts[key] = _Attempt(recording, watched, withheld, leaves, step)
        self._checks.setdefault(key, (step + _FIRST_CHECK, _FIRST_CHECK))
        return recording

    def _warm_up(
        self, current: Pass, tensors: list[Any], leaves: list[Tensor]
    ) -> tuple[PassResult, Snapshot]:
        """An eager pass, and the way to take back what it does on the device."""
        writes = CopyOnWrite([*tensors, *(p.grad for p in leaves if p.grad is not None)])
        undo = (
            Snapshot().generators(self._context.strategy.device).on_restore(writes.restore_tensors)
        )
        undo.attributes((leaf, "grad") for leaf in leaves)
        # Torch does not tell of BatchNorm's writes to its statistics.
        small = [x for x in tensors if x.numel() <= _SMALL and not isinstance(x, nn.Parameter)]
        undo.values(filter(is_writable, small))
        try:
            with self._recorder.on_stream(), writes if tensors else contextlib.nullcontext():
                return self._inner(
                    current.micro_batch, current.split, batches.clone(current.batch)
                ), undo
        except RuntimeError as error:
            if not (tensors and self._recorder.graphs and devices.is_out_of_memory(error)):
                raise
        self._recorder.free()  # The graphs' pool has held the memory.
        devices.release_memory(self._context.strategy.device)
        undo.restore()
        return self._warm_up(current, tensors, leaves)

    def _obstacle(self) -> str | None:
        modules = self._context.strategy.modules
        if any(p.grad is not None and p.grad.is_sparse for p in self._context.optimizer.params):
            return "it has sparse gradients"
        for name, module in modules.submodules.items():
            # Even an attempt would spoil that state.
            if isinstance(module, nn.RNNBase) and module.dropout and module.training:
                return f"cuDNN keeps the state of self.{name}'s dropout to itself"
        return "SyncBatchNorm talks to other ranks" if modules.synced_norms else None

    def _waste(self, cause: str, amount: float = 1.0) -> bool:
        """Count a recording that has not paid. Returns whether the phase now runs eagerly."""
        self._wasted += amount
        if gives_up := self._wasted > _MOST_WASTED + 2 * min(len(self._passes), MOST_SHAPES):
            # The step may settle down later.
            self._eager_until = 2 * self._owner.state.step + _FIRST_CHECK
            self._wasted, self._attempts, self._passes = 0.0, {}, Counter()
            self._recorder.free()
            self._say(cause)
        return gives_up

    def _say(self, cause: str) -> None:
        if cause not in self._said and self._context.strategy.world.is_main:
            name = self._context.phase.name
            log.warning("cuda_graph: phase '%s' runs eagerly where %s.", name, cause)
        self._said.add(cause)


def _stale(step: int, difference: str) -> TreadleError:
    return TreadleError(
        f"cuda_graph: train_step no longer does what was recorded at step {step}: {difference}. It "
        "reads something that changes unseen, such as a global or the clock, so the steps since "
        "then may have used an old value. Keep that value in an attribute of the trainer, or set "
        "cuda_graph: false; and go back to a checkpoint from before the change."
    )
