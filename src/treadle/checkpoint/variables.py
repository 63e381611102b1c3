"""Finds and saves the plain attributes that a run changes."""

import contextlib
import functools
import io
import itertools
import logging
import re
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdRef

from treadle.checkpoint import attributes
from treadle.checkpoint.attributes import is_stateful
from treadle.checkpoint.plain_values import (
    CONTAINERS,
    GENERATORS,
    SCALARS,
    NotPlainError,
    checksum,
    decode,
    encode,
    has_grown,
    hold,
    is_plain_kind,
    outline,
    private_outline,
    size_of,
    writes,
)
from treadle.data.sampling import nested_datasets
from treadle.errors import listing
from treadle.model.modules import Modules
from treadle.secrets import is_secret
from treadle.system import torch_private, trees
from treadle.system.rollback import slots_of
from treadle.system.snapshot import Snapshot
from treadle.task import Task

log = logging.getLogger(__name__)
#: An owner's name, and its attribute's.
Place = tuple[str, Any]
#: `state.extra` is saved as a part of its own. It is followed here to learn what steps write.
EXTRA = "extra"
_TREADLES = re.compile(r"_treadle|_\w*Trainer__")
_ABSENT = object()
#: An attribute that is smaller than this is never said to outweigh the model.
_NOTABLE_BYTES = 2**20
TRAINER = "self"
DATASET = "train_loader.dataset"
#: These attributes are Treadle's or torch's, and are saved in their own ways.
_NOT_THE_USERS = {*Task.__annotations__, *vars(nn.Module())}
#: An object that holds one of these deals with a file, a stream or a thread, and is not plain.
_HANDLES = (io.IOBase, Iterator, type(threading.Lock()), type(threading.RLock()), threading.Thread)
_NOT_HELPERS = (Tensor, nn.Module, Dataset, DataLoader, type)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "treadle"} - {"types", "argparse"}
#: Helpers are looked for within so many objects and containers, each of at most so many entries.
_MOST_LEVELS, _MOST_ENTRIES = 4, 1000


class Owner(NamedTuple):
    #: The object's own `__dict__`, or its slots.
    attributes: MutableMapping[Any, Any]
    #: The layer, callback, helper or dataset whose attributes are restored all together, or not.
    group: str
    #: The names that are not its user's.
    ignored: set[str]

    def names(self) -> set[Any]:
        return set(self.attributes) - self.ignored


