"""What is known of a skipped update without running it again."""

import math
from collections.abc import Sequence

from torch import Tensor

from treadle.compute.strategy import Strategy
from treadle.data.source import Window
from treadle.distributed.reducers import Losses
from treadle.errors import listing
from treadle.system import devices
from treadle.system.torch_private import local

_MOST_INDICES = 64


def describe_skip(
    strategy: Strategy,
    window: Window,
    losses: Losses,
    params: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> str:
    """Name a skipped update's data, and the first parameter with a bad gradient.

    All ranks must call this.
    """
    bad = [not math.isfinite(x) for x in devices.read([loss for loss, _ in losses])]
    is_by_batch = any(bad) and len(bad) == len(window.loaded)
    batches = [loaded for n, loaded in enumerate(window.loaded) if not is_by_batch or bad[n]]
    indices = [index for loaded in batches for index in loaded.indices or ()]
    everyones = strategy.world.gather((any(bad), indices, _first_bad(gradients)))
    # A gradient is seen only as the ranks' sum, so any of them may be its cause.
    ranks = [n for n, (is_bad, _, _) in enumerate(everyones) if is_bad] or range(len(everyones))
    data = [
        f"rank {n}" + (f", dataset indices {listing(theirs, _MOST_INDICES)}" if theirs else "")
        for n, (_, theirs, _) in enumerate(everyones)
        if n in ranks
    ]
    text = f" Its data: {'; '.join(data[:4])}{'; and more ranks' * (len(data) > 4)}."
    if places := [place for _, _, place in everyones if place is not None]:
        names = {id(param): name for name, param in strategy.modules.parameters.items()}
        if name := names.get(id(params[min(places)])):
            text += f" The first parameter whose gradient is not finite is {name}."
    return text


def _first_bad(gradients: Sequence[Tensor | None]) -> int | None:
    for place, grad in enumerate(gradients):
        if grad is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            if not values.isfinite().all():
                return place
    return None
