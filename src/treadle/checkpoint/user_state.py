"""The user's side of a run's state: the model, the attributes, `state.extra` and the config."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import attributes, files
from treadle.checkpoint.epoch_attributes import EpochAttributes
from treadle.checkpoint.plain_values import CONTAINERS, SCALARS
from treadle.checkpoint.variables import EXTRA, PlainAttributes
from treadle.config.edits import ConfigEdits
from treadle.engine.hooks import overrides
from treadle.model.modules import Modules, frozen_parameters
from treadle.optim.groups import parameters_of
from treadle.optim.optimizer import OptimizerAdapter
from treadle.state import State
from treadle.system import trees
from treadle.system.rollback import refill
from treadle.system.snapshot import Field, Part, Parts, Snapshot, is_writable
from treadle.system.torch_private import is_sharded
from treadle.system.trees import map_tensors
from treadle.task import Task
from treadle.weights.state_dicts import before_pruning, load_into, module_state, would_change


class UserState:
    """Hooks may add attributes at any time, so these are looked for anew at each call."""

    def __init__(
        self, task: Task, modules: Modules, optimizers: Sequence[OptimizerAdapter] = ()
    ) -> None:
        self._task, self._modules, self._optimizers = task, modules, optimizers
        self.edits, self.extra = ConfigEdits(task.config), Extra(task.state, task.device)
        self.flags, self.variables = Flags(modules), PlainAttributes(task, modules)
        self.epoch_attributes = EpochAttributes(self.variables, task)

    def parts(self, origin: str = "the checkpoint", weights: bool = True) -> Parts:
        """What a checkpoint holds. `origin` names it in errors."""
        objects = self.attributes().items()
        before_weights: dict[str, Part] = {  # `extra` may hold a view of a weight.
            "config_edits": self.edits,
            "loop.extra_set_up": Field(self.extra, "set_up_keys", differs_by_rank=True),
            "loop.extra_on_device": Field(self.extra, "on_device", differs_by_rank=True),
            "extra": self.extra,
            "loop.extra_with_grad": Field(self.extra, "with_grad", differs_by_rank=True),
        }
        after: dict[str, Part] = {
            **{key: Attribute(x) for key, x in objects if not isinstance(x, nn.Module)},
            "loop.flags": self.flags,
            "loop.variables": self.variables,
            "loop.epoch_attributes": self.epoch_attributes,
            "torchmetrics": MetricCounts(self._modules, self._task.device, self._valid_metrics),
        }
        modules = self.saved_modules() if weights else {}
        return Parts(before_weights) | self._weights(modules, origin) | Parts(after)

    def all_weights(self, origin: str = "", spared: Container[int] = ()) -> Parts:
        """The weights of all modules, including private ones that no checkpoint holds.

        `spared` is explained in `Weights`.
        """
        return self._weights(self._all_modules(), origin, spared)

    def _all_modules(self) -> dict[str, nn.Module]:
        modules = attributes.find_modules(vars(self._task), self._task.callbacks)
        inner = set(self._task.model.modules())
        private = {
            files.ATTRIBUTE + n: root
            for n, root in modules.items()
            if n[0] == "_" and root not in inner
        }
        return self.saved_modules() | private

    def save_too(self, keys: Collection[str]) -> None:
        """Go on saving each private module that a checkpoint of the run has held."""
        for name, module in attributes.find_modules(vars(self._task), ()).items():
            if name[0] == "_" and files.ATTRIBUTE + name in keys:
                vars(module)["_treadle_saved"] = True

    def weights(self, spared: Container[int] = ()) -> Parts:
        return self._weights(self.saved_modules(), "", spared)

    def scoring_parts(self, origin: str) -> Parts:
        """The modules and stateful objects that a step may use."""
        return self.all_weights(origin) | self.objects()

    def before_loading(self, saved: Mapping[str, Any]) -> Snapshot:
        """Take a snapshot of all that loading `saved` into the scoring parts would change."""
        roots, undo = self._all_modules(), Snapshot()
        spared = set(map(id, frozen_parameters(Modules(roots).submodules).values()))
        for key in roots.keys() & saved.keys():
            spared -= set(map(id, would_change(roots[key], saved[key], spared)))
            undo.on_restore(before_pruning(roots[key], saved[key]).restore)
        values = (self.all_weights(spared=spared) | self.objects()).snapshot()
        return Snapshot().on_restore(values.restore).on_restore(undo.restore)

    def objects(self) -> Parts:
        """The trainer's stateful attributes, other than modules."""
        held = {k: x for k, x in self.attributes().items() if not k.startswith("self.callbacks.")}
        return Parts({key: Attribute(x) for key, x in held.items() if not isinstance(x, nn.Module)})

    def unsaved_objects_snapshot(self) -> Snapshot:
        """Take a snapshot of the stateful objects that no checkpoint holds, for a trial.

        An optimiser among them may gain groups, and may train tensors that are in no module.
        """
        held = attributes.find_unsaved_objects(vars(self._task), self._task.callbacks)
        undo = Parts({name: Attribute(x) for name, x in held.items()}).snapshot()
        for optimizer in [x for x in held.values() if isinstance(x, torch.optim.Optimizer)]:
            loose = set(parameters_of(optimizer)) - set(self._modules.parameters.values())
            undo.values(filter(is_writable, loose)).attributes((param, "grad") for param in loose)
            undo.on_restore(refill, optimizer.param_groups, list(optimizer.param_groups))
        # A callback may keep a probe or an average of its own.
        members = attributes.within_callbacks(self._task.callbacks)
        theirs = nn.ModuleList(x for _, x in members if isinstance(x, nn.Module))
        for module in set(theirs.modules()) - set(self._modules.submodules.values()):
            tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            undo.values(filter(is_writable, tensors))
        return undo

    def lend_values(self, saved: Mapping[str, Any], undo: Snapshot, has_records: bool) -> None:
        """Take a checkpoint's plain attributes and `state.extra`, until `undo` is restored.

        A trainer that has trained `has_records`, which are not lent. Scoring would add to the lent
        one, and the entries from after the checkpoint would be lost.
        """
        variables = saved.get("loop.variables", {})
        extra = self.extra.placed(saved.get("extra", {}), saved.get("loop.extra_on_device", []))
        values = self.epoch_attributes.values_to_lend(saved.get("loop.epoch_attributes", {}))
        values |= variables.get("values", {})
        by_validation = set(variables.get("by_validation", ()))
        for place in self.variables.records(values, extra, by_validation) if has_records else ():
            values.pop(place, None)
            if place[0] == EXTRA:
                del extra[place[1]]
        outputs = by_validation.difference(variables.get("by_steps", ()))
        self.variables.lend(values, extra, undo, outputs)

    @contextlib.contextmanager
    def noting_writes(self, undo: Snapshot) -> Iterator[None]:
        """Have `undo` take back what a validation's steps write to the state of training's steps.

        What only an own `valid_step` writes is its own, as are the outputs that it collects.
        """
        is_train_step = not overrides(self._task, "valid_step")
        objects = self.objects().snapshot() if is_train_step else Snapshot()
        with self.variables.noting_writes(None if is_train_step else self.variables.by_steps, undo):
            yield
        objects.restore()

    def _weights(
        self, modules: Mapping[str, nn.Module], origin: str, spared: Container[int] = ()
    ) -> Parts:
        def place(key: str) -> str:
            return (
                origin if key == "model" else f"'{key.removeprefix(files.ATTRIBUTE)}' in {origin}"
            )

        return Parts(
            {k: Weights(m, place(k), self._task.device, spared) for k, m in modules.items()}
        )

    def attributes(self) -> dict[str, Any]:
        """The stateful attributes and callbacks, by their keys in a checkpoint."""
        task = self._task
        elsewhere = [
            x
            for optimizer in self._optimizers
            for x in (optimizer.raw, *optimizer.members, *(s.raw for s in optimizer.schedulers))
        ]
        elsewhere += task.model.modules()
        optimised = {param for optimizer in self._optimizers for param in optimizer.params}
        optimised -= set(task.model.parameters())
        stateful = attributes.find_stateful(vars(task), task.callbacks, elsewhere, optimised)
        return {files.ATTRIBUTE + name: value for name, value in stateful.items()}

    def saved_modules(self) -> dict[str, nn.Module]:
        held = {key: x for key, x in self.attributes().items() if isinstance(x, nn.Module)}
        return {"model": self._task.model} | held

    def _valid_metrics(self) -> Iterable[Any]:
        return () if self._task.valid_loader is None else self._task.valid_metrics().values()

    def undo_hooks(self) -> None:
        """Set back the config and the flags, of which a checkpoint has only the changes."""
        self.edits.load_state_dict({})
        self.flags.reset()


