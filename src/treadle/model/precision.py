"""Mixed precision: autocast, and 32 bits for the 16-bit parameters that are trained."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import ConfigError
from treadle.system import backends, torch_private
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import buffer_names, is_sharded
from treadle.system.trees import map_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TRANSFORMS = [f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")]
_TRANSFORMS += ["fft_hfft", "fft_ihfft", "view_as_complex", "polar"]
#: A module keeps under this name the precision that each of its widened tensors had. The mark
#: outlasts the trainer.
_MARK = "_treadle_widened"
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def autocast(
    device: torch.device, precision: str, may_cache: bool
) -> Callable[[], AbstractContextManager[Any]]:
    """Return what makes the context for a forward pass.

    With the cache, a weight that recurs is cast once.
    """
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


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _NAMES


def widen(modules: Iterable[nn.Module], params: Iterable[Tensor]) -> None:
    """Give 16-bit parameters 32 bits.

    The rest of their layers follow, as do all norms, whose kernels refuse a wider input.
    """
    if not (chosen := {id(param) for param in params if is_narrow(param)}):
        return
    for module in modules:
        params_by_name = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        is_norm = "Norm" in type(module).__name__ and not any(
            map(is_sharded, params_by_name.values())
        )
        names = [name for name, param in params_by_name.items() if is_norm or id(param) in chosen]
        for name in names + (buffer_names(module) if names or is_norm else []):
            tensor = getattr(module, name)
            if tensor is not None and is_narrow(tensor) and is_sharded(tensor):
                raise ConfigError(
                    "a 16-bit parameter was thawed after the model was sharded, and its updates "
                    "would round to nothing. Build it in fp32, or set precision: bf16-true."
                )
            if tensor is not None and is_narrow(tensor):
                vars(module).setdefault(_MARK, {})[name] = _NAMES[tensor.dtype]
                tensor.data = tensor.data.float()


def make_bf16(model: nn.Module) -> None:
    """Cast the parameters to bf16, with the buffers of their own layers.

    Other buffers, such as angles, need fp32.
    """
    for module in model.modules():
        params = list(module.parameters(recurse=False))
        for tensor in [*params, *(module.buffers(recurse=False) if params else ())]:
            if tensor.dtype == torch.float32:
                tensor.data = tensor.data.bfloat16()


def widened(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The precisions that they had, by their names within these modules."""
    return {
        f"{path}.{name}": precision
        for path, module in modules.items()
        for name, precision in vars(module).get(_MARK, {}).items()
        if getattr(getattr(module, name, None), "dtype", None) == torch.float32
    }


def narrow_again(modules: Mapping[str, nn.Module], names: Collection[str]) -> None:
    for name, precision in widened(modules).items():
        path, _, key = name.rpartition(".")
        if name in names and not is_sharded(tensor := getattr(modules[path], key)):
            tensor.data = tensor.data.to(DTYPES[precision])


def undoing_widening(modules: Mapping[str, nn.Module]) -> Snapshot:
    """Restoring it narrows whatever has been widened since."""
    before = widened(modules).keys()
    return Snapshot().on_restore(lambda: narrow_again(modules, widened(modules).keys() - before))
