"""Autocast, with the same results on every device and without its cache's silent fault."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from treadle.data.batches import map_tensors
from treadle.system import backends, torch_private

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CASTING_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.RNNCell, nn.GRUCell, nn.LSTMCell),
)
_TRANSFORMS = [f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")]
_TRANSFORMS += ["fft_hfft", "fft_ihfft", "view_as_complex", "polar"]


def autocast(
    device: torch.device, precision: str, modules: Iterable[nn.Module]
) -> Callable[[], AbstractContextManager[Any]]:
    """Gives the context for a forward pass, in which those of `modules` that recur are cast once.

    Autocast's cache is off otherwise: it would hand a cast that was made under no_grad to a later
    forward, which would then give that weight no gradient.
    """
    if precision not in DTYPES or device.type == "meta":  # Autocast does not know that device.
        return contextlib.nullcontext
    layers = [m for m in modules if type(m) in _CASTING_LAYERS and "forward" not in vars(m)]

    @contextlib.contextmanager
    def region() -> Iterator[None]:
        watched = layers if torch.is_grad_enabled() else []
        called: set[int] = set()
        for layer in watched:
            vars(layer)["forward"] = functools.partial(_forward, layer, called)
        try:
            with torch.autocast(device.type, DTYPES[precision], cache_enabled=False):
                yield
        finally:
            for layer in watched:
                vars(layer).pop("forward", None)

    return region


def _forward(layer: nn.Module, called: set[int], *arguments: Any, **options: Any) -> Any:
    """Backward keeps each cast, so a layer that is called again and again shares one."""
    if torch.compiler.is_compiling():
        return type(layer).forward(layer, *arguments, **options)
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(id(layer) in called and torch.is_grad_enabled())
    called.add(id(layer))
    try:
        return type(layer).forward(layer, *arguments, **options)
    finally:
        torch.set_autocast_cache_enabled(before)


@contextlib.contextmanager
def fp32_transforms(device: torch.device, precision: str) -> Iterator[None]:
    """Have an accelerator's autocast run Fourier transforms in fp32, as the CPU's does.

    In bf16 there are no such kernels, and in fp16 only for sizes that are powers of two.
    """
    if precision not in DTYPES or not backends.is_accelerator(device):
        yield
        return

    def in_fp32(name: str, *arguments: Any, **options: Any) -> Any:
        wide = map_tensors(lambda t: t.float() if t.dtype in DTYPES.values() else t, arguments)
        with torch.autocast(device.type, DTYPES[precision], enabled=False):
            return getattr(torch.ops.aten, name).default(*wide, **options)

    kernels = {name: functools.partial(in_fp32, name) for name in _TRANSFORMS}
    with torch_private.autocast_kernels(device.type, kernels):
        yield