@dataclass(frozen=True)
class Weights:
    module: nn.Module
    origin: str
    device: torch.device
    #: The ids of parameters that will not change, so that a snapshot need not copy them.
    spared: Container[int] = ()

    def state_dict(self) -> dict[str, Any]:
        return module_state(self.module)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        places = Modules({"root": self.module}).buffer_places.values()
        empty = [place for place in places if getattr(*place, None) is None]
        load_into(self.module, state, self.origin)
        for owner, name in empty:  # An empty buffer had no device to give.
            if getattr(owner, name, None) is not None:
                setattr(owner, name, getattr(owner, name).to(self.device))

    def snapshot(self) -> Snapshot:
        """This snapshot goes by tensor and not by key, since a hook may prune a layer or fill an
        empty buffer.
        """
        modules = Modules({"root": self.module})
        before = modules.parameters | modules.buffers()
        return (
            Snapshot()
            .on_restore(self._fill_replacements, before)
            .on_restore(modules.snapshot(self.spared).restore)
        )

    def _fill_replacements(self, before: Mapping[str, Tensor]) -> None:
        """A hook may also have put a new tensor, or a new layer, under an old name."""
        modules = Modules({"root": self.module})
        for name, tensor in (modules.parameters | modules.buffers()).items():
            if before.get(name, tensor) is not tensor and not is_sharded(tensor):
                tensor.data = before[name].detach().clone()


