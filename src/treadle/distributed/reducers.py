"""Backward, and the reduction that makes one gradient out of all ranks' gradients.

The step's totals, such as its loss and its weight, travel in the gradients' last bucket. That saves
a second all-reduce, which over gloo makes a small step half as long again, even when it is
asynchronous. But a gradient bucket is summed in float32, and DDP also divides it, which would
round a float64. So each rank writes its numbers as 16-bit digits into slots of its own, where the
other ranks add only zeros, and the sum over ranks is taken after unpacking.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import has_torch_function_unary

from treadle.distributed.collectives import as_real, buckets, gather_rows
from treadle.distributed.world import World, is_counted, waiting
from treadle.system import backends, devices, torch_private
from treadle.system.torch_private import is_sharded, local

#: Each micro-batch's mean loss, still on the device, with its weight.
Losses = Sequence[tuple[Tensor, Any]]
#: Numbers that the ranks sum along with the gradients. All must have the same names in one order.
Tally = dict[str, float]
#: The most totals that a bucket has room for. Each is a float64, and so has four digits.
_NUMBERS = 28
_DIGITS = 4 * _NUMBERS


class Totals(NamedTuple):
    """The sums over all micro-batches and ranks. Every rank has the same.

    Any of the numbers may be a tensor that the device has yet to compute.
    """

    tally: Tally
    weight: Any
    loss: Any
    grad_norm: Any
    #: What the gradients still have to be multiplied by, to be those of the mean loss.
    unscale: Any
    #: The tally's sums over the ranks, on the device. Until `read`, `tally` has only this rank's.
    tally_sums: Tensor | None = None
    #: The parameters that this rank gave no gradient, and how many ranks gave each of them one.
    unused: Sequence[Tensor] = ()
    users: Tensor | None = None

    @staticmethod
    def of(tally: Tally, weight: Any, loss: Any, norm: Any, scale: Any, is_sum: Any) -> "Totals":
        """Turn the sums over a step into means.

        `loss` is the sum of each loss times its weight. The gradient, whose `norm` is given, is
        that of `loss * scale`. So `unscale` is `1 / (weight * scale)`, or `1 / scale` for a `Sum`.
        """
        divisor = weight + (weight == 0)
        if type(is_sum) is not float and isinstance(is_sum, Tensor):
            divisor = torch.where(is_sum > 0, 1, divisor)
        elif is_sum:
            divisor = 1.0
        unscale = 1 / (divisor * scale)
        return Totals(tally, weight, loss / divisor, norm * unscale, unscale)

    def read(self) -> "Totals":
        """Read the totals as plain numbers, with one wait for the device.

        This also drops the gradients that no rank has.
        """
        fields: dict[str, Any] = self._asdict() | {"tokens": self.tally["tokens"]}
        unread = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        # NCCL's collectives are only queued, so this is where a rank waits for a late one.
        with contextlib.nullcontext() if self.tally_sums is None else waiting:
            values = iter(torch.hstack(list(unread.values())).tolist() if unread else ())
        for name, tensor in unread.items():
            fields[name] = list(islice(values, len(tensor))) if tensor.ndim else next(values)
        for param, users in zip(self.unused, fields["users"] or (), strict=True):
            if not users:
                param.grad = None  # Otherwise weight decay and momentum would move the parameter.
        local_tally = self.tally | {"tokens": fields["tokens"]}
        tally = dict(zip(local_tally, fields["tally_sums"] or local_tally.values(), strict=True))
        return Totals(tally, *(fields[name] for name in ("weight", "loss", "grad_norm", "unscale")))


class Reducer:
    """The reducer of a single process, which has nothing to share. An update makes these calls:

    begin(phase, params)
    backward(loss, coefficient, last), as often as passes() says
    finish(params, losses, scale, tally)
    """

    name = "single"
    #: What the sums over ranks are divided by, and so what `backward` multiplies by. Torch's DDP
    #: and FSDP take the mean.
    divisor = 1
    #: The trainer's `backward`, if it has its own.
    own_backward: Callable[[Tensor], None] | None = None
    #: Whether it adds each batch's gradient by itself, in an order that no rank has a say in.
    is_ordered = False

    def __init__(self, world: World) -> None:
        self.world = world

    def begin(self, phase: str, params: list[Tensor]) -> None:
        """Announce which parameters this update is for."""

    def passes(self, micro_batches: int) -> int:
        """How often this rank must call `backward`. Beyond its data it passes no loss."""
        return micro_batches

    def backward(self, loss: Tensor | None, coefficient: Any, last: bool) -> None:
        """Add the gradient of `loss * coefficient` to the parameters' gradients."""
        if loss is None:
            return
        if self.own_backward:
            self.own_backward(loss * coefficient)
        elif type(coefficient) is not float and isinstance(coefficient, Tensor):
            loss.backward(coefficient.to(loss.dtype))
        elif has_torch_function_unary(loss):
            loss.backward(torch.full_like(loss, coefficient))
        else:  # Torch's checks around its engine take as long as a small layer's backward.
            seed = torch.full_like(loss, coefficient)
            torch_private.run_backward((loss,), (seed,), False, False, (), True, True)

    def finish(self, params: list[Tensor], losses: Losses, scale: Any, tally: Tally) -> Totals:
        """Sum the gradients and the numbers over the ranks, without waiting for the device."""
        norms = _norms([param.grad for param in params])
        scalars = [loss for loss, _ in losses] + norms
        queued = [x for x in [params[0], *scalars] if not x.is_cpu]
        if queued and not queued[0].is_meta:
            device = queued[0].device
            total, norm = _weighted(losses, device), _joint(norms, device)
            return Totals.of(tally, _total_weight(losses), total, norm, scale, tally["is_sum"])
        # Python's arithmetic is quicker, where there is nothing to wait for.
        values = devices.read(scalars) if queued or not scalars else torch.stack(scalars).tolist()
        weighted = weight = 0.0
        for value, (_, count) in zip(values, losses, strict=False):
            weighted, weight = weighted + value * count, weight + count
        length = math.hypot(*values[len(losses) :])
        return Totals.of(tally, weight, weighted, length, scale, tally["is_sum"])

    def state_dict(self) -> dict[str, Any]:
        """Whatever decides the order in which gradients are added."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def norm(self, params: list[Tensor]) -> float:
        """The norm of a gradient that has been reduced already."""
        whole = devices.read(_norms([param.grad for param in params if not is_sharded(param)]))
        return math.hypot(*whole)

    def close(self) -> None:
        """Take any hooks off the parameters."""


def _norms(grads: Sequence[Tensor | None]) -> list[Tensor]:
    plain = [_as_plain(g) if g.is_sparse or g.is_complex() else g for g in grads if g is not None]
    return list(torch_private.foreach_norm(plain)) if plain else []


def _as_plain(grad: Tensor) -> Tensor:
    """A complex norm would take each element's modulus first, which is many times slower."""
    return as_real((grad.coalesce().values() if grad.is_sparse else grad).resolve_conj())


