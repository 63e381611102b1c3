"""The ranks of a job, and the few ways in which they agree."""

import atexit
import contextlib
import datetime
import functools
import logging
import os
import platform
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.distributed import slurm
from treadle.errors import ConfigError, TreadleError, annotate, left_state_whole, listing
from treadle.system import backends, devices
from treadle.system.signals import Interrupted

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 60.0
T = TypeVar("T")
HAS_LIBUV = sys.platform != "win32"
_made_group = False
_never_freed: list[Any] = []
_apart: list[None] = []


class _Waiting:
    """A context around anything that blocks until the other ranks arrive."""

    def __init__(self) -> None:
        self.purpose = "a meeting in your own code"
        #: When the outermost wait began.
        self._since: float | None = None
        self._depth = 0
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = time.monotonic()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="treadle-watch", daemon=True)
            self._watcher.start()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._since = None

    def _watch(self) -> None:
        reported = None
        while True:
            time.sleep(PATIENCE_SECONDS / 10)
            since = self._since
            if since and since != reported and time.monotonic() - since > PATIENCE_SECONDS:
                reported = since
                log.warning(
                    "Rank %s has waited %.0f s for the other ranks, for %s. A rank that does not "
                    "say this is the late one: look at its loader and its hooks.",
                    *(os.environ.get("RANK", "?"), PATIENCE_SECONDS, self.purpose),
                )


waiting = _Waiting()


@contextlib.contextmanager
def waits_are_for(purpose: str) -> Iterator[None]:
    """Name what the ranks do together in a block. It is a decorator too."""
    outer, waiting.purpose = waiting.purpose, purpose
    try:
        yield
    finally:
        waiting.purpose = outer


class OtherRankError(TreadleError):
    """Raised on the ranks that did not themselves fail."""


class World:
    """The processes of a job, which are called ranks. A trainer has it as `self.world`.

    All ranks must call a method together, as from a hook. In a single process, each method just
    returns its argument or its function's result.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
        is_main: Whether this is rank 0, which alone writes the run's files.
        data: The ranks as the data see them, where each tensor-parallel group counts as one.

    Example:
        ```python
        def on_epoch_end(self):
            (errors,) = self.world.sum([self.errors])
            if self.world.is_main:
                print(errors)
        ```
    """

    def __init__(self, rank: int = 0, size: int = 1, control: Any = None) -> None:
        self.rank, self.size, self.is_main = rank, size, rank == 0
        # Host values travel over gloo, so that agreeing never waits for a GPU.
        self._control = control
        self.data = self
        #: The error of a collective that has failed for want of a rank, if that was put off.
        self._lost: RuntimeError | None = None

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size})"

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add up each of the `values` over the ranks, and give all ranks the sums."""
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        """Give all ranks the largest that any rank has of each of the `values`."""
        return self._reduce(values, "MAX")

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        raise_if_lost()
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        with waiting:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), group=self._control)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Give all ranks a list of every rank's `value`, which may be any picklable object."""
        if self.size == 1:
            return [value]
        raise_if_lost()
        values: list[Any] = [None] * self.size
        with waiting:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """Give all ranks the `value` of the rank `source`. It may be any picklable object."""
        if self.size == 1:
            return value
        raise_if_lost()
        box = [value if self.rank == source else None]
        with waiting:
            dist.broadcast_object_list(box, source, group=self._control)
        return box[0]  # type: ignore[return-value]

    def jointly(self, action: Callable[[], T]) -> T:
        """Run `action` everywhere. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            self.gather(_portable(error, self.rank))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return result

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and share its result or its failure."""
        result: Any = self.jointly(lambda: action() if self.is_main else None)
        return self.broadcast(result)  # type: ignore[no-any-return]


