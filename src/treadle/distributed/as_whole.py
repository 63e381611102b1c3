"""Lets code that was written for whole tensors initialise sharded ones.

On a DTensor, `normal_` gives every shard the same numbers or every replica other ones, and
`weight[0].zero_()` writes to a copy. So each call gets its one tensor whole, and each rank keeps
its share of the outcome. The weights are then those of one process, on any mesh.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.distributed.stored import share_of, whole
from treadle.system.torch_private import is_sharded, local
from treadle.system.trees import leaves, map_leaves

# These need no values, or give another name for the same shards.
_PASSED_ON = {
    *("size", "dim", "numel", "stride", "__len__", "__hash__", "element_size"),
    *("is_floating_point", "is_complex", "requires_grad_", "detach", "__get__", "__set__"),
}


class AsWhole(TorchFunctionMode):
    """All ranks must run the same code under it."""

    def __init__(self) -> None:
        super().__init__()
        #: The shards that each whole tensor's storage stands for, while any view of it lives.
        self._open: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if (func.__name__, attribute) == ("__set__", "data") and is_sharded(args[0]):
            func = Tensor.copy_
        if func.__name__ in _PASSED_ON and attribute not in ("T", "mT", "real", "imag"):
            return func(*args, **kwargs)
        args, kwargs = map_leaves(self._whole, (args, kwargs))
        result = func(*args, **kwargs)
        for leaf in leaves((args, kwargs)):
            if type(leaf) is Tensor and leaf.layout == torch.strided:
                self._write_back(leaf.untyped_storage())
        return result

    def _whole(self, leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        for storage, shards in self._open.items():
            if local(shards).untyped_storage() is local(leaf).untyped_storage():
                return _view(storage, leaf)
        found = whole(leaf).clone(memory_format=torch.contiguous_format)
        self._open[found.untyped_storage()] = leaf
        return found

    def _write_back(self, storage: Any) -> None:
        if (shards := self._open.get(storage)) is not None:
            local(shards).detach().copy_(local(share_of(_view(storage, shards), shards)))


def _view(storage: Any, like: Tensor) -> Tensor:
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(storage).view(like.shape)
