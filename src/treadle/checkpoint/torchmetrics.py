"""What torchmetrics' objects have counted so far, which their `state_dict` leaves out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from treadle.compute.modules import Modules
from treadle.system.trees import map_tensors


@dataclass(frozen=True)
class MetricCounts:
    """A part. It leaves out those that `of_validation` gives, which are reset for each set."""

    modules: Modules
    device: torch.device
    of_validation: Callable[[], Iterable[Any]]
    differs_by_rank = True

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"state": dict(metric.metric_state), "updates": metric.update_count}
            for name, metric in self._counting().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        counting = self._counting()
        for name, metric in self._metrics().items():
            if name in state or name in counting:
                metric.reset()
            if name in state:
                counts = map_tensors(lambda t: t.to(self.device, copy=True), state[name]["state"])
                vars(metric).update(counts, _update_count=state[name]["updates"])

    def _metrics(self) -> dict[str, Any]:
        found = self.modules.submodules.items()
        return {n: m for n, m in found if hasattr(type(m), "update_count") and n[0] != "_"}

    def _counting(self) -> dict[str, Any]:
        used = {name: metric for name, metric in self._metrics().items() if metric.update_count}
        others = self.of_validation() if used else ()
        left_out = {id(part) for one in others for part in getattr(one, "modules", list)()}
        return {name: metric for name, metric in used.items() if id(metric) not in left_out}
