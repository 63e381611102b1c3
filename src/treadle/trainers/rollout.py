"""Applying a model again and again to its own predictions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compute.calling import pick
from treadle.errors import ConfigError
from treadle.system import trees

Batch = dict[str, Any]
_MOST_STEPS = 10_000


class Frame(NamedTuple):
    """One application of the model: its output, and the batch that a loss compares it with."""

    output: Any
    batch: Batch


class Layout(NamedTuple):
    """Where a batch has its window of input frames, and the trajectory that follows them."""

    window: str
    target: str
    time_axis: int

    def has_time_for_channels(self, batch: Batch) -> bool:
        """A trajectory of one channel may have time in that axis."""
        window, target = batch.get(self.window), batch.get(self.target)
        tensors = isinstance(window, Tensor) and isinstance(target, Tensor)
        return tensors and batch[self.window].ndim == batch[self.target].ndim

    def frames(self, batch: Batch) -> tuple[Tensor, ...]:
        pick(batch, [self.window, self.target], "input_keys and target_key")
        trajectory: Tensor = batch[self.target]
        if self.has_time_for_channels(batch):
            return tuple(trajectory.split(1, 1))
        return trajectory.unbind(self.time_axis)


def feed_back(
    apply: Callable[[Batch], Frame],
    layout: Layout,
    batch: Batch,
    horizon: int | None,
    gradients: bool,
) -> Iterator[Frame]:
    """The input is a window of frames along its channels, which each prediction moves on."""
    if horizon is not None and layout.target not in batch:  # A forecast has no truth.
        truths: list[Batch] = [{}] * horizon
    else:
        truths = [{layout.target: truth} for truth in layout.frames(batch)]
    if horizon is not None and horizon > len(truths):
        raise ConfigError(
            f"a horizon of {horizon} is longer than the trajectory: '{layout.target}' has shape "
            f"{tuple(batch[layout.target].shape)}, which is {len(truths)} frame(s)."
        )
    window = pick(batch, [layout.window], "input_keys")[layout.window]
    for truth in truths[:horizon]:
        yield (frame := apply(batch | {layout.window: window} | truth))
        output = frame.output if gradients else frame.output.detach()
        if window.shape[1] % output.shape[1] or window.shape[2:] != output.shape[2:]:
            raise ConfigError(
                f"a prediction of shape {tuple(output.shape)} cannot be fed back into a window "
                f"of shape {tuple(window.shape)}. Use a processor that takes 'step'."
            )
        window = torch.cat([window[:, output.shape[1] :], output.to(window.dtype)], 1)


def follow_processor(
    preprocess: Callable[..., Batch | None],
    run_model: Callable[..., Frame],
    batch: Batch,
    horizon: int | None,
    gradients: bool,
) -> Iterator[Frame]:
    """The processor feeds predictions back itself, and ends the rollout by returning None."""
    for step in range(horizon or _MOST_STEPS):
        if (prepared := preprocess(batch, step=step)) is None:
            if step and horizon is None:
                return
            raise ConfigError(
                f"a horizon of {horizon or 1} is longer than the trajectory: the processor "
                f"ended it after {step} step(s)."
            )
        yield (frame := run_model(prepared, step=step))
        batch = dict(frame.batch) if gradients else trees.map_tensors(Tensor.detach, frame.batch)
    if horizon is None:
        raise ConfigError(
            f"the rollout has not ended after {_MOST_STEPS} steps. Set its horizon, or have the "
            "processor's preprocess return None at the end."
        )
