"""From the loaders that a user passes to readers of them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from treadle.config import TrainConfig
from treadle.config.length import RunLength
from treadle.data.across_ranks import datasets_differ
from treadle.data.indexed import IndexedReader
from treadle.data.order import length_of
from treadle.data.readers import Reader
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.system import seeding, torch_private


def make_reader(loader: Any, world: World, seed: int, name: str) -> Reader:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise ConfigError(f"{name} must be a DataLoader or an iterable of batches, not {loader!r}.")
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise ConfigError(f"{name} is a dataset. Wrap it: DataLoader(dataset, batch_size=...).")
    plain = (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and torch_private.iterates_as_usual(loader)
    )
    return (IndexedReader if plain else Reader)(loader, world, seed, name)


def open_training(loader: Any, world: World, seed: int, name: str = "train_loader") -> Reader:
    """It may also be a function, None, or a dict of loaders."""
    is_called = loader is None or (callable(loader) and not isinstance(loader, Iterable | Dataset))
    if not (is_called or isinstance(loader, Mapping)):
        return open_reader(loader, world, seed, name)
    from treadle.data import made

    if is_called:
        return made.CalledReader(loader, world, seeding.derive(seed, name), name)
    if not loader:
        raise ConfigError(f"{name} is an empty dict.")
    readers = {key: open_training(x, world, seed, f"{name}[{key!r}]") for key, x in loader.items()}
    return made.JointReader(loader, readers, world, name)


def open_reader(loader: Any, world: World, seed: int, name: str) -> Reader:
    """A reader that the ranks have compared, so all of them must call this."""
    reader = make_reader(loader, world, seeding.derive(seed, name), name)
    if world.size > 1:
        reader.compare()
        if reader.shared and datasets_differ(reader, world):
            raise ConfigError(
                f"the ranks have different datasets or splits for {name}, and each would take "
                "only a share of its own. Build the same one on every rank, with random_split and "
                "random data seeded. If each rank holds its own share, say so with "
                "sampler=DistributedSampler(dataset, num_replicas=1, rank=0)."
            )
    reader.starter.compare(world, reader.shared)
    return reader


@contextlib.contextmanager
def open_sets(loaders: Any, world: World, seed: int = 0) -> Iterator[dict[str, Reader]]:
    """The run's seed has no say by default, so that all runs are scored on the same data."""
    with contextlib.ExitStack() as stack:
        readers = {}
        for name, loader in named_sets(loaders).items():
            readers[name] = open_reader(loader, world, seed, f"validation set '{name}'")
            stack.callback(readers[name].close)
            check_not_empty(readers[name], world)
        yield readers


def unshuffled(loader: Any) -> Any:
    """In place of `shuffle=True`, the dataset's order."""
    sampler: Any = getattr(loader, "sampler", None)
    is_plain = type(loader) is DataLoader and type(sampler) is RandomSampler and loader.batch_size
    if not is_plain or sampler.replacement or len(sampler) != len(loader.dataset):
        return loader
    kept = ("batch_size", "collate_fn", "drop_last", "num_workers", "pin_memory", "timeout")
    more = ("worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in kept + more})


def named_sets(loaders: Any) -> dict[str, Any]:
    if loaders is None:
        return {}
    sets = loaders if isinstance(loaders, Mapping) else {"valid": loaders}
    named = {str(name): loader for name, loader in sets.items()}
    if len(named) < len(sets) or {"", "train"} & set(named):
        raise ConfigError(
            f"validation sets need distinct names other than 'train', but have {list(sets)}."
        )
    return named


def check_not_empty(reader: Reader, world: World) -> None:
    """A length of zero is the one that can be believed, unless it is one rank's share."""
    loader = reader.loader
    if (
        world.size == 1
        and not reader.is_endless
        and length_of(loader) == 0
        and next(iter(loader), None) is None
    ):
        raise ConfigError(f"{reader.name} is empty. Check the dataset, and drop_last.")


def deal(config: TrainConfig, reader: Reader, world: World) -> int | None:
    """Under `global_batch`, have the reader deal by steps. Returns this rank's batches in each."""
    samples, size = config.global_batch, reader.batch_size
    if samples is None:
        return None
    if size is None or samples % size:
        raise ConfigError(
            f"global_batch is {samples}, and must be a multiple of train_loader's batch_size, "
            f"which is {size or 'unknown'}. For batches of varying size, use accumulate."
        )
    reader.batches_per_step = samples // size
    return len(reader.turns())


def measure_run(config: TrainConfig, reader: Reader, world: World) -> RunLength:
    own_share = deal(config, reader, world)
    share = config.accumulate if own_share is None else own_share
    per_step = reader.batches_per_step or share * world.size
    count, size = reader.dealt_count(), per_step
    if not reader.shared:
        count, size = (reader.batch_count(), share) if share else (0, 1)
    unknown, most = world.max([count is None, -(-(count or 0) // size)])
    step_samples = world.broadcast(reader.batch_size and reader.batch_size * per_step)
    steps, samples = int(most), reader.sample_count()
    if config.drop_last_step and not unknown:
        whole = samples // step_samples if samples and step_samples else (count or 0) // size
        steps = -int(world.max([-whole if share else -steps])[0])
        samples = samples and step_samples and steps * step_samples
    return RunLength(config, None if unknown or not steps else steps, samples, step_samples)