def _weighted(losses: Losses, device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=backends.widest_float(device), device=device)
    for loss, weight in losses:
        if isinstance(weight, Tensor):
            total.add_(loss.to(total.dtype) * weight)
        else:
            total.add_(loss, alpha=weight)
    return total


def _total_weight(losses: Losses) -> Any:
    return sum(
        [x.to(backends.widest_float(x.device)) if isinstance(x, Tensor) else x for _, x in losses]
    )


def _joint(norms: list[Tensor], device: torch.device) -> Tensor:
    """The norm of all gradients together, from the norm of each."""
    stacked = (
        torch.stack(devices.together(norms)).to(device) if norms else torch.zeros(1, device=device)
    )
    norm: Tensor = torch.linalg.vector_norm(stacked, dtype=backends.widest_float(device))
    return norm


def squared_shards(params: list[Tensor], world: World) -> Tensor:
    """This rank's part of the squared norm. Ranks that hold the same shard split it."""
    by_copies: dict[int, list[Tensor]] = {1: []}
    for param in params:
        if is_sharded(param) and param.grad is not None:
            by_copies.setdefault(world.size // shard_count(param), []).append(local(param.grad))
    device = params[0].device
    squares = [_joint(_norms(grads), device).square() / n for n, grads in by_copies.items()]
    return sum(squares[1:], squares[0])


def shard_count(tensor: Any) -> int:
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod([size for size, placement in sizes if not placement.is_replicate()])


class AllReduce(Reducer):
    """No wrapper: gradients are summed after the last backward, so a failed one does no harm."""

    name = "allreduce"

    def __init__(self, world: World, wire_dtype: torch.dtype | None = None) -> None:
        super().__init__(world)
        self._wire_dtype = wire_dtype
        #: What this class's own sums over ranks are divided by.
        self.sum_divisor = 1

    def finish(self, params: list[Tensor], losses: Losses, scale: Any, tally: Tally) -> Totals:
        device = params[0].device
        if not is_counted(self.world.data):  # A NaN still comes through.
            losses = [(loss * 0, 0.0) for loss, _ in losses]
        on_device = [_weighted(losses, device), squared_shards(params, self.world)]
        on_host = [_total_weight(losses), *tally.values()]
        # A count of labels, for one, is on the device.
        while any(isinstance(x, Tensor) for x in on_host):
            on_device.append(on_device[0].new_zeros(()) + on_host.pop(0))
        used = self.used(params)
        packed = pack_totals(params, self.world, torch.stack(on_device), on_host, used)
        with waiting:
            packed = self.all_reduce(params, packed)
        sums, users = unpack_totals(packed, self.world, self.sum_divisor)

        weighted_loss, squares, weight = sums[:3]
        whole = _joint(_norms([param.grad for param in params if not is_sharded(param)]), device)
        norm = torch.hypot(squares.sqrt(), whole.to(sums.device).to(sums.dtype))
        places = [index for index, is_used in enumerate(used) if not is_used]
        is_sum = sums[3 + list(tally).index("is_sum")]
        return Totals.of(tally, weight, weighted_loss, norm, scale, is_sum)._replace(
            tally_sums=sums[3 : 3 + len(tally)],
            unused=[params[index] for index in places],
            users=torch.stack([users[index] for index in places]) if places else None,
        )

    def used(self, params: list[Tensor]) -> list[bool]:
        """Tell which parameters have got a gradient from this rank."""
        return [param.grad is not None for param in params]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        """Give every parameter its summed gradient, and return the sum of `packed`."""
        carrier = torch.empty_like(packed)
        carrier.grad = packed
        narrow = self._wire_dtype
        # The packed digits would not survive a narrower dtype, so they then go in a bucket alone.
        groups = [*buckets(params), [carrier]] if narrow else buckets([*params, carrier])
        started = []
        for bucket in groups:
            flat = as_real(flat_gradients(bucket))
            wire = flat.to(narrow) if narrow and bucket[0] is not carrier else flat
            started.append((flat, wire, dist.all_reduce(wire, async_op=True)))
        for flat, wire, work in started:
            work.wait()
            if wire is not flat:
                flat.copy_(wire)
            if self.sum_divisor != 1:
                flat /= self.sum_divisor
        return carrier.grad


@torch.no_grad()
def gather_gradients(params: Sequence[Tensor], given: Tensor | None = None) -> Tensor:
    """Make the gradients views of one flat tensor: the `given` one, or one with their values."""
    flat = params[0].new_empty(sum(p.numel() for p in params)) if given is None else given
    offset = flat.storage_offset()
    for param in params:
        # Fused optimisers need a gradient laid out like its parameter.
        dense = param.is_contiguous()
        strides = (param if dense else torch.empty_like(param, device="meta")).stride()
        view = flat.as_strided(param.shape, strides, offset)
        if given is None and param.grad is None:
            view.zero_()
        elif given is None and param.grad is not None:
            view.copy_(param.grad.to_dense() if param.grad.is_sparse else param.grad)
        param.grad = view
        offset += param.numel()
    return flat


def flat_gradients(params: Sequence[Tensor]) -> Tensor:
    """The same, without a copy if they lie in a row already, as `LastingGradients` do."""
    grads: list[Any] = [param.grad for param in params]
    if (
        len(grads) > 1
        and all(grad is not None and not grad.is_sparse for grad in grads)
        and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(grads))
        and len({grad.untyped_storage().data_ptr() for grad in grads}) == 1
    ):
        return torch.as_strided(grads[0], [sum(grad.numel() for grad in grads)], [1])
    return gather_gradients(params)


