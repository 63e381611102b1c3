"""What a trainer keeps between calls, and the loaders that it opens."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.data.sources import Source, open_source
from treadle.distributed.world import World
from treadle.loop import preflight
from treadle.loop.training import Training
from treadle.loop.validation import Validator
from treadle.optim.ema import Ema
from treadle.reporting.averages import Notes
from treadle.reporting.loggers import Loggers
from treadle.system import seeding


@dataclass
class Session:
    world: World
    seed: int
    #: The folder and the averaged weights of the latest fit.
    run_dir: Path | None = None
    ema: Ema | None = None
    #: Whether `init_from` has been loaded, or overtaken by a checkpoint.
    has_weights: bool = False
    _source: Source | None = None
    #: These last only as long as a call of the trainer.
    training: Training | None = None
    validator: Validator | None = None
    notes: Notes = field(default_factory=Notes)
    loggers: Loggers = field(default_factory=Loggers)

    def open(self, loader: Any, name: str) -> Source:
        return open_source(loader, self.world, seeding.derive(self.seed, name), name)

    def open_training(self, loader: Any) -> Source:
        """A one-shot iterator cannot start again, so its source lasts from one fit to the next."""
        if not (isinstance(loader, Iterator) and self._source and self._source.loader is loader):
            self._source = self.open(loader, "train_loader")
        return self._source

    @contextlib.contextmanager
    def open_sets(self, loaders: Any) -> Iterator[Mapping[str, Source]]:
        with contextlib.ExitStack() as stack:
            sources = {}
            for name, loader in preflight.named_sets(loaders).items():
                source = sources[name] = self.open(loader, f"validation set '{name}'")
                stack.callback(source.close)
                preflight.check_not_empty(source.name, loader, self.world.size)
            yield sources

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        notes, loggers, self.notes, self.loggers = self.notes, self.loggers, Notes(), Loggers()
        try:
            yield
        finally:
            self.notes, self.loggers = notes, loggers

    def end_call(self) -> None:
        training, self.training, self.validator, self.notes = self.training, None, None, Notes()
        if training is not None:
            training.close()
