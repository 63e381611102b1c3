"""Passes over a loader without training, in which each sample counts once on any ranks."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.compute import steps
from treadle.compute.runtime import Runtime
from treadle.data import batches
from treadle.data.feed import warn_if_duplicated
from treadle.data.sources import Loaded, Source
from treadle.errors import ConfigError
from treadle.loop.recipe import Step
from treadle.optim.ema import Ema
from treadle.reporting.averages import Averages, Notes
from treadle.system import devices, seeding
from treadle.system.signals import Signals

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """Some rank has been signalled. Raised on all of them."""


class Evaluator:
    def __init__(self, runtime: Runtime, notes: Notes, seed: int, ema: Ema | None) -> None:
        self._runtime, self._world, self._notes = runtime, runtime.world, notes
        self._seed = seeding.derive(seed, "evaluation")
        # Apart from training's, or validating more often could change the weights.
        self._micro_batch = runtime.config.micro_batch
        self._checked: set[str] = set()
        self._ema = ema
        #: Of the last pass, the batches whose numbers were asked for, or their sketches.
        self._kept: dict[int, Any] = {}

    @contextlib.contextmanager
    def session(self, seed: int | None = None) -> Iterator[None]:
        """Eval mode and averaged weights, leaving no trace on training.

        Without a `seed`, all sessions draw the same random numbers.
        """
        runtime, usual = self._runtime, self._seed
        with (
            seeding.preserved(runtime.device),
            runtime.modules.evaluating(),
            self._ema.applied() if self._ema else contextlib.nullcontext(),
            runtime.eager(runtime.double_backward),
            torch.no_grad(),
        ):
            self._seed = usual if seed is None else seed
            self.reseed(-1)
            try:
                yield
            finally:
                self._seed = usual

    def reseed(self, number: int) -> None:
        """For a batch, by its number. Negative ones are for what all ranks do alike."""
        seeding.seed_all(seeding.nth(self._seed, number), self._runtime.device)

    def _loaded(self, source: Source, limit: int | None) -> Iterator[Loaded]:
        """The same order and the same random numbers at every pass."""
        for loaded in source.batches(0):
            if limit is not None and loaded.number >= limit:
                return
            self.reseed(loaded.number)
            yield loaded

    def _check(self, source: Source, first: Loaded | None) -> None:
        if not self._world.max([first is not None])[0]:
            was_read = source.name in self._checked
            again = " It was not before: is it a one-shot iterator?" if was_read else ""
            raise ConfigError(f"{source.name} is empty.{again} Pass a loader that gives batches.")
        if source.name not in self._checked:
            self._checked.add(source.name)
            warn_if_duplicated(source, first, self._world)

    def _in_step(self, work: Iterator[Any], signals: Signals | None = None) -> Iterator[Any]:
        """`work`, while the ranks keep pace: so all see a signal, and shards are always at hand."""
        while True:
            item = next(work, None)
            anyone, signalled = self._world.max(
                [item is not None, signals.received if signals else 0]
            )
            if signalled:
                raise Interrupted
            if not anyone:
                return
            if item is None:
                self._runtime.strategy.idle()
            else:
                yield item

    def _pieces(self, source: Source, limit: int | None) -> Iterator[tuple[Loaded, Any]]:
        found = self._loaded(source, limit)
        self._check(source, first := next(found, None))
        for loaded in itertools.chain([first] if first else [], found):
            most = self._micro_batch
            for piece in batches.split(loaded.batch, most) if most else [loaded.batch]:
                yield loaded, piece

    def _run(self, run: Callable[[Any], None], piece: Any) -> None:
        """Dropping a batch would bias the figures, so `on_oom: skip` splits here too."""
        try:
            return run(piece)
        except (RuntimeError, MemoryError) as error:
            if self._runtime.config.on_oom == "raise" or not devices.is_out_of_memory(error):
                steps.advise(error, self._runtime.config.compile)
                raise
        devices.release_memory(self._runtime.device)
        if (size := batches.sliceable_size(piece) or 1) == 1:
            raise devices.UnrecoverableMemoryError
        self._micro_batch = min((size + 1) // 2, self._micro_batch or size)
        for part in batches.split(piece, self._micro_batch):
            self._run(run, part)

    def means(
        self,
        source: Source,
        step: Step,
        batch_weight: Step,
        limit: int | None,
        keep: Collection[int],
        signals: Signals | None,
    ) -> dict[str, float]:
        averages, notes = Averages(), self._notes
        self._kept = {}

        def run(loaded: Loaded, piece: Any) -> None:
            notes.open("")
            notes.weight = steps.weight_of(piece, batch_weight)
            values: Mapping[str, Any] = {}
            if notes.weight:
                values = steps.named(self._runtime.run(step, piece))
            else:
                self._runtime.strategy.idle()
            notes.entries = [entry for entry in notes.entries if entry[0] not in values]
            for name, value in values.items():
                notes.add(name, value)
            if loaded.number in keep and loaded.number not in self._kept:
                self._kept[loaded.number] = (
                    values.sketch() if isinstance(values, steps.Illustrated) else loaded.batch
                )
            for entry in notes.entries:
                averages.add(*entry)

        try:
            for loaded, piece in self._in_step(self._pieces(source, limit), signals):
                self._run(functools.partial(run, loaded), piece)
        finally:
            notes.close()
        return averages.compute(self._world)

    def kept_batches(self) -> list[tuple[int, Any]]:
        """The batches that `means` was asked to keep, from whichever rank had them."""
        kept, self._kept = self._kept, {}
        found = [entry for theirs in self._world.gather(kept) for entry in theirs.items()]
        return sorted(found, key=lambda entry: entry[0])

    def call(self, function: Step, batch: Any) -> Any:
        """Run `function` as a step, on every rank."""
        self.reseed(-2)
        return self._runtime.run(function, batch)

    def over_share(self, source: Source, limit: int | None, function: Step) -> dict[str, float]:
        """Give `function` this rank's batches. Its results are averaged by the ranks' samples."""
        share = _Share(lambda: self._loaded(source, limit), self._runtime.transfer)
        values = flatten("", self.call(lambda _: function(share), None))
        everyones = self._world.gather((values, share.samples))
        if all(theirs == values for theirs, _ in everyones):
            return values
        averages = Averages()
        for name, value in values.items() if share.samples else ():
            averages.add(name, value, share.samples)
        return averages.compute(self._world)

    def outputs(self, source: Source, step: Step) -> Any:
        found: list[tuple[int, Any]] = []
        indices: dict[int, list[Any]] = {}

        def run(piece: Any) -> None:
            output = self._runtime.run(step, piece)
            found.append((loaded.number, batches.map_tensors(lambda t: t.detach().cpu(), output)))

        for loaded, piece in self._in_step(self._pieces(source, None)):
            indices[loaded.number] = loaded.indices or []
            self._run(run, piece)
        everyones = self._world.gather((found, indices))
        found = sorted((entry for theirs, _ in everyones for entry in theirs), key=lambda e: e[0])
        indices = {number: rows for _, theirs in everyones for number, rows in theirs.items()}
        keys = [index for number in sorted(indices) for index in indices[number]]
        numbered = all(hasattr(key, "__index__") for key in keys)
        order = sorted(range(len(keys)), key=keys.__getitem__) if numbered else None
        joined = batches.join([output for _, output in found], order)
        unsorted = order and order != sorted(order) and batches.row_counts(joined) - {len(order)}
        if unsorted and self._world.is_main:
            log.warning(
                "The loader shuffles, and an output without one row for each sample cannot be "
                "put back in dataset order. Predict from a loader that does not shuffle."
            )
        return joined


class _Share:
    """This rank's batches on the device, as often as they are asked for."""

    def __init__(self, loaded: Callable[[], Iterator[Loaded]], transfer: Step) -> None:
        self._loaded, self._transfer = loaded, transfer
        self.samples = 0

    def __iter__(self) -> Iterator[Any]:
        self.samples = 0
        for loaded in self._loaded():
            self.samples += loaded.samples or batches.sample_count(loaded.batch) or 1
            yield self._transfer(loaded.batch)


def flatten(name: str, value: Any) -> dict[str, float]:
    """What a metric computed, as named floats: a dict or a vector gives one for each entry."""
    if not isinstance(value, Tensor | Mapping) and getattr(value, "shape", ()) != ():
        value = torch.as_tensor(value)
    if isinstance(value, Tensor) and value.numel() > 1:
        value = list(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name or "value": float(steps.scalar(value, name))}
    flat: dict[str, float] = {}
    for key, item in value.items():
        flat |= flatten(f"{name}/{key}" if name else str(key), item)
    return flat
