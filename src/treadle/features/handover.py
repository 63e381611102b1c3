"""Finds a tensor that one phase keeps for another, in a step of several micro-batches.

A phase runs all of its micro-batches before the next phase begins. So an attribute that the first
phase assigns has only its last micro-batch's rows, which the next would pair with every one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.data import batches
from treadle.errors import listing
from treadle.system import trees


class HandoverWatch(TorchFunctionMode):
    """Watches the steps of one phase.

    Args:
        owner: The trainer.
        phase: The phase's name.
        writers: The phase that has assigned each attribute a tensor with a row for each sample.
            All phases' watches share this dict.
    """

    def __init__(self, owner: Any, phase: str, writers: dict[str, str]) -> None:
        super().__init__()
        self._attributes, self._phase, self._writers = vars(owner), phase, writers
        #: The trainer's tensors as a call began, by their ids; and those that it has used.
        self._names: dict[int, str] = {}
        self._used: set[str] = set()
        #: The attributes that this phase has used, and that another phase had assigned.
        self.handed: set[str] = set()

    def call(self, step: Callable[[Any], Any], batch: Any) -> Any:
        before, samples = dict(self._attributes), batches.sample_count(batch)
        self._names = {id(x): name for name, x in before.items() if isinstance(x, Tensor)}
        with self:
            output = step(batch)
        self.handed |= {x for x in self._used if self._writers.get(x, self._phase) != self._phase}
        for name, value in self._attributes.items():
            is_new = isinstance(value, Tensor) and value is not before.get(name)
            # A tensor that is computed from its own last value is a running state, such as a mean.
            if is_new and name not in self._used and value.shape[:1] == (samples,):
                self._writers[name] = self._phase
            elif is_new and self._writers.get(name) == self._phase:
                del self._writers[name]
        return output

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        given = map(id, trees.leaves([arguments, options])) if self._names else ()
        self._used.update(self._names[key] for key in given if key in self._names)
        return function(*arguments, **(options or {}))


def explain_handover(names: set[str], phase: str, setting: str) -> str:
    return (
        f"phase '{phase}' uses self.{listing(sorted(names))}, which another phase has assigned. "
        f"With {setting}, that phase has run all of its micro-batches by then, so the attribute "
        "has only the last one's rows. Compute it again in this phase, or append it to a list "
        "there and pop(0) it here. If those rows will do, set check_split: false."
    )
