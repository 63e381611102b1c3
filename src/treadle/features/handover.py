"""Finds a tensor that one phase keeps for another, in a step of several micro-batches.

A phase runs all of its micro-batches before the next phase begins. So an attribute that the first
phase assigns has only its last micro-batch's rows, which the next would pair with every one.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from treadle.checkpoint.plain_values import is_array
from treadle.errors import listing
from treadle.system import trees


class HandoverWatch(TorchFunctionMode):
    """Watches the steps of one phase.

    Args:
        owner: The trainer.
        phase: The phase's name.
        writers: The phase that has left its last micro-batch's values in each attribute. All
            phases' watches share this dict.
    """

    def __init__(self, owner: Any, phase: str, writers: dict[str, str]) -> None:
        super().__init__()
        self._attributes, self._phase, self._writers = vars(owner), phase, writers
        #: The attributes that the values in each memory of the current call were computed from.
        self._sources = WeakIdKeyDictionary()
        #: The attributes that this phase has assigned, in any of its micro-batches so far.
        self._assigned: set[str] = set()
        #: The attributes that this phase's loss comes from, and that another phase had assigned.
        self.handed: set[str] = set()

    def call(self, step: Callable[[Any], Any], batch: Any) -> Any:
        before = {name: x for name, x in self._attributes.items() if isinstance(x, Tensor)}
        self._sources = WeakIdKeyDictionary()
        for name, tensor in before.items():
            self._sources.setdefault(_memory(tensor), set()).add(name)
        with contextlib.ExitStack() as stack:
            if before:  # Compiled code would hide what it computes from them.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(self)
            output = step(batch)
        loss = output.get("loss", output) if isinstance(output, Mapping) else output
        used = self._sources_of([term for term in trees.tensors_in(loss) if term.requires_grad])
        self.handed |= {x for x in used if self._writers.get(x, self._phase) != self._phase}
        for name, value in self._attributes.items():
            if not isinstance(value, Tensor) or value is before.get(name) or not value.ndim:
                continue
            # A tensor that is computed from its own last value is a running state, such as a mean.
            is_running = name in self._sources_of(value)
            may_be_rows = name in self._assigned and name in before and not is_running
            if may_be_rows and not _are_equal(value, before[name]):
                self._writers[name] = self._phase
            self._assigned.add(name)
        return output

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        name = function.__name__
        # `ones_like(x)`, `x.new_ones(n)`, `y.type_as(x)` and `y.to(x)` read no value of x.
        read = arguments[1:] if name.endswith("_like") or name.startswith("new_") else arguments
        read = read[:1] if name.endswith("_as") or name == "to" else read
        if names := self._sources_of([read, options]):
            for tensor in trees.tensors_in(arguments[0] if name == "__setitem__" else result):
                self._sources[_memory(tensor)] = names
        return result

    def _sources_of(self, tree: Any) -> set[str]:
        return {name for x in trees.tensors_in(tree) for name in self._sources.get(_memory(x), ())}


def _memory(tensor: Tensor) -> object:
    """What a tensor shares with its views. One that has no storage stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Torch can compare only dense tensors."""
    return is_array(first) and is_array(second) and torch.equal(first, second.to(first.device))


def explain_handover(names: set[str], phase: str, setting: str) -> str:
    return (
        f"phase '{phase}' uses self.{listing(sorted(names))}, which another phase has assigned. "
        f"With {setting}, that phase has run all of its micro-batches by then, so the attribute "
        "has only the last one's rows. Compute it again in this phase, or append it to a list "
        "there and pop(0) it here. If those rows will do, set check_split: false."
    )
