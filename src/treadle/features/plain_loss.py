"""Whether a loss is plain: one of torch's own losses or means, of the model's output as it is.

The lists of names here only spare a loss its measurement. Whatever is not on them is measured.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.engine.loss import (
    ARITHMETIC,
    MEAN_REDUCTION,
    UNCHANGED,
    input_edges,
    labels_of,
    nodes_behind,
    numel_along,
    saved_by,
    scalar_terms,
    shape_along,
)
from treadle.model.strategy import Strategy
from treadle.system import torch_private, trees

_TORCHS_LOSS = re.compile(r".*_loss|(binary_)?cross_entropy.*|kl_div")
_COUNTING = ("sum", "count_nonzero", "nonzero")
#: These nodes treat each sample by itself, unless they act along the first dimension.
_BY_SAMPLE = re.compile(
    r"(ToCopy|Clone|(Unsafe)?View|Reshape(Alias)?|Alias|Transpose|Permute|T|Squeeze|Unsqueeze|Add|"
    r"Sub|Rsub|Neg|Pow|Abs|Sqrt|Exp|Log|Log1P|Relu|Tanh|Softplus|(Log)?Sigmoid|\w+Loss(2D)?|"
    r"BinaryCrossEntropy\w*|(?P<along>(Log)?Softmax|Select|Slice|Split\w*|Unbind))Backward\d"
)


class LossForm(TorchFunctionMode):
    """Looks at real calls of the step, and so calls nothing again."""

    def __init__(self, strategy: Strategy) -> None:
        super().__init__()
        self._strategy, self._model = strategy, strategy.modules.submodules["model"]
        #: Whether all losses so far were plain.
        self.is_plain = True
        #: Whether all their terms ended in one of torch's means, of rows that no mask has chosen.
        self.ends_in_means = True
        #: Whether the step has counted something, or chosen rows, as by a mask.
        self.may_count = False
        # Nodes of the latest graph: the layers' outputs, and those of the model itself.
        self._outputs: set[Any] = set()
        self._models_outputs: set[Any] = set()
        #: The result of each call of torch's losses, with the nodes of its arguments.
        self._losses: dict[Any, list[Any]] = {}
        #: The shapes of the latest output that was no scalar.
        self._shapes: list[torch.Size] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the one call of the step within this block.

        Compiled code is left alone, to spare a new graph.
        """
        self._outputs, self._models_outputs, self._losses = set(), set(), {}
        is_compiled = self._strategy.is_compiled() and self._strategy.config.compile != "step"
        with contextlib.ExitStack() as stack:
            for module in [self._model] if is_compiled else self._model.modules():
                if not (
                    torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule)
                ):
                    stack.enter_context(module.register_forward_hook(self._note_output))
            with contextlib.nullcontext() if is_compiled else self:
                yield

    def _note_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        tensors = trees.tensors_in(output)
        self._outputs |= {tensor.grad_fn for tensor in tensors if tensor.ndim}
        self._shapes = [tensor.shape for tensor in tensors if tensor.ndim] or self._shapes
        if module is self._model:
            self._models_outputs |= {tensor.grad_fn for tensor in tensors}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Torch builds some of its losses from sums, such as a cross-entropy with soft labels."""
        options = options or {}
        result = function(*arguments, **options)
        self.may_count |= function.__name__ in _COUNTING and not getattr(
            result, "requires_grad", False
        )
        takes_mean = options.get("reduction") in ("mean", "batchmean") and not any(
            options.get(name) is not None for name in ("weight", "size_average", "reduce")
        )
        if takes_mean and _TORCHS_LOSS.fullmatch(function.__name__):
            self._losses[result.grad_fn] = [
                x.grad_fn for x in arguments if getattr(x, "grad_fn", None)
            ]
        return result

    def add(self, loss: Tensor, samples: float) -> None:
        """Take in the latest call's loss, before its backward."""
        root = loss.grad_fn
        if root is None:
            return
        terms = scalar_terms(root, ARITHMETIC, self._losses)
        self.ends_in_means &= all(self._leading_to(term) is not None for term in terms)
        (only,) = scalar_terms(root, UNCHANGED, self._losses)
        nodes = self._leading_to(only)
        is_own = not self._models_outputs.isdisjoint((root, only))
        self.is_plain &= nodes is not None and (is_own or all(map(_is_by_sample, nodes)))
        # A mean over packed rows, such as the nodes of several graphs, is none over the samples.
        leading = {size for shape in self._shapes for size in shape[: 1 + (len(shape) > 2)]}
        self.is_plain &= samples in leading or not (samples and leading and labels_of(only) is None)

    def _leading_to(self, term: Any) -> list[Any] | None:
        """The nodes between the model's outputs and a mean. None if it is no mean, or is masked."""
        is_mean = term.name().startswith("Mean") or saved_by(term, "reduction") == MEAN_REDUCTION
        if not (is_mean or term in self._losses):
            return None
        first = self._losses.get(term) or [node for node, _ in input_edges(term)]
        nodes = nodes_behind(first, self._outputs)
        self.may_count |= any(node.name().startswith(("Index", "MaskedSelect")) for node in nodes)
        # A cross-entropy counts its own rows, so a mask does it no harm.
        return None if labels_of(term) is None and any(map(_is_mask, nodes)) else nodes


def _is_mask(node: Any) -> bool:
    indices = saved_by(node, "indices") if node.name() == "IndexBackward0" else ()
    by_booleans = any(index is not None and index.dtype == torch.bool for index in indices)
    return by_booleans or node.name() == "MaskedSelectBackward0"


def _is_by_sample(node: Any) -> bool:
    match = _BY_SAMPLE.fullmatch(node.name())
    if match is None:  # What a compiled model has made counts as its output.
        return bool(
            node.name() == "CompiledFunctionBackward"
            or node.name() == "torch::autograd::AccumulateGrad"
        )
    edges, output = input_edges(node), (node, 0)
    before = shape_along(edges[0])
    # Torch saves a negative dimension as an unsigned number.
    is_first = match["along"] and saved_by(node, "dim") in (
        0,
        2**64 - len(before),
        -len(before),
    )
    keeps_rows = match["along"] == "Slice" and shape_along(output) == before
    is_broadcast = any(numel_along(edge) < numel_along(output) for edge in edges)
    # In a batch of one, a broadcast over pairs of samples shows only as two dimensions of size 1.
    is_broadcast |= len(edges) > 1 and shape_along(output).count(1) > 1
    return not is_broadcast and (keeps_rows or not is_first)