class PlainAttributes:
    """Saves each public attribute that a step or an ending hook has changed.

    What only `__init__` or `on_fit_start` writes, such as a deadline, is theirs to write again.
    `EpochAttributes` has what only `on_epoch_start` writes.

    A *handle* is an attribute that is private or cannot be saved, such as a cache or a file. Other
    attributes may say that it is there. So a layer, a callback or a helper whose handle has changed
    is left out whole. The trainer loses only the flags that changed together with one.
    """

    differs_by_rank = True

    def __init__(self, task: Task, modules: Modules) -> None:
        self._task, self._modules = task, modules
        self._datasets = dataset_owners(task.train_loader)
        #: What the run has changed, handles included.
        self.changed: set[Place] = set()
        #: The public ones that training steps have changed, the keys of `state.extra` included.
        self.by_steps: set[Place] = set()
        #: The ones that validations have changed, in their steps or their hooks.
        self.by_validation: set[Place] = set()
        #: This maps each of the trainer's flags to the attributes that changed together with it.
        self._beside_flag: dict[Place, set[Place]] = {}
        #: What changed in both of this job's first two steps. That is scratch, which each step
        #: writes anew, so no flag can stand for it.
        self._each_step: set[Place] = set()
        self._has_seen_step = False
        #: How often it has looked for changes.
        self.looks = 0
        #: A checkpoint's values for owners that a starting hook has yet to make.
        self._without_owner: dict[Place, Any] = {}
        self._said: set[Any] = set()
        self._checksums: dict[Place, int | None] = {}
        self._outlines: dict[Place, list[Any]] = {}
        #: The array that each place held at the last look, and where the run has put another.
        self._arrays: dict[Place, weakref.ref[Any]] = {}
        self._rebound: set[Place] = set()
        #: What has changed since the run was built, by whatever means.
        self._touched: set[Place] = set()
        self._look()
        self._touched.clear()

    def owners(self) -> dict[str, Owner]:
        extra = Owner(self._task.state.extra, EXTRA, set())
        return find_owners(self._task, self._modules) | {EXTRA: extra}

    def values(self, owners: Mapping[str, Owner] | None = None) -> dict[Place, Any]:
        values = {}
        for path, owner in (self.owners() if owners is None else owners).items():
            for name in owner.names():
                value = owner.attributes[name]
                is_part = path == TRAINER and name[0] != "_" and is_stateful(value)
                if path == EXTRA or (_is_followed(name, owner.attributes) and not is_part):
                    values[path, name] = value
            for name, buffer in torch_private.transient_buffers(owner.attributes):
                values[path, f"_{name}"] = buffer
        return values

    # Looking for changes

    def _look(self) -> tuple[dict[Place, Any], set[Place], set[Place]]:
        """The values; and since the last look, which have changed and which arrays are new."""
        values, before = self.values(), self._outlines
        self._outlines = {place: self._outline(place, value) for place, value in values.items()}
        arrays = {p: x for p, x in values.items() if type(x) in (Tensor, np.ndarray)}
        new = {p for p, x in arrays.items() if p not in self._arrays or self._arrays[p]() is not x}
        self._arrays = {place: weakref.ref(array) for place, array in arrays.items()}
        changed = {place for place, now in self._outlines.items() if before.get(place) != now}
        changed |= set(filter(is_public, new))
        self._touched |= changed
        return values, changed, new

    def _outline(self, place: Place, value: Any) -> list[Any]:
        if _is_private(place):
            return private_outline(value)
        # Nothing saves a module that only a helper or a callback holds, such as their own average.
        if isinstance(value, nn.Module) and value not in self._modules.submodules.values():
            value = [param.data for param in itertools.islice(value.parameters(), 4)]
        return outline(value)

    def fingerprint(self) -> int | None:
        """Equal in two jobs only if their attributes could give a step the same numbers.

        An id stands for whatever cannot be compared, since no other job has the same one.
        """
        owners, readable = self.owners(), dict[Place, Any]()
        for place, value in self.values(owners).items():
            if place in self._touched:
                readable[place] = (
                    value if is_plain_kind(value) and not _is_private(place) else id(value)
                )
            elif _is_private(place):
                readable[place] = writes(value) if type(value) is Tensor else None
            elif type(value) in (Tensor, np.ndarray, *GENERATORS):
                # Such a value may have been drawn without a seed.
                readable[place] = outline(value)
        for path, owner in owners.items():
            for name in owner.names():
                is_users = _is_private((path, name)) and not _TREADLES.match(name)
                if is_users and type(owner.attributes[name]) in SCALARS:
                    readable[path, name] = owner.attributes[name]
        known = [entry for entry in readable.items() if entry[1] is not None]
        return checksum(sorted(known, key=lambda entry: str(entry[0])))

    def forget_changes(self) -> set[Place]:
        """Take the present values as given, as after a starting hook. Returns what had changed."""
        values, changed, new_arrays = self._look()
        self._rebound -= new_arrays
        for place in changed | (values.keys() - self._checksums.keys()):
            if self._needs_checksum(place, values[place]):
                self._checksums[place] = checksum(values[place])
        return changed

    def _needs_checksum(self, place: Place, value: Any) -> bool:
        is_deep = type(value) in CONTAINERS or type(value) in (Tensor, np.ndarray)
        return is_deep and is_public(place) and place not in self.changed

    def note_changes(self, steps_taken: int = 0, thoroughly: bool = False) -> set[Place]:
        """Note and return what has changed since the last call.

        If steps have made the changes, `steps_taken` is the job's count of steps.
        """
        values, changed, new_arrays = self._look()
        self._rebound |= new_arrays
        for place in values.keys() & self._checksums.keys() - changed if thoroughly else ():
            value = values[place]
            if self._needs_checksum(place, value) and checksum(value) != self._checksums[place]:
                changed.add(place)
        self.changed |= changed
        self.looks += 1
        if steps_taken:
            self._has_seen_step = True
            self.by_steps |= {place for place in changed if not _is_private(place)}
        if steps_taken in (1, 2):
            self._each_step = changed & self._each_step if steps_taken == 2 else changed
        scratch = self._each_step if steps_taken != 1 else set()
        trainers = {place for place in changed if place[0] == TRAINER}
        for flag in [place for place in trainers if type(values[place]) is bool]:
            self._beside_flag[flag] = trainers - scratch
        return changed

    @contextlib.contextmanager
    def following_dataset(self) -> Iterator[None]:
        """Note what the `on_epoch_end` within this block rebinds on the training dataset."""
        before = self.values(self._datasets)
        yield
        now = self.values(self._datasets).items()
        self.changed |= {place for place, x in now if x is not before.get(place, _ABSENT)}

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        self.note_changes(thoroughly=True)
        owners = self.owners() | self._datasets
        values, encoded = self.values(owners), {}
        changed = [p for p in sorted(self.changed & values.keys(), key=str) if p[0] != EXTRA]
        for place in filter(is_public, changed):
            with contextlib.suppress(NotPlainError):
                encoded[place] = encode(values[place])
        handles = [place for place in changed if place not in encoded]
        for handle in handles:
            group = owners[handle[0]].group
            lost = [p for p in encoded if owners[p[0]].group == group]
            if group == TRAINER:
                lost = [p for p in lost if handle in self._beside_flag.get(p, ())]
            self.name_lost(group, handle, lost)
            encoded = {place: x for place, x in encoded.items() if place not in lost}
        self.name_large(encoded)
        waiting = {p: x for p, x in self._without_owner.items() if p[0] not in owners}
        in_place = {*self._arrays, *waiting} - self._rebound
        return {
            "values": waiting | encoded,
            "by_steps": sorted(self.by_steps, key=str),
            "by_validation": sorted(self.by_validation, key=str),
            # Other objects may hold such an array too, so a resume fills it where it is.
            "in_place": [place for place in waiting | encoded if place in in_place],
        }

    def name_lost(self, group: str, handle: Place, lost: list[Place]) -> None:
        if lost and self.is_news((group, "lost")):
            log.warning(
                "A resume will not restore %s, since %s changed too, and is private or cannot be "
                "saved. That is right for a cache or a file. Otherwise keep all of that state in "
                "plain public attributes, or define state_dict and load_state_dict.",
                listing(map(name_of, lost), 5),
                name_of(handle),
            )
        elif not lost and is_public(handle) and self.is_news(handle):
            log.warning(
                "The run has changed %s, which a checkpoint cannot hold. If a resume needs it, "
                "give it state_dict and load_state_dict. If not, begin its name with an "
                "underscore.",
                name_of(handle),
            )

    def name_large(self, encoded: Mapping[Place, Any]) -> None:
        for place in encoded.keys() - self._said:
            if (size := size_of(encoded[place])) <= _NOTABLE_BYTES:
                continue
            model = sum(x.numel() * x.element_size() for x in self._task.model.parameters())
            if size > model and self.is_news(place):
                log.warning(
                    "%s adds %.0f MB to each checkpoint, which is more than the model does. If a "
                    "resume does not need it, begin its name with an underscore.",
                    name_of(place),
                    size / 1e6,
                )

    def is_news(self, subject: Any) -> bool:
        is_news = subject not in self._said and self._task.world.is_main
        self._said.add(subject)
        return is_news

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.changed, self.by_steps = set(state["values"]), set(state["by_steps"])
        in_place, self.by_validation = set(state["in_place"]), set(state.get("by_validation", ()))
        self._without_owner = self.assign(state["values"], in_place)
        self.forget_changes()
        self._rebound = self.changed - in_place

    def assign(
        self, encoded: Mapping[Place, Any], in_place: Collection[Place] = ()
    ) -> dict[Place, Any]:
        """Give places their saved values. Returns the values that have no owner."""
        owners, device = self.owners() | self._datasets, self._task.device
        for (path, name), saved in encoded.items():
            if path in owners:
                attributes = owners[path].attributes
                # What a dataset had before the hook rebound it may be another dataset's too.
                live = None if path.startswith(DATASET) else attributes.get(name)
                attributes[name] = decode(saved, live, device, (path, name) in in_place)
        return {place: saved for place, saved in encoded.items() if place[0] not in owners}

    # Taking writes back

    def _hold(
        self, values: Mapping[Place, Any], surely: Iterable[Place] = ()
    ) -> dict[Place, Snapshot]:
        """A large value is not copied if the run has taken steps, and has never changed it."""
        may_change, held = {*self.changed, *surely}, {}
        for place, value in values.items():
            if type(value) not in SCALARS:
                held[place] = Snapshot()
                hold(value, held[place], place in may_change or not self._has_seen_step)
        return held

    def snapshot(self) -> Snapshot:
        """Take a snapshot of every plain attribute, whether or not it has changed so far."""
        owners = self.owners()
        before, datasets = self.values(owners), self.values(self._datasets)
        plain = {p: x for p, x in before.items() if is_public(p) and is_plain_kind(x)}
        # What is known of the changes goes back with them. What has been said stays said.
        notes = ("_outlines", "_arrays", "_has_seen_step")
        undo = Snapshot().attributes((self, name) for name in notes)
        known = self.changed.copy(), self.by_steps.copy(), self._rebound.copy()

        def rebind() -> None:
            for (path, name), value in self.values(owners).items():
                if (path, name) not in before and is_public((path, name)) and is_plain_kind(value):
                    del owners[path].attributes[name]
            for (path, name), value in plain.items():
                owners[path].attributes[name] = value
            for path, name in [p for p in self.changed if p[0] in self._datasets]:
                self._datasets[path].attributes.pop(name, None)
                if (path, name) in datasets:
                    self._datasets[path].attributes[name] = datasets[path, name]
            self.changed, self.by_steps, self._rebound = map(set, known)

        for contents in self._hold(plain).values():
            undo.on_restore(contents.restore)
        return undo.on_restore(rebind)

    def private_snapshot(self) -> Snapshot:
        """Take a snapshot of the private attributes, for a trial.

        Generators are left to go on, so that their noise shows as noise.
        """
        undo = Snapshot()
        for path, owner in self.owners().items():
            for name in owner.names():
                value = owner.attributes[name]
                if _is_private((path, name)) and type(value) not in GENERATORS:
                    undo.on_restore(owner.attributes.__setitem__, name, value)
                    hold(value, undo, at_any_size=False)
        return undo

    @contextlib.contextmanager
    def noting_writes(
        self, places: Collection[Place] | None, undo: Snapshot, outputs: Collection[Place] = ()
    ) -> Iterator[None]:
        """Have `undo` take back what the block writes to these places, or to any.

        A place is left alone if something else has written there after the block. For
        `outputs` that holds even if it has written the same numbers, as a repeated validation does.
        """
        if places is not None and not places:
            yield
            return

        def chosen() -> dict[Place, Any]:
            values = self.values(owners).items()
            return {p: x for p, x in values if not _is_private(p) and (not places or p in places)}

        def mark(place: Place, value: Any) -> Any:
            return id(value), outline(value), _traces_of_writes(value) if place in outputs else []

        def take_back(written: Mapping[Place, Any]) -> None:
            for place, value in chosen().items():
                if written.get(place) != mark(place, value):
                    continue
                if place in before:
                    owners[place[0]].attributes[place[1]] = before[place]
                    contents.get(place, Snapshot()).restore()
                elif place[0] == EXTRA or is_plain_kind(value):
                    del owners[place[0]].attributes[place[1]]

        owners = self.owners()
        contents = self._hold(before := chosen(), surely=places or ())
        try:
            yield
        finally:
            undo.on_restore(take_back, {p: mark(p, x) for p, x in chosen().items()})

    def records(
        self, values: Mapping[Place, Any], extra: Mapping[Any, Any], by_validation: set[Place]
    ) -> set[Place]:
        """Those that validations have added to since a checkpoint, such as a list of scores."""
        records, live = set(), self.values() if by_validation else {}
        for path, name in live.keys() & by_validation:
            saved = values.get((path, name))
            earlier = extra.get(name) if path == EXTRA else decode(saved, None, self._task.device)
            if has_grown(live[path, name], earlier):
                records.add((path, name))
        return records

    def lend(
        self,
        values: Mapping[Place, Any],
        extra: Mapping[Any, Any],
        undo: Snapshot,
        outputs: Collection[Place],
    ) -> None:
        """Take a checkpoint's values for the trainer and its layers, until `undo` is restored.

        `outputs` are those that only validations write.
        """
        values = {place: x for place, x in values.items() if place[0].startswith(TRAINER)}
        with self.noting_writes({*values, *((EXTRA, key) for key in extra)}, undo, outputs):
            self.assign(values)
            self._task.state.extra.update(extra)


