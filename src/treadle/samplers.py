"""Samplers for a DataLoader. Under Treadle they draw the same batches on any number of ranks."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import ConcatDataset, Sampler

from treadle.errors import ConfigError, listing

__all__ = ["BudgetBatchSampler", "MixtureSampler"]
log = logging.getLogger(__name__)


class MixtureSampler(Sampler[int]):
    """Draws from the parts of a `ConcatDataset` by weight, whatever their sizes.

    Within an epoch, no item of a part repeats before all of that part have been drawn.

    Args:
        dataset: The `ConcatDataset`.
        weights: How often each part is drawn from, in proportion.
        num_samples: The length of an epoch. By default it is the dataset's.
    """

    def __init__(
        self, dataset: ConcatDataset[Any], weights: Sequence[float], num_samples: int | None = None
    ) -> None:
        if not isinstance(dataset, ConcatDataset):
            raise ConfigError("MixtureSampler needs ConcatDataset([first, second, ...]).")
        self._starts = [0, *dataset.cumulative_sizes[:-1]]
        self._sizes = [b - a for a, b in zip(self._starts, dataset.cumulative_sizes, strict=True)]
        self.weights = [float(weight) for weight in weights]
        self._length = len(dataset) if num_samples is None else num_samples
        valid = all(0 <= weight < float("inf") for weight in self.weights) and any(self.weights)
        if len(self.weights) != len(self._sizes) or not valid:
            raise ConfigError(
                f"MixtureSampler needs a weight of 0 or more for each of its {len(self._sizes)} "
                f"datasets, and one above 0, but got {self.weights}."
            )
        if empty := [i for i, size in enumerate(self._sizes) if self.weights[i] and not size]:
            raise ConfigError(f"dataset {empty[0]} of the mixture is empty. Give it weight 0.")
        if self._length < 1:
            raise ConfigError(f"num_samples must be 1 or more, but is {num_samples}.")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        parts = torch.multinomial(torch.tensor(self.weights), self._length, replacement=True)
        indices = torch.empty_like(parts)
        for part, (start, size) in enumerate(zip(self._starts, self._sizes, strict=True)):
            if wanted := int((chosen := parts == part).sum()):
                rounds = [torch.randperm(size) for _ in range(-(-wanted // size))]
                indices[chosen] = start + torch.cat(rounds)[:wanted]
        return iter(indices.tolist())


class BudgetBatchSampler(Sampler[list[int]]):
    """Fills each batch up to a cost, such as its tokens. Pass it as a loader's `batch_sampler`.

    Args:
        costs: The cost of each item of the dataset.
        budget: The most that a batch may cost.
        shuffle: Whether to shuffle and pack each epoch anew. `len` is then an estimate.
        padded: Whether a batch costs its size times its largest item. Otherwise it costs their sum.
        oversized: For an item that is over the budget by itself: "raise", "alone" or "skip".
    """

    def __init__(
        self,
        costs: Iterable[float],
        budget: float,
        *,
        shuffle: bool = True,
        padded: bool = False,
        oversized: Literal["raise", "alone", "skip"] = "raise",
    ) -> None:
        self._costs = [float(cost) for cost in costs]
        self._budget, self._shuffle, self._padded = budget, shuffle, padded
        if not budget > 0 or not all(cost >= 0 for cost in self._costs):
            raise ConfigError("BudgetBatchSampler needs a budget above 0 and costs of 0 or more.")
        if oversized not in ("raise", "alone", "skip"):
            raise ConfigError(f"oversized must be raise, alone or skip, not {oversized!r}.")
        if over := [i for i, cost in enumerate(self._costs) if cost > budget]:
            problem = f"{len(over)} item(s) cost more than the budget of {budget}: {listing(over)}."
            if oversized == "raise":
                raise ConfigError(f"{problem} Raise it, or pass oversized='alone' or 'skip'.")
            log.warning(
                "%s They are %s.", problem, "skipped" if oversized == "skip" else "run alone"
            )
        self._skipped = set(over) if oversized == "skip" else set()
        self._length = sum(1 for _ in self._pack(torch.Generator().manual_seed(0)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return self._pack(None)

    def _pack(self, generator: torch.Generator | None) -> Iterator[list[int]]:
        count = len(self._costs)
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        batch: list[int] = []
        total = largest = 0.0
        for index in order.tolist():
            if index in self._skipped:
                continue
            cost = self._costs[index]
            total, largest = total + cost, max(largest, cost)
            if batch and (largest * (len(batch) + 1) if self._padded else total) > self._budget:
                yield batch
                batch, total, largest = [], cost, cost
            batch.append(index)
        if batch:
            yield batch
