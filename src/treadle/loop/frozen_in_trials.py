"""Lets a dry run put frozen parameters back, without copying those that it does not change."""

import contextlib
from collections.abc import Iterator

from treadle.checkpoint.frozen import FEWEST_LEFT_OUT
from treadle.compute.modules import checksums, frozen_parameters
from treadle.compute.strategy import Strategy
from treadle.errors import TreadleError, listing
from treadle.system.copy_on_write import CopyOnWrite


@contextlib.contextmanager
def protecting_frozen(strategy: Strategy) -> Iterator[set[int]]:
    """Gives the ids of the parameters that it puts back.

    It has none where a checkpoint would copy them anyway, or compiled kernels could write unseen.
    """
    config = strategy.config
    copies_all = config.save_frozen or config.compile or config.cuda_graph or strategy.sharded
    found = {} if copies_all else frozen_parameters(strategy.modules.submodules)
    frozen = {name: param for name, param in found.items() if param.numel() >= FEWEST_LEFT_OUT}
    guard, before = CopyOnWrite(frozen.values()), checksums(frozen.values())
    try:
        with guard if frozen else contextlib.nullcontext():
            yield set(map(id, frozen.values()))
    finally:
        guard.restore()
    sums = zip(frozen, before, checksums(frozen.values()), strict=True)
    if changed := [name for name, old, new in sums if old != new]:
        raise TreadleError(
            f"the dry run has changed {listing(changed, 3)} from outside torch, and has no copy "
            "under save_frozen: false. Build the model again before you train it."
        )
