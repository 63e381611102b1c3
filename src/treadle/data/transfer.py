"""Moves batches to the device, without waiting for the work that is queued there."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import moves_itself
from treadle.system import backends
from treadle.system.tensors import is_dense, is_gapless
from treadle.system.trees import children_of, leaves, map_leaves, map_tensors, rebuild, shallow_copy

SMALL_BYTES = 2**19
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Transfer:
    """Moves a batch to the device.

    The result has containers of its own, which a step is free to change.

    Where the device has streams, large tensors are copied on their own, beside the computation.
    """

    def __init__(
        self, device: torch.device, channels_last: bool = False, kept: Sequence[str] = ()
    ) -> None:
        self._device, self._channels_last = device, channels_last
        self._kept = [path for path in kept if path.startswith("batch.")]
        self._leaves_cpu_tensors = device.type == "cpu" and not channels_last
        self._staged: list[Tensor] = []
        self._pins = backends.has_pinning(device)
        self._stream: Any = backends.call(device, "Stream", device) if self._pins else None
        # MPS may read the source after it has been freed.
        self._non_blocking = backends.is_accelerator(device) and device.type != "mps"
        self._dtypes = {} if backends.has_float64(device) else _NARROWER

    def __call__(self, batch: Any) -> Any:
        # On the CPU, most tensors stay as they are, and take no call each.
        kind = type(batch) if self._leaves_cpu_tensors and not self._kept else None
        if kind is dict:
            return {k: x if type(x) is Tensor and x.is_cpu else self(x) for k, x in batch.items()}
        if kind is list or kind is tuple:
            return kind([x if type(x) is Tensor and x.is_cpu else self(x) for x in batch])
        return batch if kind is Tensor and batch.is_cpu else self._to_device(batch)

    def _to_device(self, batch: Any) -> Any:
        placed = self._around_kept(batch, "batch")
        # The staged tensors' memory is free for the next upload once it has been read.
        if self._staged:
            self._stream.wait_stream(backends.call(self._device, "current_stream", self._device))
            self._staged.clear()
        return placed

    def _upload(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < SMALL_BYTES:  # Switching streams would take longer than the copy.
            return self._move(_pinned(tensor))
        with backends.call(self._device, "stream", self._stream):
            staged = self._move(_pinned(tensor))
        # The step gets memory of its own stream. `record_stream` would save this copy, but it
        # makes freeing a tensor abort the process once a kernel has failed.
        computing = backends.call(self._device, "current_stream", self._device)
        computing.wait_stream(self._stream)
        self._staged.append(staged)
        return staged.clone()

    def _around_kept(self, node: Any, path: str) -> Any:
        if path in self._kept:
            return node
        holds_one = any(kept.startswith(f"{path}.") for kept in self._kept)
        if not holds_one or (children := children_of(node)) is None:
            return map_leaves(self._place, node, moves_itself)
        return rebuild(node, {k: self._around_kept(x, f"{path}.{k}") for k, x in children.items()})

    def _move(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in self._dtypes:
            tensor = tensor.to(self._dtypes[tensor.dtype])
        return tensor.to(self._device, non_blocking=self._non_blocking)

    def _place(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return self._place_object(leaf) if moves_itself(leaf) else leaf
        if self._leaves_cpu_tensors and leaf.is_cpu:
            return leaf
        leaf = self._upload(leaf) if self._pins and _is_pinnable(leaf) else self._move(leaf)
        if self._channels_last and leaf.ndim == 4 and leaf.is_floating_point():
            return leaf.to(memory_format=torch.channels_last)
        return leaf

    def _place_object(self, node: Any) -> Any:
        """Move an object with its own `to`.

        That is called on a copy, since many such objects move in place.
        """
        node = shallow_copy(node)
        # The object is a mapping or a dataclass.
        if self._pins and any(map(_is_pinnable, leaves(node))):
            node = map_tensors(lambda t: _pinned(t) if _is_pinnable(t) else t, node)
        options = {"non_blocking": True} if self._non_blocking and _can_queue(node) else {}
        moved = node.to(self._device, **options)
        return node if moved is None else moved


def _is_pinnable(leaf: Any) -> bool:
    return is_dense(leaf) and leaf.is_cpu


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.is_pinned():
        return tensor
    # Pinning refuses a tensor that overlaps itself, as an expanded one does.
    return (tensor if is_gapless(tensor) else tensor.contiguous()).pin_memory()


def _can_queue(node: Any) -> bool:
    return backends.works(lambda: "non_blocking" in inspect.signature(node.to).parameters)
