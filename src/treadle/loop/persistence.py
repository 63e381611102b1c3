"""What a checkpoint holds, and how a run is rebuilt from it. docs/checkpoints.md has the format."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import attributes, extras, files, ranks
from treadle.checkpoint.changes import describe_changes
from treadle.checkpoint.snapshot import Snapshot
from treadle.checkpoint.weights import load_into, module_state
from treadle.compute.modules import Modules
from treadle.config import to_plain
from treadle.distributed.collectives import is_sharded, local
from treadle.errors import DivergedError, listing
from treadle.loop.recipe import Recipe
from treadle.loop.training import Training

log = logging.getLogger(__name__)
Key = tuple[str, str]


class Persistence:
    """`parts` are the run's own stateful collaborators, restored in their order."""

    def __init__(self, recipe: Recipe, training: Training, parts: Mapping[str, Any]) -> None:
        runtime = training.runtime
        self._runtime, self._world, self._state = runtime, runtime.world, training.state
        self._recipe, self._model, self._training = recipe, recipe.model, training
        self._parts = parts
        self._initial_flags = runtime.modules.flags()
        self._saved_flags: dict[str, bool] = {}
        self._saved_attributes: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        #: The attributes that the checkpoint held, or None if the run is new.
        self._held: set[str] | None = None
        #: The keys that `state.extra` had before the first step, or that `on_fit_start` added.
        self._set_up_keys: list[Any] = []
        #: The parameters that began finite, each by its module's key and its own.
        self._finite_keys: list[Key] = []
        self.config = to_plain(runtime.config) | {"seed": training.seed}
        self.facts = {
            "device": runtime.device.type,
            "world_size": runtime.world.size,
            "strategy": runtime.strategy.name,
            "batch_size": training.feed.source.batch_size,
            "global_batch": training.length.step_samples,
            "samples_per_pass": training.length.pass_samples,
        }

    def _stateful(self) -> dict[str, Any]:
        optimizers = self._training.optimizers.values()
        elsewhere = [x for one in optimizers for x in (one.optimizer, one.scheduler)]
        elsewhere += self._model.modules()
        return attributes.find_stateful(self._recipe.attributes, self._recipe.callbacks, elsewhere)

    def _attached(self, modules: bool) -> dict[str, Any]:
        return {
            files.ATTRIBUTE + name: attributes.state_of(value)
            for name, value in self._stateful().items()
            if isinstance(value, nn.Module) == modules
        }

    def collect(self) -> dict[str, Any]:
        modules, training = self._runtime.modules, self._training
        modules.check_replicas(self._world)
        weights = module_state(self._model)
        if self._runtime.strategy.mesh is not None:  # The writer never sees other ranks' shards.
            shards = {key: local(value) for key, value in weights.items() if is_sharded(value)}
            _refuse_weights(
                sorted(self._anywhere(self._broken({"model": shards}))), self._state.step
            )
        own = {
            "extra": self._state.extra,
            "extra_on_device": extras.on_device(self._state.extra),
            "extra_set_up": self._set_up_keys,
            "feed": training.feed.state_dict(),
            "averages": training.averages.state_dict(),
            **self._attached(modules=False),
        }
        return {
            "format": files.FORMAT,
            "model": weights,
            "ema": training.ema and training.ema.weights(),
            **self._state.counters(),
            "config": self.config,
            "facts": self.facts,
            **training.state_dict(),
            **{name: part.state_dict() for name, part in self._parts.items()},
            "flags": {k: v for k, v in modules.flags().items() if v != self._initial_flags.get(k)},
            **self._attached(modules=True),
            **own,
            "ranks": ranks.differences(own, self._world),
        }

    def restore(self, path: Path, saved: dict[str, Any]) -> None:
        state, training = self._state, self._training
        if saved.get("shards"):
            from treadle.distributed import shards  # Slow to import.

            saved = shards.load(saved, path, saved, self._runtime.strategy.mesh)
        same_ranks = len(saved["ranks"]) == self._world.size
        saved = ranks.own_part(saved, saved["ranks"], self._world)
        for name, part in self._parts.items():
            if name in saved:
                part.load_state_dict(saved[name])
        vars(state).update({name: saved[name] for name in state.counters()})
        found = extras.placed(saved["extra"], saved["extra_on_device"], self._runtime.device)
        extras.refill(state.extra, found)  # First, as it may write to a view of a weight.
        self._set_up_keys = saved["extra_set_up"]
        load_into(self._model, saved["model"], str(path))
        training.align(saved)
        if self._runtime.strategy.mesh is not None:
            from treadle.distributed import shards

            optimizers = {name: one.optimizer for name, one in training.optimizers.items()}
            shards.fit_to_model(saved, self._model, optimizers)
        changes = describe_changes(saved["config"], self.config)
        changes += describe_changes(saved["facts"], self.facts)
        changes += training.load_state_dict(saved)
        training.feed.load_state_dict(saved["feed"])
        if same_ranks or self._world.is_main:
            training.averages.load_state_dict(saved["averages"], self._runtime.device)
        self._restore_flags(saved["flags"])
        self._restore_attributes(saved, str(path))
        self._runtime.modules.move_buffers(self._runtime.device)  # Those that were None.
        training.start()
        if self._world.is_main:
            log.info("Continuing from %s, at step %d.", path, state.step)
            if changes:
                log.warning("Changed since the checkpoint: %s.", "; ".join(changes))

    def _restore_flags(self, flags: dict[str, bool]) -> None:
        self._runtime.modules.set_flags(flags)
        self._saved_flags = flags
        for name, flag in flags.items():
            if self._initial_flags.get(name) == flag:  # An earlier fit of this trainer switched it.
                del self._initial_flags[name]

    def _restore_attributes(self, saved: Mapping[str, Any], origin: str) -> None:
        attached = {k: v for k, v in saved.items() if k.startswith(files.ATTRIBUTE)}
        self._saved_attributes = {k.removeprefix(files.ATTRIBUTE): v for k, v in attached.items()}
        self._restored, self._held = self._stateful(), set(self._saved_attributes)
        attributes.restore(self._restored, self._saved_attributes, origin)

    def settle(self) -> None:
        """After `on_fit_start`: restore what it created, and check that all can be saved."""
        stateful = self._stateful()
        if self._held is not None:
            saved = self._saved_attributes
            if self._world.is_main:
                attributes.report_mismatch(stateful, saved)
            made = {n: value for n, value in stateful.items() if self._restored.get(n) is not value}
            attributes.restore(made, saved, "the checkpoint")
            self._runtime.modules.set_flags(self._saved_flags)
            self._saved_attributes, self._restored = {}, {}
        else:
            self._set_up_keys = list(self._state.extra)
            if self._training.ema:
                self._training.ema.restart()  # The hook may have set the initial weights.
        # Some models hold -inf on purpose, as a mask among their parameters.
        roots = {"model": self._model} | {files.ATTRIBUTE + n: v for n, v in stateful.items()}
        params = {
            (name, key): param
            for name, root in roots.items()
            if isinstance(root, nn.Module)
            for key, param in root.named_parameters()
        }
        masks = self._anywhere([key for key, p in params.items() if not _is_finite(local(p))])
        self._finite_keys = [key for key in params if key not in masks]
        self.check_savable()

    def check_savable(self) -> None:
        users = {"model": module_state(self._model), "extra": self._state.extra}
        users |= self._attached(modules=True) | self._attached(modules=False)
        users["optimizers"] = {n: o.state_dict() for n, o in self._training.optimizers.items()}
        self._world.jointly(lambda: Snapshot().take(users, copy=False))

    @contextlib.contextmanager
    def kept(self, keep_new_keys: bool = True) -> Iterator[None]:
        """For a hook that a resumed run repeats: what the checkpoint held is put back after it."""
        if self._held is None:
            yield
            return
        training = self._training
        held = {name: value for name, value in self._stateful().items() if name in self._held}
        roots = {name: value for name, value in held.items() if isinstance(value, nn.Module)}
        modules = Modules({"model": self._model} | roots)
        extra, averages = copy.deepcopy((self._state.extra, training.averages.state_dict()))
        with attributes.kept(held, modules), training.optimizers_kept():
            yield
            if keep_new_keys:
                extra |= self._newly_set_up(extra)
            extras.refill(self._state.extra, extra)
        self._runtime.modules.set_flags(self._saved_flags)
        training.averages.load_state_dict(averages, self._runtime.device)

    def _newly_set_up(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What changed code has added to `state.extra`, as opposed to what the run had removed."""
        known = {*saved, *self._set_up_keys}
        new = {key: value for key, value in self._state.extra.items() if key not in known}
        self._set_up_keys = [*self._set_up_keys, *new]
        return copy.deepcopy(new)

    @contextlib.contextmanager
    def at_epoch_start(self) -> Iterator[None]:
        """Like `kept`, with the counters and schedules of the latest epoch's start meanwhile."""
        state, now, training = self._state, self._state.counters(), self._training
        vars(state).update(training.epoch_start)
        with self.kept(keep_new_keys=False):
            training.schedules.apply(state)
            yield
        vars(state).update(now)
        training.schedules.apply(state)

    def check_finite(self, snapshot: Mapping[str, Any]) -> None:
        """Weights can overflow within an update, and must not then displace a good checkpoint."""
        _refuse_weights(self._broken(snapshot), snapshot["step"])

    def _broken(self, states: Mapping[str, Any]) -> list[Key]:
        return [(n, k) for n, k in self._finite_keys if not _is_finite(states.get(n, {}).get(k))]

    def _anywhere(self, keys: list[Key]) -> set[Key]:
        return set().union(*self._world.gather(keys))


def _refuse_weights(keys: list[Key], step: int) -> None:
    if broken := [key if name == "model" else f"{name}.{key}" for name, key in keys]:
        raise DivergedError(
            f"the weights are not finite at step {step} ({listing(broken, 3)}), so they were not "
            "saved. Earlier checkpoints are kept. Lower the learning rate, or keep the parameters "
            "in a wider dtype."
        )


def _is_finite(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    # Torch cannot ask this of a float8 tensor.
    return not plain or value.is_meta or value.element_size() == 1 or bool(value.isfinite().all())
