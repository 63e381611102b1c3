"""Validation, pictures and prediction, in which each sample counts once on any ranks."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from treadle.data import batches
from treadle.data.batches import LoadedBatch, digest
from treadle.data.by_length import Pieces, parts_of
from treadle.data.loaders import named_sets
from treadle.data.readers import Reader
from treadle.data.slices import Slice, Slicer, default_split, whole_piece
from treadle.distributed.collectives import CollectiveError, watching_collectives
from treadle.distributed.world import World, raise_together, waits_are_for
from treadle.engine.hooks import Hooks, overrides, plugins_of, slicer_of
from treadle.errors import ConfigError, annotate, left_state_whole
from treadle.evaluation.predictions import Predictions
from treadle.evaluation.scores import (
    RankBatches,
    SetScores,
    agreed_metrics,
    flatten_metric,
    of_whole_set,
    recording_updates,
)
from treadle.loggers.means import Means, scalar
from treadle.metrics import Position, position
from treadle.model.signatures import advise
from treadle.model.strategy import Step, Strategy
from treadle.optim.optimizer import OptimizerAdapter, evaluation_weights
from treadle.system import devices, seeding
from treadle.system.signals import Interrupted, Signals, interruptible, until_signalled
from treadle.system.snapshot import Snapshot
from treadle.task import Task
from treadle.values import Illustrated, Mean, Sum, entries_of
from treadle.weights.ema import Ema

log = logging.getLogger(__name__)
Visit = Callable[[Slice], None]
# A batch is seeded by its number. These stand for what all ranks do alike.
_START, _WHOLE_SET, _END = -1, -2, -3


@dataclass(eq=False)
class Evaluator:
    """Runs the trainer's steps in eval mode with the EMA weights, leaving no trace on training."""

    task: Task
    strategy: Strategy
    hooks: Hooks
    ema: Ema | None
    seed: int
    #: Whether some phase differentiates twice. Validation may then do the same.
    double_backward: bool = False
    optimizers: Sequence[OptimizerAdapter] = ()
    #: Whether there is a run for pictures to go to.
    in_run: bool = False
    #: Has a snapshot take back what steps write to the user's other state.
    noting_writes: Callable[[Snapshot], AbstractContextManager[Any]] = contextlib.nullcontext
    #: A dry run takes only this many batches of each set.
    most_batches: int | None = None
    begins_call: bool = False

    def __post_init__(self) -> None:
        self._config, self._world = self.strategy.config, self.strategy.world.data
        self._state, self.metrics = self.task.state, self.task._treadle.metrics
        self._draws = self.in_run and overrides(self.task, "log_pictures")
        self._seeds = seeding.derive(self.seed, "evaluation")
        #: The size of the slices that `on_oom` has come down to, for each set.
        self._smaller: dict[str | None, int] = {}
        self._slicer = slicer_of(self.task)
        if not all(plugin.weighs_loader_batches for plugin in plugins_of(self.task)):
            self._slicer = Slicer(None, default_split, False)
        #: Whether a step has been run while another rank was idle, and called no collective.
        self._runs_alone = self._world.size == 1 or bool(self.strategy.sharded)
        #: Where the next batch that is scored is to be noted, if anywhere.
        self._first_batch: dict[str, Any] | None = None
        self._read_before: set[str] = set()
        #: Whether a signal may end what is running, and a failure that is yet to be shared.
        self._abandonable = False
        self._was_used = not self.begins_call
        self._failure: BaseException | None = None
        #: How often hooks have called `predict` at each place.
        self.predictions: Counter[tuple[int, ...]] = Counter()

    def validate(
        self,
        readers: Mapping[str, Reader],
        own_sets: Sequence[str],
        signals: Signals | None = None,
    ) -> dict[str, float]:
        """`own_sets` names all the trainer's sets, if `readers` are among them."""
        metrics: dict[str, float] = {}
        with self._evaluating(seeding.derive(self.seed, "evaluation"), signals is not None) as undo:
            self.hooks.call("on_valid_start")
            with self.strategy.modules.noting_writes(undo), self.noting_writes(undo):
                for name, reader in readers.items():
                    self._state.valid_set = name
                    options = self._config.validation.get(name) if own_sets else None
                    limit = self.most_batches or (options.max_batches if options else None)
                    of_set = self._measure(name, reader, limit, signals)
                    metrics |= {f"{name}/{key}": value for key, value in of_set.items()}
            self._state.valid_set = None
            known = self.metrics.latest | metrics
            metrics |= self._means_over_sets(known, readers, own_sets or list(readers))
            self._reseed(_END)
            if "on_valid_end" in self.hooks:
                self._call_end_hooks(metrics, own_sets or list(readers))
        return agreed_metrics(flatten_metric("", metrics), self._world)

    def _call_end_hooks(self, metrics: dict[str, float], sets: Sequence[str]) -> None:
        """What one logs is among the next one's metrics. The ranks' values are then averaged."""
        prefix, logged = f"{sets[0]}/" if len(sets) == 1 else "", Means(totals_sums=True)

        def take_logged() -> None:
            for name, value in self.metrics.take_captured():
                logged.add(prefix + name.removeprefix(prefix), value, 1.0)
                # A run cannot change its monitor, and a stored one may follow it under this name.
                if f"train/{name}" in self.metrics.means.passing_on:
                    self.metrics.means.add(f"train/{name}", value, 1.0)
            metrics.update(logged.compute(World()))

        with self.metrics.capture():
            self.hooks.call("on_valid_end", metrics, after_each=take_logged)
        metrics.update(logged.compute(self._world))

    @contextlib.contextmanager
    def noting_first_batch(self) -> Iterator[dict[str, Any]]:
        """Give a dict that gets the set, the checksum and the loss of the next batch."""
        with Snapshot().attributes([(self, "_first_batch")]):
            self._first_batch = {}
            yield self._first_batch

    def score_first_batch(self, name: str, reader: Reader) -> dict[str, Any]:
        """Score a set's first batch as a validation would, but without hooks and without metrics of
        the whole set.
        """
        scores = SetScores(self._slicer, self.strategy.is_compiled())
        with (
            self._evaluating(seeding.derive(self.seed, "evaluation")) as undo,
            self.strategy.modules.noting_writes(undo),
            self.noting_first_batch() as first,
        ):
            self._state.valid_set = name
            visit = functools.partial(self._valid_step, scores=scores)
            self._visit_all(reader, visit, self._world.size, None, self._slice_size(name))
        return first

    def predict(self, reader: Reader, name: str | None, seed: int) -> Any:
        # Pieces must be sorted back. For a listed order, `_load` has them numbered as they come.
        keeps_order = reader.is_listed and not reader.by_length
        predictions, step = Predictions(self._world, keeps_order), self.task.predict_step

        def visit(piece: Slice) -> None:
            if predictions.on_device:  # Fetching waits until now, to let loading overlap the work.
                predictions.fetch()
            predictions.add(piece, self._run_slice(step, piece))

        with self._evaluating(seeding.derive(seed, "prediction", name or "")):
            self._state.valid_set = name
            self._visit_all(reader, visit, None, None, self._slice_size(name, predicts=True))
        return predictions.join()

    def draw_training(self, window: Sequence[LoadedBatch]) -> None:
        if self._draws and (first := self._world.broadcast(window[:1])):
            with self._evaluating(self._seeds) as undo, self.strategy.modules.noting_writes(undo):
                self._draw(parts_of(first[0].batch)[0], "train")

    @contextlib.contextmanager
    def _evaluating(self, seeds: int, abandonable: bool = False) -> Iterator[Snapshot]:
        """Switch to evaluation for a block.

        It gives a snapshot, for whatever else is to be put back at the end.
        """
        before, was_used, self._was_used = Snapshot(), self._was_used, True
        if was_used:  # Otherwise the call that this is for puts them back.
            before.generators(self.strategy.device)
        with (
            before.attributes(
                [(self._state, "valid_set"), (self, "_seeds"), (self, "_abandonable")]
            ),
            evaluation_weights(self.optimizers),
            self.ema.apply() if self.ema else contextlib.nullcontext(),
            # This comes last, since a LoRA layer may fold its weights then.
            self.strategy.modules.eval(),
            self.strategy.eager(self.double_backward),
            torch.no_grad(),
            waits_are_for("a validation or a prediction"),
            Snapshot() as undo,
        ):
            self._seeds, self._abandonable = seeds, abandonable
            self._reseed(_START)
            try:
                yield undo
            except Exception as error:
                if left_state_whole(error) is None:
                    annotate(error, f"in evaluation, at step {self._state.step}", True)
                raise

    def _slice_size(
        self, name: str | None, predicts: bool = False
    ) -> int | Literal["whole"] | None:
        """Training's `micro_batch` has no say, since slices would change a score such as a rank."""
        if not predicts and any(plugin.whole_batches for plugin in plugins_of(self.task)):
            return "whole"
        options = self._config.validation.get(name or "")
        return self._smaller.get(name) or (options.micro_batch if options else None)

    def _reseed(self, number: int) -> None:
        seeding.seed_all(seeding.nth(self._seeds, number), self.strategy.device)

    def _run_slice(self, step: Step, piece: Slice) -> Any:
        """Run a step, within which a metric can learn where its samples stand in the dataset."""
        token = position.set(Position(piece.loaded.number, piece.loaded.indices, piece.samples))
        try:
            return self._run(step, piece.batch)
        finally:
            position.reset(token)

    def _run(self, step: Step, batch: Any) -> Any:
        strategy = self.strategy
        batch = strategy.place(batch)
        if strategy.autocast is contextlib.nullcontext and not (
            self._abandonable or strategy.sharded
        ):
            return step(batch)
        # Among several ranks, the others may be waiting for this one within the step.
        is_abandonable = self._abandonable and strategy.world.size == 1
        with strategy.autocast(), interruptible if is_abandonable else contextlib.nullcontext():
            return strategy.wrap(step)(batch)

    # One validation set

    def _measure(
        self, name: str, reader: Reader, limit: int | None, signals: Signals | None
    ) -> dict[str, float]:
        objects = self.task.valid_metrics()
        unnamed = [
            x for x in (plugin.set_metric(self.task) for plugin in plugins_of(self.task)) if x
        ]
        for metric in [*objects.values(), *unnamed]:
            metric.reset()
        scores = SetScores(self._slicer, self.strategy.is_compiled())
        drawn = self._config.pictures.batches if self._draws else []
        to_draw: dict[int, Any] = {}
        progress, count = self.metrics.progress, reader.dealt_count()
        total = f"/{min(count, limit or count)}" if count else ""

        def visit(piece: Slice) -> None:
            loaded = piece.loaded
            if progress.bar is not None:
                progress.describe(
                    self._state.epoch, f", validating {name} {loaded.number + 1}{total}"
                )
            draws = loaded.number in drawn and loaded.number not in to_draw
            as_loaded = batches.clone(parts_of(loaded.batch)[0]) if draws else None
            values = self._valid_step(piece, scores)
            if draws:
                sketched = isinstance(values, Illustrated)
                to_draw[loaded.number] = values.sketch() if sketched else as_loaded

        with recording_updates(objects, self._world) as updates:
            self._visit_all(reader, visit, limit, signals, self._slice_size(name))
        progress.describe(self._state.epoch)
        metrics = scores.compute(self._world)
        for metric in unnamed:
            metrics |= flatten_metric("", metric.compute())
        for key, metric in objects.items():
            metrics |= of_whole_set(
                key, metric, updates.get(key), self._world, self.strategy.device
            )
        for plugin in plugins_of(self.task):
            share = RankBatches(lambda: self._load(reader, limit, signals), self.strategy.place)
            self._reseed(_WHOLE_SET)
            try:
                values = self._run(functools.partial(plugin.score_set, self.task), share)
            except (Exception, Interrupted) as error:
                self._keep(error, f"in the metrics of {reader.name}")
            self._meet(signals)
            metrics |= share.average(flatten_metric("", values), self._world)
        if drawn:  # All ranks draw each batch, whichever of them had it.
            everyones = {n: b for theirs in self._world.gather(to_draw) for n, b in theirs.items()}
            for number in sorted(everyones):
                self._draw(everyones[number], f"{name}/batch{number}")
        return metrics

    def _valid_step(self, piece: Slice, scores: SetScores) -> Any:
        """Add what the step returns and logs to `scores`, and return its values."""
        first, self._first_batch = self._first_batch, None
        if first is not None:
            first |= {"set": self._state.valid_set, "batch": digest(piece.batch), "losses": {}}
        outer, self.metrics.captured = self.metrics.captured, []
        try:
            output = self._run_slice(scores.watching(self.task.valid_step, piece), piece)
        finally:
            logged, self.metrics.captured = self.metrics.captured, outer
        values = scores.add(output, logged)
        if first is not None and (loss := entries_of(values).get("loss")) is not None:
            number = scalar(loss.value if isinstance(loss, Mean | Sum) else loss, "loss")
            (first["losses"]["loss"],) = devices.read([number])
        return values

    def _draw(self, batch: Any, name: str) -> None:
        self._reseed(_WHOLE_SET)
        self._run(lambda placed: self.task.log_pictures(placed, name), batch)

    def _means_over_sets(
        self, known: Mapping[str, float], validated: Iterable[str], sets: Sequence[str]
    ) -> dict[str, float]:
        """Average each key of `mean_over_sets` over the sets' latest values, once all sets have
        one.
        """
        means = {}
        for key in self._config.mean_over_sets:
            if lacking := [name for name in validated if f"{name}/{key}" not in known]:
                raise ConfigError(
                    f"mean_over_sets names '{key}', which '{lacking[0]}' does not give."
                )
            if all(f"{name}/{key}" in known for name in sets):
                means[f"mean/{key}"] = sum(known[f"{name}/{key}"] for name in sets) / len(sets)
        return means

    # One pass over a loader

    def _visit_all(
        self,
        reader: Reader,
        visit: Visit,
        limit: int | None,
        signals: Signals | None,
        size: int | Literal["whole"] | None,
    ) -> None:
        """The ranks meet about once a second, so that all see a signal or one rank's exception.

        With a sharded model they meet for each batch, since all must lend their shards to it.
        """
        slices = self._load(reader, limit, signals, size)
        reader.share_out()
        self._failure = None
        # Until it is known that the step can run alone, the ranks meet before each batch near the
        # end.
        surely_even = min(((reader.dealt_count() or 0) // self._world.size) - 1, limit or math.inf)
        began, meeting, everyone = time.monotonic(), 0, True
        for turn in itertools.count():
            piece = None
            try:
                piece = None if self._failure else next(slices, None)
            except (Exception, Interrupted) as error:
                self._keep(error, f"loading from {reader.name}, after {turn} batches")
            if self._world.size == 1 and turn and piece and not self.strategy.sharded:
                meeting += 1  # Nothing is amiss, and there is nobody to meet.
            elif turn == meeting:
                status = piece is not None, piece is None, time.monotonic() - began
                anyone, is_idle, seconds = self._meet(signals, *status)
                if turn == 0:
                    self._check(reader, bool(anyone))
                if not anyone:
                    return
                every_turn = self.strategy.sharded or self._world.size == 1
                everyone = not is_idle or self._runs_alone
                self._runs_alone |= bool(is_idle)
                meeting += 1 if every_turn else max(1, int(turn / max(seconds, 1)))
                if not self._runs_alone:
                    meeting = int(min(meeting, max(turn + 1, surely_even)))
            if piece is None:
                self.strategy.idle()
                continue
            try:
                self._visit(visit, piece) if everyone else self._visit_alone(visit, piece, reader)
            except (Exception, Interrupted) as error:
                self._keep(error, f"on batch {piece.loaded.number} of {reader.name}")

    def _visit_alone(self, visit: Visit, piece: Slice, reader: Reader) -> None:
        try:
            with watching_collectives():
                self._visit(visit, piece)
        except CollectiveError:
            self._runs_alone = False
            raise ConfigError(
                f"the step calls a collective, but {reader.name} has fewer batches for some ranks "
                "than for others. Leave the collective out in eval mode: Treadle adds up the "
                "ranks' values, and treadle.Mean takes a count."
            ) from None

    def _keep(self, error: BaseException, place: str) -> None:
        """Keep an error for the ranks' next meeting, at which all of them raise."""
        annotate(error, f"{place}, at step {self._state.step}", state_is_whole=True)
        self._failure = error

    def _meet(self, signals: Signals | None, *numbers: float) -> list[float]:
        """The largest of each number. All ranks raise if one has been signalled or has failed."""
        status = [signals.received if signals else 0, self._failure is not None, *numbers]
        signalled, failed, *largest = self._world.max(status)
        failure, self._failure = self._failure, None
        if signalled:
            raise Interrupted
        if failed:
            raise_together(self._world, failure)
        return largest

    def _load(
        self,
        reader: Reader,
        limit: int | None,
        signals: Signals | None,
        size: int | Literal["whole"] | None = "whole",
    ) -> Iterator[Slice]:
        """This rank's batches, in slices of at most `size` samples. A signal ends them.

        Each pass has the same order, and each batch the same seed.
        """
        source, drops_indices = reader.batches(0), reader.is_listed and reader.by_length
        device, seeds = self.strategy.device, self._seeds
        with contextlib.suppress(Interrupted):
            for loaded in until_signalled(source) if signals else source:
                if limit is not None and loaded.number >= limit:
                    return
                seeding.seed_all(seeding.nth(seeds, loaded.number), device)
                piece = whole_piece(loaded._replace(indices=None) if drops_indices else loaded)
                if size != "whole" and (size or type(piece.batch) is Pieces):
                    yield from self._slicer.slices(piece, size)
                elif loaded.samples != 0:
                    yield piece

    def _check(self, reader: Reader, anyone_has_one: bool) -> None:
        was_read = reader.name in self._read_before
        if not anyone_has_one:
            again = " It was not before: is it a one-shot iterator?" if was_read else ""
            raise ConfigError(f"{reader.name} is empty.{again} Pass a loader that gives batches.")
        self._read_before.add(reader.name)

    def _visit(self, visit: Visit, piece: Slice) -> None:
        """Dropping a batch would bias the metrics, so `on_oom: skip` splits here too."""
        try:
            return visit(piece)
        except (RuntimeError, MemoryError) as error:
            if self._config.on_oom == "raise" or not devices.is_out_of_memory(error):
                advise(error, self._config.compile is True, self._memory_advice())
                raise
        devices.release_memory(self.strategy.device)
        if not self._slicer.can_slice(piece):
            raise devices.UnrecoverableMemoryError
        size = self._smaller[self._state.valid_set] = ((piece.samples or 2) + 1) // 2
        log.warning(
            "Out of memory in evaluation, which goes on in slices of %d. %s",
            size,
            self._memory_advice(),
        )
        for part in self._slicer.slices(piece, size):
            self._visit(visit, part)

    def _memory_advice(self) -> str:
        name, advice = self._state.valid_set, "Give this loader a smaller batch_size"
        if name in named_sets(self.task.valid_loader):
            advice += f", or set validation.{name}.micro_batch to run its batches in slices"
        return f"{advice}."