@dataclass(frozen=True)
class Attribute:
    """An object of the user's with `state_dict` and `load_state_dict`."""

    value: Any
    differs_by_rank = True

    def state_dict(self) -> Any:
        return self.value.state_dict()

    def load_state_dict(self, state: Any) -> None:
        tensors = trees.tensors_in(state)
        # A copy, since the state may be loaded again, or share tensors that the object clears.
        state = copy.deepcopy(state, {id(t): t.detach().clone() for t in tensors})
        groups = self.value.param_groups if isinstance(self.value, torch.optim.Optimizer) else []
        self.value.load_state_dict(state)
        # Loading makes new groups, and the user's code may hold the old ones to set their rates.
        for number, group in enumerate(groups):
            group.update(self.value.param_groups[number])
            self.value.param_groups[number] = group


class Flags:
    """The `requires_grad` and `training` flags that have been switched since the run started."""

    def __init__(self, modules: Modules) -> None:
        self._modules, self._initial = modules, modules.flags()

    def state_dict(self) -> dict[str, bool]:
        return {
            name: on for name, on in self._modules.flags().items() if on != self._initial.get(name)
        }

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._modules.set_flags(state)
        # An earlier fit of this trainer may have switched one, which must still count as switched.
        self._initial = {name: on for name, on in self._initial.items() if state.get(name) != on}

    def reset(self) -> None:
        self._modules.set_flags(self._initial)


class Extra:
    """`state.extra`. It is filled in place, since users may hold its containers and tensors."""

    differs_by_rank = True

    def __init__(self, state: State, device: torch.device) -> None:
        self._state, self._device = state, device
        #: The keys that it had before the first step, or that `on_fit_start` added.
        self.set_up_keys: list[Any] = []
        self._to_device: list[int] = []

    @property
    def on_device(self) -> list[int]:
        """The places, among its tensors, of those on a device. Set it before loading."""
        tensors = trees.tensors_in(self._state.extra)
        return [place for place, tensor in enumerate(tensors) if not tensor.is_cpu]

    @on_device.setter
    def on_device(self, places: list[int]) -> None:
        self._to_device = places

    @property
    def with_grad(self) -> list[int]:
        """The places of the tensors that are trained. Set it after loading."""
        tensors = trees.tensors_in(self._state.extra)
        return [place for place, x in enumerate(tensors) if x.is_leaf and x.requires_grad]

    @with_grad.setter
    def with_grad(self, places: list[int]) -> None:
        tensors = trees.tensors_in(self._state.extra) if places else []
        for place in places:
            tensors[place].requires_grad_()

    def state_dict(self) -> dict[str, Any]:
        return self._state.extra

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trees.refill(self._state.extra, self.placed(state, self._to_device))

    def snapshot(self) -> Snapshot:
        """Each container gets its own entries back before those get their values back.

        Otherwise the values would go into what has taken an entry's place, such as a batch.
        """
        undo, pending = Snapshot(on_host=True).state(self), [self._state.extra]
        for node in pending:
            entries = list(node.values() if isinstance(node, dict) else node)
            if all(type(entry) in SCALARS for entry in entries):
                continue
            if not isinstance(node, tuple):
                undo.on_restore(refill, node, dict(node) if isinstance(node, dict) else entries)
            pending += [entry for entry in entries if type(entry) in CONTAINERS]
        return undo

    def placed(self, state: Mapping[Any, Any], on_device: Sequence[int]) -> Any:
        places = itertools.count()
        return trees.map_tensors(
            lambda t: t.to(self._device) if next(places) in on_device else t, state
        )


@dataclass(frozen=True)
class MetricCounts:
    """The states of the trainer's torchmetrics, except for those that each validation resets."""

    modules: Modules
    device: torch.device
    of_validation: Callable[[], Iterable[Any]]
    differs_by_rank = True

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"state": dict(metric.metric_state), "updates": metric.update_count}
            for name, metric in self._counting().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        counting = self._counting()
        for name, metric in self._metrics().items():
            if name in state or name in counting:
                metric.reset()
            if name in state:
                counts = map_tensors(lambda t: t.to(self.device, copy=True), state[name]["state"])
                vars(metric).update(counts, _update_count=state[name]["updates"])

    def _metrics(self) -> dict[str, Any]:
        modules = self.modules.submodules.items()
        return {n: m for n, m in modules if hasattr(type(m), "update_count") and n[0] != "_"}

    def _counting(self) -> dict[str, Any]:
        used = {name: metric for name, metric in self._metrics().items() if metric.update_count}
        others = self.of_validation() if used else ()
        left_out = {id(part) for metric in others for part in getattr(metric, "modules", list)()}
        return {name: metric for name, metric in used.items() if id(metric) not in left_out}
