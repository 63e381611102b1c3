"""Second models: copies of a module that a step may call, and that no optimiser trains."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.collectives import as_real
from treadle.distributed.stand_ins import whole
from treadle.errors import ConfigError
from treadle.model.modules import unique
from treadle.model.precision import is_narrow
from treadle.system import torch_private
from treadle.system.torch_private import is_sharded, local, own_buffers, own_parameters


@torch.no_grad()
def move_towards(pairs: Iterable[tuple[Tensor, Tensor, bool]], pull: float) -> None:
    """Move averages towards their live tensors.

    Each entry has an average, its live tensor, and whether it is averaged or else copied.
    """
    moving: tuple[list[Tensor], list[Tensor]] = [], []
    copied: tuple[list[Tensor], list[Tensor]] = [], []
    for average, live, averaged in pairs:
        targets, sources = moving if averaged and pull != 1 else copied
        targets.append(as_real(average))
        sources.append(as_real(live if live.dtype == average.dtype else live.to(average.dtype)))
    torch_private.each_by_dtype("lerp_", *moving, pull)
    torch_private.each_by_dtype("copy_", *copied)


class Copy(nn.Module):
    """`module` is the copy itself, whose methods and attributes can be reached through this."""

    #: Checkpoints hold it under a private name too.
    _treadle_saved = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"{type(self).__name__} takes a module, such as self.model.")
        if any(map(is_sharded, model.parameters())):
            raise ConfigError(
                f"{type(self).__name__} cannot copy a model that is sharded already. Make it in "
                "__init__."
            )
        source = torch_private.without_compiled_wrapper(model)
        # An adapter's frozen base is shared.
        base = [p for p in source.parameters() if not p.requires_grad and _has_adapter(source)]
        # A weight that a hook has computed, as spectral norm's does, cannot be copied as it is.
        held = [
            x for module in source.modules() for x in vars(module).values() if isinstance(x, Tensor)
        ]
        memo = {id(x): x.detach().clone() for x in held if not x.is_leaf} | {id(p): p for p in base}
        self.module = copy.deepcopy(source, memo).requires_grad_(False)
        self._treadle_source = (source,)  # The tuple keeps the source from becoming a submodule.
        self._treadle_shared, self._treadle_has_begun = base, False
        self.eval()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.module, name)

    def train(self, mode: bool = True) -> "Copy":
        return super().train(False)

    def named_pairs(self) -> list[tuple[str, Tensor, Tensor]]:
        """Each tensor's name, the copy's own tensor, and the live one that it follows."""
        live, copied = _tensors(self._treadle_source[0]), _tensors(self.module)
        return [(name, x, live[name]) for name, x in copied.items() if live.get(name, x) is not x]

    def _pairs(self, named: list[Any] | None = None) -> Iterator[tuple[Tensor, Tensor, bool]]:
        for _, copied, live in self.named_pairs() if named is None else named:
            if copied.shape != live.shape:  # A buffer that has been filled since.
                copied.data = live.detach().clone()
            is_inexact = copied.is_floating_point() or copied.is_complex()
            is_averaged = is_inexact and isinstance(copied, nn.Parameter)
            if is_sharded(live):
                live = local(live) if is_sharded(copied) else whole(live)
            yield local(copied), live, is_averaged

    def _dtype_for(self, live: Tensor) -> torch.dtype:
        return live.dtype

    def before_placing(self, will_be_sharded: bool) -> None:
        self.stop_sharing(everything=will_be_sharded)
        for _, copied, live in self.named_pairs():
            if copied.dtype != self._dtype_for(live):
                copied.data = copied.data.to(self._dtype_for(live))

    def stop_sharing(self, everything: bool = False) -> None:
        """Give the copy its own values of the shared parameters that have been thawed, before those
        move.
        """
        if parting := {p for p in self._treadle_shared if everything or p.requires_grad}:
            copied = {p: nn.Parameter(p.detach().clone(), requires_grad=False) for p in parting}
            for module in self.module.modules():
                for key, param in list(module.named_parameters(recurse=False)):
                    setattr(module, key, copied.get(param, param))
            self._treadle_shared = [p for p in self._treadle_shared if p not in parting]

    def on_weights_loaded(self, begins_run: bool) -> None:
        if begins_run or not self._treadle_has_begun:
            move_towards(self._pairs(), 1.0)
        self._treadle_has_begun = True

    def after_update(self, stepped: Iterable[Tensor]) -> None:
        """`stepped` are the parameters of the updates that were applied."""


class Frozen(Copy):
    """A copy of a model as the run began, such as the reference policy of DPO.

    Keep it in an attribute of the trainer, and call it in a step as you would call the model. It
    has the weights from after `init_from`, also after a resume, and is always in eval mode.

    Args:
        model: The module to copy. Of a PEFT model, only the adapter is copied.
    """


class Averaged(Copy):
    """A copy of a model that follows its moving average, such as a teacher or a target network.

    Keep it in an attribute of the trainer, and call it in a step as you would call the model. It is
    always in eval mode, and its buffers are copied from the model.

    Args:
        model: The module to follow.
        decay: After each applied update, `copy = decay * copy + (1 - decay) * model`. A hook may
            change the attribute of this name.

    Example:
        ```python
        self.teacher = Averaged(self.model, decay=0.99)
        ```
    """

    def __init__(self, model: nn.Module, decay: float = 0.996) -> None:
        if not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise ConfigError(f"Averaged needs a decay from 0 to 1, not {decay!r}.")
        super().__init__(model)
        self.decay = decay

    def _dtype_for(self, live: Tensor) -> torch.dtype:
        """In 16 bits, a small step towards the weights would round to nothing."""
        if live.requires_grad and is_narrow(live):
            self._treadle_autocast = live.dtype
            return torch.float32
        return live.dtype

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Call the averaged copy with the arguments that the model takes."""
        if (dtype := vars(self).get("_treadle_autocast")) is None:
            return self.module(*arguments, **options)
        with torch.autocast(next(self.parameters()).device.type, dtype):
            return self.module(*arguments, **options)

    def after_update(self, stepped: Iterable[Tensor]) -> None:
        """Move the average on, if the model is among the parameters that were `stepped`."""
        named = self.named_pairs()
        if not {id(live) for _, _, live in named}.isdisjoint(map(id, stepped)):
            move_towards(self._pairs(named), 1 - self.decay)


def among(modules: Iterable[nn.Module]) -> list[Copy]:
    return [module for module in modules if isinstance(module, Copy)]


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Copy) else module


def _tensors(root: nn.Module) -> dict[str, Tensor]:
    """The parameters and the buffers, each under the first of its names."""
    return unique(
        [
            (f"{path}.{name}" if path else name, tensor)
            for path, module in root.named_modules()
            for name, tensor in (*own_parameters(module), *own_buffers(module))
        ]
    )


def _has_adapter(module: nn.Module) -> bool:
    return hasattr(module, "peft_config")


def is_built_alike(first: nn.Module, second: nn.Module) -> bool:
    """Whether two modules are built as a copy is: with separate parameters of the same names and
    shapes.
    """
    ours, theirs = dict(first.named_parameters()), dict(second.named_parameters())
    is_alike = bool(ours) and ours.keys() == theirs.keys()
    return is_alike and all(
        x.shape == theirs[k].shape and x is not theirs[k] for k, x in ours.items()
    )
