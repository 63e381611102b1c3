"""All of a trainer's modules as one: their parameters, buffers, modes and frozen flags."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.collectives import checksum, equalize, is_sharded, local
from treadle.distributed.world import World
from treadle.errors import TreadleError, listing
from treadle.system.devices import host_copy


class Modules:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.index(roots)

    def index(self, roots: Mapping[str, nn.Module]) -> None:
        self.submodules: dict[str, nn.Module] = {}
        seen: set[nn.Module] = set()
        for name, root in roots.items():
            self.submodules.update(root.named_modules(seen, prefix=name))
        self.parameters: dict[str, Tensor] = dict(self._unique("_parameters"))
        # Looked up at each use, because a forward may put a new tensor in a buffer's place.
        self._buffer_slots = [
            (module._buffers, name)
            for module in self.submodules.values()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self.synced_norms = [m for m in self.submodules.values() if isinstance(m, nn.SyncBatchNorm)]
        self._remembered: list[tuple[dict[str, Any], str]] = []
        self._copies: list[Tensor] = []

    def _unique(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for prefix, module in self.submodules.items():
            for name, tensor in getattr(module, kind).items():
                transient = name in module._non_persistent_buffers_set
                if tensor is not None and id(tensor) not in seen and not transient:
                    seen.add(id(tensor))
                    yield f"{prefix}.{name}", tensor

    def buffers(self) -> list[Any]:
        return [home[name] for home, name in self._buffer_slots if home[name] is not None]

    def move_buffers(self, device: torch.device) -> None:
        for home, name in self._buffer_slots:
            if (buffer := home[name]) is not None:
                home[name] = buffer.to(device)

    def remember_buffers(self) -> None:
        """A forward changes buffers, which a step that is then dropped must take back."""
        if not self._buffer_slots or not (buffers := self.buffers()):
            return
        self._remembered = [slot for slot in self._buffer_slots if slot[0][slot[1]] is not None]
        with torch.no_grad():
            if [(b.shape, b.dtype) for b in buffers] == [(c.shape, c.dtype) for c in self._copies]:
                torch._foreach_copy_(self._copies, buffers)
            else:
                self._copies = [buffer.clone() for buffer in buffers]

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for (home, name), saved in zip(self._remembered, self._copies, strict=True):
            if home[name] is not None and home[name].shape == saved.shape:
                home[name].copy_(saved)
            else:
                home[name] = saved.clone()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.submodules.values()]
        try:
            for name, module in self.submodules.items():
                if "." not in name or module.training:
                    module.eval()
            yield
        finally:
            # Some modules act on the call to train. It reaches their children too, and one that
            # has two parents may come before the second, so those take another round.
            for module, training in modes * 2:
                if module.training != training:
                    module.train(training)
            for module, training in modes:
                vars(module)["training"] = training

    @contextlib.contextmanager
    def unsynced(self) -> Iterator[None]:
        """Let SyncBatchNorm layers use this rank's statistics alone."""
        for norm in self.synced_norms:
            vars(norm)["forward"] = functools.partial(nn.modules.batchnorm._BatchNorm.forward, norm)
        try:
            yield
        finally:
            for norm in self.synced_norms:
                del vars(norm)["forward"]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put back the parameters, their gradients, the buffers and the flags afterwards."""
        flags, params = self.flags(), self.parameters.values()
        saved = [(host_copy(local(p)), p.grad) for p in params]
        buffers: list[Any] = [
            (home, name, home[name], copy.deepcopy(home[name])) for home, name in self._buffer_slots
        ]
        try:
            yield
        finally:
            self.set_flags(flags)
            with torch.no_grad():
                for param, (weight, grad) in zip(params, saved, strict=True):
                    local(param).copy_(weight)
                    param.grad = grad
                for home, name, buffer, value in buffers:
                    home[name] = None if buffer is None else buffer.resize_as_(value).copy_(value)

    def flags(self) -> dict[str, bool]:
        """What hooks switch during a run, though no state dict holds it."""
        trainable = {name: param.requires_grad for name, param in self.parameters.items()}
        return trainable | {name: module.training for name, module in self.submodules.items()}

    def set_flags(self, flags: Mapping[str, bool]) -> None:
        for name, flag in flags.items():
            if name in self.parameters:
                self.parameters[name].requires_grad_(flag)
            elif name in self.submodules:
                self.submodules[name].training = flag

    def _replicated(self) -> dict[str, Tensor]:
        tensors = self.parameters | dict(self._unique("_buffers"))
        return {name: tensor for name, tensor in tensors.items() if not is_sharded(tensor)}

    def adopt_main_rank(self, world: World) -> None:
        if world.size == 1:
            return
        tensors = self._replicated()
        shapes = world.gather({(name, t.shape, str(t.dtype)) for name, t in tensors.items()})
        if odd := {entry[0] for other in shapes for entry in other ^ shapes[0]}:
            raise TreadleError(f"the ranks built different models: {listing(sorted(odd))} differ.")
        equalize(list(tensors.values()))

    def check_replicas(self, world: World) -> None:
        if world.size == 1 or not (tensors := self._replicated()):
            return
        sums = world.gather(torch.stack([checksum(t) for t in tensors.values()]).tolist())
        for rank, theirs in enumerate(sums):
            if odd := [n for n, a, b in zip(tensors, sums[0], theirs, strict=True) if a != b]:
                raise TreadleError(
                    f"rank {rank} has diverged from rank 0 in {listing(odd)}, so nothing was "
                    "saved. Code that changes weights must do the same on every rank."
                )


@contextlib.contextmanager
def frozen(params: Iterable[Tensor]) -> Iterator[None]:
    thawed = [param for param in params if param.requires_grad]
    for param in thawed:
        param.requires_grad = False
    try:
        yield
    finally:
        for param in thawed:
            param.requires_grad = True
