"""Restoring `state.extra`, whose lists and dicts a trainer may also hold by other names."""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import leaves, map_tensors


def on_device(extra: dict[str, Any]) -> list[int]:
    """The places, among its tensors, of those that are not on the CPU."""
    tensors = (leaf for leaf in leaves(extra) if isinstance(leaf, Tensor))
    return [place for place, tensor in enumerate(tensors) if not tensor.is_cpu]


def placed(extra: dict[str, Any], places: Collection[int], device: torch.device) -> Any:
    """A loaded `extra`, with each tensor where it was when saved."""
    numbers = itertools.count()
    return map_tensors(lambda t: t.to(device) if next(numbers) in places else t, extra)


def refill(live: dict[str, Any], saved: dict[str, Any]) -> None:
    """Make `live` equal to `saved`, in the lists and dicts that it already has."""
    before = dict(live)
    live.clear()
    for key, value in saved.items():
        own: Any = before.get(key)
        if type(own) is type(value) and isinstance(value, dict | set):
            own.clear()
            own.update(value)
        elif type(own) is type(value) is list:
            own[:] = value
        else:
            own = value
        live[key] = own
