"""The terms of a loss that has no graph to read, as in validation and within compiled code."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.system import backends, torch_private

_OPERATIONS: dict[Any, str] = {
    function: kind
    for kind, names in {
        "add": "add add_ __add__ __radd__ __iadd__",
        "sub": "sub sub_ __sub__ __isub__",
        "mul": "mul mul_ __mul__ __rmul__ __imul__",
        "div": "div div_ __truediv__ __itruediv__",
        "neg": "neg __neg__",
        "same": "float double to clone detach mean sum squeeze unsqueeze view reshape",
    }.items()
    for name in names.split()
    for function in (getattr(Tensor, name), getattr(torch, name, None))
    if callable(function)
}


class Term(NamedTuple):
    """A scalar within a loss, with the numbers that multiply and divide it on its way there."""

    value: Any
    #: The number of labels, if the scalar is the mean of a cross-entropy.
    count: Any = None
    multipliers: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()

    @property
    def factor(self) -> Any:
        return math.prod(map(number, self.multipliers)) / math.prod(map(number, self.divisors))


def number(value: Any) -> Any:
    """A float, unless reading it would wait for a device."""
    # The widest float is as exact as Python's arithmetic.
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.detach().reshape(()).to(backends.widest_float(value.device))
    return float(value.item() if isinstance(value, Tensor) else value)


class CrossEntropyWatch(TorchFunctionMode):
    """Notes each call of a cross-entropy, and follows its result through sums and factors."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[Tensor, list[Term]]] = []

    def call(self, step: Callable[[Any], Any], batch: Any) -> Any:
        with self:
            return step(batch)

    def terms_of(self, value: Any) -> list[Term]:
        """The terms that a value is made of.

        The list is empty if no cross-entropy is among them.
        """
        for result, terms in self.results[::-1]:
            if result is value:
                return terms
        return []

    def first_count(self, value: Any) -> Any:
        """The labels of the first cross-entropy within a value, if it has one."""
        return next((term.count for term in self.terms_of(value) if term.count is not None), None)

    def count_at(self, node: Any) -> Any:
        """The same, for the value that a node of the graph has made."""
        return next((self.first_count(x) for x, _ in self.results[::-1] if x.grad_fn is node), None)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is F.cross_entropy or function is F.nll_loss:
            result = function(*arguments, **options)
            if (count := _count(arguments[1], options)) is not None:
                # The step may go on to change the result in place. A count is a number on the CPU.
                value = result.item() if type(count) is float else result.detach().clone()
                self.results.append((result, [Term(value, count)]))
            return result
        if not self.results or function not in _OPERATIONS or not arguments:
            return function(*arguments, **options)
        # This must precede a change in place.
        terms = self._follow(_OPERATIONS[function], arguments)
        result = function(*arguments, **options)
        if terms and result.numel() == 1:
            self.results.append((result, terms))
        return result

    def _follow(self, kind: str, arguments: Any) -> list[Term]:
        first, second = arguments[0], arguments[1] if len(arguments) > 1 else None
        left, right = self.terms_of(first), self.terms_of(second)
        if kind == "same" or not (left or right):
            return left
        if kind == "neg":
            return _times(left, -1.0)
        if kind in ("add", "sub"):
            rest = right or _own(second)
            return (left or _own(first)) + (rest if kind == "add" else _times(rest, -1.0))
        if (left and right) or (right and kind == "div"):
            return []
        other = second if left else first
        other = other.detach().clone() if isinstance(other, Tensor) else other
        if kind == "mul":
            return _times(left or right, other)
        return [term._replace(divisors=(*term.divisors, other)) for term in left]


def _times(terms: list[Term], factor: Any) -> list[Term]:
    return [term._replace(multipliers=(*term.multipliers, factor)) for term in terms]


def _own(value: Any) -> list[Term]:
    """What is added to a cross-entropy. A constant suits any weight, but is part of the value."""
    if isinstance(value, Tensor):
        return [Term(value.detach().clone())]
    return [Term(value)] if value else []


def _count(target: Tensor, options: dict[str, Any]) -> Any:
    is_mean = options.get("reduction", "mean") == "mean" and options.get("reduce") is not False
    if not is_mean or options.get("size_average") is False or target.is_floating_point():
        return None
    return count_labels(target, options)


def count_labels(target: Tensor, options: Mapping[str, Any]) -> Any:
    """What a cross-entropy with these options divides by."""
    ignored, weights = options.get("ignore_index", -100), options.get("weight")
    # NumPy is quicker, but can read no tensor that is being compiled or lies within vmap.
    is_real = not (torch.compiler.is_compiling() or torch_private.is_within_transform())
    if weights is None and is_real and type(target) is Tensor and target.is_cpu:
        return float(np.count_nonzero(target.numpy() != ignored))
    kept = target != ignored
    if weights is not None:  # The loss itself is the one to complain of an unknown class.
        kept = kept * weights.to(target.device)[target.long().clamp(0, len(weights) - 1)]
    return kept.sum()


def is_called_for_each_sample(terms: list[Term], samples: float) -> bool:
    """Whether a value is the mean of one cross-entropy for each sample."""
    divisors = [[number(x) for x in term.divisors[-1:]] for term in terms]
    return len(terms) == samples and all(
        [type(x) is float and x == samples for x in of_term] == [True] for of_term in divisors
    )


def count_of(term: Term, samples: float) -> Any:
    """A term's count of labels, unless a factor undoes that, as in `loss * labels / samples`.

    None stands for the samples. This takes no wait for the device.
    """
    count = None if term.count is None else number(term.count)
    if count is None or not (term.divisors or samples == 1):
        return count
    for multiplier in map(number, term.multipliers):
        if type(multiplier) is type(count):
            is_undone = (multiplier == count) & (abs(term.factor * samples - count) < 1e-3)
            return count + is_undone * (samples - count)
    return count
