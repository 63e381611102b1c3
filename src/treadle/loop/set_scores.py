"""Adds up what a validation step gives, to the values of the whole set as one batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from treadle.compute.watching import Term, Watch, counts_of, number
from treadle.data import batches
from treadle.data.pieces import Piece, Slicer, refuse_to_count
from treadle.distributed.world import World
from treadle.reporting.metrics import Means, scalar
from treadle.values import Mean, Sum, Weighted, entries_of, is_sum_of_terms

#: Parts a name from the term of that value. Each term has a mean of its own, and they are added.
_TERM = "\0"
#: Begins a name that carries a kind of batch to the other ranks, along with the means.
_KIND = "\1"


class SetScores:
    def __init__(self, slicer: Slicer, is_compiled: bool) -> None:
        self._slicer, self._means = slicer, Means(totals_sums=True)
        self._is_compiled = is_compiled
        #: Until a batch has shown that the step calls no cross-entropy.
        self._watches = True
        #: The shapes of batches whose values have no count; "" stands for those that have one.
        self._kinds: set[str] = set()

    def watching(self, step: Callable[[Any], Any], piece: Piece) -> Callable[[Any], Any]:
        """Begin a batch. Returns the step, which is watched if it may call a cross-entropy."""
        self._piece, (self._weight, is_guess) = piece, self._slicer.weigh(piece)
        self._is_uncounted = is_guess and piece.samples is None
        self._watch = Watch() if is_guess and self._watches else None
        return functools.partial(self._watch.call, step) if self._watch else step

    def add(self, output: Any, logged: list[tuple[str, Any]]) -> Mapping[str, Any]:
        """Take in what the step has returned and logged. Returns its values by name."""
        values: Any = (
            {"loss": output} if type(output) is Tensor else {} if output is None else output
        )
        values = values if type(values) is dict or isinstance(values, Mapping) else {"loss": values}
        entries = values if type(values) is dict else entries_of(values)
        if self._watch and values and not self._is_compiled:  # A change would compile it again.
            self._watches = bool(self._watch.results) and type(entries.get("loss")) is not Mean
        terms = self._weight if type(self._weight) is dict else {}
        weight = batches.first_weight(self._weight)
        usual = weight if self._slicer.is_users else float(self._piece.samples or weight)
        without_count = []
        for name, value in logged:
            if name not in values:
                self._means.add(name, value, usual)
                without_count.append(value)
        counted = [name for name in terms if terms[name]] if terms else None
        sums_terms = terms and ("loss" not in values or is_sum_of_terms(values, counted or ()))
        for name, value in entries.items():
            is_loss = name == "loss" or value is values.get("loss")
            count = terms.get(name, weight if is_loss else usual)
            if not (self._watch and self._add_by_terms(str(name), self._watch.terms_of(value))):
                self._means.add(str(name), scalar(value, name), count)
                without_count.append(value)
            if sums_terms and name in terms:
                factor = values.factors.get(name, 1) if isinstance(values, Weighted) else 1
                self._means.add(f"loss{_TERM}{name}", _times(scalar(value, name), factor), count)
        if not self._is_uncounted:
            self._kinds.add("")
        elif any(type(value) not in (Mean, Sum) for value in without_count):
            self._kinds.add(batches.describe(self._piece.batch))
        return values  # type: ignore[no-any-return]

    def _add_by_terms(self, name: str, terms: list[Term]) -> bool:
        """Returns whether it holds a cross-entropy, whose count then weighs that term alone."""
        if (
            len(terms) == 1 and terms[0][2:] == ((), ()) and terms[0].count is not None
        ):  # A bare one.
            self._means.add(f"{name}{_TERM}0", scalar(terms[0].value, name), number(terms[0].count))
            return True
        samples = self._piece.samples or batches.first_weight(self._weight)
        counts = counts_of(terms, samples)
        is_counted = [count is not None for count in counts]
        if not any(is_counted) or (self._is_uncounted and not all(is_counted)):
            return False
        for place, (term, count) in enumerate(zip(terms, counts, strict=True)):
            part = scalar(term.value, name) * term.factor
            self._means.add(f"{name}{_TERM}{place}", part, samples if count is None else count)
        return True

    def compute(self, world: World) -> dict[str, float]:
        for kind in self._kinds:
            self._means.add(_KIND + kind, 0.0, 1.0)
        found, totals = self._means.compute(world), dict[str, float]()
        kinds = sorted(key for key in found if key.startswith(_KIND))
        if len(kinds) > 1:  # Batches of one shape weigh alike, whatever their samples are.
            refuse_to_count(kinds[-1][1:])
        found = {key: value for key, value in found.items() if key not in kinds}
        for key in [key for key in found if _TERM in key]:
            name = key.partition(_TERM)[0]
            totals[name] = totals.get(name, 0) + found.pop(key)
        return found | totals


def _times(value: Any, factor: float) -> Any:
    return (
        value._replace(value=value.value * factor)
        if isinstance(value, Mean | Sum)
        else value * factor
    )
