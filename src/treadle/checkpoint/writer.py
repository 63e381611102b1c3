"""Copies a run's state, and writes that copy in the background while training goes on.

Torch rounds each pinned allocation up to a power of two, and keeps it for good.
"""

import codecs
import contextlib
import functools
import hashlib
import io
import logging
import threading
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.checkpoint.plain_values import is_array, stand_in_for
from treadle.checkpoint.retention import Ledger
from treadle.checkpoint.storage import STAGING_SUFFIX, Local, Location
from treadle.checkpoint.uploads import Mirror, Uploader, retrying
from treadle.distributed.collectives import PLACEHOLDER
from treadle.distributed.world import World
from treadle.errors import CheckpointError, DivergedError, TreadleError
from treadle.system import backends, devices
from treadle.system.torch_private import is_sharded

log = logging.getLogger(__name__)
Payload = dict[str, Any]
_ATOMS = {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device}
_DICTS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set)
_BLOCK_BYTES, _ALIGNMENT = 2**28, 512


def newest_good(
    folder: Location, load: Callable[[Path], Any] = files.weights_only
) -> tuple[Location, dict[str, Any]] | None:
    """Read the newest checkpoint that is not damaged.

    Returns None only if the folder never had one.
    """
    problems = []
    for path in files.reading(folder, lambda: files.newest_first(folder)):
        try:
            return path, files.read_checkpoint(path, load=load)
        except files.DamagedError as error:
            log.warning("Passing over a checkpoint: %s", error)
            problems.append(str(error))
    if problems or (folder / files.INDEX).kind():
        raise CheckpointError(
            f"every checkpoint in {folder} is damaged or missing. Restore one, or use another "
            f"run_dir to start afresh. {' '.join(problems[:3])}".strip()
        )
    return None


class CheckpointWriter:
    """Every rank keeps the ledger and calls every method. Rank 0 writes, into `local`.

    With a `mirror`, files are then uploaded, and given up after `patience` seconds of failures.
    `on_failure` is called from another thread. The next `wait` then raises.
    """

    def __init__(
        self,
        local: Path,
        mirror: Mirror | None,
        patience: float,
        ledger: Ledger,
        world: World,
        on_failure: Callable[[], None],
    ) -> None:
        self._local, self._mirror, self._patience = local, mirror, patience
        self._ledger, self._world, self._on_failure = ledger, world, on_failure
        #: Where checkpoints count as stored, and the names that have lately arrived there.
        self.folder: Location = mirror.url / files.CHECKPOINTS if mirror else Local(local)
        self.stored: deque[str] = deque()
        self.staging = Staging()
        self._writer: threading.Thread | None = None
        self._uploader: Uploader | None = None
        self._failure: TreadleError | None = None

    def adopt(self) -> None:
        """Take the folder over after a restore: forget what is not stored, and finish what a kill
        has left undone.
        """

        def look() -> set[str]:
            for leftover in self._local.glob(f".*{STAGING_SUFFIX}"):
                leftover.unlink()
            if self._mirror and not self._uploader:
                retrying(self._mirror.claim, self._patience, self._mirror)
                self._uploader = Uploader(
                    self._mirror, self._patience, self.stored.append, self._fail
                )
            paths = files.reading(self.folder, lambda: files.newest_first(self.folder))
            return {path.name for path in paths}

        present = self._world.on_main(look)
        self._ledger.forget(lambda name: name not in present)
        if self._ledger.kept() and self._world.is_main:
            index, obsolete = self._ledger.index(), self._ledger.obsolete()
            self._attempt(lambda: files.tidy(self.folder, index, obsolete))
        self.wait()

    def save(
        self, name: str, state: Payload, before: Callable[[Payload], None], alone: bool = False
    ) -> None:
        """Returns once the state is copied. A name that is no step's displaces nothing.

        `before` sees the copy in the background, and raises to keep it from being written. With
        `alone`, this rank writes without the others, and deletes nothing.
        """
        world = World() if alone else self._world
        payload = world.jointly(lambda: self.staging.take(state, world.is_main))
        index, obsolete = None, []
        if files.step_of(name) is not None and not alone:
            index, obsolete = self._ledger.index(), self._ledger.obsolete()
            # Uploads lag. Until a file is gone, checkpoints list it, so that a resume deletes it.
            deleted = self._uploader.take_deleted() if self._uploader else set(obsolete)
            self._ledger.forget(deleted.intersection(obsolete).__contains__)
        path = self._local / name
        shards = None
        if self.staging.sharded:
            from treadle.distributed.shards import ShardWriter

            # A new name each time, so that saving a step again leaves its earlier shards whole.
            folder = f"{path.stem}-{world.broadcast(uuid.uuid4().hex[:8])}{files.SHARDS_SUFFIX}"
            shards = ShardWriter(self.staging.sharded, self._local / folder, world)

        def write() -> None:
            if shards:
                payload["shards"] = shards.finish()
            # Each rank sends its own shards, since ranks may share no disk.
            if shards and self._mirror:
                shards.on_every_rank(send_shards)
            elif world.is_main:
                before(payload)
            if world.is_main:
                self._write(path, payload, index, obsolete)

        def send_shards() -> None:
            assert shards is not None
            if world.is_main:
                before(payload)
                files.write_checkpoint(Local(path), payload)  # Should the upload fail.
            for file in shards.own_files():
                self._send(file)

        self._writer = threading.Thread(target=self._attempt, args=(write,), name="treadle-save")
        self._writer.start()

    def _send(self, path: Path) -> None:
        assert self._mirror is not None
        retrying(functools.partial(self._mirror.send, path), self._patience, self._mirror)
        path.unlink()

    def _write(
        self, path: Path, payload: Payload, index: dict[str, Any] | None, obsolete: list[str]
    ) -> None:
        with self._uploader.lock if self._uploader else contextlib.nullcontext():
            files.write_checkpoint(Local(path), payload)
            if self._uploader:
                self._uploader.submit(path.name, index, obsolete)
        if self._mirror and not self._uploader:  # A rank other than 0, saving alone.
            self._send(path)
        elif not self._mirror:
            if index is not None:
                files.tidy(self.folder, index, obsolete)
            self.stored.append(path.name)
        if "shards" in payload:
            if self._uploader:
                self._uploader.wait()
            for earlier in files.shards_of(self.folder / path.name):
                if self._failure is None and earlier.name != payload["shards"]["folder"]:
                    earlier.delete()

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            write()
        except (DivergedError, CheckpointError) as error:
            self._fail(error)
        except BaseException as error:  # Distributed checkpoints do not raise an Exception.
            failure = CheckpointError(
                f"could not save a checkpoint in {self._local}: {error}. No earlier checkpoint was "
                "touched. Check the disk's space and permissions, then run the same command again."
            )
            failure.__cause__ = error
            self._fail(failure)

    def _fail(self, failure: TreadleError) -> None:
        self._failure = self._failure or failure
        self._on_failure()

    def wait(self, for_upload: bool = True) -> None:
        """Block until the last save is durable. If it failed, raise on every rank."""
        self._world.jointly(lambda: self.wait_alone(for_upload))

    def wait_alone(self, for_upload: bool = True) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None
        if self._uploader and for_upload:
            self._uploader.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close_writer(self, for_upload: bool = True) -> None:
        """Let it end. If it has failed, its checkpoint is simply not there."""
        with contextlib.suppress(TreadleError):
            self.wait_alone(for_upload)

    def close(self, for_upload: bool) -> bool:
        """No rank is waited for, and nothing is raised. Returns whether all was uploaded."""
        try:
            self.wait_alone(for_upload)
        except TreadleError as error:
            log.error("%s", error)
        return self._uploader is not None and self._uploader.close()


