"""Decides whether a gradient may reach the weights, and when to give up."""

import math
import statistics
from collections import deque
from typing import Any

import torch

from treadle.config import TrainConfig
from treadle.config.options import ScalerConfig
from treadle.errors import DivergedError

SMALLEST_SCALE = 2.0**-10
#: The scaler's normal search for its scale, which is no sign of trouble.
OVERFLOW = "the scaled gradient overflowed"


class LossScale:
    """A GradScaler that lives on the host and sees only the gradient norm.

    The update unscales by itself, in the same pass as its other factors. That also serves the
    complex, sharded and LBFGS parameters that GradScaler refuses, and saves a device read.
    """

    def __init__(self, config: ScalerConfig) -> None:
        self._scaler = torch.amp.GradScaler("cpu", **vars(config))
        self._probe = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._holder = torch.optim.SGD([self._probe])
        self._initial = self.value = config.init_scale

    def update(self, overflowed: bool) -> None:
        self._probe.grad = self._scaler.scale(
            torch.full_like(self._probe, math.inf if overflowed else 0)
        )
        self._scaler.unscale_(self._holder)
        self._scaler.update()
        self.value = self._scaler.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict() | {"init_scale": self._initial}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["init_scale"] == self._initial:  # A new one is meant to take effect.
            progress = {key: state[key] for key in ("scale", "_growth_tracker")}
            self._scaler.load_state_dict(self._scaler.state_dict() | progress)
            self.value = state["scale"]


class Guard:
    """One phase's loss scale, recent gradient norms and run of bad steps."""

    def __init__(self, name: str, config: TrainConfig) -> None:
        self._name, self._most_bad, self._spikes = name, config.max_bad_steps, config.spike_guard
        self.scale = LossScale(config.grad_scaler) if config.precision == "fp16" else None
        self._norms: deque[float] = deque(maxlen=self._spikes.window if self._spikes else 0)
        self.bad_in_a_row = 0

    @property
    def loss_scale(self) -> float:
        return self.scale.value if self.scale else 1.0

    def objection(self, loss: float, norm: float) -> str | None:
        """Why this gradient must not be used, if there is a reason."""
        if not math.isfinite(loss):
            return "the loss is not finite"
        if not math.isfinite(norm):
            return OVERFLOW if self.scale else "the gradient is not finite"
        if self._spikes is None:
            return None
        settled = len(self._norms) >= min(10, self._spikes.window)
        usual = statistics.median(self._norms) if settled else 0
        self._norms.append(norm)  # Spikes too, so that a lasting change becomes the usual.
        if usual and norm > self._spikes.factor * usual:
            return f"the gradient norm spiked to {norm:.3g} from about {usual:.3g}"
        return None

    def record(self, objection: str | None, step: int) -> None:
        if self.scale and objection in (None, OVERFLOW):
            self.scale.update(overflowed=objection is not None)
            if self.scale.value < SMALLEST_SCALE:
                self._give_up(step, f"the loss scale collapsed to {self.scale.value:.3g}")
        if objection is None:
            self.bad_in_a_row = 0
        elif objection != OVERFLOW:
            self.bad_in_a_row += 1
            if self.bad_in_a_row >= self._most_bad:
                count = f"{self.bad_in_a_row} updates in a row were skipped (max_bad_steps)"
                self._give_up(step, f"{count}, the last because {objection}")

    def _give_up(self, step: int, reason: str) -> None:
        raise DivergedError(
            f"phase '{self._name}' diverged at step {step}: {reason}. Earlier checkpoints are "
            "kept. Check the data, lower the learning rate, or use a wider precision."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "scaler": self.scale.state_dict() if self.scale else None,
            "norms": list(self._norms),
            "bad_in_a_row": self.bad_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale and state["scaler"]:
            self.scale.load_state_dict(state["scaler"])
        self._norms.extend(state["norms"])
        self.bad_in_a_row = state["bad_in_a_row"]
