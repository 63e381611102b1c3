"""Reading an autograd graph. Its saved values and its shapes go by private names of torch."""

import math
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

#: A node, and the place among its outputs.
Edge = tuple[Any, int]


def saved(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def shape(edge: Edge) -> tuple[int, ...]:
    """Of the tensor that flows along it."""
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def numel(edge: Edge) -> int:
    return math.prod(shape(edge))


def zeros(edge: Edge) -> Tensor:
    like = edge[0]._input_metadata[edge[1]]
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def first_nodes(node: Any, count: int) -> list[Any]:
    """It, its first input, that one's, and so on."""
    found: list[Any] = []
    while node is not None and len(found) < count:
        found.append(node)
        node = next((inner for inner, _ in node.next_functions if inner), None)
    return found


def behind(node: Any, ends: Container[Any] = ()) -> Iterator[Any]:
    """It and all that it depends on, the nearest first, as far as the `ends`."""
    seen, pending = {node}, [node]
    for one in pending:
        yield one
        edges = () if one in ends else one.next_functions
        new = {inner: None for inner, _ in edges if inner and inner not in seen}
        seen |= new.keys()
        pending += new
