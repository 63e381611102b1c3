"""The losses and penalties of GANs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import ConfigError
from treadle.plugins import Plugin
from treadle.task import Task

_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "ToCopy", "Mean")


class Objective(NamedTuple):
    """Each is a function of the discriminator's scores."""

    real: Callable[[Tensor], Tensor]
    fake: Callable[[Tensor], Tensor]
    generator: Callable[[Tensor], Tensor]


OBJECTIVES = {
    "non_saturating": Objective(lambda s: F.softplus(-s), F.softplus, lambda s: F.softplus(-s)),
    "hinge": Objective(lambda s: F.relu(1 - s), lambda s: F.relu(1 + s), torch.neg),
    "least_squares": Objective(
        lambda s: (s - 1).square(), torch.square, lambda s: (s - 1).square()
    ),
    "wasserstein": Objective(torch.neg, torch.positive, torch.neg),
}


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def score_list(output: Any) -> list[Tensor] | None:
    """The scores in what `discriminate` gave: one for each scale. None if there is no telling."""
    if isinstance(output, Mapping):
        output = output["scores"] if "scores" in output else list(output.values())
    found = [output] if isinstance(output, Tensor) else list(output)
    return found if all(isinstance(scores, Tensor) for scores in found) else None


def scores_of(output: Any) -> list[Tensor]:
    if not (found := score_list(output)):
        raise ConfigError(
            "cannot tell which part of discriminate's output are scores. Return a tensor, a list "
            "of them, or a dict that has those under 'scores'."
        )
    return found


def are_probabilities(output: Any) -> bool:
    """Whether a sigmoid has made any of the scores, which may have been reshaped since."""
    for scores in score_list(output) or ():
        node = scores.grad_fn
        while node is not None and node.name().startswith(_RESHAPES):
            node = node.next_functions[0][0]
        if node is not None and node.name().startswith("Sigmoid"):
            return True
    return False


def mean_over(function: Callable[[Tensor], Tensor], output: Any) -> Tensor:
    """Each scale counts the same, whatever its size."""
    means = [function(scores).mean() for scores in scores_of(output)]
    return means[0] if len(means) == 1 else torch.stack(means).mean()


def total_score(output: Any) -> Tensor:
    first, *others = scores_of(output)
    return sum((scores.sum() for scores in others), first.sum()) if others else first


def input_gradient(outputs: Tensor, *inputs: Tensor) -> Tensor:
    """One row for each sample. It is taken apart from the loss, so no loss scale touches it."""
    gradients = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    rows = [at_least_fp32(gradient).reshape(len(gradient), -1) for gradient in gradients]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def gradient_penalty(score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    share = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device, dtype=real.dtype)
    between = torch.lerp(fake.to(real.dtype), real, share).detach().requires_grad_()
    slopes: Tensor = input_gradient(score(between), between).norm(dim=1)
    return (slopes - 1).square().mean()


class PathLength(Plugin[Task]):
    """Pulls the generator's sensitivity to its latents towards a running mean."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self.mean = 0.0
        self._lengths: list[Tensor] = []

    def penalty(self, fake: Tensor, latents: Tensor) -> Tensor:
        direction = torch.randn_like(fake) / math.sqrt(math.prod(fake.shape[2:]))
        lengths: Tensor = input_gradient(fake * direction, latents).norm(dim=1)
        self._lengths.append(lengths.detach())
        return (lengths - self.mean).square().mean()

    def on_step_end(self, trainer: Task) -> None:
        """Once a step and over all ranks, so that it does not depend on how the batch was split."""
        lengths, self._lengths = self._lengths, []
        own = [sum(float(x.sum()) for x in lengths), sum(map(len, lengths))]
        total, count = trainer.world.data.sum(own)
        if count and math.isfinite(total):
            self.mean += self._decay * (total / count - self.mean)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean, self._lengths = state["mean"], []
