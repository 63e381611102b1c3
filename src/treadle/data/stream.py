"""The training data, one window at a time, and the position that a checkpoint keeps."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.config import TrainConfig
from treadle.data import batches
from treadle.data.fingerprints import Fingerprints
from treadle.data.opening import deal
from treadle.data.read_ahead import ReadAhead, checksums
from treadle.data.readers import Loaded, Reader
from treadle.data.transfer import Transfer
from treadle.distributed.watchdog import waits_are_for
from treadle.distributed.world import World, is_counted, raise_together
from treadle.errors import ConfigError, annotate
from treadle.state import State

log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """What a window amounts to. The ranks' counts are summed along with the gradients."""

    samples: float
    tokens: float
    #: How far it advances the position.
    length: float
    #: Whether the pass has batches left after it, or may have.
    more: float
    #: Whether the loader has raised in the next window; and whether that is to be dropped.
    fails_next: float
    drops_next: float


class Piece(NamedTuple):
    """A batch or a slice of one, on the host."""

    batch: Any
    weight: Any
    #: The batch's place among those of all ranks.
    number: int


class Window(NamedTuple):
    """This rank's batches for one step: `accumulate` of them, or fewer at the end of a pass."""

    loaded: list[Loaded]
    #: Without its tokens, which are known only once it is weighed.
    counts: Counts
    #: When its loading began and ended, by `time.perf_counter`.
    began: float
    ready: float


