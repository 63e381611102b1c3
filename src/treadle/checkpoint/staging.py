"""A private copy of the state, which the writer can save while training goes on."""

import codecs
import contextlib
import hashlib
import io
import threading
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import pinned
from treadle.distributed.collectives import PLACEHOLDER
from treadle.distributed.world import World
from treadle.errors import CheckpointError
from treadle.system import backends, devices
from treadle.system.torch_private import is_sharded

_ATOMS = {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device}
_DICTS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set)


class _NoBytes(bytes):
    """Pickle writes b"" as a call that `weights_only` refuses. This is how it writes the others."""

    def __reduce_ex__(self, protocol: object) -> Any:
        return codecs.encode, ("", "latin1")


class Staging:
    """Copies tensors into buffers that it keeps: fresh memory costs ten times the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._seen: dict[Any, Tensor] = {}
        self._spare: dict[str, Tensor] = {}
        self._copying = True
        self._pinning: threading.Thread | None = None
        #: What a `take` without copies has met there, with its path.
        self._on_device: dict[Any, tuple[str, Tensor]] = {}
        self._queued_on: set[torch.device] = set()
        #: The sharded tensors of the last `take`, by the name that stands in their place.
        self.sharded: dict[str, Tensor] = {}

    def reserve(self, state: dict[str, Any]) -> None:
        """Check it as `take` would, and pin memory for it in the background, which is slow."""
        dry = Staging()
        dry.take(state, copy=False)
        if dry._on_device and not self._buffers:
            wanted = dict(dry._on_device.values())
            self._pinning = threading.Thread(
                target=lambda: self._buffers.update(pinned.like(wanted))
            )
            self._pinning.start()

    def take(self, state: dict[str, Any], copy: bool = True) -> dict[str, Any]:
        """Raises for anything that `torch.load(weights_only=True)` would not give back."""
        if self._pinning:
            self._pinning.join()
        self._on_device = {}
        self._spare, self._buffers, self.sharded, self._copying = self._buffers, {}, {}, copy
        try:
            taken = {key: self._visit(value, key) for key, value in state.items()}
        finally:
            self._spare, self._seen = {}, {}
            while self._queued_on:
                devices.synchronize(self._queued_on.pop())
        return taken

    def _visit(self, node: Any, path: str) -> Any:
        kind = type(node)
        if kind in _ATOMS or kind is bytes:
            return _NoBytes() if kind is bytes and not node else node
        if kind in (Tensor, nn.Parameter):
            if self._copying:
                return self._tensor(node.detach(), path)
            if node.layout == torch.strided and node.numel() and backends.has_pinning(node.device):
                self._on_device.setdefault(_identity(node), (path, node))
            return node
        if kind in _DICTS:
            copied: Any = kind()
            for key, value in node.items():
                is_atom = type(value) in _ATOMS
                copied[key if type(key) in _ATOMS else self._visit(key, path)] = (
                    value if is_atom else self._visit(value, f"{path}.{key}")
                )
            if hasattr(node, "_metadata"):  # The versions of a state dict's modules.
                copied._metadata = self._visit(node._metadata, path)
            return copied
        if kind in _SEQUENCES:
            items = enumerate(node)
            return kind(
                [x if type(x) in _ATOMS else self._visit(x, f"{path}.{i}") for i, x in items]
            )
        if is_sharded(node):
            self.sharded[path] = node.detach()
            return {PLACEHOLDER: path}
        raise CheckpointError(
            f"cannot save '{path}': it is a {kind.__module__}.{kind.__name__}, which could only be "
            "loaded by unpickling. Use tensors, strings, lists, dicts and Python's own numbers, as "
            "from float(). An attribute with a leading underscore is kept out of checkpoints."
        )

    def _tensor(self, tensor: Tensor, path: str) -> Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.to("cpu", copy=True)
        if (identity := _identity(tensor)) in self._seen:  # Tied weights are stored once.
            return self._seen[identity]
        buffer = self._spare.pop(path, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if backends.has_pinning(tensor.device):
                with contextlib.suppress(RuntimeError):  # The system limits such memory.
                    buffer = buffer.pin_memory()
        # Copies to pinned memory are queued, and `take` waits once for all of them.
        queues = not tensor.is_cpu and buffer.is_pinned()
        if queues:
            self._queued_on.add(tensor.device)
        self._seen[identity] = self._buffers[path] = buffer.copy_(tensor, non_blocking=queues)
        return buffer


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def rank_differences(state: dict[str, Any], keys: list[str], world: World) -> list[dict[str, Any]]:
    """For each rank, those of its entries under `keys` that are not the same as rank 0's."""
    if world.size == 1:
        return [{}]
    copied = world.jointly(lambda: Staging().take({k: state[k] for k in keys}))
    digests = {name: _digest(value) for name, value in copied.items()}
    main = world.broadcast(digests)
    return world.gather({n: value for n, value in copied.items() if digests[n] != main.get(n)})


def _digest(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return hashlib.sha256(buffer.getbuffer()).digest()