class _Groups(World):
    """Neighbouring ranks that run the same batches. Only the first of each adds to a result.

    A maximum and a failure come from any rank, so that all ranks decide alike.
    """

    def __init__(self, everyone: World, group_size: int) -> None:
        super().__init__(everyone.rank // group_size, everyone.size // group_size)
        self.is_main, self.everyone, self.group_size = everyone.is_main, everyone, group_size

    def sum(self, values: Sequence[float]) -> list[float]:
        return self.everyone.sum([value * is_counted(self) for value in values])

    def max(self, values: Sequence[float]) -> list[float]:
        return self.everyone.max(values)

    def gather(self, value: T) -> list[T]:
        offered: Any = value if is_counted(self) else None
        return self.everyone.gather(offered)[:: self.group_size]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.everyone.broadcast(value, source * self.group_size)

    def jointly(self, action: Callable[[], T]) -> T:
        return self.everyone.jointly(action)


def is_counted(world: World) -> bool:
    """Whether this rank's samples count. Of a tensor-parallel group, only the first rank's do."""
    return not isinstance(world, _Groups) or world.everyone.rank % world.group_size == 0


def block_of(rank: int, size: int, count: int) -> range:
    """A rank's share of so many items, if each takes neighbours."""
    return range(-(-rank * count // size), -(-(rank + 1) * count // size))


def lay_out(world: World, replicate: int, tensor_parallel: int) -> None:
    """Check that the mesh fits the ranks, and set `world.data` for it."""
    if world.size % (replicate * tensor_parallel):
        raise ConfigError(
            f"distributed.replicate: {replicate} with tensor_parallel: {tensor_parallel} needs a "
            f"multiple of {replicate * tensor_parallel} ranks, but this job has {world.size}. "
            "Lower them, or start more ranks."
        )
    world.data = world if tensor_parallel == 1 else _Groups(world, tensor_parallel)


def _portable(error: Exception, rank: int) -> Exception:
    if isinstance(error, TreadleError):
        return error
    portable = OtherRankError(f"rank {rank} failed with {type(error).__name__}: {error}")
    if (whole := left_state_whole(error)) is not None:
        annotate(portable, f"on rank {rank}", whole)
    return portable


_joined: tuple[Any, World] | None = None


def current() -> World:
    """The ranks that a trainer in this process has joined."""
    is_joined = _joined and _joined[0] is dist.group.WORLD and not _apart
    return _joined[1] if _joined and is_joined else World()


@contextlib.contextmanager
def apart() -> Iterator[World]:
    """Within this block, the rank is a job of its own."""
    _apart.append(None)
    try:
        yield World()
    finally:
        _apart.pop()


def host_group() -> Any:
    """The group for tensors on the CPU, which one that the user made for NCCL cannot carry."""
    return current()._control


def talks_over_gloo() -> bool:
    """Only over gloo does a lost rank raise an error in the others. NCCL's watchdog ends them."""
    return dist.get_backend() == "gloo"


def is_lost_rank(error: BaseException) -> bool:
    """Whether a collective has failed for want of a rank. Gloo raises a plain RuntimeError."""
    signs = ("gloo/transport/", "gloo\\transport\\", "Connection closed by peer")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def unless_lost() -> Iterator[None]:
    """Put off the error of a lost rank until the next collective.

    This is for a collective that would leave the state half done if it raised.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        current()._lost = error


def raise_if_lost() -> None:
    """Raise an error that was put off.

    Another rank may still wait in the collective that failed, so a new collective could hang.
    """
    if (error := current()._lost) is not None:
        raise error


def before_fork() -> None:
    """Let gloo's threads free the last collective's tensors, for which they enter the interpreter.

    Before Python 3.12, a child that is forked just then inherits a held lock, and never starts.
    """
    if sys.version_info < (3, 12) and current().size > 1:
        time.sleep(0.02)


def sum_by_name(world: World, values: dict[str, float]) -> dict[str, float]:
    return dict(zip(values, world.sum(list(values.values())), strict=True))


def start_sum(world: World, values: Sequence[float]) -> Callable[[], list[float]]:
    """`world.sum`, which travels while the caller goes on. The result waits for it."""
    raise_if_lost()
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu") * is_counted(world)
    work = dist.all_reduce(tensor, group=host_group(), async_op=True)

    @functools.cache
    def sums() -> list[float]:
        with waiting:
            work.wait()
        return tensor.tolist()

    return sums


def raise_together(world: World, failure: BaseException | None) -> None:
    """Each rank passes what it has caught, if anything. If any has, all raise."""

    def fail() -> None:
        if failure is not None:
            raise failure

    if world.max([isinstance(failure, Interrupted)])[0]:
        raise Interrupted
    world.jointly(fail)


def local_rank() -> int | None:
    """This process's place on its node, if a launcher started it."""
    value = os.environ.get("LOCAL_RANK") or slurm.environment().get("LOCAL_RANK")
    return None if value is None else int(value)


def join(device: torch.device, timeout_seconds: float) -> World:
    """Use the user's process group, or make one from the launcher's environment."""
    global _joined, _made_group
    timeout = datetime.timedelta(seconds=timeout_seconds)
    if not (dist.is_available() and dist.is_initialized()):
        if "WORLD_SIZE" not in os.environ:
            os.environ.update(slurm.environment())
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return World()
        _start_group(device, timeout)
        _made_group = True
    if _joined is None or _joined[0] is not dist.group.WORLD:
        size = dist.get_world_size()
        control = dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None
        _joined = dist.group.WORLD, World(dist.get_rank(), size, control)
        atexit.register(leave_group)
    return _joined[1]


def _start_group(device: torch.device, timeout: datetime.timedelta) -> None:
    if missing := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if n not in os.environ]:
        raise ConfigError(
            f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the script with torchrun "
            "or srun, or unset WORLD_SIZE."
        )
    backend = backend_for(device)
    os.environ.setdefault("USE_LIBUV", str(int(HAS_LIBUV)))
    with waiting:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
        if backend != "gloo" and _shares_devices(store, rank, size, devices.identity(device)):
            backend = "gloo"  # NCCL refuses that.
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _shares_devices(store: Any, rank: int, size: int, identity: str | None) -> bool:
    store.set(f"device/{rank}", f"{platform.node()}/{identity or uuid.uuid4()}")
    return len({bytes(store.get(f"device/{other}")) for other in range(size)}) < size


def backend_for(device: torch.device) -> str:
    usual = dist.Backend.default_device_backend_map.get(device.type)
    if device.type == "cpu" or (device.type == "cuda" and not dist.is_nccl_available()):
        return "gloo"
    if usual in (None, "gloo"):
        raise ConfigError(
            f"several ranks cannot train on {device.type}, which has no distributed back end. "
            "Set device: cpu, or start one process."
        )
    return f"cpu:gloo,{device.type}:{usual}"


def _fresh_prefix(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A name for this attempt's keys, which all ranks learn from rank 0.

    torchrun's store outlives a restart, and still holds the addresses of the dead ranks. Its
    count of restarts will not do as the name, since nodes can disagree on that.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/hello/{rank}", token)
        prefix: str = store.get(f"treadle/reply/{token}").decode()
        store.set(f"{prefix}/ready/{rank}", "")
        return prefix
    late, deadline = set(range(1, size)), time.monotonic() + timeout.total_seconds()
    while late := {other for other in late if not store.check([f"{token}/ready/{other}"])}:
        if time.monotonic() > deadline:
            raise TreadleError(f"rank(s) {listing(sorted(late))} did not start within {timeout}.")
        for other in late:  # A greeting may be a dead rank's, and is then replaced later.
            store.set(f"treadle/reply/{store.get(f'treadle/hello/{other}').decode()}", token)
        time.sleep(0.01)
    return token


def leave_group() -> None:
    """Close the groups that we made. After a failure, exiting is the quicker way to tell peers.

    A gloo thread needs the GIL to free its last tensor, and aborts the process if the interpreter
    has ended by then. So the threads get a moment, and are then ended with their group.
    """
    global _joined, _made_group
    if _joined is None or hasattr(sys, "last_value"):
        return
    time.sleep(0.1)
    default, world = _joined
    if default is dist.group.WORLD and (_made_group or world._control is not None):
        dist.destroy_process_group(None if _made_group else world._control)
    if not backends.torch_is_at_least(2, 13):
        # The group's destructor waits for the threads while it holds the GIL.
        _never_freed.append((default, world._control))
    _joined, _made_group, world._control = None, False, None
