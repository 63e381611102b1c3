"""Collectives over many tensors, and noticing those that the user's own code calls."""

import functools
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.distributed.world import World, host_group
from treadle.system import backends, torch_private
from treadle.system.snapshot import Snapshot

BUCKET_BYTES = 25 * 2**20
#: The key of the dict that stands in a checkpoint's file for a sharded tensor.
PLACEHOLDER = "__sharded__"
_WORDS = {1: torch.uint8, 2: torch.int16}
_NAMES = "allreduce allgather _allgather_base all_gather_single alltoall alltoall_base barrier"
_NAMES += (
    " broadcast gather reduce reduce_scatter _reduce_scatter_base reduce_scatter_single scatter"
)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[Any, list[Tensor]] = {}
    sizes: dict[Any, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if sizes.get(kind, 0) + tensor.nbytes > BUCKET_BYTES and kind in filling:
            yield filling.pop(kind)
            sizes[kind] = 0
        filling.setdefault(kind, []).append(tensor)
        sizes[kind] = sizes.get(kind, 0) + tensor.nbytes
    yield from filling.values()


@torch.no_grad()
def equalize(tensors: Sequence[Tensor], average: bool = False) -> None:
    """Give every rank the values of rank 0, or the mean. Integers are never averaged."""
    for bucket in buckets([tensor for tensor in tensors if tensor.numel() and _is_plain(tensor)]):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        group = host_group() if flat.is_cpu else None
        if average and (flat.is_floating_point() or flat.is_complex()):
            # In double precision the mean of equal values is that value, so constants stay put.
            flat = flat.to(torch.promote_types(flat.dtype, backends.widest_float(flat.device)))
            dist.all_reduce(as_real(flat), group=group)
            flat /= dist.get_world_size()
        else:
            dist.broadcast(flat.view(torch.uint8), 0, group=group)
        parts = flat.split([tensor.numel() for tensor in bucket])
        shaped = [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)]
        torch_private.each("copy_", bucket, shaped)


@torch.no_grad()
def merge_writes(tensor: Tensor, before: Tensor) -> None:
    """Give each entry the value of the first rank that has changed it, on every rank."""
    rank, size, group = (
        dist.get_rank(),
        dist.get_world_size(),
        host_group() if tensor.is_cpu else None,
    )
    writer = torch.where(tensor != before, rank, size).int().contiguous()
    dist.all_reduce(writer, dist.ReduceOp.MIN, group)
    values = torch.where(writer == rank, tensor, 0).contiguous()
    dist.all_reduce(as_real(values), group=group)
    tensor.copy_(torch.where(writer < size, values, before))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_meta or torch_private.is_sharded(tensor)
    )


def broadcast_tree(tree: Any, world: World) -> Any:
    """Rank 0's. Its tensors travel one by one, since a pickle would hold them all again."""
    if world.size == 1:
        return tree
    tensors: dict[int, Tensor] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, node: Any) -> Any:
            if type(node) is Tensor and _is_plain(node) and node.is_cpu and node.nbytes > 2**12:
                tensors[id(node)] = node
                return id(node), node.shape, node.dtype
            return None

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, form: Any) -> Tensor:
            if form[0] not in tensors:
                tensors[form[0]] = torch.empty(form[1], dtype=form[2], device="cpu")
            return tensors[form[0]]

    Packer(packed := io.BytesIO()).dump(tree if world.is_main else None)
    outline = world.broadcast(packed.getvalue())
    tree = tree if world.is_main else Unpacker(io.BytesIO(outline)).load()
    for tensor in tensors.values():
        flat = tensor.detach().resolve_conj().contiguous().view(-1)
        dist.broadcast(flat.view(torch.uint8), 0, group=host_group())
    return tree


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's bits, taken on its device."""
    # Summing first widens all that it is given to 64 bits, so a large tensor is summed in pieces.
    # On a CPU, small pieces stay in the cache.
    size = 2**17 if tensor.is_cpu else 2**20
    is_plain = tensor.dtype is torch.float32 and type(tensor) in (Tensor, nn.Parameter)
    if is_plain and tensor.numel() <= size and not tensor.is_neg():
        return tensor.view(torch.int32).sum()
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    flat = flat.as_strided(flat.shape, (1,))  # A tensor of one element or none may have any stride.
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    return torch.stack([piece.sum() for piece in words.split(size)]).sum()


def gather_rows(rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """The rows of every rank of `world.data`, of which rank r has `counts[r]`."""
    ranks = dist.get_world_size()
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    everyones = padded.new_empty(ranks, *padded.shape)
    as_bytes = everyones.view(ranks, -1).view(torch.uint8)
    group = host_group() if rows.is_cpu else None
    dist.all_gather(list(as_bytes), padded.view(-1).view(torch.uint8), group=group)
    distinct = everyones[:: ranks // len(counts)]
    return [theirs[:count] for theirs, count in zip(distinct, counts, strict=True)]


class CollectiveError(Exception):
    """Raised in place of a collective that some rank may not join."""


def _refuse() -> None:
    raise CollectiveError("it talks to other ranks")


def watching_collectives(before: Callable[[], None] = _refuse) -> Snapshot:
    """Until the snapshot is restored, call `before` ahead of each collective of this thread.

    All of torch's functions go through a group's methods.
    """
    undo, thread = Snapshot(), threading.current_thread()

    def watched(group: Any, method: Any, *arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is thread:
            before()
        return method(group, *arguments, **options)

    group = dist.ProcessGroup if dist.is_available() else object
    for name in vars(group).keys() & _NAMES.split():
        undo.on_restore(setattr, group, name, vars(group)[name])
        setattr(group, name, functools.partialmethod(watched, getattr(group, name)))
    return undo
