"""Holds a step's noise still, so that a sample gets the same whichever batch it is in."""

from typing import Any

import torch

from treadle.system import torch_private, trees
from treadle.system.rollback import Rollback

#: Each gives independent numbers, for which one usual value can stand.
_ELEMENTWISE = {"rand", "randn", "randint", "normal", "uniform", "random", "exponential"}
_USUAL = 0.3


class StillNoise(torch_private.DispatchMode):
    """Dropout drops nothing, and other draws give a constant. `rollback` is told of each write."""

    def __init__(self, rollback: Rollback) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rollback = rollback
        #: Whether something was drawn that cannot be held still, such as a permutation.
        self.has_drawn = False
        #: The bounds of the constants. Those of a random place in the batch differ with its size.
        self.bounds: set[tuple[Any, Any]] = set()
        #: Whether anything was computed in 16 bits.
        self.is_narrow = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, schema = operator.overloadpacket.__name__, torch_private.arguments_of(operator)
        given = dict(zip(schema, arguments, strict=False)) | (options or {})
        for key in given.keys() & schema.keys():
            if schema[key]:
                self._rollback.before_write(trees.leaves(given[key]))
        if dropout := "p" if name == "native_dropout" else "dropout_p" * ("dropout_p" in schema):
            given[dropout] = 0.0
        positional = [given.pop(key) for key, _ in zip(schema, arguments, strict=False)]
        result = operator(*positional, **given)
        self.is_narrow |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        kind = name.removesuffix("_like").removesuffix("_")
        if kind == "bernoulli":
            return result.fill_(1)
        if kind in _ELEMENTWISE:
            given |= zip(schema, positional, strict=False)
            low, high = (
                given.get("low", given.get("from", 0)),
                given.get("high", given.get("to", 1)),
            )
            self.bounds.add((low, high))
            return result.fill_(low + _USUAL * (high - low))
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.has_drawn |= is_random and not dropout and "rnn" not in name
        return result
