"""Autocast, with the same results on every device and without its cache's silent fault."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from treadle.system import backends, torch_private
from treadle.system.trees import map_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TRANSFORMS = [f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")]
_TRANSFORMS += ["fft_hfft", "fft_ihfft", "view_as_complex", "polar"]


def autocast(
    device: torch.device, precision: str, may_cache: bool
) -> Callable[[], AbstractContextManager[Any]]:
    """Gives the context for a forward pass. With the cache, a weight that recurs is cast once."""
    precision = precision.removesuffix("-true")
    if precision not in DTYPES or device.type == "meta":  # Autocast does not know that device.
        return contextlib.nullcontext
    caches = may_cache and _cached_casts_keep_gradients()
    return functools.partial(torch.autocast, device.type, DTYPES[precision], cache_enabled=caches)


@functools.cache
def _cached_casts_keep_gradients() -> bool:
    """An older torch hands a cast that was made under no_grad to a later forward."""
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=True), torch.enable_grad():
        with torch.no_grad():
            weight.mm(weight)
        return weight.mm(weight).requires_grad


@contextlib.contextmanager
def fp32_transforms(device: torch.device, precision: str) -> Iterator[None]:
    """Have an accelerator's autocast run Fourier transforms in fp32, as the CPU's does.

    In bf16 there are no such kernels, and in fp16 only for sizes that are powers of two.
    """
    precision = precision.removesuffix("-true")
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