class _NoBytes(bytes):
    """Pickle writes b"" as a call that `weights_only` refuses. This is how it writes the others."""

    def __reduce_ex__(self, protocol: object) -> Any:
        return codecs.encode, ("", "latin1")


class Staging:
    """Copies tensors into buffers that it keeps: fresh memory costs ten times the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        #: Each copy with its source, which must live on, or another tensor could get its address.
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}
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
                target=lambda: self._buffers.update(_pinned_like(wanted))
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
        if is_array(node):
            return self._visit(stand_in_for(node), path) if self._copying else node
        dtype = f" of dtype {node.dtype}" if kind is np.ndarray else ""
        raise CheckpointError(
            f"cannot save '{path}': it is a {kind.__module__}.{kind.__name__}{dtype}, which could "
            "only be loaded by unpickling. Use tensors, NumPy arrays of numbers or text, numbers, "
            "strings, lists and dicts. An attribute with a leading underscore is kept out of "
            "checkpoints."
        )

    def _tensor(self, tensor: Tensor, path: str) -> Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.to("cpu", copy=True)
        if (identity := _identity(tensor)) in self._seen:  # Tied weights are stored once.
            return self._seen[identity][0]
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
        self._buffers[path] = buffer.copy_(tensor, non_blocking=queues)
        self._seen[identity] = buffer, tensor
        return buffer


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def rank_differences(state: dict[str, Any], keys: list[str], world: World) -> list[dict[str, Any]]:
    """Gather each rank's entries under `keys`, where they differ from rank 0's."""
    if world.size == 1:
        return [{}]
    copied = world.jointly(lambda: Staging().take({k: state[k] for k in keys}))
    digests = {name: _digest(value) for name, value in copied.items()}
    main = world.broadcast(digests)
    return world.gather({n: value for n, value in copied.items() if digests[n] != main.get(n)})


def _digest(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return hashlib.sha256(buffer.getbuffer()).digest()


def _pinned_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pinned buffers for these tensors, or for as many as the system allows.

    Each buffer has a storage of its own, so that it can be saved.
    """
    sizes = {name: -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for name, x in tensors.items()}
    left, buffers = sum(sizes.values()), {}
    used: dict[Tensor, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size, tensor = sizes[name], tensors[name]
        block = next(
            (candidate for candidate in used if used[candidate] + size <= len(candidate)), None
        )
        if block is None:
            # The power of two below what is left, unless this tensor needs the one above its own.
            length = max(
                min(_BLOCK_BYTES, 1 << left.bit_length() - 1), 1 << (size - 1).bit_length()
            )
            try:
                block = torch.empty(length, dtype=torch.uint8, device="cpu").pin_memory()
            except RuntimeError:
                break
        start = used.get(block, 0)
        used[block], left = start + size, left - size
        memory = block.untyped_storage()[start : start + tensor.nbytes]
        buffers[name] = (
            torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory).view(tensor.shape)
        )
    return buffers
