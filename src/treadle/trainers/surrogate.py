"""An operator's model with all that surrounds it: its batch keys, processor and normalisation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compute.calling import Signatures, pick
from treadle.data import batches
from treadle.errors import ConfigError, listing
from treadle.reporting.fields import Sketch
from treadle.system import trees
from treadle.trainers import rollout
from treadle.trainers.normalizer import Normalizer
from treadle.trainers.options import OperatorConfig
from treadle.trainers.rollout import Batch, Frame
from treadle.trainers.scoring import Scorer


@dataclass
class Surrogate:
    """While `learning`, a loss compares normalised fields. All else is in physical units."""

    model: nn.Module
    processor: Any
    normalizer: Normalizer
    config: OperatorConfig
    signatures: Signatures
    learning: bool

    @property
    def layout(self) -> rollout.Layout:
        config = self.config
        return rollout.Layout((config.input_keys or ["x"])[0], config.target_key, config.time_axis)

    @property
    def processor_steps(self) -> bool:
        """Whether the processor does a rollout's feeding back."""
        if self.processor is None:
            return False
        return "step" in self.signatures.of("processor", self.processor.preprocess).names

    @property
    def _outputs_are_physical(self) -> bool:
        """They must be for a processor and for feeding back. Else learning saves the round trip."""
        return not self.learning or self.processor is not None or bool(self.config.unroll)

    def as_dict(self, batch: Any) -> Batch:
        """A copy, which a processor is free to change."""
        if isinstance(batch, Mapping):
            return dict(batch)
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if len(parts) > 2:
            raise ConfigError(f"expected a dict or (x, y), but got {batches.describe(batch)}.")
        return dict(zip(self.layout[:2], parts, strict=False))

    def apply(self, batch: Any) -> Frame:
        return self._run_model(self._preprocess(self.as_dict(batch)))

    def roll_out(self, batch: Any, horizon: int | None) -> Iterator[Frame]:
        course = self.as_dict(batch), horizon, self.config.unroll_gradients
        if self.processor_steps:
            return rollout.follow_processor(self._preprocess, self._run_model, *course)
        return rollout.feed_back(self.apply, self.layout, *course)

    def trajectory(self, batch: Any, horizon: int | None) -> Tensor:
        """A rollout's predictions, with time where the batch's own trajectory has it."""
        outputs = [frame.output for frame in self.roll_out(batch, horizon)]
        if self.layout.has_time_for_channels(self.as_dict(batch)):
            return torch.cat(outputs, 1)
        return torch.stack(outputs, self.config.time_axis)

    def training_frames(self, batch: Any) -> Iterable[Frame]:
        unroll = self.config.unroll
        return self.roll_out(batch, unroll) if unroll else [self.apply(batch)]

    def valid_frames(self, batch: Any, set_name: str) -> Iterable[Frame]:
        rolled = self.config.rollout.get(set_name)
        return self.roll_out(batch, rolled.horizon) if rolled else [self.apply(batch)]

    def score(self, name: str, function: Any, frame: Frame) -> Any:
        """A loss or a metric, as a mean over the samples."""
        key, output = self.config.target_key, frame.output
        target = pick(frame.batch, [key], "target_key")[key]
        tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if tensors and output.shape != target.shape:
            raise ConfigError(
                f"the prediction has shape {tuple(output.shape)}, but '{key}' has shape "
                f"{tuple(target.shape)}. They must be equal. Trajectories need unroll in "
                "training, and their set's name under rollout in validation."
            )
        if self.learning and self._outputs_are_physical:
            output, target = (self.normalizer.encode(key, field) for field in (output, target))
        scorer = Scorer(self.signatures, key, self.config.loss_keys)
        return scorer.score(f"score {name}", function, output, frame.batch | {key: target})

    def sketch(self, batch: Any, frame: Frame) -> Sketch:
        given = self.as_dict(batch).get(self.layout.window)
        return Sketch(given, frame.batch.get(self.config.target_key), frame.output)

    def fields_to_normalize(self, batch: Any) -> Batch:
        step = {"step": 0} if self.config.unroll and self.processor_steps else {}
        found = self._preprocess(self.as_dict(batch), **step)
        if self.config.unroll and not step:
            found[self.config.target_key] = torch.cat(self.layout.frames(found))
        return pick(found, self.normalizer.keys, "normalize")

    def _preprocess(self, batch: Batch, **step: int) -> Any:
        processor, training = self.processor, self.model.training
        if processor is None:
            return batch
        if hasattr(processor, "train") and getattr(processor, "training", None) != training:
            (processor.train if training else processor.eval)()
        try:
            return processor.preprocess(batch, **step)
        except KeyError as error:
            raise ConfigError(
                f"the processor found no key {error}. The batch has: {listing(batch, 20)}."
            ) from error

    def _run_model(self, batch: Batch, **step: int) -> Frame:
        key, normalizer = self.config.target_key, self.normalizer
        inputs = pick(batch, self.config.input_keys or self._taken_keys(batch), "input_keys")
        for name, value in inputs.items() if self.config.input_gradients else ():
            inputs[name] = batch[name] = trees.map_tensors(_taking_gradients, value)
        inputs = {name: normalizer.encode(name, value) for name, value in inputs.items()}
        output = self.signatures.of("model", self.model).call(self.model, inputs)
        if self._outputs_are_physical:
            output = normalizer.decode(key, output)
        elif key in batch:
            batch[key] = normalizer.encode(key, batch[key])
        if self.processor is None:
            return Frame(output, batch)
        processed = self.processor.postprocess(output, batch, **step)
        paired = isinstance(processed, tuple) and isinstance(processed[-1], Mapping)
        return Frame(processed[0], dict(processed[-1])) if paired else Frame(processed, batch)

    def _taken_keys(self, batch: Batch) -> list[str]:
        signature = self.signatures.of("model", self.model)
        offered = [key for key in batch if key != self.config.target_key]
        if named := signature.select(offered):
            return named
        if "x" in batch and len(signature.required) == 1:
            return ["x"]
        if 0 < len(signature.required) < len(offered):
            raise ConfigError(
                f"the model takes {listing(signature.names)}, but the batch has "
                f"{listing(batch, 20)}. Rename its keys, or set input_keys and target_key."
            )
        return offered


def _taking_gradients(tensor: Tensor) -> Tensor:
    unchanged = tensor.requires_grad or not tensor.is_floating_point()
    return tensor if unchanged else tensor.detach().requires_grad_()
