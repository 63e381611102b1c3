"""Finds the objects whose plain attributes belong to a run's state."""

import functools
import io
import sys
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.checkpoint import attributes
from treadle.checkpoint.plain_values import SCALARS
from treadle.compute.modules import Modules
from treadle.data.order import nested_datasets
from treadle.system.rollback import slots_of
from treadle.task import Task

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


def find_owners(task: Task, modules: Modules) -> dict[str, Owner]:
    """The trainer, its callbacks, its public layers, and the helper objects that those hold."""
    callbacks = attributes.named_callbacks(task.callbacks)
    objects: dict[str, Any] = {TRAINER: task}
    objects |= {name: one for name, one in callbacks if not attributes.is_stateful(one)}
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

    for path, one in objects.items():
        if type(getattr(one, "__dict__", None)) is dict:
            ignored = _NOT_THE_USERS if isinstance(one, Task | nn.Module) else set()
            add(path, Owner(vars(one), path, ignored), 0)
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
