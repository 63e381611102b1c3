"""Gives a target the output's shape, where a function would otherwise broadcast the two."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import constant_when_compiled


class Targets:
    """As for outputs of (N, 1) and targets of (N,), which would pair each with every other."""

    def __init__(self) -> None:
        self._broadcasts: dict[tuple[int, int, int], bool] = {}

    def fitted(self, function: Any, output: Any, target: Any) -> Any:
        are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if not are_tensors or output.ndim == target.ndim or output.numel() != target.numel():
            return target
        shapes = tuple(output.shape[1:]), tuple(target.shape[1:])
        if [n for n in shapes[0] if n != 1] != [n for n in shapes[1] if n != 1] or not target.ndim:
            return target
        is_spread = _is_spread(
            self._broadcasts, function, shapes, output.dtype, target.dtype, output.device
        )
        return target.reshape(output.shape) if is_spread else target


@constant_when_compiled
def _is_spread(known: dict[Any, bool], function: Any, shapes: Any, *kinds: Any) -> bool:
    """One that broadcasts gives the same for targets in any order. Another may squeeze itself."""
    if (key := (id(function), *map(len, shapes))) not in known:
        output_dtype, target_dtype, device = kinds

        def rows(values: Sequence[float], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            column = torch.tensor(values, device=device).to(dtype)
            return column.view(-1, *[1] * len(shape)).expand(-1, *shape)

        def depends_on_order(shape: tuple[int, ...]) -> bool:
            output = rows([0.125, 0.25, 0.875], shapes[0], output_dtype)
            a, b = (function(output, rows(x, shape, target_dtype)) for x in ([0, 0, 1], [1, 0, 0]))
            a, b = (x["loss"] if isinstance(x, dict) else x for x in (a, b))
            return not torch.allclose(torch.as_tensor(a).float(), torch.as_tensor(b).float(), 1e-2)

        with torch.no_grad(), warnings.catch_warnings(), Snapshot().generators(device):
            warnings.simplefilter("ignore")
            try:
                known[key] = not depends_on_order(shapes[1]) and depends_on_order(shapes[0])
            except (
                Exception
            ):  # It takes other values, such as classes, or says itself what is wrong.
                known[key] = False
    return known[key]
