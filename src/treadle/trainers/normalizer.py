"""Per-channel Gaussian statistics of a batch's fields."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.distributed.world import World
from treadle.errors import ConfigError


class Normalizer(nn.Module):
    """Channels are on axis 1. Its buffers are empty until it is fitted or loaded."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.keys = list(keys)
        for key in keys:
            for name in self._names(key):
                self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_saved_fields)  # type: ignore[no-untyped-call]

    @staticmethod
    def _names(key: str) -> tuple[str, str]:
        return f"{key.replace('.', '_')}_mean", f"{key.replace('.', '_')}_std"

    @property
    def fitted(self) -> bool:
        return all(buffer.numel() for buffer in self.buffers())

    def adopt(self, saved: Mapping[str, Tensor]) -> None:
        """Take from a state dict those statistics that are still missing."""
        for name, buffer in dict(self.named_buffers()).items():
            if name in saved and not buffer.numel():
                setattr(self, name, saved[name].to(buffer.device))

    def fit(self, numbered: Iterable[tuple[int, Mapping[str, Tensor]]], world: World) -> None:
        """Batches are merged in their own order, so the number of ranks changes no bit."""
        own = [(n, {key: _moments(fields[key]) for key in self.keys}) for n, fields in numbered]
        everyones = [entry for theirs in world.gather(own) for entry in theirs]
        if not everyones:
            raise ConfigError("train_loader is empty, so there is nothing to normalize by.")
        everyones.sort(key=lambda entry: entry[0])
        for key in self.keys:
            mean, std = _merge([moments[key] for _, moments in everyones])
            if not std.isfinite().all():
                raise ConfigError(f"cannot normalize '{key}': the training data has NaN or inf.")
            self.adopt(dict(zip(self._names(key), (mean, std), strict=True)))

    def _statistics(self, key: str, field: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = (self.get_buffer(name) for name in self._names(key))
        if field.ndim < 2 or field.shape[1] != len(mean):
            raise ConfigError(
                f"'{key}' was normalized with {len(mean)} channel(s) on axis 1, but now has shape "
                f"{tuple(field.shape)}."
            )
        shape = (-1,) + (1,) * (field.ndim - 2)
        return mean.view(shape), std.view(shape)

    def encode(self, key: str, field: Tensor) -> Tensor:
        if not hasattr(self, self._names(key)[0]):
            return field
        mean, std = self._statistics(key, field)
        return (field.to(torch.promote_types(field.dtype, mean.dtype)) - mean) / std

    def decode(self, key: str, field: Tensor) -> Tensor:
        if not hasattr(self, self._names(key)[0]):
            return field
        mean, std = self._statistics(key, field)
        return field * std + mean


def _take_saved_fields(
    normalizer: Normalizer, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """Without keys of its own, it normalises whatever the weights were trained with."""
    for name, saved in state.items() if not normalizer.keys else ():
        if name.startswith(prefix) and not hasattr(normalizer, name.removeprefix(prefix)):
            normalizer.register_buffer(name.removeprefix(prefix), saved.clone())


class _Moments(NamedTuple):
    values_per_channel: int
    mean: Tensor
    variance: Tensor
    dtype: torch.dtype


def _moments(field: Tensor) -> _Moments:
    if field.ndim < 2:
        raise ConfigError(f"normalize needs (batch, channel, ...), but got {tuple(field.shape)}.")
    wide = field.cpu().to(torch.promote_types(field.dtype, torch.float64))
    variance, mean = torch.var_mean(wide.transpose(0, 1).flatten(1), 1, correction=0)
    return _Moments(field.numel() // field.shape[1], mean, variance, field.dtype)


def _merge(parts: Sequence[_Moments]) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of all parts together."""
    counts, means, variances, dtypes = zip(*parts, strict=True)
    share = torch.tensor(counts, dtype=torch.float64)[:, None] / sum(counts)
    mean = (share * torch.stack(means)).sum(0)
    spread = torch.stack(variances) + (torch.stack(means) - mean).abs().square()
    std = (share * spread).sum(0).sqrt()
    std = torch.where(std <= 1e-12 * mean.abs(), 1, std)  # A constant channel is only centred.
    dtype = torch.promote_types(dtypes[0], torch.float32)
    return mean.to(dtype), std.to(dtype.to_real())
