"""Copies batches to the device. On CUDA the next copy overlaps the current computation."""

from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import map_leaves, move_object, moves_itself


class Transfer:
    def __init__(self, device: torch.device, channels_last: bool) -> None:
        self._device = device
        self._channels_last = channels_last
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._on_host = device.type == "cpu" and not channels_last
        self._staged: tuple[Any, Any] | None = None

    def __call__(self, batch: Any, following: Any = None) -> Any:
        """`batch` on the device. `following` starts its journey, if that can overlap."""
        if self._stream is None:
            if self._on_host and type(batch) is list and _all_on_host(batch):
                return batch.copy()
            return map_leaves(self._place, batch, moves_itself)
        staged, self._staged = self._staged, None
        copied = staged[1] if staged and staged[0] is batch else self._start(batch)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        placed = map_leaves(self._claim, copied, moves_itself)
        if following is not None:
            self._staged = following, self._start(following)
        return placed

    def _start(self, batch: Any) -> Any:
        with torch.cuda.stream(self._stream):
            return map_leaves(self._copy, batch, moves_itself)

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf
        # Pinning refuses an expanded tensor, and passes a pinned one through.
        pinned = leaf if leaf.is_pinned() else leaf.contiguous().pin_memory()
        return pinned.to(self._device, non_blocking=True)

    def _claim(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            # Or the copy stream could reuse this memory while the step still reads it.
            leaf.record_stream(torch.cuda.current_stream(self._device))
        return self._place(leaf)

    def _place(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return move_object(leaf, self._device) if moves_itself(leaf) else leaf
        if self._channels_last and leaf.ndim == 4 and leaf.is_floating_point():
            return leaf.to(self._device, memory_format=torch.channels_last)
        return leaf if leaf.device == self._device else leaf.to(self._device)


def _all_on_host(items: list[Any]) -> bool:
    return all([type(item) is Tensor and item.is_cpu for item in items])
