"""What a loader's data are, in figures that stay the same when a job is started again elsewhere.

No sample is loaded. The figures are a length, the indices of each split, and sums of the numbers
that a dataset holds in memory. Neither rounding nor the order of the samples changes the verdict.
"""

import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from treadle.data.order import epoch_listeners, length_of, nested_datasets, nested_samplers
from treadle.data.readers import Reader
from treadle.system import trees

#: By name: a number that must be equal, or the `_figures` of a column.
Description = dict[str, Any]
#: Sums that differ by more than this share of their absolute sum differ by more than rounding.
_ROUNDING = 1e-4
#: A larger array may be a file's memory, and a longer list is slow to walk. Neither is summed.
_MOST_BYTES, _MOST_VALUES = 2**32, 2**17
#: Only some of each row's numbers are summed if an array has more than this many.
_SUMMED_NUMBERS = 2**22
#: So many samples tell whether the order has changed.
_FIRST_SAMPLES = 16


def dataset_of(reader: Reader) -> Any:
    return reader.loader.dataset if isinstance(reader.loader, DataLoader) else reader.loader


def describe(reader: Reader, skips_redrawn: bool = True) -> Description:
    """By default it leaves out a dataset with `set_epoch`, which may draw its contents anew."""
    dataset, seen = dataset_of(reader), Counter[str]()
    found: Description = {"length": length_of(dataset)}
    redrawn = {id(listener) for listener in epoch_listeners(dataset) if skips_redrawn}
    samplers = nested_samplers(getattr(reader.loader, "batch_sampler", None))
    splits = [one for one in samplers if isinstance(one, SubsetRandomSampler)]
    for part in [*nested_datasets(dataset, into=lambda one: id(one) not in redrawn), *splits]:
        seen[kind := type(part).__name__] += 1
        if id(part) in redrawn:
            continue
        if isinstance(part, Subset | SubsetRandomSampler):
            given: Any = part.indices
            indices = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
            found[f"indices of {kind} {seen[kind]}"] = _order_free_checksum(indices)
            columns: Any = [("indices", indices)]
        else:
            columns = _columns(part)
        for name, column in columns:
            found[f"sums of {kind} {seen[kind]} {name}"] = _figures(column)
    return found


def _order_free_checksum(indices: np.ndarray[Any, Any]) -> int:
    if indices.dtype.kind not in "iu":  # They are keys.
        return len(indices)
    return zlib.crc32(np.sort(indices.astype(np.int64), axis=None).tobytes())


def _columns(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Whatever it holds in memory with an entry for each sample."""
    size = length_of(dataset)
    for name, value in {"": dataset, **getattr(dataset, "__dict__", {})}.items():
        if name.startswith("_") or "cache" in name.lower() or not size:
            continue
        has_columns = type(value) in (tuple, dict) and len(value) != size
        for key, column in ((has_columns and trees.children_of(value)) or {"": value}).items():
            if type(column) in (list, tuple, Tensor, np.ndarray) and length_of(column) == size:
                yield f"{name}.{key}", column


def _figures(column: Any) -> dict[str, Any]:
    """The sum and the absolute sum of its numbers, and checksums of its texts and of its order.

    The folders of paths are left out, since the same files may lie elsewhere for each job.
    """
    numbers, texts = _numbers_and_texts(column)
    first_numbers, first_texts = _numbers_and_texts(column[:_FIRST_SAMPLES])
    return {
        "sums": [float(numbers.sum()), float(numbers.abs().sum())],
        "texts": sum(texts),
        "order": zlib.crc32(first_numbers.numpy().tobytes() + repr(first_texts).encode()),
    }


def _numbers_and_texts(column: Any) -> tuple[Tensor, list[int]]:
    arrays, scalars, texts, pending = [], [], [], [column]
    for value in pending:
        if isinstance(value, int | float | np.integer | np.floating):
            scalars.append(float(value))
        elif isinstance(value, str | os.PathLike):
            texts.append(zlib.crc32(str(value).rpartition(os.sep)[2].encode(errors="replace")))
        elif type(value) in (Tensor, np.ndarray):
            arrays += [value] if _can_sum(value) else []
        elif type(value) in (list, tuple, dict):
            if len(pending) + len(value) > _MOST_VALUES:
                return _numbers_and_texts([])
            pending += value.values() if type(value) is dict else value
    step = sum(x.nbytes // x.itemsize for x in arrays) // _SUMMED_NUMBERS + 1
    parts = [_some_numbers(array, step, by_row=array is column) for array in arrays]
    numbers = torch.cat([*parts, torch.tensor(scalars, dtype=torch.float64, device="cpu")])
    return numbers.nan_to_num_(0, 0, 0), texts


def _can_sum(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.dtype.kind in "biuf" and array.nbytes <= _MOST_BYTES
    is_odd = array.is_meta or array.is_nested or array.is_quantized or array.is_complex()
    return array.layout == torch.strided and not is_odd and array.nbytes <= _MOST_BYTES


def _some_numbers(array: Any, step: int, by_row: bool) -> Tensor:
    """About one in `step`, from the same places in each sample."""
    if step > 1 and array.ndim > by_row:
        rows = array.reshape(len(array) if by_row else 1, -1)
        array = rows[:, min(step, rows.shape[1]) // 2 :: step]
    if type(array) is np.ndarray:
        return torch.from_numpy(array.astype(np.float64).reshape(-1))
    return array.detach().cpu().double().reshape(-1)  # type: ignore[no-any-return]


def are_other_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Only what both descriptions tell of counts."""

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
