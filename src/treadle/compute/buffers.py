"""A forward changes buffers, which an update that is then skipped must take back."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.compute.modules import Modules, checksums
from treadle.distributed.collectives import as_real, buckets, equalize
from treadle.distributed.world import World, unless_lost
from treadle.system import devices, torch_private

_LARGE_BYTES = 2**20
_UPDATES_BETWEEN_COMPARISONS = 100


class BufferBackup:
    """Copies the buffers before each update, into memory that it keeps, with a kernel per dtype.

    A large one that an update has left as it was, such as a mask or a mesh, is not copied again
    until torch counts a write to it. Writes through `.data` are not counted, so it is also
    compared with its copy now and then.
    """

    def __init__(self, modules: Modules, world: World, averages: bool) -> None:
        self._modules, self._world, self._averages = modules, world, averages
        self._places: list[tuple[Any, str]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._forms: list[Any] = []
        #: The versions of the constant ones, by their place in those lists.
        self._constant: dict[int, object] = {}
        self._taken = 0
        #: Those that must stay finite. A mask holds -inf on purpose, as does a new observer.
        self.finite: list[int] = []

    def take(self) -> None:
        if not self._modules.buffer_places:
            return
        self._held = self._modules.filled_buffers()
        self._places, live = list(self._held), list(self._held.values())
        self._live = live
        if (forms := _forms(live)) != self._forms:
            self._copies, self._forms = [tensor.detach().clone() for tensor in live], forms
            self._constant, self._taken = {}, 0
            self.finite = [index for index, tensor in enumerate(live) if _is_finite(tensor)]
        elif self._taken % _UPDATES_BETWEEN_COMPARISONS == 1:
            self._constant = {
                index: torch_private.version(tensor)
                for index, (tensor, copy) in enumerate(zip(live, self._copies, strict=True))
                if _is_dense(tensor) and tensor.nbytes > _LARGE_BYTES and torch.equal(tensor, copy)
            }
        self._taken += 1
        live, copies = self._changing()
        _copy(copies, live)

    def _forget_written(self) -> None:
        for index, version in list(self._constant.items()):
            if version is None or version != torch_private.version(self._live[index]):
                del self._constant[index]

    def _changing(self) -> tuple[list[Tensor], list[Tensor]]:
        self._forget_written()
        if not self._constant:
            return self._live, self._copies
        chosen = [index for index in range(len(self._live)) if index not in self._constant]
        return [self._live[i] for i in chosen], [self._copies[i] for i in chosen]

    def written(self) -> list[str]:
        """The names of the buffers that have changed since `take`."""
        copies = dict(zip(self._places, self._copies, strict=True))
        return [
            name
            for name, place in self._modules.buffer_places.items()
            if (now := getattr(*place, None)) is not None
            and (place not in copies or checksums([now]) != checksums([copies[place]]))
        ]

    def restore(self) -> None:
        if not self._live:
            return
        for place, tensor in self._held.items():
            if getattr(*place) is not tensor:
                setattr(*place, tensor)
        for index in list(self._constant):
            if not self._live[index].isfinite().all():
                del self._constant[index]
        live, copies = self._changing()
        for tensor, copy in zip(live, copies, strict=True):
            if tensor.shape != copy.shape:
                tensor.data = torch.empty_like(copy)
        _copy(live, copies)

    def settle(self, keep: bool) -> None:
        """A skipped update leaves them as they were. After any other, all ranks get the same."""
        if not keep:
            self.restore()
        elif self._world.size > 1 and self._modules.buffer_places:
            with unless_lost():
                equalize(list(self._modules.buffers().values()), self._averages)

    def nan_if_spoilt(self) -> Tensor | None:
        """Zero, or NaN if the forward has left one that was finite no longer so."""
        self._forget_written()
        now = torch_private.buffers_at(
            self._places[n] for n in self.finite if n not in self._constant
        )
        real = [as_real(tensor.detach()) for tensor in now if tensor is not None and tensor.numel()]
        norms = devices.together(torch_private.norms(real, math.inf))
        return torch.stack(norms).max() * 0 if real else None

    def can_settle_on_device(self) -> bool:
        """Not if a forward has given one another shape."""
        return _forms(torch_private.buffers_at(self._places)) == self._forms

    @torch.no_grad()
    def settle_on_device(self, skipped: Tensor) -> None:
        """Without waiting to learn whether the update was skipped."""
        self._live = torch_private.buffers_at(self._places)
        live, copies = self._changing()
        copy_of = dict(zip(map(id, live), copies, strict=True))
        for bucket in buckets(live):
            now, before = (
                torch.cat([x.reshape(-1) for x in own])
                for own in (bucket, [copy_of[id(x)] for x in bucket])
            )
            parts = torch.where(skipped, before, now).split([x.numel() for x in bucket])
            _copy(bucket, [part.view(x.shape) for part, x in zip(parts, bucket, strict=True)])
        self.settle(keep=True)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta


def _is_finite(tensor: Tensor) -> bool:
    inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    return inexact and _is_dense(tensor) and bool(tensor.isfinite().all())


def _forms(tensors: list[Any]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch_private.each_by_dtype("copy_", targets, sources)
