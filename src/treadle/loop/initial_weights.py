"""Where the weights come from before the first step: `init_from`, and what fills a meta model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from treadle.checkpoint import weights
from treadle.checkpoint.finding import complete, read_source
from treadle.checkpoint.folder import Start
from treadle.checkpoint.state_dicts import load_into
from treadle.compute import meta
from treadle.loop.hooks import plugins_of
from treadle.system import seeding
from treadle.task import Task

Roots = Mapping[str, nn.Module]


class InitialWeights:
    """`init_from` is loaded once in a trainer's life, by its first call."""

    def __init__(self, task: Task) -> None:
        self._task, self._made_at = task, weights.moment()
        #: Whether `init_from` has been loaded, or overtaken by a checkpoint.
        self.loaded = False
        #: That option, once it has had its effect.
        self.loaded_with: dict[str, Any] = {}

    @contextlib.contextmanager
    def loading(
        self, roots: Roots, seed: int, start: Start | None
    ) -> Iterator[Callable[[], None] | None]:
        """Real modules are loaded at once. For meta ones, gives what fills them after sharding.

        If that fails they go back to the meta device, so that no later call trains on bare memory.
        """
        # What a checkpoint has left out may have come from `init_from`.
        self.loaded |= bool(start and start.checkpoint and not start.saved.get("frozen"))
        empty = meta.find(roots, self._task.world, self._task.device)
        if empty is None:
            self._init_from(roots)
            yield None
            return
        try:
            yield functools.partial(self._fill, roots, empty, seed, start)
        except BaseException:
            empty.give_up()
            self.loaded = False
            raise

    def _init_from(self, roots: Roots) -> None:
        task, config = self._task, self._task.config
        if config.init_from and not self.loaded:
            content = read_source(config.init_from, world=task.world)
            for plugin in plugins_of(task):
                plugin.on_init_from(task, content)
            weights.initialize(roots, content, config.init_from, config.init_strict, self._made_at)
        self.loaded, self.loaded_with = True, {"init_from": config.init_from}

    def _fill(self, roots: Roots, empty: meta.MetaModules, seed: int, start: Start | None) -> None:
        """Each source overwrites those before it."""
        task, config, saved = self._task, self._task.config, start.saved if start else {}
        has_file = (saved and not saved.get("frozen")) or (config.init_from and config.init_strict)
        empty.allocate()
        for name in empty.lacking(in_files=["model"] if has_file else []):
            seeding.seed_all(seeding.derive(seed, "weights", name), task.device)
            own = functools.partial(meta.initialize, roots[name])
            empty.run(task.init_weights if name == "model" else own)
        empty.take_real_values()
        self._init_from(roots)
        if start and start.checkpoint:  # Already, as an optimiser or an average may copy them.
            path = start.checkpoint
            load_into(task.model, complete(saved, path)["model"], str(path))
        empty.check_filled()
