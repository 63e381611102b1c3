"""Tells whether data are the same: between two jobs, at a saved position, and between ranks.

No sample is loaded. The figures are a length, the indices of each split, and sums of the numbers
that a dataset holds in memory. Neither rounding nor the order of the samples changes the verdict.
"""

import contextlib
import logging
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from treadle.data import batches
from treadle.data.batches import LoadedBatch, digest
from treadle.data.indexed import IndexedReader
from treadle.data.readers import Reader, start_workers
from treadle.data.sampling import epoch_listeners, length_of, nested_datasets, nested_samplers
from treadle.distributed.world import World
from treadle.system import seeding, signals, torch_private, trees
from treadle.system.snapshot import Snapshot
from treadle.system.tensors import is_dense

log = logging.getLogger(__name__)
#: Each entry is a number that must be equal, or the `_figures` of a column.
Description = dict[str, Any]
#: Sums that differ by more than this share of their absolute sum differ by more than rounding.
_ROUNDING = 1e-4
#: A larger array may be a file's memory, and a longer list is slow to walk. Neither is summed.
_MOST_NUMBERS, _MOST_VALUES = 2**28, 2**17
_NUMBERS_AT_ONCE, _SMALL = 2**16, 2**10
#: This many samples tell whether the order has changed.
_FIRST_SAMPLES = 16
_SAMPLES = 6


def dataset_of(reader: Reader) -> Any:
    return reader.loader.dataset if isinstance(reader.loader, DataLoader) else reader.loader


def describe_data(reader: Reader, skips_redrawn: bool = True) -> Description:
    """Describe a loader's data by lengths, indices and sums.

    By default this leaves out a dataset with `set_epoch`, which may draw its contents anew.
    """
    dataset, seen = dataset_of(reader), Counter[str]()
    description: Description = {"length": length_of(dataset)}
    redrawn = {id(listener) for listener in epoch_listeners(dataset) if skips_redrawn}
    samplers = nested_samplers(getattr(reader.loader, "batch_sampler", None))
    splits = [part for part in samplers if isinstance(part, SubsetRandomSampler)]
    for part in [*nested_datasets(dataset, into=lambda inner: id(inner) not in redrawn), *splits]:
        seen[kind := type(part).__name__] += 1
        if id(part) in redrawn:
            continue
        if isinstance(part, Subset | SubsetRandomSampler):
            given: Any = part.indices
            indices = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
            description[f"indices of {kind} {seen[kind]}"] = _order_free_checksum(indices)
            columns: Any = [("indices", indices)]
        else:
            columns = _columns(part)
        for name, column in columns:
            description[f"sums of {kind} {seen[kind]} {name}"] = _figures(column, name[0] == "_")
    return description


def _order_free_checksum(indices: np.ndarray[Any, Any]) -> int:
    if indices.dtype.kind not in "iu":  # The indices are keys.
        return len(indices)
    return zlib.crc32(np.sort(indices.astype(np.int64), axis=None).tobytes())


