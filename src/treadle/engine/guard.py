"""Keeps bad steps from reaching the model, explains them, and decides when a run has diverged."""

import logging
import math
import statistics
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.config import TrainConfig
from treadle.config.options import ScalerConfig
from treadle.data.stream import Window
from treadle.distributed.collectives import as_real, buckets, equalize
from treadle.distributed.reducers import Losses
from treadle.distributed.world import World, unless_lost
from treadle.errors import DivergedError, listing
from treadle.model.modules import Modules, checksums
from treadle.model.strategy import Strategy
from treadle.system import devices, torch_private
from treadle.system.tensors import is_dense
from treadle.system.torch_private import local

log = logging.getLogger(__name__)
_RECENT = 20
SMALLEST_SCALE = 2.0**-10
#: The normal search for a loss scale, which is no sign of trouble.
OVERFLOW = "the scaled gradient overflowed"
NO_LOSS = "every batch was left out"
#: These reasons to skip an update are no sign of trouble.
HARMLESS = (None, OVERFLOW, NO_LOSS)
_LARGE_BYTES = 2**20
_UPDATES_BETWEEN_COMPARISONS = 100
_MOST_INDICES = 64


def is_good(loss: Tensor, norm: Tensor, largest_norm: Tensor | float) -> Tensor:
    """`Guard.skip_reason`'s verdict, for a device to act on before the host has read anything."""
    # A loss that is not finite gives NaN. In float32, the bound may be infinite.
    return (norm + loss * 0 <= largest_norm) & norm.isfinite()


def clip_factor(norm: Any, max_norm: float) -> Any:
    """The factor that torch's `clip_grad_norm_` would apply. `norm` is a tensor or a number."""
    factor = max_norm / (norm + 1e-6)
    return factor.clamp(max=1) if isinstance(factor, Tensor) else min(1.0, factor)


