"""Restoring `state.extra`, whose containers and tensors a trainer may also hold by other names."""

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
    """Make `live` equal to `saved`, in the containers and tensors that it already has."""
    _refilled(live, saved, set())


def _refilled(own: Any, saved: Any, used: set[int]) -> Any:
    if type(own) is not type(saved) or id(own) in used:
        return saved
    used.add(id(own))
    if isinstance(own, dict):
        entries = {key: _refilled(own.get(key), value, used) for key, value in saved.items()}
        own.clear()
        own.update(entries)
    elif isinstance(own, list):
        pairs = zip(itertools.chain(own, itertools.repeat(None)), saved, strict=False)
        own[:] = [_refilled(item, value, used) for item, value in pairs]
    elif isinstance(own, set):
        own.clear()
        own.update(saved)
    elif isinstance(own, Tensor) and _form(own) == _form(saved) and own.is_contiguous():
        own.detach().copy_(saved)
    else:
        return saved
    return own


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout
