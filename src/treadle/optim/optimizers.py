"""The adapter through which the loop steps, saves and restores an optimiser."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.errors import ConfigError
from treadle.optim import fusing, given
from treadle.optim.phase import Phase
from treadle.optim.schedulers import SchedulerAdapter
from treadle.optim.settings import parameters_of, plain, settings_of
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot

# Activation checkpointing may be turned on within a run, and leaves the model's keys alone.
_WRAPPER = "_checkpoint_wrapped_module."


class OptimizerAdapter:
    """`raw` is torch's or the user's own object. Phases that share one share its adapter.

    Support for a new kind of optimiser goes here, unless it changes how the gradient is made.
    """

    def __init__(self, phase: Phase, known: Mapping[str, Tensor]) -> None:
        self.raw: Any = phase.optimizer
        self.name = phase.name
        given.rewind(self.raw)
        self.scheduler = SchedulerAdapter(phase.scheduler, self.raw, phase.frequency)
        #: The settings before any schedule has acted on them.
        self.initial = settings_of(self.raw)
        self.params = parameters_of(self.raw)
        #: Each group's parameters by name. One that is in no module goes by place and shape.
        self.names = _names(self.raw, known)
        _move_state_to_parameters(self.raw)
        self._strides = fusing.match_layouts(self.raw) if fusing.is_fused(self.raw) else None

    def __str__(self) -> str:
        schedule = f" ({self.scheduler})" if self.scheduler.raw else ""
        return type(self.raw).__name__ + schedule

    def trainable(self) -> list[Tensor]:
        if sum([len(group["params"]) for group in self.raw.param_groups]) != len(self.params):
            raise ConfigError(
                "the optimiser's parameters changed during the run, which could then not resume. "
                "Give it all of them from the start, and thaw some later with requires_grad_."
            )
        params = [param for param in self.params if param.requires_grad]
        if not params:
            raise ConfigError(f"every parameter of phase '{self.name}' is frozen.")
        return params

    def rates(self) -> list[Any]:
        """Each group's learning rate. One that is a tensor is copied, as schedules write to it."""
        rates = [group["lr"] for group in self.raw.param_groups]
        return [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]

    def step(self) -> None:
        if self._strides is None:
            torch_private.step(self.raw)
            return
        self._follow_layouts()
        if type(self.raw) is torch.optim.SGD:
            fusing.start_momentum(self.raw)
        if torch_private.has_step_pre_hooks(self.raw):  # They may assign too, so ours runs last.
            with self.raw.register_step_pre_hook(self._follow_layouts):
                self.raw.step()
        else:
            torch_private.step(self.raw)

    def step_unless(self, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        """For a fused optimiser, which reads these two as GradScaler would set them."""
        self.raw.found_inf, self.raw.grad_scale = found_inf, grad_scale
        try:
            self.step()
        finally:
            del self.raw.found_inf, self.raw.grad_scale

    def _follow_layouts(self, *_: Any) -> None:
        """User code may assign a `.data` or `.grad` of another layout, such as a factor of a QR."""
        for param, strides in zip(self.params, self._strides or (), strict=True):
            grad = param.grad
            if param.stride() != strides or (grad is not None and grad.stride() != strides):
                self._strides = fusing.match_layouts(self.raw)
                return

    def snapshot(self, on_host: bool = True) -> Snapshot:
        """The settings, the state and the scheduler's position."""
        snapshot = Snapshot(on_host).tree(self.raw.state)
        for group in self.raw.param_groups:
            snapshot.on_restore(group.update, dict(group))
            snapshot.tree(tuple(value for key, value in group.items() if key != "params"))
        if self.scheduler.initial is not None:
            snapshot.on_restore(self.scheduler.raw.load_state_dict, self.scheduler.state())
        return snapshot

    def dtypes(self) -> list[str]:
        return sorted({str(param.dtype) for param in self.params})

    def state_dict(self) -> dict[str, Any]:
        """`resuming.load` reads it back."""
        state = self.raw.state_dict()
        return {
            "class": type(self.raw).__name__,
            "optimizer": state | {"param_groups": plain(state["param_groups"])},
            "names": self.names,
            "dtypes": self.dtypes(),
            "initial": self.initial,
            "scheduler_class": str(self.scheduler),
            "scheduler": self.scheduler.state(),
            "initial_scheduler": self.scheduler.initial,
            "scheduler_steps": self.scheduler.steps,
        }

    def close(self) -> None:
        given.note_fit(self.raw, self.initial, self.scheduler.raw, self.scheduler.initial)


def _move_state_to_parameters(optimizer: Any) -> None:
    """Adagrad, for one, makes its state at once, which may be before the model is moved."""
    for group in optimizer.param_groups:
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for param in group["params"]:
            state = getattr(optimizer, "state", {}).get(param, {})
            for key, value in state.items():
                left_behind = isinstance(value, Tensor) and value.is_cpu and not param.is_cpu
                if left_behind and not (key == "step" and counts_on_host):
                    state[key] = value.to(param.device)


def _names(optimizer: Any, known: Mapping[str, Tensor]) -> list[list[str]]:
    names = {id(param): name.replace(_WRAPPER, "") for name, param in known.items()}
    return [
        [names.get(id(p)) or f"#{n} {tuple(p.shape)}" for n, p in enumerate(group["params"])]
        for group in optimizer.param_groups
    ]
