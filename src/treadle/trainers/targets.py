"""Gives a target the output's shape, where a function would otherwise broadcast the two."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = re.compile(
    r"_*[ri]?(add|sub|mul|div|truediv|and|or|eq|ne|lt|le|gt|ge)_*|.*_loss|binary_cross_entropy.*"
)


def score(function: Any, output: Any, target: Any) -> Any:
    """`function(output, target)`, in which outputs of (N, 1) never meet every target of (N,)."""
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    if not are_tensors or output.ndim == target.ndim or output.numel() != target.numel():
        return function(output, target)
    with _Pairing(output, target):
        return function(output, target)


class _Pairing(TorchFunctionMode):
    """Reshapes the target only where it meets the output, as a function may squeeze by itself."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._shapes = target.shape, output.shape
        #: The target, and what has been computed from it alone, such as its cast to float.
        self._targets = [target]

    def _is_target(self, value: Any) -> bool:
        return any([value is target for target in self._targets])

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        tensors = [value for value in arguments[:2] if isinstance(value, Tensor)]
        targets = [tensor for tensor in tensors if self._is_target(tensor)]
        shapes = tuple([x.shape for x in targets + [x for x in tensors if not self._is_target(x)]])
        if (
            len(targets) == 1
            and shapes == self._shapes
            and _ELEMENTWISE.fullmatch(function.__name__)
        ):
            arguments = [x.reshape(shapes[1]) if x is targets[0] else x for x in arguments]
        result = function(*arguments, **(options or {}))
        if targets and len(targets) == len(tensors):
            self._targets.append(result)
        return result
