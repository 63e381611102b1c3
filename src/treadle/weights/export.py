"""Writes a checkpoint's weights as a file for other programs."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.storage import Location
from treadle.distributed.stand_ins import Omitted, realised
from treadle.errors import ConfigError, import_extra
from treadle.weights.state_dicts import with_paths

_LONG_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def write(
    saved: Mapping[str, Any],
    out: Location,
    dtype: str | None,
    buffers: Collection[str],
    widened: Mapping[str, str],
) -> int:
    """Returns how many entries it has written. `buffers`, such as statistics, keep their dtype.

    Without a `dtype`, those that were `widened` for training go back to the one that they had.
    """
    weights = with_paths(saved, lambda head: head.replace("_orig_mod.", ""))
    converted: dict[int, Any] = {}  # Tied weights stay tied.
    for key, value in list(weights.items()):
        if isinstance(value, Omitted):
            del weights[key]
            continue
        is_buffer = key.endswith(("running_mean", "running_var")) or key in buffers
        if id(value) not in converted:
            wanted = widened.get(key) if dtype is None else None if is_buffer else dtype
            converted[id(value)] = _converted(key, realised(value), wanted)
        weights[key] = converted[id(value)]
    if out.name.endswith(".safetensors"):
        out.write_bytes(_as_safetensors(weights))
    else:
        out.put(lambda file: torch.save(weights, file))
    return len(weights)


def narrow_dtypes(weights: Mapping[str, Any]) -> dict[str, str]:
    dtypes = {
        key: str(getattr(x, "dtype", "")).removeprefix("torch.") for key, x in weights.items()
    }
    return {key: name for key, name in dtypes.items() if name in ("bfloat16", "float16")}


def _converted(key: str, value: Any, dtype: str | None) -> Any:
    if not (dtype and isinstance(value, Tensor) and value.is_floating_point()):
        return value
    narrow = value.to(getattr(torch, _LONG_NAMES.get(dtype, dtype)))
    if value.element_size() > 1 and (narrow.isinf() & value.isfinite()).any():
        raise ConfigError(f"'{key}' has values that are too large for {dtype}. Use a wider dtype.")
    return narrow


def _as_safetensors(weights: Mapping[str, Any]) -> bytes:
    if others := [key for key, value in weights.items() if not isinstance(value, Tensor)]:
        raise ConfigError(
            f"safetensors cannot hold '{others[0]}', which is no tensor. Export to .pt."
        )
    # Safetensors rejects tensors that share memory, as tied weights do. Transformers asks for the
    # format.
    apart = {key: value.contiguous().clone() for key, value in weights.items()}
    try:
        return bytes(import_extra("safetensors.torch", "safetensors").save(apart, {"format": "pt"}))
    except (KeyError, ValueError) as error:
        raise ConfigError(f"safetensors cannot hold {error}. Export to .pt.") from None
