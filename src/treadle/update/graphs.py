"""A function that is compiled as one graph, or else says why it cannot be."""

import re
import weakref
from typing import Any

import torch

from treadle.system import torch_private

#: Enough for a short batch, and for a hook that freezes or thaws some layers. Only their number
#: counts, and not their order, so a resume falls back only where the unbroken run does.
MOST_GRAPHS = 6


class CannotCompileError(Exception):
    """Its text is the cause. The function has not run."""


class Graph:
    """Each shape has its own graph, so which one runs does not depend on what ran before."""

    def __init__(self, method: Any) -> None:
        self._method = method
        self._compiled: Any = None
        self._calls = 0
        #: The calls that have needed a new graph.
        self._compiled_at: set[int] = set()

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._function = torch_private.with_own_code(self._method.__func__)
            own = weakref.WeakMethod(self._compile)  # Torch keeps a backend for good.

            def backend(graph: Any, inputs: list[Any]) -> Any:
                return own()(graph, inputs)  # type: ignore[misc]

            options: Any = {"fullgraph": True, "dynamic": False, "backend": backend}
            self._compiled = torch.compile(self._function, **options)
        self._calls += 1
        try:
            return self._compiled(self._method.__self__, *arguments)
        except Exception as error:
            if not torch_private.is_compiler_error(error):
                raise
            raise CannotCompileError(_cause(error)) from None

    def _compile(self, graph: Any, inputs: list[Any]) -> Any:
        self._compiled_at.add(self._calls)
        if len(self._compiled_at) > MOST_GRAPHS:
            change = torch_private.why_recompiled(self._function) or "something that it reads"
            raise CannotCompileError(f"it keeps recompiling, for a change in {change}")
        # Torch's own random operations draw what an eager step would.
        options = {"fallback_random": True, "triton.cudagraphs": False}
        return torch_private.inductor(graph, inputs, options)


def _cause(error: Any) -> str:
    """The first line of torch's long account, with the line of code that it blames."""
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, CannotCompileError):
        return str(inner)
    summary = next(iter(str(inner).strip().splitlines()), type(inner).__name__).rstrip(".")
    places = re.findall(r'File "(.*?)", line (\d+), in (\w+)\n\s*(.*)', str(error))
    in_library = r"[/\\](torch|python3[.\d]*(?![.\d]|.site-packages))[/\\]"
    own = [place for place in places if not re.search(in_library, place[0])]
    where = " (in {2}, line {1}: {3})".format(*own[-1]) if own else ""
    return f"torch cannot compile it: {summary[:300]}{where}"
