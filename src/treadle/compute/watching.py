"""The terms of a loss that has no graph to read, as in validation and within compiled code."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.compute.counts import Term, number

_OPERATIONS: dict[Any, str] = {
    function: kind
    for kind, names in {
        "add": "add add_ __add__ __radd__ __iadd__",
        "sub": "sub sub_ __sub__ __isub__",
        "mul": "mul mul_ __mul__ __rmul__ __imul__",
        "div": "div div_ __truediv__ __itruediv__",
        "same": "float double to clone detach mean sum squeeze unsqueeze view reshape",
    }.items()
    for name in names.split()
    for function in (getattr(Tensor, name), getattr(torch, name, None))
    if callable(function)
}


class Watch(TorchFunctionMode):
    """Notes each call of a cross-entropy, and follows its result through sums and factors."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[Tensor, list[Term]]] = []

    def terms_of(self, value: Any) -> list[Term]:
        """Each one's source is its value. Empty if no cross-entropy is among them."""
        for result, terms in self.results[::-1]:
            if result is value:
                return terms
        return []

    def count_at(self, node: Any, place: int) -> Any:
        """Of the output of a compiled graph, if that is one cross-entropy."""
        for result, terms in self.results[::-1]:
            if result.grad_fn is node and result.output_nr == place and len(terms) == 1:
                return number(terms[0].count)
        return None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is F.cross_entropy or function is F.nll_loss:
            result = function(*arguments, **options)
            if (count := _count(arguments[1], options)) is not None:
                self.results.append((result, [Term(result.detach().clone(), count)]))
            return result
        if not self.results or function not in _OPERATIONS or not arguments:
            return function(*arguments, **options)
        terms = self._follow(_OPERATIONS[function], arguments)  # Before any change in place.
        result = function(*arguments, **options)
        if terms and result.numel() == 1:
            self.results.append((result, terms))
        return result

    def _follow(self, kind: str, arguments: Any) -> list[Term]:
        first, second = arguments[0], arguments[1] if len(arguments) > 1 else None
        left, right = self.terms_of(first), self.terms_of(second)
        if kind == "same" or not (left or right):
            return left
        if kind in ("add", "sub"):
            sign = (-1.0,) if kind == "sub" else ()
            rest = [
                one._replace(multipliers=one.multipliers + sign) for one in right or _own(second)
            ]
            return [one._replace(is_added=True) for one in (left or _own(first)) + rest]
        if (left and right) or (right and kind == "div"):
            return []
        other = second if left else first
        other = other.detach().clone() if isinstance(other, Tensor) else other
        if kind == "mul":
            return [one._replace(multipliers=(*one.multipliers, other)) for one in left or right]
        return [one._replace(divisors=(*one.divisors, other)) for one in left]


def _own(value: Any) -> list[Term]:
    """What is added to a cross-entropy. A constant suits any weight, but is part of the value."""
    if isinstance(value, Tensor):
        return [Term(value.detach().clone())]
    return [Term(value)] if value else []


def _count(target: Tensor, options: dict[str, Any]) -> Any:
    is_mean = options.get("reduction", "mean") == "mean" and options.get("reduce") is not False
    if not is_mean or options.get("size_average") is False or target.is_floating_point():
        return None
    kept, weights = target != options.get("ignore_index", -100), options.get("weight")
    return kept.sum() if weights is None else (weights[target * kept] * kept).sum()


def plain(term: Term) -> Term:
    """With floats in place of those numbers that can be read without waiting."""
    multipliers, divisors = (tuple(map(number, x)) for x in (term.multipliers, term.divisors))
    count = None if term.count is None else number(term.count)
    return Term(term.source, count, multipliers, divisors, term.is_added)
