"""Where the weights come from before the first step: `init_from`, and what fills a meta model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import nn

from treadle.checkpoint import weights
from treadle.checkpoint.finding import complete, read_source
from treadle.checkpoint.folder import Start
from treadle.checkpoint.state_dicts import load_into
from treadle.compute import meta
from treadle.loop import hooks
from treadle.system import seeding

if TYPE_CHECKING:
    from treadle.trainer import Trainer

Roots = Mapping[str, nn.Module]


@contextlib.contextmanager
def loading(
    trainer: "Trainer", roots: Roots, start: Start | None
) -> Iterator[Callable[[], None] | None]:
    """Real modules are loaded at once. For meta ones, gives what fills them once they are sharded.

    If that fails they go back to the meta device, so that no later call trains on bare memory.
    """
    hollow = meta.find(roots, trainer.world, trainer.device)
    if hollow is None:
        _init_from(trainer, roots)
        yield None
        return
    try:
        yield functools.partial(_fill, trainer, roots, hollow, start)
    except BaseException:
        hollow.give_up()
        trainer._treadle.has_weights = False
        raise


def _init_from(trainer: "Trainer", roots: Roots) -> None:
    config, kept = trainer.config, trainer._treadle
    if config.init_from and not kept.has_weights:
        content = read_source(config.init_from, world=trainer.world)
        for plugin in hooks.plugins_of(trainer):
            plugin.on_init_from(trainer, content)
        weights.initialize(roots, content, config.init_from, config.init_strict, kept.made_at)
    kept.has_weights = True
    kept.fixed_options["init_from"] = config.init_from


def _fill(trainer: "Trainer", roots: Roots, hollow: meta.Hollow, start: Start | None) -> None:
    """Each source overwrites those before it."""
    config, saved = trainer.config, start.saved if start else {}
    has_file = (saved and not saved.get("frozen")) or (config.init_from and config.init_strict)
    hollow.allocate()
    for name in hollow.lacking(in_files=["model"] if has_file else []):
        seeding.seed_all(seeding.derive(trainer._treadle.seed, "weights", name), trainer.device)
        own = functools.partial(meta.initialize, roots[name])
        hollow.run(trainer.init_weights if name == "model" else own)
    hollow.take_real_values()
    _init_from(trainer, roots)
    if start and start.checkpoint:  # Already, as an optimiser or an average may copy the weights.
        load_into(trainer.model, complete(saved, start.checkpoint)["model"], str(start.checkpoint))
    hollow.check_filled()
