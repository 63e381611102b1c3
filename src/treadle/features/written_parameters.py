"""A `Gradient` that keeps replicas equal if a forward writes a parameter, such as a codebook."""

from dataclasses import dataclass

from treadle.data.stream import Window
from treadle.distributed.collectives import equalize, merge_writes
from treadle.engine.step import Gradient, Passes, PhaseContext
from treadle.model.modules import checksums

_UPDATES_BETWEEN_LOOKS = 100


@dataclass(eq=False)
class MergeWrites:
    """Treats a parameter that a forward writes as a buffer too.

    Each entry takes the value of the first rank that has written it.

    Torch does not count writes through `.data`, so they are found by checksums, now and then.
    """

    context: PhaseContext
    gradient: Gradient
    updates: int = 0

    def __post_init__(self) -> None:
        modules = self.context.strategy.modules
        rescaled = [
            p for p, module in modules.submodules.items() if getattr(module, "max_norm", None)
        ]
        modules.count_as_buffers([f"{path}.weight" for path in rescaled])

    def __call__(self, window: Window) -> Passes:
        strategy, modules = self.context.strategy, self.context.strategy.modules
        looks = self.updates < 2 or self.updates % _UPDATES_BETWEEN_LOOKS == 0
        self.updates += 1
        sums = checksums(modules.parameters.values()) if looks else []
        written = [modules.parameters[name] for name in modules.written]
        before = [param.detach().clone() for param in written]
        passes = self.gradient(window)
        for param, earlier in zip(written, before, strict=True):
            merge_writes(param, earlier)
        if looks:
            pairs = zip(sums, checksums(modules.parameters.values()), strict=True)
            changed = strategy.world.max([a != b for a, b in pairs])
            flagged = zip(modules.parameters, changed, strict=False)
            new = [name for name, has in flagged if has and name not in modules.written]
            equalize([modules.parameters[name] for name in new])
            modules.count_as_buffers(new)
        return passes
