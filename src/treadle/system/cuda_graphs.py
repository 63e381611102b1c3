"""Every call that recording a CUDA graph takes. Their order matters."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """A run's graphs share its stream and its memory, so a replay overwrites others' results."""

    def __init__(self, device: torch.device) -> None:
        self._cuda, self._device = getattr(torch, device.type), device
        self._stream = self._cuda.Stream()
        self.is_recording = False
        #: Those that may be replayed.
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """For real passes. Autograd remembers their stream, and may not use the default one."""
        usual = self._cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with self._cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, function: Callable[[], T]) -> tuple[Any, T]:
        """Runs its Python and none of its kernels. If that fails, all graphs are lost."""
        cuda, others = self._cuda, list(self.graphs)
        if not others:  # A pool ends with its last graph.
            self._pool = cuda.graph_pool_handle()
        graph, usual = cuda.CUDAGraph(), cuda.current_stream()
        generator = cuda.default_generators[self._device.index]
        untouched = generator.clone_state()
        self.is_recording = True
        try:
            # thread_local: the loader's pinning thread goes on allocating meanwhile.
            with cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function()
        except BaseException:
            # Torch leaves its stream current, and its generator and the pool recording. The other
            # graphs go on reading the generator's old state, which no seed reaches any more.
            cuda.set_stream(usual)
            generator.graphsafe_set_state(untouched)
            self.graphs.clear()
            raise
        finally:
            self.is_recording = False
        self.graphs.add(graph)
        return graph, result
