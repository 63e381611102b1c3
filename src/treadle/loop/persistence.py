"""What a checkpoint holds, and how a run is rebuilt from it. docs/checkpoints.md has the format."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from treadle.checkpoint import attributes, files, ranks
from treadle.checkpoint.changes import describe_changes
from treadle.checkpoint.snapshot import Snapshot
from treadle.checkpoint.weights import load_into, module_state
from treadle.config import to_plain
from treadle.loop.recipe import Recipe
from treadle.loop.training import Training

log = logging.getLogger(__name__)


class Persistence:
    """`parts` are the run's own stateful collaborators, restored in their order."""

    def __init__(self, recipe: Recipe, training: Training, parts: Mapping[str, Any]) -> None:
        runtime = training.runtime
        self._runtime, self._world, self._state = runtime, runtime.world, training.state
        self._recipe, self._model, self._training = recipe, recipe.model, training
        self._parts = parts
        self._initial_flags = runtime.modules.flags()
        self._switched: set[str] = set()
        self._saved_attributes: dict[str, Any] | None = None
        self._restored: dict[str, Any] = {}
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
        own = {
            "extra": self._state.extra,
            "feed": training.feed.state_dict(),
            "averages": training.averages.state_dict(),
            **self._attached(modules=False),
        }
        return {
            "format": files.FORMAT,
            "model": module_state(self._model),
            "ema": training.ema and training.ema.weights(),
            **self._state.counters(),
            "config": self.config,
            "facts": self.facts,
            **training.state_dict(),
            **{name: part.state_dict() for name, part in self._parts.items()},
            "flags": {
                k: v
                for k, v in modules.flags().items()
                if v != self._initial_flags[k] or k in self._switched
            },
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
        load_into(self._model, saved["model"], str(path))
        vars(state).update({name: saved[name] for name in state.counters()}, extra=saved["extra"])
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
        self._runtime.modules.set_flags(saved["flags"])
        self._switched = set(saved["flags"])
        attached = {k: v for k, v in saved.items() if k.startswith(files.ATTRIBUTE)}
        self._saved_attributes = {k.removeprefix(files.ATTRIBUTE): v for k, v in attached.items()}
        self._restored = self._stateful()
        attributes.restore(self._restored, self._saved_attributes, str(path))
        training.start()
        if self._world.is_main:
            log.info("Continuing from %s, at step %d.", path, state.step)
            if changes:
                log.warning("Changed since the checkpoint: %s.", "; ".join(changes))

    def settle(self) -> None:
        """After `on_fit_start`: restore what it created, and check that all can be saved."""
        stateful = self._stateful()
        if (saved := self._saved_attributes) is not None:
            if self._world.is_main:
                attributes.report_mismatch(stateful, saved)
            made = {n: value for n, value in stateful.items() if self._restored.get(n) is not value}
            attributes.restore(made, saved, "the checkpoint")
            self._saved_attributes, self._restored = None, {}
        elif self._training.ema:
            self._training.ema.restart()  # The hook may have set the initial weights.
        users = {"model": module_state(self._model), "extra": self._state.extra}
        users |= self._attached(modules=True) | self._attached(modules=False)
        self._world.jointly(lambda: Snapshot().take(users, copy=False))

    @contextlib.contextmanager
    def at_epoch_start(self) -> Iterator[None]:
        """Go back to the epoch's first step for a hook. Whatever a checkpoint holds is kept."""
        state, training = self._state, self._training
        now = dict(vars(state))
        optimizers = [one.optimizer for one in training.optimizers.values()]
        before = [([dict(g) for g in o.param_groups], dict(o.state)) for o in optimizers]
        others = {f"scheduler {name}": one.scheduler for name, one in training.optimizers.items()}
        others = attributes.find_stateful(others, (), ()) | self._stateful()
        vars(state).update(step=state.step - state.epoch_step, epoch_step=0)
        state.extra = copy.deepcopy(state.extra)
        with attributes.kept(others, self._runtime.modules):
            yield
        vars(state).update(now)
        for optimizer, (groups, moments) in zip(optimizers, before, strict=True):
            optimizer.param_groups[:] = groups
            optimizer.state.update(moments)