class LossScale:
    """GradScaler's rule for fp16: shrink on an overflow, and grow after a run of good steps.

    GradScaler itself refuses complex and sharded parameters and closures, and its unscaling would
    cost one more pass over the gradients and one more read of the device.
    """

    def __init__(self, config: ScalerConfig) -> None:
        self._config = config
        self.value = config.init_scale
        self._good_steps = 0

    def update(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.value *= self._config.backoff_factor
        elif self._good_steps >= self._config.growth_interval:
            self._good_steps = 0
            if self.value * self._config.growth_factor < torch.finfo(torch.float32).max:
                self.value *= self._config.growth_factor
        self.value = float(np.float32(self.value))  # GradScaler holds its scale in float32.

    def state_dict(self) -> dict[str, Any]:
        return vars(self._config) | {"scale": self.value, "_growth_tracker": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["init_scale"] == self._config.init_scale:  # A new one is meant to take effect.
            self.value, self._good_steps = state["scale"], state["_growth_tracker"]


class LossLevel:
    """The usual size of the loss. It moves by 1% an update, so a blow-up leaves it behind."""

    def __init__(self) -> None:
        self.updates = 0
        self.latest = self.usual = 0.0
        self.lowest = math.inf
        self.recent: deque[float] = deque(maxlen=_RECENT)

    def add(self, loss: float) -> None:
        self.updates += 1
        self.latest = loss
        self.recent.append(abs(loss))
        if self.updates <= 3 or not self.usual:
            self.usual = max(self.usual, abs(loss))
        else:
            self.usual = min(max(abs(loss), self.usual / 1.01), self.usual * 1.01)
            self.lowest = min(self.lowest, self.usual)

    def has_jumped(self) -> bool:
        """Whether the loss is ten times its usual size.

        A loss that has since stayed level does not count, since one that starts near 0 does that.
        """
        sizes = list(self.recent)
        if len(sizes) == self.recent.maxlen:
            earlier, later = (
                statistics.median(sizes[: _RECENT // 2]),
                statistics.median(sizes[_RECENT // 2 :]),
            )
            if later <= 2 * earlier and self.latest <= 10 * later:
                return False
        return self.latest > 10 * self.usual

    def has_risen(self) -> bool:
        return self.usual > 2 * self.lowest


class Guard:
    """Judges one phase's gradients.

    It keeps the loss scale, the recent norms and the count of bad steps.
    """

    def __init__(self, name: str, config: TrainConfig, is_main: bool, has_buffers: bool) -> None:
        self._is_main = is_main
        self._name, self._config, self._spikes = name, config, config.spike_guard
        self.scale = LossScale(config.grad_scaler) if config.precision == "fp16" else None
        self.loss_scale = self.scale.value if self.scale else 1.0
        self._norms: deque[float] = deque(maxlen=self._spikes.window if self._spikes else 0)
        self.bad_in_a_row = self.bad = 0
        #: The share of the latest updates that were skipped.
        self._bad_share = 0.0
        self.level = LossLevel()
        self._or_buffers = ", or a buffer is not" if has_buffers else ""

    def skip_reason(self, loss: float, norm: float) -> str | None:
        """Why this gradient must not be used, if there is a reason."""
        if not math.isfinite(loss):
            return "the loss is not finite" + self._or_buffers
        if not math.isfinite(norm):
            return OVERFLOW if self.scale else "the gradient is not finite"
        if self._spikes is None:
            return None
        usual = self._usual_norm()
        self._norms.append(norm)  # Spikes too, so that a lasting change becomes the usual.
        if usual and norm > self._spikes.factor * usual:
            return f"the gradient norm spiked to {norm:.3g} from about {usual:.3g}"
        return None

    def largest_good_norm(self) -> float:
        usual = self._usual_norm()
        return self._spikes.factor * usual if self._spikes and usual else sys.float_info.max

    def _usual_norm(self) -> float:
        settled = self._spikes and len(self._norms) >= min(10, self._spikes.window)
        return statistics.median(self._norms) if settled else 0

    def record(self, skip_reason: str | None, loss: float, step: int, detail: str = "") -> None:
        """Count an update, made or skipped. Raises DivergedError after too many bad ones."""
        if skip_reason == NO_LOSS:
            return
        if skip_reason and self._is_main:
            level = logging.INFO if skip_reason == OVERFLOW else logging.WARNING
            log.log(
                level,
                "Skipped the %s update of step %d: %s.%s",
                self._name,
                step,
                skip_reason,
                detail,
            )
        if self.scale and skip_reason in (None, OVERFLOW):
            self.scale.update(overflowed=skip_reason is not None)
            self.loss_scale = self.scale.value
            if self.scale.value < SMALLEST_SCALE:
                self._give_up(step, f"the loss scale collapsed to {self.scale.value:.3g}")
        # `_bad_share` is a moving average over about four times `max_bad_steps` updates.
        pace = 0.25 / self._config.max_bad_steps
        if skip_reason is None:
            self.bad_in_a_row = 0
            self.level.add(loss)
            self._bad_share *= 1 - pace
        elif skip_reason != OVERFLOW:
            self.bad_in_a_row, self.bad = self.bad_in_a_row + 1, self.bad + 1
            self._bad_share += pace * (1 - self._bad_share)
            if self.bad_in_a_row >= self._config.max_bad_steps:
                count = f"{self.bad_in_a_row} updates in a row were skipped (max_bad_steps)"
                self._give_up(step, f"{count}, the last because {skip_reason}")
            if self._bad_share > 0.5:
                self._give_up(step, f"most updates are skipped, the last because {skip_reason}")

    def check_whole_run(self, step: int) -> None:
        """At the run's end, raise if most updates were skipped. A short run escapes `record`."""
        if self.bad > max(self.level.updates, self._config.max_bad_steps // 4):
            self._give_up(
                step, f"{self.bad} of its {self.bad + self.level.updates} updates were skipped"
            )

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
            "bad": (self.bad, self._bad_share),
            "loss_level": vars(self.level) | {"recent": list(self.level.recent)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale and state["scaler"]:
            self.scale.load_state_dict(state["scaler"])
            self.loss_scale = self.scale.value
        self._norms.clear()
        self._norms.extend(state["norms"])
        self.bad_in_a_row = state["bad_in_a_row"]
        self.bad, self._bad_share = state["bad"]
        vars(self.level).update(state["loss_level"])
        self.level.recent = deque(self.level.recent, maxlen=_RECENT)


class BufferBackup:
    """Copies the buffers before each update, into memory that it keeps, with a kernel per dtype.

    A large one that an update has left as it was, such as a mask or a mesh, is not copied again
    until torch counts a write to it. Writes through `.data` are not counted, so it is also
    compared with its copy now and then.
    """

    def __init__(self, modules: Modules, world: World, averages: bool) -> None:
        self._modules, self._world, self._averages = modules, world, averages
        self._places: list[tuple[Any, str]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._forms: list[Any] = []
        #: The versions of the constant ones, by their place in those lists.
        self._constant: dict[int, object] = {}
        self._taken = 0
        #: The places of the buffers that must stay finite. A mask holds -inf on purpose, as does a
        #: new observer.
        self.finite: list[int] = []

    def take(self) -> None:
        if not self._modules.buffer_places:
            return
        self._held = self._modules.filled_buffers()
        self._places, live = list(self._held), list(self._held.values())
        self._live = live
        if (forms := _forms(live)) != self._forms:
            self._copies, self._forms = [tensor.detach().clone() for tensor in live], forms
            self._constant, self._taken = {}, 0
            self.finite = [index for index, tensor in enumerate(live) if _is_finite(tensor)]
        elif self._taken % _UPDATES_BETWEEN_COMPARISONS == 1:
            self._constant = {
                index: torch_private.version(tensor)
                for index, (tensor, copy) in enumerate(zip(live, self._copies, strict=True))
                if is_dense(tensor) and tensor.nbytes > _LARGE_BYTES and torch.equal(tensor, copy)
            }
        self._taken += 1
        live, copies = self._changing()
        _copy(copies, live)

    def _forget_written(self) -> None:
        for index, version in list(self._constant.items()):
            if version is None or version != torch_private.version(self._live[index]):
                del self._constant[index]

    def _changing(self) -> tuple[list[Tensor], list[Tensor]]:
        self._forget_written()
        if not self._constant:
            return self._live, self._copies
        chosen = [index for index in range(len(self._live)) if index not in self._constant]
        return [self._live[i] for i in chosen], [self._copies[i] for i in chosen]

    def written(self) -> list[str]:
        """The names of the buffers that have changed since `take`."""
        copies = dict(zip(self._places, self._copies, strict=True))
        return [
            name
            for name, place in self._modules.buffer_places.items()
            if (now := getattr(*place, None)) is not None
            and (place not in copies or checksums([now]) != checksums([copies[place]]))
        ]

    def restore(self) -> None:
        if not self._live:
            return
        for place, tensor in self._held.items():
            if getattr(*place) is not tensor:
                setattr(*place, tensor)
        for index in list(self._constant):
            if not self._live[index].isfinite().all():
                del self._constant[index]
        live, copies = self._changing()
        for tensor, copy in zip(live, copies, strict=True):
            if tensor.shape != copy.shape:
                tensor.data = torch.empty_like(copy)
        _copy(live, copies)

    def settle(self, keep: bool) -> None:
        """Put the buffers back after a skipped update, or else make them equal on all ranks."""
        if not keep:
            self.restore()
        elif self._world.size > 1 and self._modules.buffer_places:
            with unless_lost():
                equalize(list(self._modules.buffers().values()), self._averages)

    def nan_if_spoilt(self) -> Tensor | None:
        """NaN if the forward has turned a finite buffer into NaN or inf, and otherwise zero."""
        self._forget_written()
        now = torch_private.buffers_at(
            self._places[n] for n in self.finite if n not in self._constant
        )
        real = [as_real(tensor.detach()) for tensor in now if tensor is not None and tensor.numel()]
        norms = devices.together(torch_private.norms(real, math.inf))
        return torch.stack(norms).max() * 0 if real else None

    def can_settle_on_device(self) -> bool:
        """Whether all buffers still have the shapes of their copies."""
        return _forms(torch_private.buffers_at(self._places)) == self._forms

    @torch.no_grad()
    def settle_on_device(self, skipped: Tensor) -> None:
        """Settle the buffers without waiting to learn whether the update was `skipped`."""
        self._live = torch_private.buffers_at(self._places)
        live, copies = self._changing()
        copy_of = dict(zip(map(id, live), copies, strict=True))
        for bucket in buckets(live):
            now, before = (
                torch.cat([x.reshape(-1) for x in tensors])
                for tensors in (bucket, [copy_of[id(x)] for x in bucket])
            )
            parts = torch.where(skipped, before, now).split([x.numel() for x in bucket])
            _copy(bucket, [part.view(x.shape) for part, x in zip(parts, bucket, strict=True)])
        self.settle(keep=True)


def _is_finite(tensor: Tensor) -> bool:
    inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    return inexact and is_dense(tensor) and bool(tensor.isfinite().all())


def _forms(tensors: list[Any]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch_private.each_by_dtype("copy_", targets, sources)


def describe_skip(
    strategy: Strategy,
    window: Window,
    losses: Losses,
    params: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> str:
    """Name a skipped update's data, and the first parameter with a bad gradient.

    All ranks must call this.
    """
    bad = [not math.isfinite(x) for x in devices.read([loss for loss, _ in losses])]
    is_by_batch = any(bad) and len(bad) == len(window.loaded)
    batches = [loaded for n, loaded in enumerate(window.loaded) if not is_by_batch or bad[n]]
    indices = [index for loaded in batches for index in loaded.indices or ()]
    everyones = strategy.world.gather((any(bad), indices, _first_bad(gradients)))
    # A gradient is seen only as the ranks' sum, so any of them may be its cause.
    ranks = [n for n, (is_bad, _, _) in enumerate(everyones) if is_bad] or range(len(everyones))
    data = [
        f"rank {n}" + (f", dataset indices {listing(theirs, _MOST_INDICES)}" if theirs else "")
        for n, (_, theirs, _) in enumerate(everyones)
        if n in ranks
    ]
    text = f" Its data: {'; '.join(data[:4])}{'; and more ranks' * (len(data) > 4)}."
    if places := [place for _, _, place in everyones if place is not None]:
        names = {id(param): name for name, param in strategy.modules.parameters.items()}
        if name := names.get(id(params[min(places)])):
            text += f" The first parameter whose gradient is not finite is {name}."
    return text


def _first_bad(gradients: Sequence[Tensor | None]) -> int | None:
    for place, grad in enumerate(gradients):
        if grad is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            if not values.isfinite().all():
                return place
    return None