def _columns(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Whatever it holds in memory with an entry for each sample."""
    size = length_of(dataset)
    for name, value in {"": dataset, **getattr(dataset, "__dict__", {})}.items():
        if "cache" in name.lower() or not size:
            continue
        has_columns = type(value) in (tuple, dict) and len(value) != size
        for key, column in ((has_columns and trees.children_of(value)) or {"": value}).items():
            if type(column) in (list, tuple, Tensor, np.ndarray) and length_of(column) == size:
                yield f"{name}.{key}", column


def _figures(column: Any, is_private: bool) -> dict[str, Any]:
    """The sum and the absolute sum of its numbers, and checksums of its texts and of its order.

    A private column may be a cache, so only its texts count, which may be the names of files.
    """
    arrays, texts = _arrays_and_texts(column)
    first_arrays, first_texts = _arrays_and_texts(column[:_FIRST_SAMPLES])
    order = zlib.crc32(repr(first_texts).encode())
    for block in _blocks([] if is_private else first_arrays):
        order = zlib.crc32(block.tobytes(), order)
    return {"sums": _sums([] if is_private else arrays), "texts": sum(texts), "order": order}


def _arrays_and_texts(column: Any) -> tuple[list[Any], list[int]]:
    """The folders of paths are left out, since the same files may lie elsewhere for each job."""
    arrays, scalars, texts, pending = [], [], [], [column]
    for value in pending:
        if (kind := type(value)) in (Tensor, np.ndarray):
            arrays.append(value)
        elif kind in (list, tuple, dict):
            if len(pending) + len(value) > _MOST_VALUES:
                return [], []
            pending += value.values() if kind is dict else value
        elif isinstance(value, int | float | np.integer | np.floating):
            scalars.append(float(value))
        elif isinstance(value, str | os.PathLike):
            texts.append(zlib.crc32(str(value).rpartition(os.sep)[2].encode(errors="replace")))
    if sum([x.numel() if type(x) is Tensor else x.size for x in arrays]) > _MOST_NUMBERS:
        return [], texts
    return [*arrays, np.array(scalars)], texts


def _flat(array: Any) -> np.ndarray[Any, Any]:
    """An array's real numbers.

    An array that NumPy cannot read, such as a sparse tensor, gives none.
    """
    try:
        if type(array) is Tensor:
            array = (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)
    except (TypeError, RuntimeError):
        return np.zeros(0)
    return array.ravel() if array.dtype.kind in "biuf" else np.zeros(0)


def _blocks(arrays: Iterable[Any]) -> Iterator[np.ndarray[Any, Any]]:
    """Give the arrays' numbers in float64, a few at a time.

    Numbers that are not finite become 0.
    """
    pieces, count = [], 0
    for flat in map(_flat, arrays):
        for start in range(0, len(flat), _NUMBERS_AT_ONCE):
            pieces.append(piece := flat[start : start + _NUMBERS_AT_ONCE])
            if (count := count + len(piece)) >= _NUMBERS_AT_ONCE:
                yield _joined(pieces)
                pieces, count = [], 0
    yield _joined([*pieces, np.zeros(0)])


def _joined(pieces: list[Any]) -> np.ndarray[Any, Any]:
    numbers = np.concatenate(pieces, dtype=np.float64)
    return numbers if np.isfinite(numbers).all() else np.nan_to_num(numbers, posinf=0, neginf=0)


def _sums(arrays: list[Any]) -> list[float]:
    sums = np.array([(x.sum(), np.abs(x).sum()) for x in _blocks(_small_ones_joined(arrays))])
    return list(map(float, sums.sum(0)))


def _small_ones_joined(arrays: list[Any]) -> Iterator[Any]:
    """A list of batches has many small tensors, which would be slow to read one by one."""
    small = defaultdict[torch.dtype, list[Tensor]](list)
    for array in arrays:
        if type(array) is Tensor and array.is_cpu and is_dense(array) and array.numel() < _SMALL:
            small[array.dtype].append(array)
        else:
            yield array
    for tensors in small.values():
        for start in range(0, len(tensors), 256):
            yield torch_private.flatten_tensors(tensors[start : start + 256])


def are_other_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two descriptions certainly differ. Only the entries that both have are compared."""

    def differ(old: Any, new: Any) -> bool:
        if not isinstance(new, dict):
            return bool(old != new)
        allowed = _ROUNDING * max(old["sums"][1], new["sums"][1])
        return any(abs(a - b) > allowed for a, b in zip(old["sums"], new["sums"], strict=True))

    return any(differ(before[name], now[name]) for name in before.keys() & now.keys())


def are_reordered(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the same data now begin with other samples, or have been rounded otherwise."""
    pairs = [(before[name], x) for name, x in now.items() if name in before and type(x) is dict]
    has_same_texts = all(old["texts"] == new["texts"] for old, new in pairs)
    return has_same_texts and any(old["order"] != new["order"] for old, new in pairs)


class Fingerprints:
    """Keeps digests of the batch at a checkpoint's position, and of the first batch of the latest
    pass.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        #: A digest comes with its batch's size, since another size gives another digest of the same
        #: data.
        self._next: list[int] | None = None
        self._first: list[int] | None = None
        self._first_layout: list[int] = []
        self._warned = False

    def note_first(self, first: LoadedBatch | None, reader: Reader) -> None:
        self._first, self._first_layout = _of(first), self._layout(reader)

    def _layout(self, reader: Reader) -> list[int]:
        """A stream may begin otherwise if it is shared out otherwise."""
        return [self._world.size, getattr(reader.loader, "num_workers", 0)]

    def differs(self, loaded: LoadedBatch | None, reader: Reader, position: int) -> bool:
        """Whether the first batch after a resume is not the one that was about to come."""
        expected, self._next = self._next, None
        first, reader.first_replayed = reader.first_replayed, None
        if expected is None and first and not (reader.holds_model or self._warned):
            return self._first_layout == self._layout(reader) and self._is_other(
                self._first, first, reader
            )
        return position > 0 and self._is_other(expected, loaded, reader)

    def _is_other(
        self, expected: list[int] | None, loaded: LoadedBatch | None, reader: Reader
    ) -> bool:
        if expected is None or (reader.shared and not self._world.is_main):
            return False
        actual = _of(loaded)
        return actual is None or (actual[0] == expected[0] and actual[1] != expected[1])

    def warn(self) -> None:
        if self._world.is_main and not self._warned:
            log.warning(
                "The batch at the saved position is not the one that was about to come, so the "
                "resume is not exact. Sort lists of files, seed any augmentation from the global "
                "generators, and set up a dataset from state.epoch, in on_epoch_start."
            )
        self._warned = True

    def state_dict(self, waiting: Sequence[LoadedBatch]) -> dict[str, Any]:
        following = _of(waiting[0]) if waiting else self._next
        return {"next": following, "first": self._first, "layout": self._first_layout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next, self._first = state.get("next"), state.get("first")
        self._first_layout = state.get("layout", [])


def _of(loaded: LoadedBatch | None) -> list[int] | None:
    if loaded is None:
        return None
    return [loaded.samples or batches.sample_count(loaded.batch) or 0, digest(loaded.batch)]


def datasets_differ(reader: Reader, world: World) -> bool:
    described = describe_data(reader, skips_redrawn=False)
    orders = {name: x["order"] for name, x in described.items() if isinstance(x, dict)}
    first, *others = world.gather(
        ((reader.selection(), orders), described, _sample_digests(reader))
    )
    return any(
        order != first[0] or are_other_data(first[1], held) or _are_other_samples(first[2], samples)
        for order, held, samples in others
    )


def _are_other_samples(first: dict[str, list[int]], second: dict[str, list[int]]) -> bool:
    """Rare augmentation may spoil a sample or two."""
    return any(
        sum(a != b for a, b in zip(first[name], second[name], strict=False)) > len(first[name]) / 2
        for name in first.keys() & second.keys()
    )


def _sample_digests(reader: Reader) -> dict[str, list[int]]:
    """Digest each field that a few samples give alike under two seeds.

    The samples are loaded as in training.
    """
    dataset = dataset_of(reader)
    changes = reader.stateful or epoch_listeners(dataset)
    if not isinstance(reader, IndexedReader) or changes or not length_of(dataset):
        return {}
    # Loading may need what a hook has yet to set up. If it is broken, training will say so.
    with (
        contextlib.suppress(Exception, signals.Interrupted),
        Snapshot().generators(torch.device("cpu")),
    ):
        loads = _load_twice(reader.loader)
        return {
            f"field {n}": [first[n] for first, _ in loads]
            for n in range(min(len(fields) for pair in loads for fields in pair))
            if all(first[n] == second[n] for first, second in loads)
        }
    return {}


class _Probe(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        def fields(turn: int) -> list[int]:
            seeding.seed_loading(seeding.derive("probe", index, turn))
            return list(map(digest, trees.leaves(self.dataset[index])))

        return fields(0), fields(1)


def _load_twice(loader: DataLoader[Any]) -> list[Any]:
    size = length_of(loader.dataset) or 0
    indices, probe = range(0, size, 1 + size // _SAMPLES), _Probe(loader.dataset)
    kinds = {type(dataset) for dataset in nested_datasets(loader.dataset)}
    if not loader.num_workers or kinds <= {Subset, TensorDataset, list, tuple, Tensor, np.ndarray}:
        return list(signals.until_signalled(map(probe.__getitem__, indices)))
    # A worker loads them, since here a dataset might open a file that its forked workers would then
    # share.
    kept = ("worker_init_fn", "multiprocessing_context", "timeout")
    options = {name: getattr(loader, name) for name in kept}
    pool = DataLoader(probe, None, sampler=indices, num_workers=1, **options)
    iterator = start_workers(pool, dataset=loader.dataset)
    try:
        return list(signals.until_signalled(iterator))
    finally:
        torch_private.stop_workers(pool, iterator, at_once=True)
