"""Starts ranks on this machine without torchrun."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.distributed.world import HAS_LIBUV, OtherRankError, leave_group
from treadle.errors import ConfigError, TreadleError
from treadle.system.signals import Signals, end_with_parent

T = TypeVar("T")
#: How long the others get to end, by what has become of a rank. They save if it has died.
_GRACE_SECONDS = {"raised": 2, "exited": 2, "died": 30}


def launch(fn: Callable[..., T], n: int, *args: Any) -> T:
    """Run a function on several ranks of this machine. If one rank fails, the others are ended.

    The ranks are new interpreters, so a script must call this under `if __name__ == "__main__":`.

    Args:
        fn: A function that can be imported.
        n: The number of ranks.
        *args: The function's arguments.

    Returns:
        What the function has returned on rank 0.
    """
    if not isinstance(n, int) or n < 1:
        raise ConfigError(f"launch needs 1 or more ranks, but got {n!r}.")
    try:
        work = pickle.dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"launch cannot send {fn!r} and its arguments to other processes ({error}). "
            "Define the function at the top level of a module."
        ) from None
    # Holding the store here leaves no moment in which another program could take its port.
    store = dist.TCPStore(
        "127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=HAS_LIBUV
    )
    context = multiprocessing.get_context("spawn")
    ranks: dict[Any, Any] = {}
    signals = Signals(launched=False)
    try:
        with signals.watching():
            for rank in range(n):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (work, rank, n, store.port, sender)
                ranks[receiver] = context.Process(target=_run_rank, args=arguments)
                ranks[receiver].start()
                sender.close()
            result: T = _collect(ranks, signals)
            for process in ranks.values():
                process.join()
            return result
    finally:
        for process in ranks.values():
            if process.pid is not None:
                process.kill()
                process.join()


def _collect(ranks: dict[Any, Any], signals: Signals) -> Any:
    outcomes: dict[int, tuple[str, Any]] = {}
    pending = {receiver: rank for rank, receiver in enumerate(ranks)}
    forwarded, deadline = False, float("inf")
    while pending and time.monotonic() < deadline:
        if signals.received and not forwarded:
            forwarded = True
            for receiver in pending:
                os.kill(ranks[receiver].pid, signals.received)
        multiprocessing.connection.wait(list(pending), timeout=0.1)
        for receiver in list(pending):
            # A rank's loader workers hold its pipe open, so its death is asked about.
            alive = ranks[receiver].is_alive()
            if receiver.poll() or not alive:
                outcome = outcomes[pending.pop(receiver)] = _receive(receiver, ranks[receiver])
                if outcome[0] != "returned" and deadline == math.inf:
                    deadline = time.monotonic() + _GRACE_SECONDS[outcome[0]]
    for wanted in ("died", "raised"):
        # The others fail in turn when they lose their peer, so the earliest is the cause.
        if failed := sorted((o[1], rank) for rank, o in outcomes.items() if o[0] == wanted):
            (_, text), rank = failed[0]
            raise TreadleError(f"rank {rank} {text}")
    for kind, value in outcomes.values():
        if kind == "exited":
            raise KeyboardInterrupt if value == 128 + signal.SIGINT else SystemExit(value)
    return outcomes[0][1]


def _receive(receiver: Any, process: Any) -> Any:
    with contextlib.suppress(EOFError):
        if receiver.poll():
            return pickle.loads(receiver.recv_bytes())
    process.join()
    return "died", (0.0, f"died with exit status {process.exitcode}.")


def _run_rank(work: bytes, rank: int, size: int, port: int, sender: Any) -> None:
    end_with_parent()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    try:
        fn, args = pickle.loads(work)
        result = fn(*args)
        message = pickle.dumps(("returned", result if rank == 0 else None))
        leave_group()
    except KeyboardInterrupt:
        message = pickle.dumps(("exited", 128 + signal.SIGINT))
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        message = pickle.dumps(("exited", status))
    except Exception as error:
        when = math.inf if isinstance(error, OtherRankError) else time.time()
        message = pickle.dumps(("raised", (when, f"failed:\n\n{traceback.format_exc()}")))
    sender.send_bytes(message)
