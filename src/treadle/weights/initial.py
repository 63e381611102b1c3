"""Gives the model its weights before a call, and tells what has become of them since the last."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.engine.hooks import modules_of, plugins_of
from treadle.errors import ConfigError
from treadle.model import copies, meta
from treadle.model.modules import Modules, checksums, has_own_modes
from treadle.optim.optimizer import OptimizerAdapter
from treadle.system import seeding
from treadle.system.torch_private import local
from treadle.task import Task
from treadle.weights.load import (
    drop_companions,
    latest_load,
    load_init_from,
    load_trained_modules,
    moment,
    weights_digest,
)
from treadle.weights.sources import read_source
from treadle.weights.state_dicts import load_into, module_state

log = logging.getLogger(__name__)
Roots = Mapping[str, nn.Module]
#: This many of a tensor's numbers tell their order.
_ORDERED_NUMBERS = 2**12


def _copies(roots: Roots) -> list[copies.Copy]:
    return copies.among(module for root in roots.values() for module in root.modules())


def _marks(tensors: Iterable[Tensor]) -> list[float]:
    """A checksum of each, which also changes if its rows are put into another order."""
    real = [local(x).detach() for x in tensors if not (x.is_meta or nn.parameter.is_lazy(x))]

    def by_place(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.itemsize == 1:
            return tensor
        some = tensor.reshape(-1)[:: (1 + tensor.numel() // _ORDERED_NUMBERS) | 1]
        return some * _places(len(some), some.device)

    return [a + b for a, b in zip(checksums(real), checksums(map(by_place, real)), strict=True)]


@functools.lru_cache(maxsize=64)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.arange(2.0, count + 2, dtype=torch.float32, device=device)


class InitialWeights:
    """`init_from` is loaded once in a trainer's life, by its first call."""

    def __init__(self, task: Task) -> None:
        self._task, self._made_at = task, moment()
        #: Whether `init_from` has been loaded, or overtaken by a checkpoint.
        self.loaded = False
        #: The value of `init_from`, once it has had its effect.
        self.loaded_with: dict[str, Any] = {}
        #: A digest of the weights that `init_from` gave.
        self.source_digest: int | None = None
        #: The parameters' checksums as the trainer got them, and as its latest fit left them.
        self._as_built = self._checksums() if task.world.is_main else []
        self._as_left: list[float] | None = None
        self._left_at, self._buffers_as_left = -1, list[float]()
        self._modules_as_left: dict[str, tuple[list[float], list[float]]] = {}
        #: Whether the latest fit has only loaded what a later fit of an earlier job had trained.
        self.were_overtaken = False
        #: The parameters that the latest fit has trained, by their names in its checkpoints.
        self._optimised: dict[str, nn.Parameter] = {}
        self._earlier_copies: list[str] = []

    def _checksums(self) -> list[float]:
        return _marks(self._task.model.parameters())

    def are_as_built(self) -> bool:
        return self._are_still(self._as_built)

    def _are_still(self, before: list[float]) -> bool:
        """A change of mode is no edit, though a layer may fold an adapter into its weight then."""
        model = self._task.model
        if (now := self._checksums()) == before or len(now) != len(before):
            return now == before
        may_fold = {
            id(param)
            for module in model.modules()
            if has_own_modes(module)
            for param in module.parameters(recurse=False)
            if not param.requires_grad
        }
        sums = zip(model.parameters(), before, now, strict=False)
        return all(old == new or id(param) in may_fold for param, old, new in sums)

    def _of_each_module(self) -> dict[str, tuple[list[float], list[float]]]:
        """The checksums of the parameters and of the buffers."""
        roots = modules_of(self._task).items()
        return {name: (_marks(x.parameters()), checksums(x.buffers())) for name, x in roots}

    def note_as_left(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        self._modules_as_left = self._of_each_module()
        self._as_left, self._left_at = self._modules_as_left["model"][0], moment()
        self._buffers_as_left = self._of_saved_buffers()
        self._optimised = {
            name: param
            for optimizer in optimizers
            for names, group in zip(optimizer.names, optimizer.raw.param_groups, strict=False)
            for name, param in zip(names, group["params"], strict=False)
        }

    def keep_edits(self, saved: dict[str, Any]) -> None:
        """Put each module that was edited since the latest fit into that fit's checkpoint."""
        roots, now = modules_of(self._task), self._of_each_module()
        flags = [now.get(name, left) != left for name, left in self._modules_as_left.items()]
        flags = list(map(bool, self._task.world.max(flags))) if flags else []
        if self.were_overtaken:
            if any(flags) and self._task.world.is_main:
                log.warning(
                    "The weights were edited since the last fit, but an earlier job has trained "
                    "on from such an edit already. The run goes on from its checkpoint."
                )
            return
        for name in itertools.compress(self._modules_as_left, flags):
            if (key := name if name == "model" else files.ATTRIBUTE + name) in saved:
                saved[key] = module_state(roots[name])
                saved.get("frozen", {}).pop(key, None)
            if name == "model":
                saved.pop("model_in_training", None)
        if self._task.world.max([self.were_edited()])[0]:  # The average is of other weights.
            saved["ema"] = None
        if any(flags):
            saved["identity"]["has_edits"] = True
            # Pruning renames a parameter, whose moments still belong to it.
            names = {id(param): name for name, param in Modules(roots).parameters.items()}
            renamed = {old: names.get(id(param), old) for old, param in self._optimised.items()}
            for optimizer in saved["optimizers"].values():
                optimizer["names"] = [[renamed.get(n, n) for n in x] for x in optimizer["names"]]

    def were_edited(self) -> bool:
        """Whether the weights have changed since the latest fit.

        A forward changes buffers, and that is no edit.
        """
        return self._as_left is not None and not self._are_still(self._as_left)

    @property
    def has_had_fit(self) -> bool:
        return self._as_left is not None

    def are_as_left(self) -> bool:
        """Whether the model has been neither edited nor given to `load_weights` since a fit."""
        loads = (latest_load(module).moment for module in self._task.model.modules())
        has_same_buffers = self._buffers_as_left == self._of_saved_buffers()
        return max(loads) < self._left_at and has_same_buffers and not self.were_edited()

    def _of_saved_buffers(self) -> list[float]:
        return checksums(Modules({"model": self._task.model}).buffers().values())

    def take_earlier_copies(self) -> list[str]:
        """The names of the modules that equalled the model before it got `init_from`."""
        names, self._earlier_copies = self._earlier_copies, []
        return names

    def are_settled(self) -> bool:
        """Whether the next call would load nothing."""
        return self.loaded and not latest_load(self._task.model).companions

    @contextlib.contextmanager
    def loading(
        self, roots: Roots, seed: int, later: Callable[[], Mapping[str, Any]] | None
    ) -> Iterator[Callable[[], None] | None]:
        """Real modules are loaded at once. For meta ones, gives what fills them after sharding.

        `later` gives a checkpoint that the call goes on to load. If filling fails, the modules go
        back to the meta device, so that no later call trains on bare memory.
        """
        task, config = self._task, self._task.config
        if config.init_from and not (self.loaded or later):
            self._earlier_copies = task.world.broadcast(equal_to_model(task))
        for copy in _copies(roots):
            copy.before_placing(config.strategy == "fsdp" and task.world.size > 1)
        empty = meta.find(roots, self._task.world, self._task.device)
        if empty is None:
            self._init_from(roots)
            yield None
            return
        try:
            yield functools.partial(self._fill, roots, empty, seed, later() if later else {})
        except BaseException:
            empty.give_up()
            self.loaded = False
            raise

    def _init_from(self, roots: Roots) -> None:
        task, config = self._task, self._task.config
        if config.init_from and not self.loaded:
            content = read_source(config.init_from, world=task.world)
            self._tell_plugins(content)
            was_as_built = task.world.is_main and self.are_as_built()
            ema = task._treadle.earlier.defaults.init_from_ema
            load_init_from(roots, content, config.init_from, config.init_strict, ema, self._made_at)
            self.source_digest = weights_digest(content)
            if was_as_built:  # The option is a part of building it, and no edit.
                self._as_built = self._checksums()
        self.loaded, self.loaded_with = True, {"init_from": config.init_from}
        since, companions = latest_load(task.model)
        if companions:
            drop_companions(task.model)
            self._tell_plugins(companions)
            load_trained_modules(roots, companions, since)
        for copy in _copies(roots):
            copy.on_weights_loaded(begins_run=False)

    def _tell_plugins(self, content: dict[str, Any]) -> None:
        for plugin in plugins_of(self._task):
            plugin.on_init_from(self._task, content)

    def _fill(
        self, roots: Roots, empty: meta.MetaModules, seed: int, saved: Mapping[str, Any]
    ) -> None:
        """Give meta modules their values. Each source overwrites those before it."""
        task, config = self._task, self._task.config
        has_file = (saved and not saved.get("frozen")) or (config.init_from and config.init_strict)
        empty.allocate()
        for name in empty.lacking(in_files=["model"] if has_file else []):
            if isinstance(roots[name], copies.Copy):
                continue
            seeding.seed_all(seeding.derive(seed, "weights", name), task.device)
            initialize = functools.partial(meta.initialize, roots[name])
            empty.run(task.init_weights if name == "model" else initialize)
        empty.take_real_values()
        self._init_from(roots)
        # The weights are loaded this early since an optimiser or an average may copy them.
        if saved:
            load_into(task.model, saved["model"], "the checkpoint")
            for copy in _copies(roots):  # The copies' own weights follow, with the rest of the run.
                copy.on_weights_loaded(begins_run=True)
        empty.check_filled()


def _parameter_checksums(module: nn.Module) -> list[float]:
    return checksums(module.parameters())


def _lookalikes(task: Task) -> dict[str, nn.Module]:
    roots = modules_of(task).items()
    return {name: root for name, root in roots if copies.is_built_alike(root, task.model)}


def equal_to_model(task: Task) -> list[str]:
    return [
        name
        for name, root in _lookalikes(task).items()
        if _parameter_checksums(root) == _parameter_checksums(task.model)
    ]


def saving_what_a_hook_copies(task: Task) -> Callable[[], None]:
    """Returns what is to follow a run's first `on_fit_start`, which a resume could not repeat."""
    before = {name: _parameter_checksums(root) for name, root in _lookalikes(task).items()}

    def follow() -> None:
        lookalikes = _lookalikes(task)
        are_copies = [
            _parameter_checksums(root) == _parameter_checksums(task.model)
            and before.get(n) != _parameter_checksums(root)
            for n, root in lookalikes.items()
        ]
        chosen = task.world.broadcast(
            [name for name, is_copy in zip(lookalikes, are_copies, strict=True) if is_copy]
        )
        for name in lookalikes.keys() & set(chosen):
            vars(lookalikes[name])["_treadle_saved"] = True

    return follow


def refusing_those_left_behind(
    task: Task, names: list[str], trained: set[int]
) -> Callable[[], None]:
    """`names` were copies before `init_from`. Hooks may follow it until the result is called."""
    roots = {n: root for n, root in modules_of(task).items() if n in names}
    before = {
        n: _parameter_checksums(x)
        for n, x in roots.items()
        if trained.isdisjoint(map(id, x.parameters()))
    }

    def check() -> None:
        left = [
            n
            for n, sums in before.items()
            if _parameter_checksums(task.model) != _parameter_checksums(roots[n]) == sums
        ]
        if left := task.world.broadcast(left):
            raise ConfigError(
                f"self.{left[0]} was copied from the model before init_from was loaded, and lacks "
                f"those weights. Write self.{left[0]} = treadle.Frozen(self.model). If it is meant "
                "to keep the earlier ones, call load_weights on the model in place of init_from."
            )

    return check
