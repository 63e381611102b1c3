"""The owner of a run's CUDA graphs, their stream and their pool of memory."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from treadle.system import backends, devices

_MOST_GRAPHS = 128


class Recorder:
    """No graph is ever freed alone: torch would drop the cuBLAS workspace that the others use."""

    def __init__(self, device: torch.device) -> None:
        self._cuda, self._device = getattr(torch, device.type), device
        self._stream = self._cuda.Stream()
        self._pool_bytes, self.is_recording = 0, False
        #: They share their memory, so each replay overwrites the others' results.
        self.graphs: list[Any] = []

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """For eager passes. Autograd remembers their stream, and may not use the default one."""
        usual = self._cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with self._cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def free(self) -> None:
        if self.graphs:
            devices.synchronize(self._device)
            while self.graphs:
                self.graphs.pop().reset()
            self._cuda.empty_cache()  # Nothing else could use the pool's memory.

    def make_room(self) -> None:
        """Eager work cannot use the pool, so free the graphs unless as much again is left."""
        if self.graphs:
            cached = self._cuda.memory_reserved() - self._cuda.memory_allocated() - self._pool_bytes
            if self._cuda.mem_get_info()[0] + cached < self._pool_bytes:
                self.free()

    def record(self, function: Callable[[], None]) -> Any:
        """Runs its Python and none of its kernels, and returns the graph."""
        if not 0 < len(self.graphs) < _MOST_GRAPHS:  # A pool ends with its last graph.
            self.free()
            self._pool, self._pool_bytes = self._cuda.graph_pool_handle(), 0
        cuda, usual = self._cuda, self._cuda.current_stream()
        generator = cuda.default_generators[self._device.index]
        untouched, graph = generator.clone_state(), cuda.CUDAGraph()
        self.graphs.append(graph)
        # thread_local lets the loader's pinning thread go on allocating meanwhile.
        capture = cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with warnings.catch_warnings(), capture, self._recording():
                function()
        except BaseException as error:
            if cuda.current_stream() == usual:
                raise
            # The capture did not end, so torch has left its stream current and its generator
            # recording. The other graphs would go on reading the generator's old state.
            cuda.set_stream(usual)
            generator.graphsafe_set_state(untouched)
            self.free()
            raise error.__context__ or error from None
        return graph

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        cuda, self.is_recording = self._cuda, True
        reserved, mode = cuda.memory_reserved(), cuda.get_sync_debug_mode()
        warnings.simplefilter("ignore")  # The eager pass has given the step's own.
        if not backends.torch_is_at_least(2, 14):  # There a wait would lose the pool for good.
            cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            cuda.set_sync_debug_mode(mode)
            self._pool_bytes += cuda.memory_reserved() - reserved
            self.is_recording = False
