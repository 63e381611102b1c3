"""Neural operators and other surrogates of PDEs."""

import contextlib
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.files import ATTRIBUTE
from treadle.config.loading import ConfigSource
from treadle.data import batches
from treadle.data.loaders import named_sets
from treadle.data.slices import known_layout, take_rows
from treadle.errors import ConfigError, listing, suggest
from treadle.losses import H1Loss, LpLoss
from treadle.model.signatures import (
    Signatures,
    check_loss,
    inherits,
    loss_and_terms,
    named_functions,
)
from treadle.optim.phase import Phase
from treadle.plugins import Illustrated, Plugin
from treadle.task import Loader, ValidLoaders
from treadle.trainer import Trainer
from treadle.trainers import field_pictures
from treadle.trainers.configs import OperatorConfig
from treadle.trainers.surrogate import Normalizer, Surrogate
from treadle.weights.sources import saved_modules
from treadle.weights.state_dicts import load_into


class OperatorTrainer(Trainer):
    """Trains a neural operator on dicts or `(x, y)` pairs of fields.

    A field has the shape (batch, channel, *grid).

    Args:
        model: The module to train.
        train_loader: The training batches.
        valid_loader: A loader, or a dict that names several.
        config: The options, as for `Trainer`, with those of `OperatorConfig`.
        optimizer: An optimiser, as for `Trainer`.
        scheduler: A scheduler, as for `Trainer`.
        callbacks: Objects with hooks, as for `Trainer`.
        loss: A function of the prediction and the target, which may also name keys of the batch. By
            default it is the relative L2 error.
        metrics: More functions of that kind. By default they are the relative `l2` and `h1`.
        processor: An object with `preprocess(batch)` and `postprocess(output, batch)`.
        regularizer: An object with `reset()` and `.loss`.
    """

    config_class = OperatorConfig
    config: OperatorConfig

    def __init__(
        self,
        model: nn.Module,
        train_loader: Loader | None = None,
        valid_loader: ValidLoaders | None = None,
        config: ConfigSource = None,
        *,
        optimizer: Any = None,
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
        check_loss(self.loss, loss)
        default_metrics = {"l2": _relative_l2, "h1": _relative_h1}
        self.metrics = default_metrics if metrics is None else named_functions(metrics, "metrics")
        self.processor, self.regularizer = processor, regularizer
        self.normalizer = Normalizer(self.config.normalize)
        self.__signatures = Signatures()
        self.__plugin = _OperatorPlugin()
        if processor is not None:
            _check_has(processor, "processor", "preprocess", "postprocess")
            if hasattr(processor, "to"):  # Module.to on a parent would not call an override of it.
                processor.to(self.device)
        if regularizer is not None:
            _check_has(regularizer, "regularizer", "reset")
        if self.config.unroll and processor is not None and not self.__surrogate().processor_steps:
            raise ConfigError("unroll needs normalize, or a processor whose methods take 'step'.")
        sets = named_sets(valid_loader)
        if sets and (name := next((n for n in self.config.rollout if n not in sets), None)):
            raise ConfigError(f"'rollout.{name}' names no validation set. {suggest(name, sets)}")

    def phases(self) -> list[Phase]:
        return [Phase("train", self.build_optimizer(), double_backward=self.config.input_gradients)]

    def train_step(self, batch: Any) -> Any:
        if self.regularizer is not None:
            self.regularizer.reset()
        surrogate = self.__surrogate()
        frames = surrogate.training_frames(batch)
        scored = [_loss_of(surrogate.score("loss", self.loss, frame)) for frame in frames]
        terms = {name: _mean([values[name] for values in scored]) for name in scored[0]}
        loss = terms["loss"]
        if self.regularizer is None:
            return terms if len(terms) > 1 else loss
        penalty = self.regularizer.loss
        return terms | {"loss": loss + penalty, "data_loss": loss, "regularizer": penalty}

    def valid_step(self, batch: Any) -> Any:
        surrogate, functions = self.__surrogate(), {"loss": self.loss, **self.metrics}
        scores: dict[str, list[Tensor]] = {name: [] for name in functions}
        with torch.set_grad_enabled(self.config.input_gradients):
            for frame in surrogate.valid_frames(batch, self.state.valid_set or ""):
                for name, function in functions.items():
                    value = surrogate.score(name, function, frame)
                    for key, term in (_loss_of(value) if name == "loss" else {name: value}).items():
                        if key == name or key not in functions:
                            scores.setdefault(key, []).append(term.detach())
        values = {name: _mean(by_frame) for name, by_frame in scores.items()}
        if self.state.valid_set in self.config.rollout:
            for name in self.metrics or ["loss"]:
                values |= {f"{name}/step{n}": value for n, value in enumerate(scores[name], 1)}
        if inherits(self.log_pictures, OperatorTrainer):  # An override would expect the batch.
            return Illustrated(values, lambda: surrogate.sketch(batch, frame))
        return values

    def predict_step(self, batch: Any) -> Any:
        if rolled := self.config.rollout.get(self.state.valid_set or ""):
            return self.__surrogate().trajectory(batch, rolled.horizon)
        return self.__surrogate().apply(batch).output

    def batch_weight(self, batch: Any) -> Any:
        """Count the target's rows, since other entries, such as a mesh, may be shared by the
        samples.
        """
        target = self.__surrogate().as_dict(batch).get(self.config.target_key)
        return len(target) if isinstance(target, Tensor) else super().batch_weight(batch)

    def log_pictures(self, batch: Any, name: str) -> None:
        sketch = batch if isinstance(batch, field_pictures.Sketch) else self.__sketch(batch)
        if sketch.panels is not None:
            self.log_images(f"{name}/fields", sketch.panels, columns=4)

    def __sketch(self, batch: Any) -> field_pictures.Sketch:
        surrogate = self.__surrogate()
        with contextlib.suppress(ConfigError):
            batch = take_rows(batch, slice(field_pictures.MOST_SAMPLES), *known_layout(batch))
        if self.state.valid_set is None:
            *_, frame = surrogate.training_frames(batch)
        else:
            *_, frame = surrogate.valid_frames(batch, self.state.valid_set)
        return surrogate.sketch(batch, frame)

    def __surrogate(self) -> Surrogate:
        parts = self.model, self.processor, self.normalizer, self.config, self.__signatures
        return Surrogate(*parts, learning=self.state.phase is not None)


class _OperatorPlugin(Plugin[OperatorTrainer]):
    """Finds the normaliser's statistics, and draws the error of rollouts."""

    def on_init_from(self, trainer: OperatorTrainer, checkpoint: dict[str, Any]) -> None:
        """The weights expect their own statistics, whatever the new data's are."""
        if "processor" in saved_modules(checkpoint):
            if isinstance(trainer.processor, nn.Module):
                saved = checkpoint[f"{ATTRIBUTE}processor"]
                load_into(
                    trainer.processor, saved, "the saved processor", trainer.config.init_strict
                )
            elif trainer.processor is None and trainer.config.init_strict:
                raise ConfigError(
                    "these weights were trained with a processor, but this trainer has none. Pass "
                    "one like it, or set init_strict: false to do without."
                )
        normalizer, saved = trainer.normalizer, checkpoint.get(f"{ATTRIBUTE}normalizer", {})
        for name, statistic in saved.items():
            if hasattr(normalizer, name) or not normalizer.keys:
                normalizer.register_buffer(name, statistic.to(trainer.device, copy=True))

    def prepare(self, trainer: OperatorTrainer, batches: Iterable[tuple[int, Any]]) -> None:
        normalizer, config = trainer.normalizer, trainer.config
        if normalizer.keys != config.normalize:
            raise ConfigError("'normalize' cannot change once the trainer is made.")
        if normalizer.fitted:
            return
        if trainer.train_loader is None:
            raise ConfigError(
                "normalize needs statistics: pass a train_loader, or set init_from to a run or a "
                "checkpoint that has them. An exported state dict has none."
            )
        parts = trainer.model, trainer.processor, normalizer, config, Signatures()
        chosen = Surrogate(*parts, learning=False).fields_to_normalize
        normalizer.fit(((number, chosen(batch)) for number, batch in batches), trainer.world.data)

    def on_valid_end(self, trainer: OperatorTrainer, metrics: Mapping[str, float]) -> None:
        if not (trainer.config.pictures.batches and importlib.util.find_spec("matplotlib")):
            return
        for name in trainer.config.rollout:
            curves = {
                metric: [v for k, v in metrics.items() if k.startswith(f"{name}/{metric}/step")]
                for metric in trainer.metrics or ["loss"]
            }
            if any(curves.values()):
                trainer.log_images(f"{name}/rollout_error", field_pictures.error_curves(curves))


def _loss_of(value: Any) -> dict[str, Tensor]:
    loss, terms = loss_and_terms(value, "the loss")
    return {"loss": loss} | {name: torch.as_tensor(term) for name, term in terms.items()}


def _mean(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)


def _grid_axes(target: Any) -> int:
    if not isinstance(target, Tensor) or (
        target.ndim == 3 and target.shape[1] > target.shape[2] == 1
    ):
        raise ConfigError(
            "the default loss and metrics need a target shaped (batch, channel, *grid), but got "
            f"{batches.describe(target)}. Pass your own loss and metrics."
        )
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
