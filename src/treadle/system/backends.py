"""What a device's back end offers. Anything may be missing, and Treadle then does without."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def torch_is_at_least(major: int, minor: int) -> bool:
    """A pre-release, such as NVIDIA's 2.13.0a0, counts as its release."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (major, minor)


@functools.cache
def accelerator() -> torch.device | None:
    """The kind that this torch was built for or that a plug-in has added, available or not."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # Torch 2.6 says so if there is none.
        return None


def is_accelerator(device: torch.device) -> bool:
    """Whether its work is queued, so that the host can go on meanwhile."""
    return device.type not in ("cpu", "meta")


def lookup(device: torch.device, name: str) -> Any:
    """An attribute of an accelerator's module, such as `torch.cuda`, or None."""
    module = getattr(torch, device.type, None) if is_accelerator(device) else None
    return getattr(module, name, None)


def call(device: torch.device, name: str, *arguments: Any) -> Any:
    function = lookup(device, name)
    return function(*arguments) if function else None


def works(attempt: Callable[[], object]) -> bool:
    try:
        return bool(attempt())
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False


@functools.cache
def has_float64(device: torch.device) -> bool:
    return works(
        lambda: torch.ones(1, dtype=torch.float64, device=device).sum().is_floating_point()
    )


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


@functools.cache
def takes_over_tensors(device: torch.device) -> bool:
    """Whether a tensor can move there from the CPU and stay the same object."""

    def attempt() -> bool:
        torch.ones(1, device="cpu").data = torch.ones(1, device=device)
        return True

    return works(attempt)


def has_streams(device: torch.device) -> bool:
    return all(lookup(device, name) for name in ("Stream", "stream", "current_stream"))


@functools.cache
def has_pinning(device: torch.device) -> bool:
    """Whether copies to and from pinned memory can be queued on one of its streams."""
    return has_streams(device) and works(
        lambda: torch.ones(1, device="cpu").pin_memory().is_pinned()
    )


def generator_state(device: torch.device) -> torch.Tensor | None:
    state: torch.Tensor | None = call(device, "get_rng_state", device)
    return state
