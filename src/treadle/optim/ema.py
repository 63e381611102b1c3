"""An exponential moving average of a module's weights."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.config.options import EmaConfig
from treadle.distributed.collectives import as_real, checksum, local


class Ema:
    """Averages `part`, which is `model` or one of its submodules. Keys are the model's."""

    def __init__(self, config: EmaConfig, model: nn.Module, part: nn.Module) -> None:
        self._config = config
        prefix = next(name for name, module in model.named_modules() if module is part)
        self._part, self._prefix = part, f"{prefix}." if prefix else ""
        self._updates = 0
        self._average: dict[str, Tensor] = {}
        self._slots: list[tuple[dict[str, Any], str, str, bool]] = []
        self._aliases: dict[str, str] = {}
        self._sealed: list[int] = []
        self.restart()

    def restart(self, only: Collection[str] | None = None) -> None:
        """Begin from the live weights. A buffer that is still to be filled is left to itself."""
        self._average, self._slots, self._aliases = {}, [], {}
        first_names: dict[int, str] = {}
        for path, module in self._part.named_modules(remove_duplicate=False):
            homes: list[dict[str, Any]] = [module._parameters, module._buffers]
            for home in homes:
                for key, tensor in home.items():
                    name = self._prefix + (f"{path}.{key}" if path else key)
                    unfilled = tensor is None or not tensor.numel() or (only and name not in only)
                    if unfilled or key in module._non_persistent_buffers_set:
                        continue
                    self._aliases[name] = first_names.setdefault(id(tensor), name)
                    if self._aliases[name] == name:
                        self._add(home, key, name, is_buffer=home is module._buffers)

    def _add(self, home: dict[str, Any], key: str, name: str, is_buffer: bool) -> None:
        tensor = home[key].detach()
        averaged = (tensor.is_floating_point() or tensor.is_complex()) and (
            not is_buffer or self._config.buffers == "average"
        )
        # In 16 bits, a small step towards the weights would round to nothing.
        dtype = torch.promote_types(tensor.dtype, torch.float32) if averaged else tensor.dtype
        self._average[name] = tensor.to(dtype, copy=True)
        self._slots.append((home, key, name, averaged))

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor, bool]]:
        for home, key, name, averaged in self._slots:
            yield local(self._average[name]), local(home[key]), averaged

    @torch.no_grad()
    def update(self, step: int, batch: int, samples: int) -> None:
        """Call after a real update. `step` and `samples` include it."""
        config = self._config
        if step > config.start:
            self._updates += 1
            if self._updates % config.every:
                return
        decay = self._decay(batch, samples) ** config.every if step > config.start else 0.0
        moving: tuple[list[Tensor], list[Tensor]] = [], []
        copied: tuple[list[Tensor], list[Tensor]] = [], []
        for average, live, averaged in self._pairs():
            targets, sources = moving if averaged and decay else copied
            targets.append(as_real(average))
            sources.append(as_real(live if live.dtype == average.dtype else live.to(average.dtype)))
        if moving[0]:
            torch._foreach_lerp_(*moving, 1 - decay)
        if copied[0]:
            torch._foreach_copy_(*copied)

    def _decay(self, batch: int, samples: int) -> float:
        config = self._config
        if config.half_life is None:
            decay = 0.999 if config.decay is None else config.decay
        else:
            ramp = config.rampup * samples if config.rampup else config.half_life
            decay = 0.5 ** (batch / max(min(config.half_life, ramp), 1e-8))
        if config.start > 0 if config.warmup is None else config.warmup:
            decay = min(decay, (1 + self._updates) / (10 + self._updates))
        return decay

    @torch.no_grad()
    def copy_back(self) -> None:
        for average, live, _ in self._pairs():
            live.copy_(average)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the module itself, so compiled code and references see it."""
        live = [tensor.detach().clone() for _, tensor, _ in self._pairs()]
        try:
            self.copy_back()
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_([tensor for _, tensor, _ in self._pairs()], live)

    def seal(self) -> None:
        """Note the live weights that this average belongs with, when training ends."""
        self._sealed = self._checksums()

    def outdated(self) -> bool:
        return self._sealed != self._checksums()

    def _checksums(self) -> list[int]:
        return [0 if live.is_meta else int(checksum(live)) for _, live, _ in self._pairs()]

    def weights(self) -> dict[str, Tensor]:
        return {name: self._average[first] for name, first in self._aliases.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self._updates = state["updates"]
        self.restart(only=weights)  # Restoring the model may have filled a buffer.
        for name, average in self._average.items():
            local(average).copy_(local(weights[name]))
