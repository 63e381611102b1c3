"""What a loss's cross-entropies divide by, read from its graph.

Ignored labels, class weights and any shift are in torch's own count. It weighs nothing but its
cross-entropy, so the loss is taken apart into terms.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from treadle.system import backends, graphs

#: Torch's code for reduction="mean".
_MEAN = 1
_SAME = re.compile("ToCopy|Clone|View|Reshape|Squeeze|Unsqueeze|Alias|Expand")
_ON_DATA = re.compile("mm|Mm|Mv|Linear|Conv|Embedding|Index|Gather|Compiled|Checkpoint|Rnn|Loss")


class Term(NamedTuple):
    """A scalar within a loss, with the numbers that multiply and divide it on its way there."""

    #: What made it: a node of the graph, or the value itself where there is none.
    source: Any
    #: Its labels, if it is the mean of a cross-entropy.
    count: Any = None
    multipliers: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()
    #: Whether anything is added to it.
    is_added: bool = False

    @property
    def factor(self) -> Any:
        factor = 1.0
        for number in self.multipliers:
            factor = factor * number
        for number in self.divisors:
            factor = factor / number
        return factor


def number(value: Any) -> Any:
    """A float, unless reading it would wait for a device."""
    if isinstance(value, Tensor):
        if not value.is_cpu:  # As exact as Python's arithmetic.
            return value.detach().reshape(()).to(backends.widest_float(value.device))
        value = value.item()
    return float(value)


def terms_of(loss: Tensor, known: Callable[[Any, int], Any] | None = None) -> list[Term]:
    """Without those that depend on parameters alone, which any weight suits.

    `known` gives the count of an output of a compiled graph, by that graph's node and its place.
    """
    found = list(_walk(Term(loss.grad_fn), loss.output_nr, known))
    if len(found) > 1:
        found = [one for one in found if one.count is not None or reads_data(one.source)]
    return found


def labels_of(node: Any) -> Any:
    """For the node of a cross-entropy, if that takes the mean."""
    count = graphs.saved(node, "total_weight")
    return number(count) if graphs.saved(node, "reduction") == _MEAN and not count.is_meta else None


def _walk(term: Term, place: int, known: Callable[[Any, int], Any] | None) -> Iterator[Term]:
    node = term.source
    name = node.name()
    if name.startswith("NllLoss"):
        yield term._replace(count=labels_of(node))
        return
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if name.startswith(("AddBackward", "SubBackward", "RsubBackward")):
        term = term._replace(is_added=True)
        edges = edges[:1] if _is_smoothed(edges) else edges
    elif name.startswith("MulBackward") and len(edges) == 1:
        other = graphs.saved(node, "other" if node.next_functions[0][0] else "self")
        term = term._replace(multipliers=(*term.multipliers, number(other)))
    elif name.startswith("MulBackward"):  # One of the two may be a learned weight.
        edges = [edge for edge in edges if reads_data(edge[0])]
        edges = edges if len(edges) == 1 else []
    elif name.startswith("DivBackward") and node.next_functions[0][0] and len(edges) == 1:
        term = term._replace(divisors=(*term.divisors, number(graphs.saved(node, "other"))))
    elif name.startswith("DivBackward") and len(edges) == 2 and not reads_data(edges[1][0]):
        edges = edges[:1]
    elif not (_SAME.match(name) or name.startswith(("NegBackward", "MeanBackward", "SumBackward"))):
        edges = []
    if edges and all(graphs.numel(edge) == 1 for edge in edges) and not _averages_one(name, edges):
        for inner, index in edges:
            yield from _walk(term._replace(source=inner), index, known)
    else:
        yield term._replace(count=known(node, place) if known else None)


def _averages_one(name: str, edges: list[Any]) -> bool:
    """Over samples, of which this batch happens to have one."""
    return name.startswith(("MeanBackward", "SumBackward")) and bool(graphs.shape(edges[0]))


def _is_smoothed(edges: list[Any]) -> bool:
    """Torch adds label smoothing as a second term, which has the count of the first."""
    if len(edges) != 2:
        return False
    first, second = ([x.name() for x in graphs.first_nodes(edge[0], 4)] for edge in edges)
    smoothing = ["MulBackward1", "DivBackward0", "SumBackward0", "MaskedFillBackward0"]
    return second == smoothing and any(name.startswith("NllLoss") for name in first)


def reads_data(node: Any) -> bool:
    return any(_ON_DATA.search(one.name()) for one in graphs.behind(node))


def counts_of(terms: list[Term], samples: float) -> list[Any]:
    """What each term is a mean over. None stands for the samples."""
    divisors = [one.divisors[-1] if one.divisors else None for one in terms]
    if len(terms) == samples and all(
        one.is_added and type(divisor) is float and divisor == samples
        for one, divisor in zip(terms, divisors, strict=True)
    ):
        return [None] * len(terms)  # One call for each sample.
    return [_unless_undone(one, samples) for one in terms]


def _unless_undone(term: Term, samples: float) -> Any:
    """As by `loss * labels / samples`. It takes no wait for the device."""
    count = term.count
    if count is None or not (term.divisors or samples == 1):
        return count
    for multiplier in term.multipliers:
        if type(multiplier) is type(count):
            is_undone = (multiplier == count) & (abs(term.factor * samples - count) < 1e-3)
            return count + is_undone * (samples - count)
    return count
