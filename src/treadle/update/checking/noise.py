"""Holds a step's noise still, so that a sample gets the same whichever batch it is in."""

from typing import Any

import torch

from treadle.system import torch_private

#: Each gives independent numbers, for which one usual value can stand.
_ELEMENTWISE = {
    "rand",
    "randn",
    "randint",
    "normal",
    "uniform",
    "random",
    "exponential",
    "bernoulli",
}
#: That value, as a share of a draw's range.
_USUAL = 0.3
#: A step may draw until it likes the result. So after this many draws, it gets real ones.
_MOST_DRAWS = 2000


class StillNoise(torch_private.DispatchMode):
    """Dropout drops nothing, and other draws give a constant, or one for each sample."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: For each kind of draw: its bounds, and whether it had a value for each sample.
        self.draws: set[tuple[Any, Any, bool]] = set()
        #: Whether anything was computed in 16 bits.
        self.is_narrow = False
        self.begin_call([])

    def begin_call(self, shares: list[float]) -> None:
        """`shares` has each sample's share of a draw's range. Without any, all get the usual."""
        self._shares, self._count = shares, 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, schema = operator.overloadpacket.__name__, torch_private.arguments_of(operator)
        given = dict(zip(schema, arguments, strict=False)) | (options or {})
        if name == "native_dropout" or "dropout_p" in schema:
            given["dropout_p" if "dropout_p" in schema else "p"] = 0.0
        keywords = dict(given)
        result = operator(
            *[keywords.pop(key) for key in list(schema)[: len(arguments)]], **keywords
        )
        self.is_narrow |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        if name.removesuffix("_like").removesuffix("_") not in _ELEMENTWISE:
            return result
        self._count += 1
        if self._count > _MOST_DRAWS:
            return result
        if name == "bernoulli_":  # This is how dropout draws on the CPU.
            return result.fill_(1)
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
        is_by_sample = bool(self._shares) and result.shape[:1] == (len(self._shares),)
        self.draws.add((low, high, is_by_sample))
        shares = self._shares if is_by_sample else [_USUAL]
        values = [
            share < 0.5 if name == "bernoulli" else low + share * (high - low) for share in shares
        ]
        column = torch.tensor(values).view(-1, *[1] * (result.ndim - 1))
        return result.copy_(column) if is_by_sample else result.fill_(values[0])
