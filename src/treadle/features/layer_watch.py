"""`watch`: an `Apply` that measures some modules' gradients, weights and updates for the log."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from treadle.data.stream import Window
from treadle.distributed.collectives import as_real
from treadle.distributed.reducers import Totals, shard_count
from treadle.engine.step import Apply, Outcome, PhaseContext
from treadle.system import backends, blocks, torch_private
from treadle.system.torch_private import is_sharded, local


class LayerWatch:
    """Measures the watched modules around another `Apply`, in steps for which `may_log` holds."""

    def __init__(self, context: PhaseContext, inner: Apply, may_log: Callable[[], bool]) -> None:
        self._context, self._inner, self._may_log = context, inner, may_log
        model = context.strategy.modules.submodules["model"]
        named = dict(model.named_modules())
        self._modules: dict[str, nn.Module] = {}
        for pattern in context.config.watch:
            self._modules |= (
                {pattern: named[pattern]}
                if pattern in named
                else blocks.find(model, [pattern], "watch")
            )
        self._params: list[Tensor] = []
        #: Each of those parameters has the norms of its gradient, its weights and its update.
        self._norms: Tensor | None = None

    def __call__(
        self, window: Window, params: list[Tensor], totals: Totals
    ) -> Callable[[], Outcome]:
        if not self._may_log():
            return self._inner(window, params, totals)
        watched = dict.fromkeys(p for module in self._modules.values() for p in module.parameters())
        self._params, self._trained = list(watched), set(params)
        grads = _norms([p.new_zeros(()) if p.grad is None else p.grad for p in watched])
        before = [local(param).detach().clone() for param in watched]
        read = self._inner(window, params, totals)
        if watched:
            now = [local(param).detach() for param in watched]
            torch_private.each("sub_", before, now)
            norms = torch.stack([grads * totals.unscale, _norms(now), _norms(before)], 1)
            # If the step's one wait is still to come, that wait brings the norms along.
            if isinstance(read, functools.partial) and backends.has_pinning(norms.device):
                host = torch.empty_like(norms, device="cpu").pin_memory()
                norms = host.copy_(norms, non_blocking=True)
            self._norms = norms
        return read

    def figures(self) -> dict[str, float]:
        """The figures of the latest step that was measured since the last call.

        All ranks must call this.
        """
        norms, self._norms, world = self._norms, None, self._context.strategy.world
        if norms is None:
            return {}
        rows, shares = (
            norms.tolist(),
            [shard_count(p) if is_sharded(p) else 1 for p in self._params],
        )
        local_squares = [
            x * x * n / world.size for row, n in zip(rows, shares, strict=True) for x in row
        ]
        sums, figures = iter(world.sum(local_squares)), {}
        squares = {param: (next(sums), next(sums), next(sums)) for param in self._params}
        for name, module in self._modules.items():
            if members := [squares[param] for param in module.parameters() if param in squares]:
                grad, weight, update = (math.sqrt(sum(x)) for x in zip(*members, strict=True))
                figures[f"watch/{name}/weight_norm"] = weight
                if not self._trained.isdisjoint(module.parameters()):
                    figures[f"watch/{name}/grad_norm"] = grad
                    figures[f"watch/{name}/update_ratio"] = update / weight if weight else 0.0
        return figures


def _norms(tensors: list[Tensor]) -> Tensor:
    dense = [x.coalesce().values() if x.is_sparse else as_real(local(x)) for x in tensors]
    norms = torch_private.norms([x.float() if x.element_size() < 4 else x for x in dense])
    device = next((x.device for x in norms if not x.is_cpu), torch.device("cpu"))
    return torch.stack([x.to(device) for x in norms]) if norms else torch.zeros(0)
