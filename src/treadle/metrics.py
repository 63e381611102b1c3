"""Metrics of a whole set that are not means. Each is exact over any number of ranks.

Call `update` for each batch. `compute` joins the ranks, so all of them must call it, as the
trainer does for the objects of `valid_metrics`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.distributed import world
from treadle.errors import ConfigError, import_extra
from treadle.system import backends, trees

__all__ = ["ConfusionMatrix", "FrechetDistance", "Gathered"]


def _sum_over_ranks(tensor: Tensor | None) -> Tensor | None:
    everyones = world.current().data.gather(None if tensor is None else tensor.cpu())
    present = [theirs for theirs in everyones if theirs is not None]
    return torch.stack(present).sum(0) if present else None


class Position(NamedTuple):
    """Describes the batch that a validation has come to."""

    #: The batch's place among those of all ranks.
    number: int = 0
    indices: Sequence[Any] | None = None
    #: The samples of the part that the step has been given, if the loader tells.
    samples: int | None = None


position = ContextVar("position", default=Position())  # noqa: B039


def dataset_order(batches: Iterable[tuple[int, Sequence[Any] | None]]) -> list[int]:
    """What sorts the samples of these numbered batches. Empty if they are sorted, or unnumbered."""
    indices = [
        index for indices_of_batch in dict(batches).values() for index in indices_of_batch or ()
    ]
    is_numbered = all([hasattr(index, "__index__") for index in indices])
    order = sorted(range(len(indices)), key=indices.__getitem__) if is_numbered else []
    return order if order != list(range(len(order))) else []


class Gathered:
    """Keeps a value for each sample on the CPU, and applies a function to all of them.

    Args:
        function: It gets as many arguments as `update` did, each for the whole set and in the
            dataset's order. Tensors whose other dimensions differ become a list of their rows, and
            those of 16 bits become float32.

    Example:
        ```python
        self.median = Gathered(torch.median)  # In __init__, and named in valid_metrics.
        self.median.update(errors)  # In valid_step.
        ```
    """

    def __init__(self, function: Callable[..., Any] = torch.median) -> None:
        self._function = function
        self.reset()

    def reset(self) -> None:
        """Forget all batches so far."""
        self._rows: list[tuple[Position, list[Any]]] = []

    def update(self, *columns: Any) -> None:
        """Add a batch. Each column is a tensor or a list, with an entry for each sample."""
        self._rows.append((position.get(), list(map(_on_host, columns))))

    def values(self) -> list[Any]:
        """Gather each column from all ranks."""
        rows = [row for theirs in world.current().data.gather(self._rows) for row in theirs]
        rows.sort(key=lambda row: row[0].number)
        columns = [_joined(parts) for parts in zip(*(parts for _, parts in rows), strict=True)]
        order = dataset_order(place[:2] for place, _ in rows)
        return [_reordered(x, order) if order and len(x) == len(order) else x for x in columns]

    def compute(self) -> Any:
        """Return the function's result for all ranks' batches."""
        return self._function(*columns) if (columns := self.values()) else float("nan")


def _on_host(column: Any) -> Any:
    if isinstance(column, Tensor | np.ndarray):
        return _kept(torch.atleast_1d(torch.as_tensor(column)))
    entries = list(column) if isinstance(column, list | tuple) else [column]
    return trees.map_tensors(_kept, entries)


def _kept(tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16, and a sum of many 16-bit numbers is wrong."""
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if is_narrow else tensor.dtype, copy=True)


def _joined(parts: Sequence[Any]) -> Any:
    forms = {part.shape[1:] if isinstance(part, Tensor) else None for part in parts}
    return (
        torch.cat(list(parts))
        if len(forms) == 1 and None not in forms
        else [x for part in parts for x in part]
    )


def _reordered(column: Any, order: list[int]) -> Any:
    return column[order] if isinstance(column, Tensor) else [column[index] for index in order]


