"""Calling a loss of ours, of neuraloperator's or of the user's, for a mean over the samples."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle.compute.calling import Signature, Signatures, pick
from treadle.errors import ConfigError
from treadle.system.trees import map_leaves


class Scorer(NamedTuple):
    signatures: Signatures
    target_key: str
    loss_keys: Sequence[str]

    def score(self, role: str, function: Any, output: Any, batch: Mapping[str, Any]) -> Any:
        if _neuraloperators_name(function) == "WeightedSumLoss":
            # Its terms differ in what they take, and in whether they sum over the batch.
            return sum(
                weight * self.score(f"{role} {index}", term, output, batch)
                for index, (term, weight) in enumerate(function.losses)
            )
        signature = self.signatures.of(role, function)
        in_order = [output, batch[self.target_key]][: self._positions(signature, batch)]
        named = signature.names[len(in_order) :]
        keys = [name for name in named if name in batch or name in signature.required]
        if signature.open_ended:
            keys += self.loss_keys
            if len(in_order) == 1 and not named:  # As in `loss(output, **batch)`.
                keys += [self.target_key] if self.loss_keys else batch
        value = function(*in_order, **pick(batch, keys, "the loss's arguments"))
        return map_leaves(lambda x: x / len(output), value) if _sums(function) else value

    def _positions(self, signature: Signature, batch: Mapping[str, Any]) -> int:
        """2 if the target follows the prediction, and 1 if all else goes by name."""
        if signature.positional is None:
            return 2
        first, second, *_ = *signature.positional, None, None
        if self.target_key in (first, second) and second is not None:
            return 2
        if second is None or self.target_key in signature.names:
            return 1
        if second not in batch or second in ("y", "target"):
            return 2
        if signature.open_ended:  # neuraloperator's way.
            return 1
        raise ConfigError(
            f"a loss's second parameter, '{second}', could mean the target or the batch's "
            f"'{second}'. Write (prediction, target, {second}) for both, or rename it."
        )


def _sums(function: Any) -> bool:
    if isinstance(function, functools.partial):
        reduction = function.keywords.get("reduction")
        return bool(reduction == "sum") if reduction else _sums(function.func)
    owner = getattr(function, "__self__", function)  # Of a method, such as `LpLoss(2).abs`.
    return getattr(owner, "reduction", None) == "sum" or _neuraloperators_name(owner) == "MSELoss"


def _neuraloperators_name(function: Any) -> str | None:
    """The class of that library whose `__call__` it has, if any."""
    call = type(function).__call__
    theirs = (getattr(call, "__module__", None) or "").startswith("neuralop.")
    return call.__qualname__.partition(".")[0] if theirs else None
