"""The random generators that datasets, samplers and transforms keep for themselves."""

import functools
import pickle
import random
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_OPAQUE = (torch.Tensor, np.ndarray, str, bytes, int, float, type, types.ModuleType)
_DEPTH, _MOST_ENTRIES = 6, 64


def find(owners: Sequence[Any]) -> dict[tuple[int, str], Any]:
    """By the owner's place and the path from it. They may lie within a list of transforms."""
    seen = set(map(id, owners))
    return {
        (index, path): generator
        for index, owner in enumerate(owners)
        for path, generator in _search(owner, "", _DEPTH, seen)
    }


def _search(node: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if type(node) in (list, tuple, dict):
        entries = node if type(node) is dict else dict(enumerate(node[: _MOST_ENTRIES + 1]))
        entries = entries if len(entries) <= _MOST_ENTRIES else {}
    else:
        classes = [cls for cls in type(node).__mro__ if not _is_library(cls.__module__)]
        shared = {
            k: x for cls in classes for k, x in vars(cls).items() if _is_generator(x.__class__)
        }
        entries = shared | dict(getattr(node, "__dict__", {}))
    for name, value in entries.items():
        if value is None or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if _is_generator(value.__class__):
            yield f"{path}{name}", value
        elif depth and not hasattr(value, "train_step"):  # A trainer's are saved, and not reseeded.
            yield from _search(value, f"{path}{name}.", depth - 1, seen)


@functools.lru_cache(maxsize=1024)
def _is_generator(kind: Any) -> bool:
    return issubclass(kind, _KINDS)


def _is_library(module: str | None) -> bool:
    """Python's and torch's own classes keep no generators."""
    return (module or "").partition(".")[0] in ("builtins", "typing", "torch")


@functools.lru_cache(maxsize=1024)
def first_state(generator: Any) -> int:
    """Remembered, as ranks that began alike may have drawn more or less by the next call."""
    state: Any
    if isinstance(generator, torch.Generator):
        state = generator.get_state().tolist()
    elif isinstance(generator, random.Random):
        state = random.Random.getstate(generator)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return zlib.crc32(pickle.dumps(state))


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value)
