"""Whether the ranks hold the same dataset in the same order, which sharing it out relies on."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from treadle.data.digests import digest
from treadle.data.identity import are_other_data, dataset_of, describe
from treadle.data.indexed import IndexedReader
from treadle.data.order import epoch_listeners, length_of, nested_datasets
from treadle.data.readers import Reader, start_workers
from treadle.distributed.world import World
from treadle.system import seeding, signals, torch_private, trees
from treadle.system.snapshot import Snapshot

_SAMPLES = 6


def datasets_differ(reader: Reader, world: World) -> bool:
    described = describe(reader, skips_redrawn=False)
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
    if not loader.num_workers or kinds <= {Subset, TensorDataset, list, tuple, Tensor, np.ndarray}:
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
