"""An operator's model with all that surrounds it: normalisation, rollouts and losses."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.data import batches
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.model.signatures import Signature, Signatures, pick
from treadle.system import trees
from treadle.system.trees import map_leaves
from treadle.trainers.configs import OperatorConfig
from treadle.trainers.field_pictures import Sketch

Batch = dict[str, Any]
_MOST_STEPS = 10_000


class Normalizer(nn.Module):
    """Channels are on axis 1. Its buffers are empty until it is fitted or loaded."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.keys = list(keys)
        for key in keys:
            for name in self._names(key):
                self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_saved_fields)  # type: ignore[no-untyped-call]

    @staticmethod
    def _names(key: str) -> tuple[str, str]:
        return f"{key.replace('.', '_')}_mean", f"{key.replace('.', '_')}_std"

    @property
    def fitted(self) -> bool:
        return all(buffer.numel() for buffer in self.buffers())

    def adopt(self, saved: Mapping[str, Tensor]) -> None:
        """Take from a state dict those statistics that are still missing."""
        for name, buffer in dict(self.named_buffers()).items():
            if name in saved and not buffer.numel():
                setattr(self, name, saved[name].to(buffer.device))

    def fit(self, numbered: Iterable[tuple[int, Mapping[str, Tensor]]], world: World) -> None:
        """Batches are merged in their own order, so the number of ranks changes no bit."""
        local_moments = [
            (n, {key: _moments(fields[key]) for key in self.keys}) for n, fields in numbered
        ]
        everyones = [entry for theirs in world.gather(local_moments) for entry in theirs]
        if not everyones:
            raise ConfigError("train_loader is empty, so there is nothing to normalize by.")
        everyones.sort(key=lambda entry: entry[0])
        for key in self.keys:
            mean, std = _merge([moments[key] for _, moments in everyones])
            if not std.isfinite().all():
                raise ConfigError(f"cannot normalize '{key}': the training data has NaN or inf.")
            self.adopt(dict(zip(self._names(key), (mean, std), strict=True)))

    def _statistics(self, key: str, field: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = (self.get_buffer(name) for name in self._names(key))
        if field.ndim < 2 or field.shape[1] != len(mean):
            raise ConfigError(
                f"'{key}' was normalized with {len(mean)} channel(s) on axis 1, but now has shape "
                f"{tuple(field.shape)}."
            )
        shape = (-1,) + (1,) * (field.ndim - 2)
        return mean.view(shape), std.view(shape)

    def encode(self, key: str, field: Tensor) -> Tensor:
        if not hasattr(self, self._names(key)[0]):
            return field
        mean, std = self._statistics(key, field)
        return (field.to(torch.promote_types(field.dtype, mean.dtype)) - mean) / std

    def decode(self, key: str, field: Tensor) -> Tensor:
        if not hasattr(self, self._names(key)[0]):
            return field
        mean, std = self._statistics(key, field)
        return field * std + mean


def _take_saved_fields(
    normalizer: Normalizer, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """Let a normaliser without keys of its own normalise whatever the weights were trained with."""
    for name, saved in state.items() if not normalizer.keys else ():
        if name.startswith(prefix) and not hasattr(normalizer, name.removeprefix(prefix)):
            normalizer.register_buffer(name.removeprefix(prefix), saved.clone())


class _Moments(NamedTuple):
    values_per_channel: int
    mean: Tensor
    variance: Tensor
    dtype: torch.dtype


def _moments(field: Tensor) -> _Moments:
    if field.ndim < 2:
        raise ConfigError(f"normalize needs (batch, channel, ...), but got {tuple(field.shape)}.")
    wide = field.cpu().to(torch.promote_types(field.dtype, torch.float64))
    variance, mean = torch.var_mean(wide.transpose(0, 1).flatten(1), 1, correction=0)
    return _Moments(field.numel() // field.shape[1], mean, variance, field.dtype)


def _merge(parts: Sequence[_Moments]) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of all parts together."""
    counts, means, variances, dtypes = zip(*parts, strict=True)
    share = torch.tensor(counts, dtype=torch.float64)[:, None] / sum(counts)
    mean = (share * torch.stack(means)).sum(0)
    spread = torch.stack(variances) + (torch.stack(means) - mean).abs().square()
    std = (share * spread).sum(0).sqrt()
    std = torch.where(std <= 1e-12 * mean.abs(), 1, std)  # A constant channel is only centred.
    dtype = torch.promote_types(dtypes[0], torch.float32)
    return mean.to(dtype), std.to(dtype.to_real())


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


class Scorer(NamedTuple):
    signatures: Signatures
    target_key: str
    loss_keys: Sequence[str]

    def score(self, role: str, function: Any, output: Any, batch: Mapping[str, Any]) -> Any:
        if _neuraloperators_name(function) == "WeightedSumLoss":
            # The terms differ in what they take, and in whether they sum over the batch.
            return sum(
                weight * self.score(f"{role} {index}", term, output, batch)
                for index, (term, weight) in enumerate(function.losses)
            )
        signature = self.signatures.of(role, function)
        in_order = [output, batch[self.target_key]][: self._positions(signature, batch)]
        named = signature.names[len(in_order) :]
        keys = [name for name in named if name in batch or name in signature.required]
        if signature.open_ended:
            keys += self.loss_keys
            if len(in_order) == 1 and not named:  # The loss is called as `loss(output, **batch)`.
                keys += [self.target_key] if self.loss_keys else batch
        value = function(*in_order, **pick(batch, keys, "the loss's arguments"))
        return map_leaves(lambda x: x / len(output), value) if _sums(function) else value

    def _positions(self, signature: Signature, batch: Mapping[str, Any]) -> int:
        """2 if the target follows the prediction, and 1 if all else goes by name."""
        if signature.positional is None:
            return 2
        first, second, *_ = *signature.positional, None, None
        if self.target_key in (first, second) and second is not None:
            return 2
        if second is None or self.target_key in signature.names:
            return 1
        if second not in batch or second in ("y", "target"):
            return 2
        if signature.open_ended:  # neuraloperator's way.
            return 1
        raise ConfigError(
            f"a loss's second parameter, '{second}', could mean the target or the batch's "
            f"'{second}'. Write (prediction, target, {second}) for both, or rename it."
        )


def _sums(function: Any) -> bool:
    if isinstance(function, functools.partial):
        reduction = function.keywords.get("reduction")
        return bool(reduction == "sum") if reduction else _sums(function.func)
    # The function may be a method, such as `LpLoss(2).abs`.
    owner = getattr(function, "__self__", function)
    return getattr(owner, "reduction", None) == "sum" or _neuraloperators_name(owner) == "MSELoss"


def _neuraloperators_name(function: Any) -> str | None:
    """The class of that library whose `__call__` it has, if any."""
    call = type(function).__call__
    theirs = (getattr(call, "__module__", None) or "").startswith("neuralop.")
    return call.__qualname__.partition(".")[0] if theirs else None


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
    def layout(self) -> Layout:
        config = self.config
        return Layout((config.input_keys or ["x"])[0], config.target_key, config.time_axis)

    @property
    def processor_steps(self) -> bool:
        """Whether the processor does a rollout's feeding back."""
        if self.processor is None:
            return False
        return "step" in self.signatures.of("processor", self.processor.preprocess).names

    @property
    def _outputs_are_physical(self) -> bool:
        """Whether outputs are in physical units, as a processor and feeding back need them.

        Otherwise learning saves the round trip.
        """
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
            return follow_processor(self._preprocess, self._run_model, *course)
        return feed_back(self.apply, self.layout, *course)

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
        fields = self._preprocess(self.as_dict(batch), **step)
        if self.config.unroll and not step:
            fields[self.config.target_key] = torch.cat(self.layout.frames(fields))
        return pick(fields, self.normalizer.keys, "normalize")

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
