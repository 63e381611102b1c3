"""Moves batches to the device, without waiting for the work that is queued there."""

import inspect
from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import moves_itself
from treadle.system import backends
from treadle.system.trees import leaves, map_leaves, map_tensors, shallow_copy

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Transfer:
    """Gives a batch on the device, in containers of its own, which a step is free to change.

    Where the device has streams, tensors are copied on one of their own, beside the computation.
    """

    def __init__(self, device: torch.device, channels_last: bool = False) -> None:
        self._device, self._channels_last = device, channels_last
        self._pins = backends.has_pinning(device)
        self._stream = backends.call(device, "Stream", device) if self._pins else None
        # MPS may read the source after it has been freed.
        self._non_blocking = backends.is_accelerator(device) and device.type != "mps"
        self._dtypes = {} if backends.has_float64(device) else _NARROWER

    def __call__(self, batch: Any) -> Any:
        if type(batch) is list and not self._channels_last:
            there = [type(item) is Tensor and item.device == self._device for item in batch]
            if all(there):  # The usual batch on the CPU, without the cost of walking a tree.
                return batch.copy()
        if self._stream is not None:
            batch = self._copy_on_own_stream(batch)
        return map_leaves(self._place, batch, moves_itself)

    def _copy_on_own_stream(self, batch: Any) -> Any:
        copies: list[Tensor] = []

        def copy(leaf: Any) -> Any:
            if not _is_pinnable(leaf):
                return leaf
            copies.append(self._move(_pinned(leaf)))
            return copies[-1]

        with backends.call(self._device, "stream", self._stream):
            batch = map_leaves(copy, batch, moves_itself)
        computing = backends.call(self._device, "current_stream", self._device)
        computing.wait_stream(self._stream)
        for tensor in copies:  # Or the next copy could reuse its memory while a step reads it.
            tensor.record_stream(computing)
        return batch

    def _move(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in self._dtypes:
            tensor = tensor.to(self._dtypes[tensor.dtype])
        return tensor.to(self._device, non_blocking=self._non_blocking)

    def _place(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return self._place_object(leaf) if moves_itself(leaf) else leaf
        leaf = self._move(leaf)
        if self._channels_last and leaf.ndim == 4 and leaf.is_floating_point():
            return leaf.to(memory_format=torch.channels_last)
        return leaf

    def _place_object(self, node: Any) -> Any:
        """By its own `to`, on a copy, since many such objects move in place."""
        node = shallow_copy(node)
        if self._pins and any(map(_is_pinnable, leaves(node))):  # It is a mapping or a dataclass.
            node = map_tensors(lambda t: _pinned(t) if _is_pinnable(t) else t, node)
        options = {"non_blocking": True} if self._non_blocking and _can_queue(node) else {}
        moved = node.to(self._device, **options)
        return node if moved is None else moved


def _is_pinnable(leaf: Any) -> bool:
    dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return dense and leaf.is_cpu


def _pinned(tensor: Tensor) -> Tensor:
    # Pinning refuses an expanded tensor.
    return tensor if tensor.is_pinned() else tensor.contiguous().pin_memory()


def _can_queue(node: Any) -> bool:
    return backends.works(lambda: "non_blocking" in inspect.signature(node.to).parameters)
