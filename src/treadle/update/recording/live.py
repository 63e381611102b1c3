"""Python values that differ from one replay to the next, such as the step's number.

While a step is recorded, it sees a `Live` in the place of each. Arithmetic gives another. One that
multiplies a tensor, or is added to it, is read from the device, where each replay first writes it.
Every other use is an *assumption*, and the graph is replayed only while all of those hold.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

#: Gives a value from a pass's inputs.
Formula = Callable[[Sequence[Any]], Any]
MOST_SLOTS = 256
_WITH_TENSORS: dict[str, Callable[[Any, Any], Any]] = {
    "mul": operator.mul,
    "add": operator.add,
    "sub": operator.sub,
}


class Trace:
    """What one recording has done with its inputs. `slots` is float64 memory on the device."""

    def __init__(self, inputs: Sequence[Any], slots: Tensor) -> None:
        self.inputs, self._slots = inputs, slots
        self.formulas: list[Formula] = []
        self.assumptions: list[tuple[Formula, Any, str]] = []

    def input(self, place: int, name: str) -> "Live":
        return Live(self, operator.itemgetter(place), self.inputs[place], name)

    def slot(self, formula: Formula) -> Tensor:
        self.formulas.append(formula)
        return self._slots[len(self.formulas) - 1]

    def broken_by(self, inputs: Sequence[Any]) -> str | None:
        """The name of a value for which an assumption does not hold."""
        for formula, expected, name in self.assumptions:
            if formula(inputs) != expected:
                return name
        return None


class Live:
    def __init__(self, trace: Trace, formula: Formula, value: Any, name: str) -> None:
        self._trace, self._formula, self._value, self._name = trace, formula, value, name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # So that `isinstance` answers as for the value.

    def __getattr__(self, name: str) -> Any:
        return getattr(_assumed(self), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        name = function.__name__.strip("_")
        if name in _WITH_TENSORS and len(arguments) == 2 and not options:
            first, second = arguments
            is_in_place = function.__name__ == f"{name}_"
            result = _apply(_WITH_TENSORS[name], first, second, in_place=is_in_place)
            return first.copy_(result) if is_in_place else result
        if name == "full_like" and not options and not arguments[0].is_cpu:
            like, number = arguments
            return on_device(number, like.dtype).expand_as(like).clone()
        return function(*_assumed(arguments), **_assumed(options or {}))


def formula_of(value: Any) -> Formula:
    return value._formula if type(value) is Live else lambda inputs: value


def on_device(number: Live, dtype: torch.dtype = torch.float64) -> Tensor:
    return number._trace.slot(number._formula).to(dtype)


def stack(numbers: Sequence[Any]) -> Tensor | None:
    """As float64 on the device, if any is live."""
    trace = next((x._trace for x in numbers if type(x) is Live), None)
    return torch.stack([trace.slot(formula_of(x)) for x in numbers]) if trace else None


def _assumed(value: Any) -> Any:
    """The plain value, which the graph is then bound to."""
    if type(value) in (list, tuple):
        return type(value)(map(_assumed, value))
    if type(value) is dict:
        return {key: _assumed(inner) for key, inner in value.items()}
    if type(value) is not Live:
        return value
    value._trace.assumptions.append((value._formula, value._value, value._name))
    return value._value


def _apply(function: Callable[..., Any], *operands: Any, in_place: bool = False) -> Any:
    live = next(x for x in operands if type(x) is Live)
    if all(isinstance(x, int | float | str) for x in operands):
        formulas = [formula_of(x) for x in operands]
        value = function(*[x._value if type(x) is Live else x for x in operands])
        return Live(live._trace, lambda at: function(*[f(at) for f in formulas]), value, live._name)
    tensor = next((x for x in operands if isinstance(x, Tensor)), None)
    is_exact = function in _WITH_TENSORS.values() and isinstance(live, int | float)
    if not is_exact or tensor is None or tensor.is_cpu or not tensor.is_floating_point():
        return function(*_assumed(operands))
    # With 16 bits, every kernel takes a factor as float32, but only some take a summand so.
    if tensor.element_size() < 4 and function is not operator.mul:
        return function(*_assumed(operands))
    wide = torch.promote_types(tensor.dtype, torch.float32)
    on_the_device = [
        on_device(x, wide) if x is live else x.to(wide, copy=in_place) for x in operands
    ]
    return function(*on_the_device).to(tensor.dtype)


def _define(name: str, function: Callable[..., Any], *, assumes: bool, reflects: bool) -> None:
    def method(*operands: Any) -> Any:
        result = _apply(function, *operands)
        return _assumed(result) if assumes else result

    setattr(Live, f"__{name}__", method)
    if reflects:
        setattr(Live, f"__r{name}__", lambda self, other: method(other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"):
    _define(_name, getattr(operator, _name), assumes=False, reflects=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "index", "getitem", "contains"):
    _define(_name, getattr(operator, _name), assumes=True, reflects=False)
for _function in (bool, int, float, str, repr, hash, len, format, round):
    _define(_function.__name__, _function, assumes=True, reflects=False)
