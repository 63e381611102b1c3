"""`cuda_graph: true`: decides for each micro-batch whether to replay, record or run eagerly."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import operator
import pickle
import random
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.data import batches
from treadle.engine.loss import MicroBatch, Split, Weigher
from treadle.engine.step import Backprop, PassResult, PhaseContext
from treadle.errors import TreadleError
from treadle.features.graph_recording import (
    CannotRecordError,
    LastingGradients,
    Pass,
    Recording,
    Shown,
    Withheld,
    cause_of,
)
from treadle.features.split_check import Job
from treadle.model.signatures import Signatures
from treadle.system import devices, seeding, torch_private
from treadle.system.rollback import HANDLES, CopyOnWrite, Rollback, slots_of
from treadle.system.snapshot import Snapshot, is_writable

log = logging.getLogger(__name__)
MOST_SHAPES = 32
#: Beyond two for each shape, so many recordings may be in vain. Four replays make up for one.
_MOST_WASTED = 6
_FIRST_CHECK, _LONGEST_CHECK = 100, 1600
#: A tensor of so many numbers is copied before a warm-up, and a larger one when it is written.
_SMALL = 2**18
#: A replay would not repeat what they do.
_ACTIONS = ("stop", "save", "log_images", "log_histogram", "log_text")
_SKIPPED = ("__", "_treadle", "train_loader", "valid_loader", "world")
_STATE = "self.state."
#: No step tells one of these from another by `is`.
_DATA = (int, float, str, list, tuple, dict, Tensor, np.ndarray)
#: One of the trainer's attributes, and the path to something within it.
Place = tuple[str, str]
_SCALARS = {int, float, str, bool, type(None)}
_NOT_ENTERED = (type, types.ModuleType, logging.Logger, DataLoader, Dataset, Signatures, Withheld)
_PICKLED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS: Any = (dict, list, set, deque, tuple, nn.Module)
_MANY_ITEMS, _ABSENT = 4096, object()


class Surroundings:
    """Remembers all that the attributes from `look` lead to, apart from what the device holds."""

    def __init__(self, look: Callable[[], dict[str, Any]], ignored: Iterable[Any]) -> None:
        self._look, self._attributes = look, look()
        #: Each object comes with its entries as they were. Only containers give a view that is
        #: quick to compare.
        self._containers: list[tuple[Any, dict[Any, Any], Place]] = []
        self._others: list[tuple[Any, dict[Any, Any], Place]] = []
        self.tensors, self._places = list[Tensor](), list[Place]()
        #: The attributes that are slow to compare; and those with state that cannot be seen.
        self.large, self.unseen = set[str](), dict[str, str]()
        seen = {id(value): value for value in ignored}
        for name, root in self._attributes.items():
            for value, path in (pending := [(root, name)]):
                if type(value) not in _SCALARS and id(value) not in seen:
                    seen[id(value)], inner = value, self._enter(value, name, path)
                    pending += [(x, _member(path, key)) for key, x in inner.items()]
        views = [_values(container) for container, _, _ in self._containers]
        self._views, self._empty = [x for x in views if x], [x for x in views if not x]
        self._items, self._lengths = [*chain(*self._views)], [*map(len, self._views)]
        self._addresses = torch_private.addresses(self.tensors)

    def _enter(self, value: Any, name: str, path: str) -> dict[Any, Any]:
        """Remember a value, and return those within it."""
        if isinstance(value, Tensor) and not value.is_cpu and value.layout is torch.strided:
            self.tensors.append(value)
            self._places.append((name, path))
        elif isinstance(value, _CONTAINERS):
            self._containers.append((value, inner := _entries(value), (name, path)))
            self.large |= {name} if len(inner) > _MANY_ITEMS else set()
            return inner
        elif isinstance(value, types.MethodType):
            return {None: value.__self__}
        elif isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, types.FunctionType):
            is_torchs = value.__globals__.get("__name__", "").startswith("torch.")
            return (
                {}
                if is_torchs
                else dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            )
        elif not (isinstance(value, _NOT_ENTERED) or type(value).__module__.startswith("torch._")):
            if inner := _entries(value):
                self._others.append((value, inner, (name, path)))
            attributes = getattr(value, "__dict__", {})
            self.large |= {name} if isinstance(value, np.ndarray) else set()
            if not any(isinstance(x, HANDLES) for x in (value, *attributes.values())):
                return inner | {(): attributes}
            self.unseen[name] = path
        return {}

    def changes(self) -> list[Place]:
        """List what has changed.

        This comes before every replay, so finding nothing takes little more than a few passes in C.
        """
        changed = [(name, name) for name in _changed(self._look(), self._attributes)]
        if (addresses := torch_private.addresses(self.tensors)) != self._addresses:
            changed += compress(self._places, map(operator.ne, addresses, self._addresses))
        now, is_alike = [*chain(*self._views)], [*map(len, self._views)] == self._lengths
        is_alike = is_alike and not any(chain(self._empty, map(operator.is_not, now, self._items)))
        for holder, before, (name, path) in self._others + ([] if is_alike else self._containers):
            changed += [(name, _member(path, key)) for key in _changed(_entries(holder), before)]
        self._items = self._items if changed else now
        return changed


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
        self._checked_at, self._check_after = job.owner.state.step, _FIRST_CHECK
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
                return self._replay(attempt, current)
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

    def _replay(self, attempt: _Attempt, current: Pass) -> PassResult | None:
        if (recording := attempt.recording) is None:
            return None
        step = self._owner.state.step
        if recording.graph not in self._recorder.graphs:
            is_hopeless = self._waste("the device has too little memory to keep its graphs")
            return None if is_hopeless else self._record_again(attempt, recording, current)
        if step >= max(self._checked_at + self._check_after, attempt.step + _FIRST_CHECK):
            self._checked_at, self._check_after = step, min(2 * self._check_after, _LONGEST_CHECK)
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
        for before, now in itertools.zip_longest(old.operators, new.operators):
            if before != now:
                raise _stale(attempt.step, f"it had {before}, and now has {now}")
        attempt.recording = new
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
            self._waste("it draws from a random generator on the CPU")
        elif cause := self._obstacle():
            self._waste(cause, float("inf"))
        # Inductor still tunes kernels in its second call, and that waits for the device.
        elif self._passes[self._key(current)] >= (3 if is_compiled else 1):
            recording = self._attempt(current, leaves, whole)
            if recording and not is_compiled:
                undo.restore()
                current.split.tally.update(tally)
                return recording.replay(current)
        return result

    def _attempt(
        self, current: Pass, leaves: list[Tensor], whole: Surroundings
    ) -> Recording | None:
        make = functools.partial(self._make, leaves, current)
        made, withheld = self._attributes.record(make, current.values, whole)
        if isinstance(made, str):
            self._say(made)
            # The error's frames may still hold that pass's activations, which eager passes need.
            devices.release_memory(self._context.strategy.device)
        recording = None if isinstance(made, str) else made
        watched, step = self._attributes.surroundings(withheld), self._owner.state.step
        self._attempts[self._key(current)] = _Attempt(recording, watched, withheld, leaves, step)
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


class GraphAttributes:
    """Decides which of the trainer's attributes a graph is keyed by.

    All of them count, apart from those that keep changing and that the step can be recorded
    without.
    """

    def __init__(self, owner: Any, plugins: list[Any]) -> None:
        self._owner = owner
        self._classes = [x for x in type(owner).__mro__ if not x.__module__.startswith("treadle.")]
        self._deciding = [plugin for plugin in plugins if plugin.branches(owner)]
        #: Treadle's own that keep changing. Their types are fixed, so no step tests those.
        self._own = {"self.optimizer", "self.scheduler", "self.callbacks"}
        self._own |= {_STATE + name for name in vars(owner.state) if name != "phase"}
        #: The user's that were seen to change; and all that the step has turned out to use.
        self.changing, self.needed = set[str](), set[str]()

    def flags(self) -> tuple[Any, ...]:
        """The trainer's flags.

        Each setting of them has graphs of its own, so they may switch to and fro.
        """
        flags = [(name, x) for name, x in vars(self._owner).items() if type(x) is bool]
        return *flags, *[plugin.branches(self._owner) for plugin in self._deciding]

    def _look(self, withheld: Collection[str]) -> dict[str, Any]:
        spaces = [*map(vars, self._classes[-2::-1]), vars(self._owner)]
        attributes = {
            f"self.{k}": x for s in spaces for k, x in s.items() if not k.startswith(_SKIPPED)
        }
        attributes |= {_STATE + name: x for name, x in vars(attributes.pop("self.state")).items()}
        for name in withheld:
            if _can_be_withheld(value := attributes.get(name)):
                attributes[name] = type(value) if isinstance(value, _DATA) else id(value)
        return attributes | {"a hook for all modules": torch_private.GLOBAL_HOOKS}

    def surroundings(self, withheld: Collection[str] = ()) -> Surroundings:
        ignored = self._owner, self._owner.scheduled, self._owner._treadle, *self._deciding
        return Surroundings(functools.partial(self._look, withheld), ignored)

    def record(
        self, make: Callable[[Shown], Recording], values: Collection[str], whole: Surroundings
    ) -> tuple[Recording | str, set[str]]:
        """A recording or why there is none, and what it was made without."""
        while True:
            optional = {*self._own, *self.changing, *whole.large, *values} - self.needed
            users, withheld = optional - self._own - whole.unseen.keys(), optional | {*whole.unseen}
            try:
                made = self.record_without(withheld, make, whole.unseen)
                # A test of a value's type is no use of it, but shows in what the step then does.
                real = self.record_without(withheld - users, make) if users else made
                if made.operators == real.operators:
                    return made, withheld
                self.needed |= users
            except Exception as error:
                # If the error is the step's own, an eager pass raises it again.
                if not optional & self.needed:
                    return cause_of(error), withheld

    def record_without(
        self, withheld: set[str], make: Callable[[Shown], Recording], unseen: Any = ()
    ) -> Recording:
        """Record with a stand-in for each withheld attribute, and leave all attributes as they
        were.
        """
        withheld, causes = withheld | {f"self.{name}" for name in _ACTIONS}, []

        def refuse(name: str) -> None:
            self.needed.add(name)
            used = f"{unseen[name]}, whose state cannot be seen" if name in unseen else name
            causes.append(f"it uses {used}")  # The step may catch the error.
            raise CannotRecordError(causes[0])

        def shown(name: str, value: Any) -> Any:
            is_withheld = name in withheld and _can_be_withheld(value)
            return Withheld(functools.partial(refuse, name)) if is_withheld else value

        owner, attributes = self._owner, vars(self._owner)
        with Snapshot().on_restore(Rollback([owner]).restore):
            names = [name for name in dir(owner) if f"self.{name}" in withheld]
            attributes |= {name: shown(f"self.{name}", getattr(owner, name)) for name in names}
            counters = {name: shown(_STATE + name, x) for name, x in vars(owner.state).items()}
            attributes["state"] = dataclasses.replace(owner.state, **counters)
            before, made = self.surroundings(), make(shown)
            causes += [f"it changes {path}" for _, path in before.changes()]
        if causes:
            raise CannotRecordError(causes[0])
        return made


def _can_be_withheld(value: Any) -> bool:
    """Nothing can stand in for the others in a test with `is`."""
    return value is not None and type(value) is not bool


def _values(container: Any) -> Any:
    container = vars(container) if isinstance(container, nn.Module) else container
    return dict.values(container) if isinstance(container, dict) else container


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, nn.Module):
        return torch_private.read_by_forward(holder)
    if isinstance(holder, _CONTAINERS):
        return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))
    if isinstance(holder, types.CellType):  # A variable of a closure, which may be empty.
        return dict(zip([None], gc.get_referents(holder), strict=False))
    if isinstance(holder, Tensor):
        return {None: hash(torch_private.version(holder))}
    holder = holder.get_state().numpy() if isinstance(holder, torch.Generator) else holder
    return {None: hash(pickle.dumps(holder))} if isinstance(holder, _PICKLED) else slots_of(holder)


def _changed(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    pairs = [(key, now.get(key, _ABSENT), before.get(key, _ABSENT)) for key in before | now]
    return [k for k, a, b in pairs if not (a is b or (type(a) is type(b) in _SCALARS and a == b))]


def _member(path: str, key: Any) -> str:
    is_shown = isinstance(key, str | int) and key not in ("_modules", "_parameters", "_buffers")
    return f"{path}.{key}" if is_shown else path
