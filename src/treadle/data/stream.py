"""The training data, one window of batches at a time, and the position that a checkpoint keeps."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from treadle.config import TrainConfig
from treadle.config.length import RunLength
from treadle.data import batches
from treadle.data.batches import LoadedBatch
from treadle.data.fingerprints import Fingerprints
from treadle.data.indexed import IndexedReader
from treadle.data.loaders import deal
from treadle.data.readers import Reader
from treadle.distributed.collectives import checksum
from treadle.distributed.reducers import Tally
from treadle.distributed.world import World, is_counted, raise_together, waits_are_for
from treadle.errors import ConfigError, annotate
from treadle.state import State
from treadle.system import trees
from treadle.system.signals import Interrupted, interruptible
from treadle.system.tensors import is_dense

log = logging.getLogger(__name__)


class Window(NamedTuple):
    """This rank's batches for one step: one for each turn, or fewer at the end of a pass."""

    loaded: list[LoadedBatch]
    #: The batches' places among those that all ranks take in the step.
    turns: Sequence[int]
    #: The "samples", and whatever else the source wants summed over the ranks.
    counts: Tally
    #: When its loading began and ended, by `time.perf_counter`.
    began: float
    ready: float


class Source(Protocol):
    """What the loop asks of its training data.

    Its state is the position after the last window that was committed.
    """

    def measure(self, length: RunLength) -> RunLength:
        """The run's length, given what it would be with a step for each of the loader's windows."""

    def next_window(self) -> Window | None:
        """Give the next step's batches, or None if the epoch turns out to be over without another
        step.
        """

    def prefetch(self) -> LoadedBatch | None:
        """Load the next window while the device works, and return its first batch."""

    def commit(self, window: Window, tally: Tally) -> bool:
        """Count a window as used, given all ranks' sums. Returns whether that ends the pass."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ReadAhead:
    """One pass over a loader, of which more may have been loaded than has been used.

    The loader's later state and any exception that it raises wait here with the batches, so they
    take effect only when the run gets that far.
    """

    def __init__(self, reader: Reader, source: Iterator[LoadedBatch], checks: bool = False) -> None:
        """With `checks`, a loader that reuses a batch's memory is refused."""
        self._reader = reader
        self._source = _refusing_reused_memory(source) if checks else source
        self.waiting: list[LoadedBatch] = []
        #: The loader's state after the last batch that was taken, and after each that is waiting.
        self.states: list[Any] = [None]
        self.is_exhausted = False
        self.failure: BaseException | None = None

    def fill(self, count: int) -> bool:
        """Load until `count` batches are waiting. Returns whether the loader raised before that."""
        waiting, reader = self.waiting, self._reader
        while len(waiting) < count and not (self.is_exhausted or self.failure):
            interruptible.append(time.monotonic())
            try:
                if (loaded := next(self._source, None)) is None:
                    self.is_exhausted = True
                else:
                    self.states.append(reader.loader_state() if reader.stateful else None)
                    waiting.append(loaded)
            except (Exception, Interrupted) as error:
                self.failure = error
            finally:
                del interruptible[-1:]
        return self.failure is not None and len(waiting) < count

    def loader_state(self) -> Any:
        is_over = self.is_exhausted and not self.waiting
        return self._reader.loader_state() if is_over else self.states[0]


def _refusing_reused_memory(source: Iterator[LoadedBatch]) -> Iterator[LoadedBatch]:
    """Give the same batches, and check that loading the second leaves the first as it was."""

    def first_two() -> Iterator[LoadedBatch]:
        for first in itertools.islice(source, 1):
            yield first
            before = _checksums(first.batch)
            for second in itertools.islice(source, 1):
                if _checksums(first.batch) != before:
                    raise ConfigError(
                        "train_loader overwrites a batch when it makes the next, and Treadle holds "
                        "both. Have it yield new tensors, as with .clone()."
                    )
                yield second

    return itertools.chain(first_two(), source)


def _checksums(batch: Any) -> list[int]:
    return [int(checksum(x)) for x in trees.leaves(batch) if type(x) is Tensor and is_dense(x)]


