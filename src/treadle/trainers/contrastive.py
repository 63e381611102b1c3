"""Losses that compare samples with each other, such as InfoNCE."""

from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.attributes import find_modules
from treadle.data.by_length import Pieces, parts_of, sorted_back
from treadle.errors import ConfigError
from treadle.model.signatures import inherits
from treadle.optim import factory
from treadle.optim.phase import Phase
from treadle.plugins import Plugin
from treadle.trainer import Trainer


class ContrastiveTrainer(Trainer):
    """Trains with a loss that compares samples. Subclass it, and write `embed` and `joint_loss`.

    The loss sees all rows of a step, from all micro-batches and ranks, though the model holds the
    activations of only one micro-batch. It takes the arguments of `Trainer`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.__plugin: Plugin[Trainer] = Plugin()
        self.__plugin.whole_batches = inherits(self.valid_step, ContrastiveTrainer)

    def embed(self, batch: Any) -> Tensor | tuple[Tensor, ...]:
        """Encode one micro-batch. It may run twice, with the same random numbers.

        Args:
            batch: What the loader gave, on the device.

        Returns:
            A tensor with a row for each sample, or a tuple of those.
        """
        raise ConfigError(f"{type(self).__name__} must define embed(self, batch).")

    def joint_loss(self, *embeddings: Tensor) -> Any:
        """Compute the loss of a whole step.

        Args:
            *embeddings: What `embed` has returned, joined over all micro-batches and ranks.

        Returns:
            The mean loss, or a dict with "loss" and other values to log.
        """
        raise ConfigError(f"{type(self).__name__} must define joint_loss(self, *embeddings).")

    def valid_step(self, batch: Any) -> Any:
        """The joint loss within one of the loader's batches, which is embedded in slices."""
        options = self.config.validation.get(self.state.valid_set or "")
        size = (options and options.micro_batch) or self.config.micro_batch
        pieces = parts_of(batch)
        slices = [x for piece in pieces for x in self.split_batch(piece, size)] if size else pieces
        parts = [x if isinstance(x, tuple | list) else (x,) for x in map(self.embed, slices)]
        columns = list(map(torch.cat, zip(*parts, strict=True)))
        if type(batch) is Pieces:
            columns = sorted_back(columns, [row for rows in batch.rows for row in rows])
        return self.joint_loss(*columns)

    def predict_step(self, batch: Any) -> Any:
        output = self.embed(batch)
        return tuple(output) if isinstance(output, list) else output

    def build_optimizer(self) -> Any:
        """Over the model, and what else the trainer holds that is trainable, like a temperature."""
        held = {n: m for n, m in find_modules(vars(self), ()).items() if not n.startswith("_")}
        return factory.optimizer_for(self.config, self.optimizer, self.model, held)

    def phases(self) -> list[Phase]:
        if not inherits(self.train_step, Trainer):
            raise ConfigError(
                "a ContrastiveTrainer never calls train_step. Put a loss for each sample into "
                "what embed returns, and add its mean in joint_loss."
            )
        return [
            Phase("train", self.build_optimizer(), embed=self.embed, joint_loss=self.joint_loss)
        ]
