"""`activation_checkpointing`: backward runs a block's forward again, in place of keeping it."""

import contextlib
import functools
import random
import types
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.errors import ConfigError
from treadle.system import blocks
from treadle.system.snapshot import Snapshot


def switch_on(model: nn.Module, choice: bool | list[str]) -> Snapshot:
    """The snapshot switches it off."""
    undo = Snapshot()
    for module in model.modules():  # A second forward would add to transformers' cache again.
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            undo.attributes([(config, "use_cache")])
            vars(config)["use_cache"] = False
    if isinstance(choice, list):
        for block in blocks.find(model, choice, "activation_checkpointing").values():
            undo.entry(vars(block), "forward")
            block.forward = _wrapped(block, vars(block).get("forward"))
    elif not _use_own_switch(model, undo):
        undo.restore()
        raise ConfigError(
            f"activation_checkpointing: true needs a model with a switch for it, and "
            f"{type(model).__name__} has none. List its blocks' classes or paths, as in [Block]."
        )
    return undo


def _use_own_switch(model: Any, undo: Snapshot) -> bool:
    """Use the switch of transformers, diffusers or timm, in the model or in its outermost parts
    that have one.
    """
    # Transformers is renaming its switch.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if getattr(model, f"is_{kind}_checkpointing", False):
        return True
    if getattr(model, "supports_gradient_checkpointing", False):
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
        undo.on_restore(getattr(model, f"{kind}_checkpointing_disable"))
    elif hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
        undo.on_restore(model.disable_gradient_checkpointing)
    elif hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing(True)
        undo.on_restore(model.set_grad_checkpointing, False)
    else:
        return any([_use_own_switch(child, undo) for child in model.children()])
    return True


def _wrapped(block: nn.Module, own_forward: Any) -> Any:
    @functools.wraps(type(block).forward)
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        inner = functools.partial(
            own_forward or types.MethodType(type(self).forward, self), **options
        )
        if not torch.is_grad_enabled():
            return inner(*arguments)
        more: Any = {} if torch.compiler.is_compiling() else {"context_fn": lambda: _contexts(self)}
        return checkpoint(inner, *arguments, use_reentrant=False, **more)

    return types.MethodType(forward, block)  # A copy of the block then gets its own.


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    """The second forward finds what the first did, and its writes to buffers are dropped."""
    buffers = [
        (m, k, x.clone()) for m in block.modules() for k, x in m.named_buffers(recurse=False)
    ]
    return contextlib.nullcontext(), _AsBefore(buffers, random.getstate())


class _AsBefore:
    """Gives a second forward the buffers and draws of the first.

    It can be entered again, as a double backward does.
    """

    def __init__(self, buffers: list[tuple[nn.Module, str, torch.Tensor]], drawn: Any) -> None:
        self._buffers, self._drawn = buffers, drawn

    def __enter__(self) -> None:
        self._undo = Snapshot().attributes((module, key) for module, key, _ in self._buffers)
        self._undo.on_restore(random.setstate, random.getstate())
        random.setstate(self._drawn)
        for module, key, values in self._buffers:
            setattr(module, key, values.clone())

    def __exit__(self, *exception: object) -> None:
        self._undo.restore()