class DataStream:
    """The `Source` for a loader.

    `overlaps` says that it may load while the device computes. `read_ahead` is the run's default.
    """

    differs_by_rank = True

    def __init__(
        self,
        reader: Reader,
        config: TrainConfig,
        state: State,
        world: World,
        batch_weight: Callable[[Any], Any] | None,
        overlaps: bool,
        read_ahead: bool | None = None,
    ) -> None:
        self._config, self._state, self._world = config, state, world
        self._batch_weight, self._overlaps = batch_weight, overlaps
        self._usually_reads_ahead = read_ahead
        self._drops_last = config.drop_last_step
        self._needs_next_window = world.size > 1 or self._drops_last
        self._use(reader)
        #: Whether batches beyond the latest window may be loaded; and how far that window goes.
        self._reads_ahead, self._length = False, 0
        self._is_counted = is_counted(world)
        self.fingerprints = Fingerprints(world)
        #: The batches of the latest window.
        self.latest: list[LoadedBatch] = []
        self._pass_number = 0
        #: Whether this loader took over from another; and with which pass, if that matters to it.
        self._switched = False
        self._first_pass: int | None = None
        self._position = 0
        #: Whether this rank's share of the pass is used up, while others still have data.
        self._finished = False
        self._loader_state: Any = None
        #: What a restored position counts, until the loader is opened at it.
        self._saved_unit: str | None = None
        self._saved_stream: dict[str, Any] | None = None
        #: The pass that is being read, and whether it is known to have another window.
        self._pass: ReadAhead | None = None
        self._has_window = False
        #: Whether a step has the latest window, and has yet to move the position past it.
        self._is_in_step = False
        self._checked: Reader | None = None

    def measure(self, length: RunLength) -> RunLength:
        return length

    def next_window(self) -> Window | None:
        began, config = time.perf_counter(), self._config
        while not (self._has_window or self._find_window()):
            if not config.steps_per_epoch:
                return None
        current, turns = self._pass, self._turns.get(config.accumulate) or self._find_turns()
        assert current is not None
        if len(current.waiting) < len(turns) and current.fill(len(turns)):
            raise self._annotated_failure()
        self.latest, self._is_in_step = current.waiting[: len(turns)], True
        del current.waiting[: len(turns)], current.states[: len(self.latest)]
        # Nothing is read from the next epoch, since `on_epoch_start` may change the data.
        is_last = self._state.epoch_step + 1 == config.steps_per_epoch
        self._reads_ahead = self._may_read_ahead and not is_last
        fails_next = drops_next = False
        if self._reads_ahead and self._needs_next_window:
            # The ranks learn with this step's gradients whether all of them can take another.
            fails_next = current.fill(len(turns) or 1)
            drops_next = not fails_next and self._is_short()
        elif self._reads_ahead and not self._overlaps:
            current.fill(1)  # This tells whether the step is the last of its pass.
        samples = length = 0
        for place, loaded in enumerate(self.latest):
            if (count := loaded.samples) is None and (count := batches.sample_count(loaded.batch)):
                self.latest[place] = LoadedBatch(loaded.batch, loaded.length, count, *loaded[3:])
            samples += self._weigh(loaded.batch) if count is None else count
            length += loaded.length
        self._length = length
        counts: Tally = {
            "samples": samples * self._is_counted,
            "length": length * self._is_counted,
            "more": bool(current.waiting) or not current.is_exhausted,
            "fails_next": fails_next,
            "drops_next": drops_next,
        }
        return Window(self.latest, turns, counts, began, time.perf_counter())

    def _find_turns(self) -> range:
        """This rank's places among a step's batches. A hook may change `accumulate`."""
        turns = self._turns[self._config.accumulate] = self.reader.turns(self._config.accumulate)
        return turns

    def _use(self, reader: Reader) -> None:
        self.reader, self._turns = reader, dict[int, range]()
        deal(self._config, reader, self._world)
        usual, chosen = self._usually_reads_ahead or reader.may_read_ahead, self._config.read_ahead
        self._may_read_ahead = usual if chosen is None else chosen

    def window_size(self) -> int:
        """The number of this rank's batches in a full window."""
        return len(self._find_turns())

    def may_be_uneven(self, total_steps: int | None) -> bool:
        """Whether some step may give one rank fewer micro-batches than another."""
        config, reader, size = self._config, self.reader, self.reader.batch_size
        turns, dealt, count = (
            reader.turns(config.accumulate),
            reader.dealt_count(),
            reader.batch_count(),
        )
        is_cut_short = total_steps and count and total_steps * len(turns) < count - len(turns)
        last: Any = None
        if not (self._drops_last or reader.is_endless or is_cut_short):
            # A pass that was begun on other ranks may end in another way than those after it.
            used = self._position // size if size and reader.shared else 0
            per_step = reader.batches_per_step or len(turns) * self._world.size
            rests = [(dealt - start) % per_step for start in (0, used)] if dealt else None
            last = tuple(sum(turn < rest for turn in turns) for rest in rests) if rests else count
            is_ragged = config.micro_batch and not (
                size and (reader.sample_count() or 1) % size == 0
            )
            last = self._world.rank if is_ragged or last is None else last
        # ByLength's pieces follow the lengths.
        last = self._world.rank if reader.by_length else last
        return len({*self._world.gather((len(turns), last))}) > 1

    def _is_short(self) -> bool:
        """Whether `drop_last_step` drops the window that is waiting."""
        assert self._pass is not None
        size, full = self.window_size(), self.reader.batch_size
        waiting = self._pass.waiting[:size] if self._drops_last else None
        if waiting is None or len(waiting) < size:
            return waiting is not None
        if not full or all(
            (loaded.samples or batches.sample_count(loaded.batch) or full) >= full
            for loaded in waiting
        ):
            return False
        self._pass.fill(size + 1)  # The loader's collate_fn may only have dropped some samples.
        return len(self._pass.waiting) == size

    def prefetch(self) -> LoadedBatch | None:
        if not (self._pass and self._reads_ahead):
            return None
        self._pass.fill(self.window_size() * (2 if self._world.size > 1 else 1))
        return next(iter(self._pass.waiting), None)

    def restart_workers(self) -> None:
        """Persistent ones hold a copy of the dataset, which a hook may since have changed."""
        if self._pass is None:
            self.reader.close()
        else:
            self.reader.restart_workers()

    def commit(self, window: Window, tally: Tally) -> bool:
        current, reader = self._pass, self.reader
        assert current is not None
        self._is_in_step, reader.cut = False, 0
        self._position += int(tally["length"]) if reader.shared else self._length
        self._finished = current.is_exhausted and not current.waiting
        self._loader_state = current.loader_state() if reader.stateful else None
        self._has_window = self._reads_ahead and not tally["fails_next"]
        is_used_up = self._finished if self._world.size == 1 else not tally["more"]
        if is_over := bool(is_used_up or tally["drops_next"]):
            self._leave_pass()
        return is_over

    def _leave_pass(self) -> None:
        self._loader_state = self.reader.loader_state()
        self._end_pass()

    def _weigh(self, batch: Any) -> int:
        weight = self._batch_weight(batch) if self._batch_weight else 1
        return round(batches.first_weight(batches.checked_weight(weight)))

    def _end_pass(self) -> None:
        self._pass_number += 1
        self._position, self._finished = 0, False
        self._pass, self._has_window = None, False

    def _open(self) -> ReadAhead:
        saved = self._restored_loader_state()
        self.reader.begin_at(self._first_pass or 0)
        self._share_out(has_begun=saved is not None)
        if saved is not None and self._finished:  # Iterating would start its next pass.
            self.reader.restore_finished(saved)
            return ReadAhead(self.reader, iter(()))
        source = self.reader.batches(self._pass_number, self._position, saved)
        checks = self._checked is not self.reader and (
            self._may_read_ahead or self.window_size() > 1
        )
        self._checked = self.reader
        return ReadAhead(self.reader, source, checks)

    def _share_out(self, has_begun: bool) -> None:
        reader, was_known = self.reader, self.reader.is_dealt is not None
        reader.share_out(self._pass_number, has_begun)
        if reader.is_dealt and not was_known and reader.batch_count() is not None:
            # The run's length has been worked out from the loader's.
            reader.is_dealt = None
            raise ConfigError(
                f"{reader.name} gives every rank the same batches. Have it take its rank's share, "
                "by trainer.world.data.rank and .size, or use a plain DataLoader."
            )

    @waits_are_for("the training data")
    def _find_window(self) -> bool:
        """Whether any rank has a batch left. If none has, the pass is over."""
        self._pass = self._pass or self._open()
        fails = self._pass.fill(self.window_size() or 1)
        first = self._pass.waiting[0] if self._pass.waiting else None
        differs = not fails and self.fingerprints.differs(first, self.reader, self._position)
        findings = [bool(first), self._position > 0, fails, self._is_short(), differs]
        has_data, midway, anyone_fails, short, anyones_differ = self._world.max(findings)
        if anyone_fails:
            raise_together(self._world, self._annotated_failure() if fails else None)
        if anyones_differ:
            self.fingerprints.warn()
        if has_data and not short:
            if not midway:
                self.fingerprints.note_first(first, self.reader)
            return True
        if midway:
            self._leave_pass()
            return False
        if has_data:
            raise ConfigError(
                "train_loader has too little data for one whole step, and drop_last_step drops "
                "that. Use a smaller batch, or turn it off."
            )
        if self._pass_number:
            raise ConfigError(
                "train_loader gave no batches when asked for another epoch: it is a one-shot "
                "iterator. Pass a DataLoader, a list or an object whose __iter__ starts again."
            )
        raise ConfigError(
            "train_loader is empty. Check the dataset, and that drop_last does not drop its only "
            "batch."
        )

    def _annotated_failure(self) -> BaseException:
        assert self._pass is not None and self._pass.failure is not None
        state, failure = self._state, self._pass.failure
        batch = state.epoch_step * self.window_size() + len(self._pass.waiting)
        place = f"by train_loader, for step {state.step}, at batch {batch} of epoch {state.epoch}"
        annotate(failure, place, state_is_whole=True)
        return failure

    def _restored_loader_state(self) -> Any:
        """The loader's restored state. Only now is the loader known, as a hook may replace it."""
        unit, self._saved_unit = self._saved_unit, None
        if unit == self._unit():
            self._take_up_stream()
        if unit in (None, self._unit()):
            return self._loader_state if unit else None
        if self._position and self._world.is_main:
            log.warning(
                "The saved position counts %s, but this loader counts %s. "
                "The current pass over the data starts again.",
                unit,
                self._unit(),
            )
        self._position, self._loader_state, self._finished = 0, None, False
        return None

    def _take_up_stream(self) -> None:
        """Take up a stream's saved position, which counts batches that may since have changed their
        size.
        """
        reader, saved = self.reader, self._saved_stream
        if reader.shared or not saved:
            return
        reader.is_dealt = saved["is_dealt"] if reader.is_dealt is None else reader.is_dealt
        before, now, reader.cut = saved["batch_size"], reader.batch_size, saved["cut"]
        is_replayed = self._position and not (reader.stateful or isinstance(reader, IndexedReader))
        if not (is_replayed and before and now) or before == now:
            return
        if (
            reader.is_dealt
            or type(reader) is not Reader
            or getattr(reader.loader, "num_workers", 0) > 1
        ):
            raise ConfigError(
                f"the batch_size of {reader.name} has changed from {before} to {now} within a "
                "pass, and it is shared out by batches, so samples would be repeated or lost. Keep "
                "it until the pass ends. To save memory, use micro_batch."
            )
        self._position, reader.cut = divmod(self._position * before + reader.cut, now)

    def switch(self, reader: Reader, keep_position: bool) -> None:
        """Continue with another loader: from the start of a pass, unless it is being restored."""
        if not keep_position:
            self._loader_state = self._saved_unit = None
            if self._world.max([self._position])[0]:
                self._end_pass()
            self._switched = True
            self._first_pass = self._pass_number if reader.remembers else None
        self.close()
        self._use(reader)

    @property
    def switch_matters(self) -> bool:
        """Whether going on with this loader differs from switching to it now."""
        return self._first_pass is not None or (self._switched and self._position > 0)

    def close(self) -> None:
        if self._pass is not None:
            self.reader.give_back(self._pass.waiting)
        self._pass, self._has_window = None, False
        self.reader.close()

    def _rests(self) -> bool:
        """Whether it is between passes with the loader's state in place, which hooks may change."""
        return self._is_between_passes() and self._pass_number > 0 and self._saved_unit is None

    def _is_between_passes(self) -> bool:
        return self._pass is None and not self._position and self.reader.has_plain_state

    def settle(self, hook_was_repeated: bool) -> None:
        """After a resume between passes, load the loader's state before the next epoch's hooks."""
        is_its_loader = hook_was_repeated or not self._switched
        is_waiting = self._is_between_passes() and is_its_loader and self._saved_unit
        if is_waiting and (saved := self._restored_loader_state()) is not None:
            self.reader.restore_finished(saved)

    def state_dict(self) -> dict[str, Any]:
        # Within a step, the batch at the position is one that the step may have written to.
        waiting = self._pass.waiting if self._pass and not self._is_in_step else []
        return {
            "pass": self._pass_number,
            "switched": self._switched,
            "first_pass": self._first_pass,
            "position": self._position,
            "finished": self._finished,
            "loader": self.reader.loader_state() if self._rests() else self._loader_state,
            "unit": self._saved_unit or self._unit(),
            "stream": self._saved_stream if self._saved_unit else self._stream(),
            "fingerprints": self.fingerprints.state_dict(waiting),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_number, self._position = state["pass"], state["position"]
        self._switched, self._first_pass = state["switched"], state["first_pass"]
        self._finished = state["finished"]
        self._loader_state, self._saved_unit = state["loader"], state["unit"]
        self._saved_stream = state.get("stream")
        self.fingerprints.load_state_dict(state["fingerprints"])

    def _stream(self) -> dict[str, Any]:
        return {name: getattr(self.reader, name) for name in ("batch_size", "cut", "is_dealt")}

    def _unit(self) -> str:
        if self.reader.shared:
            return "samples"
        return f"its own share on {self._world.size} rank(s)"
