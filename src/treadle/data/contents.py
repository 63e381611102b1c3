"""Tells whether a hook has changed a dataset, of which workers hold an earlier copy."""

import pickle
import sys
import types
import zlib
from typing import Any

import torch

from treadle.system import torch_private

_MOST_BYTES = 2**24


class _Checksum:
    value = size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_BYTES:
            raise OverflowError
        self.value = zlib.crc32(data, self.value)


class _Describer(pickle.Pickler):
    """It also follows code to the class attributes, closures and globals that it may read."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_small = value.nbytes < _MOST_BYTES // 4
            return tuple, ([value.numpy(force=True) if is_small else torch_private.version(value)],)
        if isinstance(value, types.ModuleType | staticmethod | classmethod | property):
            return int, (id(value),)
        if not isinstance(value, type | types.FunctionType):
            return NotImplemented
        if (value.__module__ or "").partition(".")[0] in _SETTLED:
            is_importable = "<" not in value.__qualname__
            return NotImplemented if is_importable else (int, (id(value),))
        if isinstance(value, type):
            own = [x for name, x in vars(value).items() if name not in _BOOKS]
            return int, (id(value),), [*own, *value.__bases__]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return (
            int,
            (id(value),),
            [*named, *(cell.cell_contents for cell in value.__closure__ or ())],
        )


_SETTLED = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "PIL", "treadle"}
_BOOKS = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__")


def checksum_of(*parts: Any) -> int | None:
    """None if there is no telling, or if that would take longer than starting workers."""
    try:
        _Describer(total := _Checksum(), pickle.HIGHEST_PROTOCOL).dump(parts)
    except Exception:
        return None
    return total.value
