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
        #: The names of the attributes that other phases have assigned, by their tensors' ids.
        self._handed: dict[int, str] = {}
        #: Those of them that this phase has computed with.
        self.used: set[str] = set()

    def call(self, step: Callable[[Any], Any], batch: Any) -> Any:
        before, samples = dict(self._attributes), batches.sample_count(batch)
        self._handed = {
            id(before[name]): name
            for name, writer in self._writers.items()
            if writer != self._phase and isinstance(before.get(name), Tensor)
        }
        with self:
            output = step(batch)
        for name, value in self._attributes.items():
            is_new = isinstance(value, Tensor) and value is not before.get(name)
            if is_new and value.shape[:1] == (samples,):
                self._writers[name] = self._phase
        return output

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        given = map(id, trees.leaves([arguments, options])) if self._handed else ()
        self.used.update(self._handed[key] for key in given if key in self._handed)
        return function(*arguments, **(options or {}))


def explain_handover(names: set[str], phase: str, setting: str) -> str:
    return (
        f"phase '{phase}' uses self.{listing(sorted(names))}, which another phase has assigned. "
        f"With {setting}, that phase has run all of its micro-batches by then, so the attribute "
        "has only the last one's rows. Compute it again in this phase, or append it to a list "
        "there and pop(0) it here."
    )
