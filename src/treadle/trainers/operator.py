"""Neural operators and other surrogates of PDEs."""

import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.checkpoint.weights import load_into, read_source
from treadle.compute.calling import Signature, named_functions, pick
from treadle.config import TrainConfig
from treadle.config.loading import Source
from treadle.config.values import Count
from treadle.data import batches
from treadle.errors import ConfigError, listing, suggest
from treadle.loop import preflight
from treadle.losses import H1Loss, LpLoss
from treadle.optim.phase import Phase
from treadle.reporting import fields
from treadle.trainer import Loader, Trainer, ValidLoaders
from treadle.trainers import rollout
from treadle.trainers.normalizer import Normalizer
from treadle.trainers.rollout import Batch, Frame


@dataclass
class RolloutConfig:
    horizon: Count | None = None


@dataclass
class OperatorConfig(TrainConfig):
    target_key: str = "y"
    input_keys: list[str] = field(default_factory=list)
    loss_keys: list[str] = field(default_factory=list)
    normalize: list[str] = field(default_factory=list)
    input_gradients: bool = False
    rollout: dict[str, RolloutConfig] = field(default_factory=dict)
    unroll: Count | None = None
    unroll_gradients: bool = True
    time_axis: Literal[1, 2] = 1


class OperatorTrainer(Trainer):
    """Trains on dict batches or `(x, y)` pairs of fields shaped (batch, channel, *grid).

    `loss` and each of `metrics` are called as `f(prediction, target, **keys_that_it_names)`.
    `processor` has `preprocess(batch)` and `postprocess(output, batch)`. `regularizer` has
    `reset()` and `.loss`.
    """

    config_class = OperatorConfig
    config: OperatorConfig

    def __init__(
        self,
        model: nn.Module,
        train_loader: Loader | None = None,
        valid_loader: ValidLoaders | None = None,
        config: Source = None,
        *,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        callbacks: Iterable[Any] = (),
        loss: Any = None,
        metrics: Any = None,
        processor: Any = None,
        regularizer: Any = None,
    ) -> None:
        super().__init__(
            model,
            train_loader,
            valid_loader,
            config,
            optimizer=optimizer,
            scheduler=scheduler,
            callbacks=callbacks,
        )
        self.loss = _relative_l2 if loss is None else loss
        default_metrics = {"l2": _relative_l2, "h1": _relative_h1}
        self.metrics = default_metrics if metrics is None else named_functions(metrics, "metrics")
        self.processor, self.regularizer = processor, regularizer
        self.normalizer = Normalizer(self.config.normalize)
        self._signatures = {id(f): Signature(f) for f in (model, self.loss, *self.metrics.values())}
        self._processor_steps = False
        if processor is not None:
            _check_has(processor, "processor", "preprocess", "postprocess")
            self._processor_steps = "step" in Signature(processor.preprocess).names
            if hasattr(processor, "to"):  # Module.to on a parent would not call an override of it.
                processor.to(self.device)
        if regularizer is not None:
            _check_has(regularizer, "regularizer", "reset")
        if self.config.unroll and processor is not None and not self._processor_steps:
            raise ConfigError("unroll needs normalize, or a processor whose methods take 'step'.")
        sets = preflight.named_sets(valid_loader)
        for name in set(self.config.rollout) - set(sets) if sets else ():
            raise ConfigError(f"'rollout.{name}' names no validation set. {suggest(name, sets)}")

    def phases(self) -> list[Phase]:
        return [Phase("train", self.build_optimizer(), double_backward=self.config.input_gradients)]

    def train_step(self, batch: Any) -> Any:
        if self.regularizer is not None:
            self.regularizer.reset()
        unroll = self.config.unroll
        frames = self._rollout(batch, unroll) if unroll else [self._apply(self._as_dict(batch))]
        loss = _mean([self._score(self.loss, frame) for frame in frames])
        if self.regularizer is None:
            return loss
        penalty = self.regularizer.loss
        return {"loss": loss + penalty, "data_loss": loss, "regularizer": penalty}

    def valid_step(self, batch: Any) -> Any:
        scores: dict[str, list[Tensor]] = {name: [] for name in ("loss", *self.metrics)}
        with torch.set_grad_enabled(self.config.input_gradients):
            for frame in self._valid_frames(batch):
                for name, function in {"loss": self.loss, **self.metrics}.items():
                    scores[name].append(self._score(function, frame).detach())
        values = {name: _mean(found) for name, found in scores.items()}
        if self.state.valid_set in self.config.rollout:
            for name in self.metrics or scores:
                values |= {f"{name}/step{n}": value for n, value in enumerate(scores[name], 1)}
        return values

    def predict_step(self, batch: Any) -> Any:
        return self._apply(self._as_dict(batch)).output

    def batch_weight(self, batch: Any) -> Any:
        """By the target, since other entries, such as a mesh, may be shared by the samples."""
        target = self._as_dict(batch).get(self.config.target_key)
        return len(target) if isinstance(target, Tensor) else super().batch_weight(batch)

    def log_pictures(self, batch: Any, name: str) -> None:
        if batches.sliceable_size(batch):
            batch = batches.split(batch, fields.MOST_SAMPLES)[0]
        if self.state.valid_set is None and self.config.unroll:
            *_, frame = self._rollout(batch, self.config.unroll)
        else:
            *_, frame = self._valid_frames(batch)
        given = self._as_dict(batch).get(self._fed_key())
        truth = frame.batch.get(self.config.target_key)
        if (
            isinstance(truth, Tensor)
            and (images := fields.panels(given, truth, frame.output)) is not None
        ):
            self.log_images(f"{name}/fields", images, columns=4)

    def _valid_frames(self, batch: Any) -> Iterable[Frame]:
        if rolled := self.config.rollout.get(self.state.valid_set or ""):
            return self._rollout(batch, rolled.horizon)
        return [self._apply(self._as_dict(batch))]

    def _after_set(self, name: str, figures: Mapping[str, float]) -> None:
        if name in self.config.rollout and importlib.util.find_spec("matplotlib"):
            curves = {
                metric: [v for key, v in figures.items() if key.startswith(f"{metric}/step")]
                for metric in self.metrics or ["loss"]
            }
            self.log_images(f"{name}/rollout_error", fields.error_curves(curves))

    # One application of the model

    def _as_dict(self, batch: Any) -> Batch:
        """A copy, which a processor is free to change."""
        if isinstance(batch, Mapping):
            return dict(batch)
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if len(parts) > 2:
            raise ConfigError(f"expected a dict or (x, y), but got {batches.describe(batch)}.")
        return dict(zip((self._fed_key(), self.config.target_key), parts, strict=False))

    def _fed_key(self) -> str:
        return (self.config.input_keys or ["x"])[0]

    def _preprocess(self, batch: Batch, **step: int) -> Any:
        if self.processor is None:
            return batch
        training = self.model.training
        if (
            hasattr(self.processor, "train")
            and getattr(self.processor, "training", None) != training
        ):
            self.processor.train() if training else self.processor.eval()
        return self.processor.preprocess(batch, **step)

    def _apply(self, batch: Batch) -> Frame:
        return self._run_model(self._preprocess(batch))

    def _run_model(self, batch: Batch, **step: int) -> Frame:
        """Training compares normalised fields; all else is in physical units."""
        key, normalizer = self.config.target_key, self.normalizer
        inputs = pick(batch, self._input_keys(batch), "input_keys")
        for name, value in inputs.items() if self.config.input_gradients else ():
            if isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad:
                inputs[name] = batch[name] = value.detach().requires_grad_()
        inputs = {name: normalizer.encode(name, value) for name, value in inputs.items()}
        output = self._signatures[id(self.model)].call(self.model, inputs)
        if self.state.phase is None or self.config.unroll:
            output = normalizer.decode(key, output)
        elif key in batch:
            batch[key] = normalizer.encode(key, batch[key])
        if self.processor is None:
            return Frame(output, batch)
        processed = self.processor.postprocess(output, batch, **step)
        paired = isinstance(processed, tuple) and isinstance(processed[-1], Mapping)
        return Frame(*processed) if paired else Frame(processed, batch)

    def _input_keys(self, batch: Batch) -> list[str]:
        if self.config.input_keys:
            return self.config.input_keys
        signature = self._signatures[id(self.model)]
        offered = [key for key in batch if key != self.config.target_key]
        if named := [key for key in offered if key in signature.names]:
            return named if set(signature.required) <= set(named) else offered
        return ["x"] if "x" in batch and len(signature.required) == 1 else offered

    def _score(self, function: Any, frame: Frame) -> Tensor:
        key, output = self.config.target_key, frame.output
        target = pick(frame.batch, [key], "target_key")[key]
        if (
            isinstance(output, Tensor)
            and isinstance(target, Tensor)
            and output.shape != target.shape
        ):
            raise ConfigError(
                f"the prediction has shape {tuple(output.shape)}, but '{key}' has shape "
                f"{tuple(target.shape)}. They must be equal. Trajectories need rollout or unroll."
            )
        if self.state.phase is not None and self.config.unroll:
            output, target = (self.normalizer.encode(key, field) for field in (output, target))
        signature = self._signatures.get(id(function)) or Signature(function)
        keys = [n for n in signature.names[2:] if n in frame.batch or n in signature.required]
        keys += self.config.loss_keys if signature.open_ended else []
        value: Tensor = function(output, target, **pick(frame.batch, keys, "the loss's arguments"))
        return value / len(output) if getattr(function, "reduction", None) == "sum" else value

    def _rollout(self, batch: Any, horizon: int | None) -> Iterator[Frame]:
        config, entries = self.config, self._as_dict(batch)
        if self._processor_steps:
            steps = self._preprocess, self._run_model
            return rollout.follow_processor(*steps, entries, horizon, config.unroll_gradients)
        return rollout.feed_back(
            self._apply, self._layout(), entries, horizon, config.unroll_gradients
        )

    def _layout(self) -> rollout.Layout:
        return rollout.Layout(self._fed_key(), self.config.target_key, self.config.time_axis)

    # Statistics

    def _prepare_from_data(self) -> None:
        if self.normalizer.keys != self.config.normalize:
            raise ConfigError("'normalize' cannot change once the trainer is made.")
        if self.normalizer.fitted:
            return
        source = self.config.init_from
        if source and (saved := read_source(source).get("self.normalizer")):
            load_into(
                self.normalizer, saved, f"the statistics of {source}"
            )  # The weights expect them.
        elif self.train_loader is None:
            raise ConfigError("normalize needs statistics: pass a train_loader, or set init_from.")
        else:
            numbered = ((number, self._fields(batch)) for number, batch in self._survey())
            self.normalizer.fit(numbered, self.world)

    def _fields(self, batch: Any) -> Batch:
        step = {"step": 0} if self._processor_steps and self.config.unroll else {}
        found = self._preprocess(self._as_dict(batch), **step)
        if self.config.unroll and not self._processor_steps:
            found[self.config.target_key] = torch.cat(self._layout().frames(found))
        return pick(found, self.normalizer.keys, "normalize")


def _mean(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)


def _grid_axes(target: Tensor) -> int:
    return min(max(target.ndim - 2, 1), 3)


def _relative_l2(prediction: Tensor, target: Tensor) -> Tensor:
    return _L2[_grid_axes(target)].forward(prediction, target)


def _relative_h1(prediction: Tensor, target: Tensor) -> Tensor:
    return _H1[_grid_axes(target)].forward(prediction, target)


_L2 = {d: LpLoss(d) for d in (1, 2, 3)}
_H1 = {d: H1Loss(d) for d in (1, 2, 3)}


def _check_has(value: Any, name: str, *methods: str) -> None:
    if missing := [method for method in methods if not callable(getattr(value, method, None))]:
        raise ConfigError(f"the {name} needs the method(s) {listing(missing)}.")