def blank_totals(params: Sequence[Tensor], world: World) -> Tensor:
    """An empty tensor for the packed totals.

    It has the parameters' dtype if that can hold the digits, so that it shares their bucket.
    """
    dtype = torch.float64 if params[0].dtype == torch.float64 else torch.float32
    return torch.zeros(world.size * _DIGITS + len(params), dtype=dtype, device=params[0].device)


def pack_totals(
    params: Sequence[Tensor],
    world: World,
    on_device: Tensor,
    on_host: list[float],
    used: list[bool],
) -> Tensor:
    """`used` says which parameters this rank gave a gradient."""
    on_cpu = np.zeros(world.size * _DIGITS + len(used), np.float32)
    start = world.rank * _DIGITS
    middle = start + 4 * len(on_device)
    assert len(on_device) + len(on_host) <= _NUMBERS
    on_cpu[middle : middle + 4 * len(on_host)] = np.array(on_host, np.float64).view(np.int16)
    on_cpu[world.size * _DIGITS :] = used
    source, packed = torch.from_numpy(on_cpu), blank_totals(params, world)
    if backends.has_pinning(packed.device):  # From any other memory, the copy may wait.
        source = source.to(packed.dtype).pin_memory()
    packed.copy_(source, non_blocking=True)
    packed[start:middle] = _where_float64_is(on_device).double().view(torch.int16)
    return packed


