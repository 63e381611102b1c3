"""Modules that were built on the meta device: giving them memory, and seeing that it is filled."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.collectives import as_real, equalize
from treadle.distributed.stand_ins import realised
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system import devices
from treadle.system.torch_private import buffer_names, is_sharded, local

# New memory has these bytes. They are a NaN that no arithmetic gives, and an unlikely integer.
_NO_FLOAT, _NO_INTEGER = 0xFF, 0xA5
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def find(
    roots: Mapping[str, nn.Module], world: World, device: torch.device
) -> "MetaModules | None":
    """Find the roots that have a meta tensor on any rank."""
    local_names = [name for name, root in roots.items() if devices.has_meta(root)]
    anywhere = set().union(*world.gather(local_names)) if device.type != "meta" else ()
    empty = {name: root for name, root in roots.items() if name in anywhere}
    return MetaModules(empty, world, device) if empty else None


class MetaModules:
    """Makes all of their tensors meta ones, and holds rank 0's real values until there is room."""

    def __init__(self, roots: Mapping[str, nn.Module], world: World, device: torch.device) -> None:
        self._roots, self._world, self._device = roots, world, device
        real = {name: tensor for name, tensor in self._tensors().items() if not tensor.is_meta}
        self._real_names = world.broadcast(list(real))
        self._real = {name: tensor.detach() for name, tensor in real.items() if world.is_main}
        for tensor in real.values():
            _become(tensor, torch.empty_like(tensor, device="meta"))

    def _tensors(self) -> dict[str, Tensor]:
        holder = nn.ModuleList(self._roots.values())  # The list names a shared tensor only once.
        names = list(self._roots)
        tensors = {}
        for key, tensor in [*holder.named_parameters(), *holder.named_buffers()]:
            index, _, rest = key.partition(".")
            tensors[f"{names[int(index)]}.{rest}"] = tensor
        return tensors

    def allocate(self) -> None:
        for tensor in self._tensors().values():
            _become(tensor, torch.empty_like(tensor, device=self._device))
            _bytes(tensor).fill_(_NO_FLOAT if _is_float(tensor) else _NO_INTEGER)

    def lacking(self, in_files: Collection[str]) -> list[str]:
        """The roots that need `init_weights`. Those `in_files` get all that a state dict holds."""
        given = set(self._real_names)
        for name in set(in_files) & self._roots.keys():
            for path, module in self._roots[name].named_modules(prefix=name):
                keys = [*dict(module.named_parameters(recurse=False)), *buffer_names(module)]
                given |= {f"{path}.{key}" for key in keys}
        wanting = self._tensors().keys() - given
        return [name for name in self._roots if any(k.startswith(f"{name}.") for k in wanting)]

    def run(self, init_weights: Callable[[], None]) -> None:
        shards = {name: tensor for name, tensor in self._tensors().items() if is_sharded(tensor)}
        as_whole: Any = contextlib.nullcontext()
        if shards:
            from treadle.distributed.fsdp import AsWhole

            as_whole = AsWhole()
        with torch.no_grad(), as_whole:
            init_weights()
        now = self._tensors()
        if replaced := [name for name, tensor in shards.items() if now.get(name) is not tensor]:
            raise ConfigError(
                f"init_weights replaced {listing(replaced)}, which is sharded. Write to it in "
                "place, as with copy_, and tie weights when the model is built."
            )
        for tensor in now.values():  # A buffer may have been computed anew, on the CPU.
            if tensor.device.type not in (self._device.type, "meta"):
                _become(tensor, tensor.detach().to(self._device))

    @torch.no_grad()
    def take_real_values(self) -> None:
        """Give rank 0's real values to all ranks, one tensor at a time."""
        tensors = self._tensors()
        for name in self._real_names:
            tensor = tensors[name]
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
            if self._world.is_main:
                whole.copy_(self._real.pop(name))
            if self._world.size > 1:
                equalize([whole])
            local(tensor).copy_(local(realised(whole, tensor)))

    def check_filled(self) -> None:
        unfilled = [name for name, tensor in self._tensors().items() if _is_unfilled(tensor)]
        if names := dict.fromkeys(
            name for theirs in self._world.gather(unfilled) for name in theirs
        ):
            raise ConfigError(
                f"nothing has filled {listing(names)}, which began on the meta device. Set it in "
                "the trainer's or the model's init_weights. A buffer that is not persistent needs "
                "that even with a checkpoint or init_from, since no file has it."
            )

    def give_up(self) -> None:
        """Leave on the meta device whatever was there."""
        for name, tensor in self._tensors().items():
            if name in self._real and not is_sharded(tensor):
                _become(tensor, self._real.pop(name))
            elif name not in self._real_names or is_sharded(tensor):
                _become(tensor, torch.empty_like(tensor, device="meta"))


def _become(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other values and memory.

    It stays the same object, so ties hold, and an optimiser still knows it.
    """
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(tensor: Tensor) -> Tensor:
    shard = local(tensor)
    return torch.empty(0, dtype=torch.uint8, device=shard.device).set_(shard.untyped_storage())


def _is_unfilled(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    values = as_real(local(tensor).detach())
    if _is_float(values):
        return bool((values.view(_WORDS[values.element_size()]) == -1).any())
    return bool(values.numel() and (_bytes(values) == _NO_INTEGER).all())


def initialize(module: nn.Module) -> None:
    """Fill a module with its own `init_weights`, or else from the inside out as its constructor
    would.
    """
    if init_weights := _method(module, "init_weights"):
        init_weights()
        return
    for child in module.children():
        initialize(child)
    # MultiheadAttention and Transformer have the second spelling.
    if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
        reset()


def _method(module: nn.Module, name: str) -> Any:
    """A module's method of this name, if that can be called without arguments."""
    try:
        inspect.signature(method := getattr(module, name, None)).bind()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return method
