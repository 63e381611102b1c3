"""Torch's DistributedDataParallel, used only to reduce gradients while backward is running."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed import reducers
from treadle.distributed.reducers import AllReduce
from treadle.distributed.world import World
from treadle.errors import ConfigError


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
    """The last one first, as in any backward."""
    apply: Any = _Touch.apply
    torch.autograd.backward([apply(param) for param in params])


class _Wrapper:
    """A DDP wrapper that is told of unused parameters, so it need not search the graph for them.

    `params` are in the order in which their gradients arrive.
    """

    def __init__(self, params: list[Tensor], world: World) -> None:
        #: A made-up parameter, whose gradient is the step's packed totals and flags.
        self.carrier = nn.Parameter(reducers.blank_totals(params, world))
        carried: list[Tensor] = [self.carrier, *reversed(params)]
        self.arm = nn.parallel.DistributedDataParallel(_Gate(carried), gradient_as_bucket_view=True)
        # DDP lays its buckets out by its first backward. Were that a real step, a resumed run
        # would add in another order.
        self.arm()
        _touch(carried)


def _forms(params: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The buckets are laid out anew if a parameter is swapped, or is grown through `.data`."""
    return [(id(param), param.numel()) for param in params]


class _Watched:
    """One phase's parameters by name. `reached` has those that a backward has reached, in order."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        self.named, self.forms = named, _forms(named.values())
        reached: dict[str, None] = {}
        self.reached = reached
        self.wrapper: _Wrapper | None = None
        self._hooks = [
            param.register_post_accumulate_grad_hook(lambda _, n=name: reached.setdefault(n))
            for name, param in named.items()
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.wrapper = None


class DDP(AllReduce):
    """A bucket starts once all before it have, so they follow the order in which gradients arrive.

    The first update shows that order on rank 0, and is reduced after its backward. A checkpoint
    keeps the order. `named` has all parameters.
    """

    name = "ddp"

    def __init__(self, world: World, named: dict[str, Tensor]) -> None:
        super().__init__(world)
        self.divisor = self.sum_divisor = world.size
        self._names = {id(param): name for name, param in named.items()}
        self._phases: dict[str, _Watched] = {}
        #: Each phase has its parameters' names, from the first to arrive to those that never did.
        self._orders: dict[str, list[str]] = {}
        self._used: set[str] = set()

    def begin(self, phase: str, params: list[Tensor]) -> None:
        if phase not in self._phases or self._phases[phase].forms != _forms(params):
            self._watch(phase, params)
        self._phase = phase
        watched, order = self._phases[phase], self._orders.get(phase, [])
        if watched.wrapper is None and set(order) == set(watched.named):
            watched.wrapper = _Wrapper([watched.named[name] for name in order], self.world)
        watched.reached.clear()

    def _watch(self, phase: str, params: list[Tensor]) -> None:
        if phase in self._phases:
            self._phases.pop(phase).close()
        if {form for other in self._phases.values() for form in other.forms} & set(_forms(params)):
            raise ConfigError("phases that share parameters need strategy: allreduce.")
        named = {self._names.get(id(p), f"#{n}"): p for n, p in enumerate(params)}
        self._phases[phase] = _Watched(named)

    def passes(self, micro_batches: int) -> int:
        return max(micro_batches, 1)

    def backward(self, loss: Tensor | None, coefficient: Any, last: bool) -> None:
        coefficient = coefficient * self.divisor
        if not last:
            return super().backward(loss, coefficient, last)
        watched = self._phases[self._phase]
        self._used = set(watched.reached)
        watched.reached.clear()
        if watched.wrapper:
            watched.wrapper.arm()
        try:
            super().backward(loss, coefficient, last)
        except RuntimeError as error:
            if "mark a variable ready only once" in str(error):
                raise ConfigError(
                    "one backward has reached a parameter twice, as reentrant checkpointing does "
                    "for a block that runs twice, and ddp cannot reduce that. Set strategy: "
                    "allreduce, or checkpoint with use_reentrant=False."
                ) from error
            raise
        self._used.update(watched.reached)
        if watched.wrapper and len(watched.reached) < len(watched.named):
            # DDP waits to hear of every one.
            _touch([param for name, param in watched.named.items() if name not in watched.reached])

    def used(self, params: list[Tensor]) -> list[bool]:
        return [name in self._used for name in self._phases[self._phase].named]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        watched = self._phases[self._phase]
        if watched.wrapper is None:
            order = list(watched.reached | dict.fromkeys(reversed(watched.named)))
            self._orders[self._phase] = self.world.broadcast(order)
            return super().all_reduce(params, packed)
        carrier = watched.wrapper.carrier
        carrier.grad = None
        carrier.backward(packed)  # The last that DDP was waiting for.
        assert carrier.grad is not None
        return carrier.grad

    def state_dict(self) -> dict[str, Any]:
        return dict(self._orders)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._orders = dict(state)

    def close(self) -> None:
        while self._phases:
            self._phases.popitem()[1].close()