def _traces_of_writes(value: Any) -> list[Any]:
    """Torch's count of writes to each tensor within a value, and which tensors those are."""
    return [(WeakIdRef(tensor), writes(tensor)) for tensor in trees.tensors_in(value)]


def _is_followed(name: str, attributes: Mapping[str, Any]) -> bool:
    """A private number or text is no handle, and a secret is never saved."""
    value, parameters = attributes[name], attributes.get("_parameters", ())
    if name[0] == "_":
        return type(value) not in SCALARS[1:] and not _TREADLES.match(name)
    if type(value) is Tensor:  # Pruning and weight normalisation compute `weight` at each forward.
        return f"{name}_orig" not in parameters and f"{name}_v" not in parameters
    return not is_secret(name, value)


def _is_private(place: Place) -> bool:
    return place[0] != EXTRA and place[1][0] == "_"


def is_public(place: Place) -> bool:
    return place[0] != EXTRA and place[1][0] != "_"


def name_of(place: Place) -> str:
    return f"{place[0]}.{place[1]}"


def find_owners(task: Task, modules: Modules) -> dict[str, Owner]:
    """The trainer, its callbacks, its public layers, and the helper objects that those hold."""
    callbacks = attributes.named_callbacks(task.callbacks)
    objects: dict[str, Any] = {TRAINER: task}
    objects |= {
        name: callback for name, callback in callbacks if not attributes.is_stateful(callback)
    }
    for path, module in modules.submodules.items():
        if path[0] != "_" and not hasattr(type(module), "update_count"):  # Torchmetrics' are saved.
            objects[f"{TRAINER}.{path}"] = module
    seen = {*map(id, objects.values()), id(task.config), id(task.train_loader)}
    owners = {}

    def search(path: str, value: Any, group: str, level: int) -> None:
        if type(value) in SCALARS or level > _MOST_LEVELS or id(value) in seen:
            return
        if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ENTRIES:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                search(f"{path}.{key}", item, group, level + 1)
        elif is_helper(value):
            seen.add(id(value))
            add(
                path,
                Owner(_attributes_of(value), path if group == TRAINER else group, set()),
                level,
            )

    def add(path: str, owner: Owner, level: int) -> None:
        owners[path] = owner
        for name in sorted(name for name in owner.names() if name[0] != "_"):
            search(f"{path}.{name}", owner.attributes[name], owner.group, level + 1)

    for path, holder in objects.items():
        if type(getattr(holder, "__dict__", None)) is dict:
            ignored = _NOT_THE_USERS if isinstance(holder, Task | nn.Module) else set()
            add(path, Owner(vars(holder), path, ignored), 0)
    return owners


