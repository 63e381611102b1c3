"""How the ranks' gradients become one. All strategies have the interface of `Strategy`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.distributed.collectives import as_real, buckets
from treadle.distributed.votes import blank
from treadle.distributed.world import World
from treadle.errors import ConfigError


class Strategy:
    """One process: nothing to share. For each update the calls are:

    begin(params)
    for each of rounds(micro-batches):   backward(wrap(step)(batch) or idle(), coefficient, last)
    reduce(params, votes)
    """

    name = "single"
    #: `reduce` leaves the sum of the ranks' gradients, divided by this.
    divisor = 1
    #: The devices that the model is sharded over, if it is.
    mesh: Any = None

    def __init__(self, world: World) -> None:
        self.world = world

    def current(self, param: Tensor) -> Tensor:
        """What the model now holds in place of a parameter that it once had."""
        return param

    def begin(self, phase: str, params: list[Tensor]) -> None:
        """Announce which parameters this update is for."""

    def rounds(self, micro_batches: int) -> int:
        """How many passes this rank must make. Those beyond its data are idle."""
        return micro_batches

    def wrap(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`step`, with whatever must surround a forward pass."""
        return step

    def idle(self) -> None:
        """Take this rank's part in a forward pass for which it has no batch."""

    def backward(self, loss: Tensor | None, coefficient: float, last: bool) -> None:
        if loss is not None:
            loss.backward(None if coefficient == 1 else torch.full_like(loss, coefficient))

    def used(self, params: list[Tensor]) -> list[bool]:
        """Which parameters got a gradient from this rank."""
        return [param.grad is not None for param in params]

    def reduce(self, params: list[Tensor], votes: Tensor) -> Tensor:
        """Finish the reduction, which gives every parameter a gradient. Returns `votes` reduced."""
        return votes

    def close(self) -> None:
        """Take any hooks off the parameters."""


class AllReduce(Strategy):
    """No wrapper: gradients are summed after the last backward, so a failed one does no harm."""

    name = "allreduce"

    def __init__(self, world: World, wire_dtype: torch.dtype | None) -> None:
        super().__init__(world)
        self._wire_dtype = wire_dtype

    def reduce(self, params: list[Tensor], votes: Tensor) -> Tensor:
        rider = torch.empty_like(votes)
        rider.grad = votes
        waiting = []
        # Votes cannot be narrowed, so they then travel alone.
        narrow = self._wire_dtype
        for bucket in [*buckets(params), [rider]] if narrow else buckets([*params, rider]):
            flat = as_real(_gather_gradients(bucket))
            wire = flat.to(narrow) if narrow and bucket[0] is not rider else flat
            waiting.append((flat, wire, dist.all_reduce(wire, async_op=True)))
        for flat, wire, work in waiting:
            work.wait()
            if wire is not flat:
                flat.copy_(wire)
            if self.divisor != 1:
                flat /= self.divisor
        return rider.grad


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


class _Reducer:
    """A DDP wrapper that is told of unused parameters, so it need not search the graph for them."""

    def __init__(self, params: list[Tensor], world: World) -> None:
        self.params, self.rider = params, nn.Parameter(blank(params, world))
        carried: list[Tensor] = [self.rider, *params]  # First, and so in the last bucket.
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


class DDP(Strategy):
    """DistributedDataParallel, which reduces while the last backward is still running."""

    name = "ddp"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.divisor = world.size
        self._reducers: dict[str, _Reducer] = {}
        self._used: set[int] = set()

    def begin(self, phase: str, params: list[Tensor]) -> None:
        known = self._reducers.get(phase)
        if known is None or list(map(id, known.params)) != list(map(id, params)):
            if known is not None:
                self._reducers.pop(phase).close()
            taken = {id(param) for other in self._reducers.values() for param in other.params}
            if taken & set(map(id, params)):
                raise ConfigError("phases that share parameters need strategy: allreduce.")
            self._reducers[phase] = _Reducer(params, self.world)
        self._reducer = self._reducers[phase]
        self._reducer.reached.clear()

    def rounds(self, micro_batches: int) -> int:
        return max(micro_batches, 1)

    def backward(self, loss: Tensor | None, coefficient: float, last: bool) -> None:
        if not last:
            return super().backward(loss, coefficient, last)
        reducer = self._reducer
        self._used = set(reducer.reached)
        reducer.reached.clear()
        reducer.arm()
        super().backward(loss, coefficient, last)
        self._used |= reducer.reached
        if len(reducer.reached) < len(reducer.params):  # DDP waits to hear of every one.
            _touch([param for param in reducer.params if id(param) not in reducer.reached])
        reducer.reached.clear()

    def used(self, params: list[Tensor]) -> list[bool]:
        return [id(param) in self._used for param in params]

    def reduce(self, params: list[Tensor], votes: Tensor) -> Tensor:
        rider = self._reducer.rider
        rider.grad = None
        rider.backward(votes)  # The last that DDP was waiting for.
        assert rider.grad is not None
        return rider.grad

    def close(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()
