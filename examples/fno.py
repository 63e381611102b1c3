"""A small Fourier neural operator, and random fields to feed it."""

import torch
import torch.nn.functional as F
from torch import nn


class SpectralConv(nn.Module):
    """Mixes channels within each of the lowest Fourier modes, in one or two dimensions."""

    def __init__(self, width, modes, d):
        super().__init__()
        self.modes, self.axes = modes, tuple(range(-d, 0))
        kept = (2 * modes,) * (d - 1) + (modes,)
        self.weight = nn.Parameter(torch.randn(width, width, *kept, dtype=torch.cfloat) / width)

    def forward(self, x):
        spectrum = torch.fft.rfftn(x.float(), dim=self.axes, norm="forward")
        # The last axis has no negative frequencies. The other has both kinds.
        both = torch.arange(-self.modes, self.modes, device=x.device)
        low = (..., *[both] * (len(self.axes) - 1), slice(self.modes))
        mixed = torch.zeros_like(spectrum)
        mixed[low] = torch.einsum("bi...,io...->bo...", spectrum[low], self.weight)
        return torch.fft.irfftn(mixed, x.shape[2:], self.axes, norm="forward")


class FNO(nn.Module):
    """With `coordinates`, it can tell where it is in a domain that is not periodic."""

    def __init__(self, d, width=20, modes=6, layers=3, coordinates=False):
        super().__init__()
        conv = {1: nn.Conv1d, 2: nn.Conv2d}[d]
        self.coordinates = coordinates
        self.lift = conv(1 + d * coordinates, width, 1)
        self.spectral = nn.ModuleList(SpectralConv(width, modes, d) for _ in range(layers))
        self.local = nn.ModuleList(conv(width, width, 1) for _ in range(layers))
        self.project = nn.Sequential(conv(width, 2 * width, 1), nn.GELU(), conv(2 * width, 1, 1))

    def forward(self, x):
        if self.coordinates:
            axes = [torch.arange(n, device=x.device) / n for n in x.shape[2:]]
            grid = torch.stack(torch.meshgrid(*axes, indexing="ij"))
            x = torch.cat([x, grid.expand(len(x), *grid.shape)], 1)
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = F.gelu(spectral(x) + local(x))
        return self.project(x)


def random_fields(count, shape, length):
    """Smooth periodic fields with mean 0 and variance 1. `length` is their correlation length."""
    axes = tuple(range(1, len(shape) + 1))
    waves = torch.meshgrid(*[torch.fft.fftfreq(n, 1 / n) for n in shape], indexing="ij")
    squared = sum(wave.square() for wave in waves)
    damping = (1 + (2 * torch.pi * length) ** 2 * squared) ** -1.5 * (squared > 0)
    noise = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    fields = torch.fft.ifftn(torch.fft.fftn(noise, dim=axes) * damping, dim=axes).real
    return fields / fields.std()