def unpack_totals(summed: Tensor, world: World, divisor: int) -> tuple[Tensor, Tensor]:
    """The sums of the ranks' numbers, and how many ranks used each parameter."""
    whole = _where_float64_is(summed).mul(divisor).round_()
    digits, users = whole.tensor_split([world.size * _DIGITS])
    return digits.to(torch.int16).view(torch.float64).view(world.size, -1).sum(0), users


def _where_float64_is(tensor: Tensor) -> Tensor:
    return tensor if backends.has_float64(tensor.device) else tensor.cpu()


class SparseAllReduce(AllReduce):
    def __init__(
        self, world: World, wire: torch.dtype | None, optimizers: Iterable[object]
    ) -> None:
        super().__init__(world, wire)
        self._optimizers = [
            optimizer for optimizer in optimizers if isinstance(optimizer, torch.optim.SparseAdam)
        ]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        chosen = {param for group in groups for param in group["params"]}
        sparse = [param for param in params if param in chosen]
        local_rows = [_rows(param) for param in sparse]
        counts = self.world.gather([len(indices) for indices, _ in local_rows])
        for param, parts, lengths in zip(
            sparse, local_rows, zip(*counts, strict=True), strict=True
        ):
            if any(lengths):
                indices, values = (torch.cat(gather_rows(part, lengths)) for part in parts)
                param.grad = torch.sparse_coo_tensor(
                    indices[None], values, param.shape, check_invariants=False
                ).coalesce()
        return super().all_reduce([param for param in params if param not in chosen], packed)


def _rows(param: Tensor) -> tuple[Tensor, Tensor]:
    if param.grad is None:
        return param.new_empty(0, dtype=torch.long), param.new_empty(0, *param.shape[1:])
    grad = param.grad.coalesce() if param.grad.is_sparse else param.grad.to_sparse(1)
    return grad.indices()[0], grad.values()
