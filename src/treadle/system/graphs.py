"""Reading an autograd graph. Its saved values and its shapes go by private names of torch."""

import math
import re
from collections.abc import Container, Iterator
from typing import Any

#: A node, and the place among its outputs.
Edge = tuple[Any, int]
#: The nodes through which a scalar passes unchanged.
UNCHANGED = re.compile("ToCopy|Clone|View|Reshape|Squeeze|Unsqueeze|Alias|Expand|MeanBack|SumBack")
#: Those, and the nodes that scale a scalar or add another to it.
ARITHMETIC = re.compile(f"{UNCHANGED.pattern}|(Add|Sub|Rsub|Neg|Mul|Div)Backward")
#: Torch's code for reduction="mean".
MEAN = 1


def saved(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def shape(edge: Edge) -> tuple[int, ...]:
    """Of the tensor that flows along it."""
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def numel(edge: Edge) -> int:
    return math.prod(shape(edge))


def inputs(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def terms(node: Any, through: re.Pattern[str], ends: Container[Any] = ()) -> Iterator[Any]:
    """The nodes that made the scalars of which a scalar is built `through` such nodes."""
    name = node.name()
    edges = inputs(node) if through.match(name) and node not in ends else []
    # A mean over samples is a term, even in a batch that happens to have only one.
    is_reduction = name.startswith(("Mean", "Sum")) and any(map(shape, edges))
    if is_reduction or set(map(numel, edges)) != {1}:
        yield node
    else:
        for inner, _ in edges:
            yield from terms(inner, through, ends)


def behind(nodes: list[Any], ends: Container[Any]) -> list[Any]:
    """These nodes and all that they depend on, up to the `ends` and without them."""
    pending, found = list(nodes), dict[Any, None]()
    for node in pending:
        if node not in ends and node not in found:
            found[node] = None
            pending += [inner for inner, _ in inputs(node)]
    return list(found)
