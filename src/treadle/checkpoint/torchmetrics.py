"""What torchmetrics' objects have counted so far, which their `state_dict` leaves out."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from treadle.compute.modules import Modules
from treadle.data.batches import map_tensors


def collect(modules: Modules, reset_anyway: Iterable[Any]) -> dict[str, Any]:
    left_out = {id(part) for one in reset_anyway for part in getattr(one, "modules", list)()}
    return {
        name: {"state": dict(module.metric_state), "updates": module.update_count}
        for name, module in _metrics(modules).items()
        if id(module) not in left_out and not name.startswith("_") and module.update_count
    }


def restore(modules: Modules, saved: Mapping[str, Any], device: torch.device) -> None:
    for name, metric in _metrics(modules).items():
        if name in saved:
            metric.reset()
            state = map_tensors(lambda tensor: tensor.to(device, copy=True), saved[name]["state"])
            vars(metric).update(state, _update_count=saved[name]["updates"])


def _metrics(modules: Modules) -> dict[str, Any]:
    return {n: m for n, m in modules.submodules.items() if hasattr(type(m), "update_count")}
