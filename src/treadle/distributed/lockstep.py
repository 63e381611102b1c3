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


class AloneError(Exception):
    """Raised in place of a collective that some rank will not join."""


def watching_collectives(note: Callable[[], None], is_alone: bool) -> Snapshot:
    """Until the snapshot is restored. All of torch's functions go through a group's methods."""
    group, thread = dist.ProcessGroup, threading.current_thread()
    names = [name for name in _NAMES.split() if name in vars(group)]
    undo = Snapshot()

    def watched(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is thread:
            note()
            if is_alone:
                raise AloneError
        return method(*arguments, **options)

    for name in names:
        undo.on_restore(setattr, group, name, vars(group)[name])
        setattr(group, name, functools.partialmethod(_call, watched, getattr(group, name)))
    return undo


def _call(group: Any, watched: Callable[..., Any], method: Any, *rest: Any, **options: Any) -> Any:
    return watched(method, group, *rest, **options)
