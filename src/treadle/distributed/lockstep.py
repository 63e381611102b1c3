"""Notices the collectives that the user's own code calls, since those hang if a rank is idle."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from treadle.system.snapshot import Snapshot

_NAMES = "allreduce allgather _allgather_base all_gather_single alltoall alltoall_base barrier"
_NAMES += (
    " broadcast gather reduce reduce_scatter _reduce_scatter_base reduce_scatter_single scatter"
)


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