def is_helper(value: Any) -> bool:
    """Whether it is an ordinary object of a program's own, such as an early stopper."""
    if not _may_be_helper(value.__class__) or attributes.is_stateful(value):
        return False
    return not any(isinstance(x, _HANDLES) for x in _attributes_of(value).values())


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object that has no `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        return iter(slots_of(self._owner))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)  # A frozen dataclass too.

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


def _attributes_of(helper: Any) -> MutableMapping[str, Any]:
    return vars(helper) if type(getattr(helper, "__dict__", None)) is dict else _Slots(helper)


@functools.lru_cache(maxsize=1024)
def _may_be_helper(cls: type) -> bool:
    library = (cls.__module__ or "").partition(".")[0]
    return library not in _LIBRARIES and not issubclass(cls, (*_NOT_HELPERS, dict, list, tuple))


def dataset_owners(loader: Any) -> dict[str, Owner]:
    """The training dataset and those that it wraps, unless they save their own state."""
    datasets = nested_datasets(getattr(loader, "dataset", loader))
    return {
        (path := DATASET + f".{number}" * bool(number)): Owner(vars(dataset), path, set())
        for number, dataset in enumerate(datasets)
        if type(getattr(dataset, "__dict__", None)) is dict and not attributes.is_stateful(dataset)
    }
