"""From the loaders that a user passes to readers of them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from treadle.config import TrainConfig
from treadle.config.length import RunLength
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


def open_reader(loader: Any, world: World, seed: int, name: str) -> Reader:
    """A reader that the ranks have compared, so all of them must call this."""
    reader = make_reader(loader, world, seeding.derive(seed, name), name)
    if world.size > 1 and len({*world.gather(reader.selection())} - {None}) > 1:
        raise ConfigError(
            f"the ranks have different datasets or splits for {name}, and each would take "
            "only a share of its own. Build the same one on every rank: seed random_split, and "
            "leave the sharing out to Treadle."
        )
    reader.announcer.compare(world, reader.shared)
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
    if world.size == 1 and length_of(loader) == 0 and next(iter(loader), None) is None:
        raise ConfigError(f"{reader.name} is empty. Check the dataset, and drop_last.")


def measure_run(config: TrainConfig, reader: Reader, world: World) -> RunLength:
    count = reader.batch_count()
    unknown, most = world.max([count is None, count or 0])
    pass_steps = None if unknown or not most else -(-int(most) // config.accumulate)
    step_samples = reader.batch_size and reader.batch_size * config.accumulate * world.size
    return RunLength(config, pass_steps, reader.sample_count(), world.broadcast(step_samples))