class ConfusionMatrix:
    """Gives `accuracy`, `miou`, and `iou` for each class. Classes that never occur are left out.

    Args:
        classes: The number of classes.
        ignore: A label whose positions are not counted.
        clusters: For unsupervised predictions, their number of clusters. Those are matched one to
            one with the classes for the best accuracy, and each spare one goes to its commonest
            class.
    """

    def __init__(
        self, classes: int, *, ignore: int | None = None, clusters: int | None = None
    ) -> None:
        self._classes, self._ignore, self._columns = classes, ignore, clusters or classes
        self._optimize = import_extra("scipy.optimize", "scipy") if clusters else None
        self.reset()

    def reset(self) -> None:
        """Forget all batches so far."""
        self._counts: Tensor | None = None

    def update(self, prediction: Tensor, target: Tensor) -> None:
        """Add a batch. `prediction` has labels shaped like `target`, or scores along its axis 1."""
        if prediction.ndim == target.ndim + 1:
            prediction = prediction.argmax(1)
        if prediction.shape != target.shape or prediction.is_floating_point():
            raise ConfigError(
                f"ConfusionMatrix got {prediction.dtype} predictions {tuple(prediction.shape)} for "
                f"targets {tuple(target.shape)}. Pass labels, or scores with the classes on axis 1."
            )
        truth, guess = target.flatten().long(), prediction.flatten().long()
        # Two further cells take the invalid and the ignored, so that the device is never read.
        invalid = self._classes * self._columns
        valid = (truth >= 0) & (truth < self._classes) & (guess >= 0) & (guess < self._columns)
        cells = torch.where(valid, truth * self._columns + guess, invalid)
        if self._ignore is not None:
            cells = torch.where(truth == self._ignore, invalid + 1, cells)
        if self._counts is None:
            self._counts = cells.new_zeros(invalid + 2)
        self._counts.index_add_(0, cells, torch.ones_like(cells))

    def matrix(self) -> Tensor:
        """Counts over all ranks, with a row for each true class and a column for each predicted."""
        counts = _sum_over_ranks(self._counts)
        if counts is None:
            return torch.zeros(self._classes, self._classes, dtype=torch.long)
        if counts[-2]:
            raise ConfigError(
                f"ConfusionMatrix saw {counts[-2]} labels outside its {self._classes} classes. "
                "Check the count, or pass the unlabelled value as ignore."
            )
        counts = counts[:-2].view(self._classes, self._columns)
        if self._optimize is None:
            return counts
        classes, clusters = self._optimize.linear_sum_assignment(counts.numpy(), maximize=True)
        class_of = counts.argmax(0)
        class_of[torch.as_tensor(clusters)] = torch.as_tensor(classes)
        return counts.new_zeros(self._classes, self._classes).index_add_(1, class_of, counts)

    def compute(self) -> dict[str, Tensor]:
        """Return the accuracy and the IoUs of all ranks' batches."""
        matrix = self.matrix().double()
        hits = matrix.diagonal()
        iou = hits / (matrix.sum(0) + matrix.sum(1) - hits)
        return {"accuracy": hits.sum() / matrix.sum(), "miou": iou.nanmean(), "iou": iou}


class FrechetDistance:
    """The Fréchet distance between Gaussians fitted to real and to generated features.

    Only sums are kept, so memory does not grow with the set.

    Args:
        features: A function that turns a batch of samples into a row of features for each. By
            default the samples are their own features.
    """

    def __init__(self, features: Callable[[Tensor], Tensor] | None = None) -> None:
        self._features = features
        self.reset()

    def reset(self) -> None:
        """Forget all batches so far."""
        self._moments: dict[bool, Tensor] = {}

    @torch.no_grad()
    def update(self, samples: Tensor, real: bool) -> None:
        """Add a batch of `samples`. `real` says whether they are real or generated."""
        rows = (samples if self._features is None else self._features(samples)).flatten(1)
        rows = (rows if backends.has_float64(rows.device) else rows.cpu()).double()
        # With a column of ones, one product holds the count, the sum and the sum of squares.
        rows = torch.cat([rows, rows.new_ones(len(rows), 1)], 1)
        self._moments[real] = rows.T @ rows + self._moments.get(real, 0)

    def compute(self) -> float:
        """Return the distance for all ranks' batches."""
        (mean_a, cov_a), (mean_b, cov_b) = self._gaussian(True), self._gaussian(False)
        if not (cov_a.isfinite().all() and cov_b.isfinite().all()):
            return float("nan")
        values, vectors = torch.linalg.eigh(cov_a)
        root = vectors * values.clamp(min=0).sqrt()
        shared = torch.linalg.eigvalsh(root.T @ cov_b @ root).clamp(min=0).sqrt().sum()
        return float((mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * shared)

    def _gaussian(self, real: bool) -> tuple[Tensor, Tensor]:
        moments = _sum_over_ranks(self._moments.get(real))
        if moments is None or (count := moments[-1, -1]) < 2:
            raise ConfigError(f"FrechetDistance needs 2 or more samples with real={real}.")
        mean = moments[-1, :-1] / count
        return mean, (moments[:-1, :-1] - count * torch.outer(mean, mean)) / (count - 1)
