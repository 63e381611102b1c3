"""Backward, and the reduction that makes one gradient out of all ranks' gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.distributed import packing
from treadle.distributed.collectives import as_real, buckets
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.system import torch_private
from treadle.system.torch_private import is_sharded, local

#: Each micro-batch's mean loss, still on the device, with its weight.
Losses = Sequence[tuple[Tensor, float]]
Flags = list[float]


@dataclass(slots=True)
class Totals:
    """What came of an update, over all micro-batches and ranks. Every rank has the same."""

    #: The window's counts and `Control.flags`, summed over the ranks.
    flags: list[float]
    weight: float = 0.0
    loss: float = 0.0
    grad_norm: float = 0.0
    #: What the gradients still have to be multiplied by, to be those of the mean loss.
    unscale: float = 1.0
    #: Why the weights were left alone, if they were.
    skip_reason: str | None = None

    @staticmethod
    def of(flags: list[float], weight: float, loss: float, norm: float, scale: float) -> "Totals":
        """`loss` is the sum of weight times loss, and `norm` is of its gradient times `scale`."""
        unscale = 1 / (weight * scale) if weight else 0.0
        return Totals(flags, weight, loss / (weight or 1), norm * unscale, unscale)


class Reducer:
    """For one process, which has nothing to share. An update makes these calls:

    begin(phase, params)
    backward(loss, coefficient, last), as often as passes() says
    reduce(params, losses, scale, flags)
    """

    name = "single"

    def __init__(self, world: World) -> None:
        self.world = world

    def begin(self, phase: str, params: list[Tensor]) -> None:
        """Announce which parameters this update is for."""

    def passes(self, micro_batches: int) -> int:
        """How often this rank must call `backward`. Beyond its data it passes no loss."""
        return micro_batches

    def backward(self, loss: Tensor | None, coefficient: float, last: bool) -> None:
        """Add the gradient of `loss * coefficient`."""
        if loss is not None:
            loss.backward(None if coefficient == 1 else torch.full_like(loss, coefficient))

    def reduce(self, params: list[Tensor], losses: Losses, scale: float, flags: Flags) -> Totals:
        """Sum the gradients and the numbers over the ranks. This is the one read of the device."""
        norms = _norms([param.grad for param in params])
        values = _read([loss for loss, _ in losses] + norms)
        weighted = [value * weight for value, (_, weight) in zip(values, losses, strict=False)]
        weight = sum([weight for _, weight in losses])
        return Totals.of(flags, weight, sum(weighted), math.hypot(*values[len(losses) :]), scale)

    def norm(self, params: list[Tensor]) -> float:
        """Of a gradient that has been reduced already."""
        whole = _read(_norms([param.grad for param in params if not is_sharded(param)]))
        return math.hypot(*whole)

    def close(self) -> None:
        """Take any hooks off the parameters."""


def _norms(grads: Sequence[Tensor | None]) -> list[Tensor]:
    dense = [g.coalesce().values() if g.is_sparse else g for g in grads if g is not None]
    # A complex norm takes each element's modulus first, which is many times slower.
    real = [as_real(g.resolve_conj()) if g.is_complex() else g for g in dense]
    return torch_private.norms(real)


def _read(scalars: list[Tensor]) -> list[float]:
    """The meta device has no values, and gives zeros."""
    if not scalars or scalars[0].is_meta:
        return [0.0] * len(scalars)
    return torch.stack(scalars).tolist()


def squared_norm_of_shards(params: list[Tensor]) -> Tensor | float:
    shards = [local(p.grad) for p in params if is_sharded(p) and p.grad is not None]
    return torch.stack(_norms(shards)).double().square().sum() if shards else 0.0


class AllReduce(Reducer):
    """No wrapper: gradients are summed after the last backward, so a failed one does no harm."""

    name = "allreduce"
    #: What `all_reduce` divides its sums by. Torch's DDP and FSDP take the mean over the ranks.
    divisor = 1

    def __init__(self, world: World, wire_dtype: torch.dtype | None = None) -> None:
        super().__init__(world)
        self._wire_dtype = wire_dtype

    def reduce(self, params: list[Tensor], losses: Losses, scale: float, flags: Flags) -> Totals:
        on_device = torch.zeros(2, dtype=torch.float64, device=params[0].device)
        for loss, weight in losses:
            on_device[0].add_(loss, alpha=weight)
        on_device[1] = squared_norm_of_shards(params)
        on_host = [sum(weight for _, weight in losses), *flags]
        packed = packing.pack(params, self.world, on_device, on_host, self.used(params))
        packed = self.all_reduce(params, packed)

        norms = _norms([param.grad for param in params if not is_sharded(param)])
        values = (torch.cat([packed, torch.stack(norms)]) if norms else packed).tolist()
        sums, used = packing.unpack(values[: len(packed)], self.world, self.divisor)
        for param, is_used in zip(params, used, strict=True):
            if not is_used:
                param.grad = None  # Or weight decay and momentum would move it.
        weighted_loss, squared_shards, weight, *flag_sums = sums
        norm = math.hypot(math.sqrt(squared_shards), *values[len(packed) :])
        return Totals.of(flag_sums[: len(flags)], weight, weighted_loss, norm, scale)

    def used(self, params: list[Tensor]) -> list[bool]:
        """Which parameters got a gradient from this rank."""
        return [param.grad is not None for param in params]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        """Give every parameter its summed gradient, and return the sum of `packed`."""
        carrier = torch.empty_like(packed)
        carrier.grad = packed
        narrow = self._wire_dtype
        # The packed digits would not survive a narrower dtype, so they then go in a bucket alone.
        groups = [*buckets(params), [carrier]] if narrow else buckets([*params, carrier])
        waiting = []
        for bucket in groups:
            flat = as_real(_gather_gradients(bucket))
            wire = flat.to(narrow) if narrow and bucket[0] is not carrier else flat
            waiting.append((flat, wire, dist.all_reduce(wire, async_op=True)))
        for flat, wire, work in waiting:
            work.wait()
            if wire is not flat:
                flat.copy_(wire)
            if self.divisor != 1:
                flat /= self.divisor
        return carrier.grad


@torch.no_grad()
def _gather_gradients(params: Sequence[Tensor]) -> Tensor:
    """Move the gradients into one flat tensor, and leave views of it in their place."""
    flat = params[0].new_empty(sum(param.numel() for param in params))
    offset = 0
    for param in params:
        # Fused optimisers need a gradient laid out like its parameter.
        dense = param.is_contiguous()
        strides = (param if dense else torch.empty_like(param, device="meta")).stride()
        view = flat.as_strided(param.shape, strides, offset)
        if param.grad is None:
            view.zero_()
        else:
            view.copy_(param.grad.to_dense() if param.grad.is_sparse else param.grad)
        param.grad = view
        offset += param.numel()
    return flat


class _Gate(nn.Module):
    """What DDP wraps. It shares the parameters, and a call arms the reduction for one backward.

    The step itself runs outside, so it may call any method of any module.
    """

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self) -> None:
        return None


class _Touch(torch.autograd.Function):
    """A zero that reaches a parameter's hooks without giving it a gradient."""

    @staticmethod
    def forward(ctx: Any, param: Tensor) -> Tensor:
        return torch.zeros((), device=param.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def _touch(params: Sequence[Tensor]) -> None:
    apply: Any = _Touch.apply
    torch.autograd.backward([apply(param) for param in params])


class _Wrapper:
    """A DDP wrapper that is told of unused parameters, so it need not search the graph for them."""

    def __init__(self, params: list[Tensor], world: World) -> None:
        self.params = params
        #: A made-up parameter, whose gradient is the step's packed totals and flags.
        self.carrier = nn.Parameter(packing.blank(params, world))
        carried: list[Tensor] = [self.carrier, *params]  # First, and so in the last bucket.
        self.arm = nn.parallel.DistributedDataParallel(_Gate(carried), gradient_as_bucket_view=True)
        # DDP lays its buckets out by its first backward. Were that a real step, a resumed run
        # would add in another order.
        self.arm()
        _touch(carried)
        self.reached: set[int] = set()
        note = self.reached.add
        self.hooks = [p.register_post_accumulate_grad_hook(lambda p: note(id(p))) for p in params]

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        del self.arm


class DDP(AllReduce):
    """DistributedDataParallel, which reduces while the last backward is still running."""

    name = "ddp"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.divisor = world.size
        self._wrappers: dict[str, _Wrapper] = {}
        self._used: set[int] = set()

    def begin(self, phase: str, params: list[Tensor]) -> None:
        known = self._wrappers.get(phase)
        if known is None or list(map(id, known.params)) != list(map(id, params)):
            if known is not None:
                self._wrappers.pop(phase).close()
            taken = {id(param) for other in self._wrappers.values() for param in other.params}
            if taken & set(map(id, params)):
                raise ConfigError("phases that share parameters need strategy: allreduce.")
            self._wrappers[phase] = _Wrapper(params, self.world)
        self._wrapper = self._wrappers[phase]
        self._wrapper.reached.clear()

    def passes(self, micro_batches: int) -> int:
        return max(micro_batches, 1)

    def backward(self, loss: Tensor | None, coefficient: float, last: bool) -> None:
        coefficient *= self.divisor
        if not last:
            return super().backward(loss, coefficient, last)
        wrapper = self._wrapper
        self._used = set(wrapper.reached)
        wrapper.reached.clear()
        wrapper.arm()
        super().backward(loss, coefficient, last)
        self._used |= wrapper.reached
        if len(wrapper.reached) < len(wrapper.params):  # DDP waits to hear of every one.
            _touch([param for param in wrapper.params if id(param) not in wrapper.reached])
        wrapper.reached.clear()

    def used(self, params: list[Tensor]) -> list[bool]:
        return [id(param) in self._used for param in params]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        carrier = self._wrapper.carrier
        carrier.grad = None
        carrier.backward(packed)  # The last that DDP was waiting for.
        assert carrier.grad is not None
        return carrier.grad

    def close(self) -> None:
        while self._wrappers:
            self._wrappers.popitem()[1].close()
