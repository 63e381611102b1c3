"""Gives a target the output's shape, where a function would otherwise broadcast the two."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.system import trees

#: These broadcast their arguments, but reduce the result before that can be seen.
_REDUCING = re.compile(
    r"(?!nll|multi_margin).*_loss|binary_cross_entropy.*|kl_div|cosine_similarity|dist|allclose|"
    r"pairwise_distance|linalg_vecdot"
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
        #: Each of the two, followed by all that has been computed from it.
        self._outputs, self._targets = [output], [target]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        given = arguments, options or {}
        # A cast takes no values from its second argument.
        sources = arguments[0] if function.__name__ in ("to", "type_as") else given
        tensors = [leaf for leaf in trees.leaves(sources) if isinstance(leaf, Tensor)]
        outputs = [x for x in tensors if _is_among(x, self._outputs)]
        targets = [x for x in tensors if _is_among(x, self._targets) and not _is_among(x, outputs)]
        unpaired = [(x, y) for x in outputs for y in targets if self._are_unpaired(x, y)]
        if unpaired and _broadcasts(function, given):
            shape, reshaped = unpaired[0][0].shape, [target for _, target in unpaired]
            given = trees.map_tensors(
                lambda x: x.reshape(shape) if _is_among(x, reshaped) else x, given
            )
        result = function(*given[0], **given[1])
        if outputs or targets:
            made = arguments[0] if function.__name__ == "__setitem__" else result
            (self._outputs if outputs else self._targets).extend(trees.leaves(made))
        return result

    def _are_unpaired(self, output: Tensor, target: Tensor) -> bool:
        """Whether these still differ as the first two do, though a mask may have chosen rows."""
        ranks = self._outputs[0].ndim, self._targets[0].ndim
        return (
            (output.ndim, target.ndim) == ranks
            and output.numel() == target.numel()
            and output.shape[:1] == target.shape[:1]
        )


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any([tensor is other for other in others])


def _broadcasts(function: Callable[..., Any], given: Any) -> bool:
    """Whether a call gives more numbers than any of its arguments has."""
    if _REDUCING.fullmatch(function.__name__):
        return True
    result = next(iter(trees.leaves(function(*given[0], **given[1]))), None)
    sizes = [leaf.numel() for leaf in trees.leaves(given) if isinstance(leaf, Tensor)]
    return isinstance(result, Tensor) and result.numel() > max(sizes)