class DataStream:
    """Gives windows. `overlaps` says that the host is free to load while the device computes."""

    def __init__(
        self,
        reader: Reader,
        config: TrainConfig,
        state: State,
        world: World,
        batch_weight: Callable[[Any], Any],
        transfer: Transfer,
        overlaps: bool,
    ) -> None:
        self.reader = reader
        self._config, self._state, self._world = config, state, world
        self._batch_weight, self._transfer, self._overlaps = batch_weight, transfer, overlaps
        #: The most samples in a micro-batch. `on_oom: split` lowers it.
        self.micro_batch = config.micro_batch
        self._may_read_ahead = config.read_ahead
        self._drops_last = config.drop_last_step
        self._own_share = deal(config, reader, world)
        self._is_counted = is_counted(world)
        self.fingerprints = Fingerprints(world)
        self._tokens: float | None = None
        #: The batches of the latest window.
        self.latest: list[Loaded] = []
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
        #: The pass that is being read, and whether it is known to have another window.
        self._pass: ReadAhead | None = None
        self._has_window = False
        self._checked: Reader | None = None
        #: The latest window's slices by their size; and its batches on the device, by their id.
        self._slices: dict[int | None, list[tuple[Any, int]]] = {}
        self._placed: dict[int, Any] = {}
        self._placed_ahead: dict[int, Any] = {}

    def next_window(self) -> Window | None:
        """None if the epoch turns out to be over without another step."""
        began = time.perf_counter()
        while not (self._has_window or self._find_window()):
            if not self._config.steps_per_epoch:
                return None
        assert self._pass is not None
        size = self.window_size()
        if self._pass.fails_within(size):
            raise self._annotated_failure()
        self.latest = self._pass.take(size)
        self._slices, self._placed, self._placed_ahead = {}, self._placed_ahead, {}
        self._tokens = None
        fails_next = drops_next = False
        if self._reads_ahead() and (self._world.size > 1 or self._drops_last):
            # The ranks learn with this step's gradients whether all can take another.
            fails_next = self._pass.fails_within(size or 1)
            drops_next = not fails_next and self._is_short()
        elif self._reads_ahead() and not self._overlaps:
            self._pass.fill(1)  # To know whether this step is the last.
        samples = length = 0
        for loaded in self.latest:
            samples += loaded.samples or self._count_samples(loaded.batch)
            length += loaded.length
        counts = Counts(samples, 0, length, self._pass.has_more(), fails_next, drops_next)
        return Window(self.latest, counts, began, time.perf_counter())

    def window_size(self) -> int:
        """This rank's batches in a full window."""
        return self._config.accumulate if self._own_share is None else self._own_share

    def _is_short(self) -> bool:
        """Whether `drop_last_step` drops the window that is waiting."""
        assert self._pass is not None
        size, full = self.window_size(), self.reader.batch_size
        waiting = self._pass.waiting[:size] if self._drops_last else None
        if waiting is None or len(waiting) < size:
            return waiting is not None
        return any(full and (loaded.samples or full) < full for loaded in waiting)

    def counts(self, window: Window) -> list[float]:
        """The fields of `Counts`. The tokens are those that the first phase has weighed."""
        if self._tokens is None:
            self.micro_batches(window)
        samples, _, length, *rest = window.counts
        amounts = [samples, self._tokens or 0, length] if self._is_counted else [0, 0, 0]
        return [*amounts, *rest]

    def load_next_window(self) -> None:
        """For the time in which the device works. A second call does nothing.

        Only its first batch is placed, to save memory: each other is copied beside the one before.
        """
        if not (self._overlaps and self._pass and self._reads_ahead()):
            return
        self._pass.fill(self.window_size() * (2 if self._world.size > 1 else 1))
        runs_whole = self.micro_batch is None and self._config.on_oom == "raise"
        if runs_whole and self._pass.waiting and not self._placed_ahead:
            batch = self._pass.waiting[0].batch
            self._placed_ahead[id(batch)] = self._transfer(batch)

    def _reads_ahead(self) -> bool:
        """Never into the next epoch, since `on_epoch_start` may change the data."""
        config = self._config
        return bool(self._may_read_ahead) and self._state.epoch_step + 1 != config.steps_per_epoch

    def micro_batches(self, window: Window) -> list[Piece]:
        """The window's batches, in slices of `micro_batch` if that is set, with their weights."""
        most = self.micro_batch
        if most not in self._slices:
            self._slices[most] = [
                (x, one.number) for one in window.loaded for x in batches.split(one.batch, most)
            ]
        found = []
        for piece, number in self._slices[most]:
            # A mean over nothing is NaN, so a piece without weight is never run.
            if weight := batches.weight_of(piece, self._batch_weight):
                found.append(Piece(piece, weight, number))
        if self._tokens is None:
            self._tokens = sum([batches.first_weight(piece.weight) for piece in found])
        return found

    def place(self, batch: Any, keep: bool) -> Any:
        """A micro-batch on the device. With `keep`, each call gets a copy of one transfer."""
        placed = self._placed.pop(id(batch)) if id(batch) in self._placed else self._transfer(batch)
        if not keep:
            return placed
        self._placed[id(batch)] = placed
        return batches.clone(placed)

    def restart_workers(self) -> None:
        """Persistent ones hold a copy of the dataset from before a hook changed it."""
        if self._pass is None:
            self.reader.close()

    def free_device(self) -> None:
        self._placed = {}

    def advance(self, window: Window, everyones: Counts) -> bool:
        """Count a window as consumed. Returns whether that is known to end the pass."""
        assert self._pass is not None
        self._position += int(everyones.length if self.reader.shared else window.counts.length)
        self._finished = not self._pass.has_more()
        self._loader_state = self._pass.loader_state()
        self._has_window = self._reads_ahead() and not everyones.fails_next
        over = self._finished if self._world.size == 1 else not everyones.more
        if over or everyones.drops_next:
            self._leave_pass()
        return bool(over or everyones.drops_next)

    def _leave_pass(self) -> None:
        self._loader_state = self.reader.loader_state()
        self._end_pass()

    def _count_samples(self, batch: Any) -> int:
        count = batches.sample_count(batch)
        if count is None:
            return round(batches.first_weight(batches.weight_of(batch, self._batch_weight)))
        return count

    def _end_pass(self) -> None:
        self._pass_number += 1
        self._position, self._finished = 0, False
        self._pass, self._has_window = None, False

    def _open(self) -> ReadAhead:
        saved = self._take_up_saved()
        self.reader.begin_at(self._first_pass or 0)
        if saved is not None and self._finished:  # Iterating would start its next pass.
            self.reader.restore_finished(saved)
            return ReadAhead(self.reader, iter(()))
        source = self.reader.batches(self._pass_number, self._position, saved)
        checks = self._checked is not self.reader and (
            self._may_read_ahead or self.window_size() > 1
        )
        self._checked = self.reader
        return ReadAhead(self.reader, source, checks)

    @waits_are_for("the training data")
    def _find_window(self) -> bool:
        """Whether any rank has a batch left. If none has, the pass is over."""
        self._pass = self._pass or self._open()
        fails = self._pass.fails_within(self.window_size() or 1)
        first = self._pass.waiting[0] if self._pass.waiting else None
        differs = not fails and self.fingerprints.differs(first, self.reader, self._position)
        own = [bool(first), self._position > 0, fails, self._is_short(), differs]
        has_data, midway, anyone_fails, short, anyones_differ = self._world.max(own)
        if anyone_fails:
            raise_together(self._world, self._annotated_failure() if fails else None)
        if anyones_differ:
            self.fingerprints.warn()
        if has_data and not short:
            if not midway:
                self.fingerprints.note_first(first, self._pass_number)
            if self._pass_number == 0 and not midway:
                warn_if_duplicated(self.reader, first, self._world)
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

    def _take_up_saved(self) -> Any:
        """The loader's restored state. Only now is the loader known, as a hook may replace it."""
        unit, self._saved_unit = self._saved_unit, None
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

    def switch(self, reader: Reader, keep_position: bool) -> None:
        """Continue with another loader: from the start of a pass, unless it is being restored."""
        if not keep_position:
            self._loader_state = self._saved_unit = None
            if self._world.max([self._position])[0]:
                self._end_pass()
            self._switched = True
            self._first_pass = self._pass_number if reader.remembers else None
        self.close()
        self.reader, self._own_share = reader, deal(self._config, reader, self._world)

    @property
    def switch_matters(self) -> bool:
        """Whether going on with this loader differs from switching to it now."""
        return self._first_pass is not None or (self._switched and self._position > 0)

    def close(self) -> None:
        if self._pass is not None:
            self.reader.give_back(self._pass.waiting)
        self._pass, self._has_window = None, False
        self._placed, self._placed_ahead = {}, {}
        self.reader.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass": self._pass_number,
            "switched": self._switched,
            "first_pass": self._first_pass,
            "position": self._position,
            "finished": self._finished,
            "loader": self._loader_state,
            "unit": self._saved_unit or self._unit(),
            "fingerprints": self.fingerprints.state_dict(self._pass.waiting if self._pass else []),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_number, self._position = state["pass"], state["position"]
        self._switched, self._first_pass = state["switched"], state["first_pass"]
        self._finished = state["finished"]
        self._loader_state, self._saved_unit = state["loader"], state["unit"]
        self.fingerprints.load_state_dict(state.get("fingerprints", {}))

    def start_pass_again(self) -> None:
        """For a branch onto other data, to which the position does not apply."""
        self._position, self._finished, self._loader_state = 0, False, None
        self.fingerprints.load_state_dict({})

    def _unit(self) -> str:
        if self.reader.shared:
            return "samples"
        return f"its own share on {self._world.size} rank(s)"


def warn_if_duplicated(reader: Reader, first: Loaded | None, world: World) -> None:
    if world.size == 1 or reader.shared:
        return
    sums = checksums(first.batch) if first else []
    if all(other == sums for other in world.gather(sums)) and sums and world.is_main:
        log.warning(
            "%s gives every rank the same data. Treadle shards only a plain DataLoader: make this "
            "one yield each rank's share, by the RANK and WORLD_SIZE environment variables.",
            reader.name,
        )
