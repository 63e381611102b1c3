"""Treats all of a trainer's modules as one: their parameters, buffers, modes and flags."""

import contextlib
import copy
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.collectives import checksum, equalize
from treadle.distributed.world import World
from treadle.errors import TreadleError, listing
from treadle.system import devices
from treadle.system.snapshot import Snapshot, set_values
from treadle.system.torch_private import (
    buffer_names,
    buffers_at,
    is_sharded,
    local,
    own_buffers,
    own_parameters,
)


class Modules:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        #: The names of the parameters that a forward writes, which count as buffers too.
        self.written: list[str] = []
        self.index(roots)

    def index(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots = roots
        self.submodules: dict[str, nn.Module] = {}
        seen: set[nn.Module] = set()
        for name, root in roots.items():
            self.submodules.update(root.named_modules(seen, prefix=name))
        modules = self.submodules.items()
        self.parameters = unique(
            [
                (f"{path}.{name}", x)
                for path, module in modules
                for name, x in own_parameters(module)
            ]
        )
        #: Buffers go by owner and name, because a forward may put a new tensor in a buffer's place.
        self.buffer_places = {
            f"{path}.{name}": (module, name)
            for path, module in modules
            for name in buffer_names(module)
        }
        self.synced_norms = [m for m in self.submodules.values() if isinstance(m, nn.SyncBatchNorm)]
        written, self.written = self.written, []
        self.count_as_buffers(written)

    def outline(self) -> list[Any]:
        """Stays the same until a module or a tensor is replaced, moved, cast, frozen or thawed."""
        modules = self.submodules.values()
        tensors = [*self.parameters.values(), *(x for m in modules for _, x in own_buffers(m))]
        forms = [(id(x), x.device, x.dtype, x.requires_grad) for x in tensors if x is not None]
        return [*self.submodules, *self.buffer_places, *map(id, modules), *forms]

    def count_as_buffers(self, names: Iterable[str]) -> None:
        for name in [n for n in names if n in self.parameters and n not in self.written]:
            path, _, key = name.rpartition(".")
            self.buffer_places[name] = self.submodules[path], key
            self.written.append(name)

    def buffers(self) -> dict[str, Tensor]:
        return unique((name, getattr(*place, None)) for name, place in self.buffer_places.items())

    def filled_buffers(self) -> dict[tuple[nn.Module, str], Tensor]:
        """The buffers by their places, without those that are None."""
        held = buffers_at(places := self.buffer_places.values())
        return {place: x for place, x in zip(places, held, strict=True) if x is not None}

    @contextlib.contextmanager
    def noting_writes(self, undo: Snapshot) -> Iterator[None]:
        """Have `undo` put back those buffers that the block changes, and no others."""
        held = self.filled_buffers()
        copies = [local(tensor).detach().clone() for tensor in held.values()]
        try:
            yield
        finally:
            same = list(map(_is_same, buffers_at(held), copies))
            for (place, tensor), values, is_same in zip(
                held.items(), copies, devices.read(same), strict=True
            ):
                if not is_same:
                    undo.on_restore(set_values, [local(tensor)], [values])
                    undo.on_restore(setattr, *place, tensor)

    def snapshot(self, spared: Container[int] = ()) -> Snapshot:
        """The parameters, their gradients, the buffers, any extra state and the flags.

        The values of the parameters whose ids are `spared` are not copied.
        """
        params = self.parameters.values()
        snapshot = Snapshot(on_host=True).on_restore(self.set_flags, self.flags())
        snapshot.attributes((param, "grad") for param in params)
        snapshot.values(param for param in params if id(param) not in spared)
        for module in self.submodules.values():
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                snapshot.on_restore(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        return snapshot.tensors(list(self.buffer_places.values()))

    def eval(self) -> Snapshot:
        """Switch to eval mode. Restoring the snapshot gives each module its own mode back."""
        modes = [(module, is_training(module)) for module in self.submodules.values()]
        for name, module in self.submodules.items():
            if "." not in name or is_training(module):
                module.eval()
        return Snapshot().on_restore(set_modes, modes)

    def sync_norms(self, on: bool) -> None:
        """While off, SyncBatchNorm layers use this rank's statistics alone."""
        for norm in self.synced_norms:
            if on:
                vars(norm).pop("forward", None)
            else:
                vars(norm)["forward"] = functools.partial(nn.BatchNorm1d.forward, norm)

    def flags(self) -> dict[str, bool]:
        """What hooks switch during a run, though no state dict holds it."""
        trainable = {name: param.requires_grad for name, param in self.parameters.items()}
        return trainable | {name: is_training(module) for name, module in self.submodules.items()}

    def set_flags(self, flags: Mapping[str, bool]) -> None:
        for name, flag in flags.items():
            if name in self.parameters:
                self.parameters[name].requires_grad_(flag)
            elif name in self.submodules:
                self.submodules[name].training = flag

    def _replicated(self) -> dict[str, Tensor]:
        tensors = self.parameters | self.buffers()
        return {name: tensor for name, tensor in tensors.items() if not is_sharded(tensor)}

    def adopt_main_rank(self, world: World) -> None:
        if world.size == 1:
            return
        tensors = self._replicated()
        shapes = world.gather({(name, t.shape, str(t.dtype)) for name, t in tensors.items()})
        if odd := {entry[0] for other in shapes for entry in other ^ shapes[0]}:
            raise TreadleError(f"the ranks built different models: {listing(sorted(odd))} differ.")
        # A buffer that no state dict holds may be a cache, of another size on each rank.
        others = unique(
            named
            for path, module in self.submodules.items()
            for named in nn.Module.named_buffers(module, path, recurse=False)
        )
        forms = [(name, t.shape, str(t.dtype), t.device.type) for name, t in others.items()]
        alike = set.intersection(*world.gather(set(forms)))
        tensors |= {form[0]: others[form[0]] for form in forms if form in alike}
        equalize(list(tensors.values()))

    def check_replicas(self, world: World) -> None:
        if world.size == 1 or not (tensors := self._replicated()):
            return
        sums = world.gather(torch.stack([checksum(t) for t in tensors.values()]).tolist())
        for rank, theirs in enumerate(sums):
            odd = [n for n, a, b in zip(tensors, sums[0], theirs, strict=True) if a != b]
            if odd and not any(tensors[name].requires_grad for name in odd):
                equalize([tensors[name] for name in odd])  # A forward has only now written them.
                self.count_as_buffers(odd)
            elif odd:
                raise TreadleError(
                    f"rank {rank} has diverged from rank 0 in {listing(odd)}, so nothing was "
                    "saved. Code that changes weights must do the same on every rank."
                )


def checksums(tensors: Iterable[Tensor]) -> list[float]:
    """The checksum of this rank's part of each tensor, with one wait for the device."""
    sums = [_bits(local(t)) for t in tensors if not (t.is_meta or nn.parameter.is_lazy(t))]
    return devices.read([(int(x) if type(x) is int or x.is_cpu else x) % 2**52 for x in sums])


def unique(named: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """Keep each tensor under the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        if tensor is not None:
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _bits(tensor: Tensor | None) -> Any:
    is_plain = tensor is not None and tensor.layout == torch.strided and not is_sharded(tensor)
    return checksum(tensor) if tensor is not None and is_plain else 0


def _is_same(tensor: Tensor | None, before: Tensor) -> Any:
    """Whether a buffer has kept its values. On a device the answer is a tensor, and is queued."""
    if tensor is None or is_sharded(tensor) or before.layout != torch.strided:
        return tensor is not None
    if tensor.dtype != before.dtype:
        return False
    is_equal = type(tensor) is Tensor and tensor.is_cpu and before.is_cpu and tensor.equal(before)
    return is_equal or (tensor.shape == before.shape and _bits(tensor) == _bits(before))


def has_own_modes(module: nn.Module) -> bool:
    """Whether a layer overrides `train`.

    Such a layer may fold an adapter into its weight in eval mode, as loralib's do.
    """
    return type(module).train is not nn.Module.train


def is_frozen(module: nn.Module, param: Tensor) -> bool:
    """Whether one of a module's own parameters is changed by neither updates nor modes."""
    is_plain = type(param) is nn.Parameter and not param.is_meta
    return is_plain and not (param.requires_grad or has_own_modes(module))


def frozen_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return unique(
        (name, param)
        for path, module in modules.items()
        for name, param in nn.Module.named_parameters(module, path, recurse=False)
        if is_frozen(module, param)
    )


def unfolded(model: nn.Module) -> Snapshot:
    """Put a model that is in eval mode into training mode, in which a run saves its weights.

    A layer may have folded an adapter into its weight. The snapshot has the modes.
    """
    if is_training(model):
        return Snapshot()
    modes = [(module, is_training(module)) for module in model.modules()]
    model.train()
    return Snapshot().on_restore(set_modes, modes)


def is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    # Some modules act on the call to train. That call reaches their children too, and a child with
    # two parents may come before the second, so those take another round.
    for module, training in modes * 2:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        if module.training != training:
            module.training = training
