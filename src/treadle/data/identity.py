"""What a loader's data are, as digests that stay the same when a job is started again elsewhere.

Lengths, indices and stored contents count, and so do samples that load the same twice. Paths,
caches and augmented values never do.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from treadle.data.digests import digest
from treadle.data.indexed import IndexedReader
from treadle.data.order import epoch_listeners, length_of, nested_datasets, nested_samplers
from treadle.data.readers import Reader, start_workers
from treadle.system import seeding, signals, torch_private, trees
from treadle.system.snapshot import Snapshot

#: By name: a digest, or one for each of a few samples.
Digests = dict[str, Any]
_ENTRIES, _INDICES, _SAMPLES = 16, 4096, 6
_STORED = (list, tuple, Tensor, np.ndarray)


def dataset_of(reader: Reader) -> Any:
    return reader.loader.dataset if isinstance(reader.loader, DataLoader) else reader.loader


def stored_digests(reader: Reader) -> Digests:
    """Of what shows without loading a sample."""
    dataset, seen = dataset_of(reader), Counter[str]()
    found: Digests = {"length": length_of(dataset)}
    samplers = nested_samplers(getattr(reader.loader, "batch_sampler", None))
    for part in [*nested_datasets(dataset), *samplers]:
        seen[kind := type(part).__name__] += 1
        if isinstance(part, Subset | SubsetRandomSampler):
            found[f"{kind} {seen[kind]}"] = digest(
                [len(part.indices), _some(part.indices, _INDICES)]
            )
        elif not any(part is sampler for sampler in samplers):
            for name, column in _columns(part):
                found[f"{kind} {seen[kind]} {name}"] = digest(_some(column, _ENTRIES))
    return found


def _some(column: Any, count: int) -> Any:
    step = 1 + len(column) // count
    if isinstance(column, Tensor | np.ndarray):
        return column[::step]
    return [column[index] for index in range(0, len(column), step)]


def _columns(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Whatever it holds in memory with an entry for each sample."""
    size = length_of(dataset)
    for name, value in {"": dataset, **getattr(dataset, "__dict__", {})}.items():
        if name.startswith("_") or "cache" in name.lower() or not size:
            continue
        inner = (
            trees.children_of(value)
            if type(value) in (tuple, dict) and len(value) != size
            else None
        )
        for key, column in (inner or {"": value}).items():
            if type(column) in _STORED and length_of(column) == size and column[0] is not None:
                yield f"{name}.{key}", column


def sample_digests(reader: Reader) -> Digests:
    """Of each field that a few samples give alike under two seeds. They load as in training."""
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
    kinds = {type(one) for one in nested_datasets(loader.dataset)}
    if not loader.num_workers or kinds <= {Subset, TensorDataset, *_STORED}:
        return list(signals.until_signalled(map(probe.__getitem__, indices)))
    # Not here, where a dataset might open a file that its forked workers would then share.
    kept = ("worker_init_fn", "multiprocessing_context", "timeout")
    options = {name: getattr(loader, name) for name in kept}
    pool = DataLoader(probe, None, sampler=indices, num_workers=1, **options)
    iterator = start_workers(pool, dataset=loader.dataset)
    try:
        return list(signals.until_signalled(iterator))
    finally:
        torch_private.stop_workers(pool, iterator, at_once=True)


def are_other_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Only what both tell of counts. Rare augmentation may spoil a sample or two."""

    def differ(old: Any, new: Any) -> bool:
        if not isinstance(old, list):
            return bool(old != new)
        return sum(a != b for a, b in zip(old, new, strict=False)) > len(old) / 2

    return any(differ(before[name], now[name]) for name in before.keys() & now.keys())
