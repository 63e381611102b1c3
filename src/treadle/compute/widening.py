"""Gives trained 16-bit parameters 32 bits, since in 16 a small update rounds to nothing."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from treadle.compute.precision import DTYPES
from treadle.errors import ConfigError
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import buffer_names, is_sharded

#: On a module: the precision that each of its widened tensors had. It outlasts the trainer.
_MARK = "_treadle_widened"
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _NAMES


def widen(modules: Iterable[nn.Module], params: Iterable[Tensor]) -> None:
    """With the rest of their layers, and all norms, whose kernels refuse a wider input."""
    if not (chosen := {id(param) for param in params if is_narrow(param)}):
        return
    for module in modules:
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        is_norm = "Norm" in type(module).__name__ and not any(map(is_sharded, own.values()))
        names = [name for name, param in own.items() if is_norm or id(param) in chosen]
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
    """Its parameters, with the buffers of their own layers. Others, such as angles, need fp32."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        for tensor in [*own, *(module.buffers(recurse=False) if own else ())]:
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


def undoing(modules: Mapping[str, nn.Module]) -> Snapshot:
    """Restoring it narrows whatever has been widened since."""
    before = widened(modules).keys()
    return Snapshot().on_restore(lambda: narrow_again(modules, widened(modules).keys() - before))
