"""Inputs, targets, losses and metrics."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from treadle.compute.calling import (
    Signatures,
    check_loss,
    inherits,
    loss_and_terms,
    named_functions,
    pick,
)
from treadle.config.loading import ConfigSource
from treadle.data import batches
from treadle.errors import ConfigError, listing, suggest
from treadle.metrics import Gathered
from treadle.optim import factory
from treadle.plugins import Weighted
from treadle.task import Loader, ValidLoaders
from treadle.trainer import Trainer
from treadle.trainers import denominators
from treadle.trainers.options import SupervisedConfig

log = logging.getLogger(__name__)

_TARGET_KEYS = ("y", "target", "targets", "label", "labels")


class SupervisedTrainer(Trainer):
    """Trains on `(x, y)` or dict batches.

    `loss(output, target)` is one function, or a dict of them or of `(function, weight)`. Without
    one, the model must return its own loss. `metrics` are functions that give a batch's mean, or
    objects with `update`, `compute` and `reset`.
    """

    config_class = SupervisedConfig
    config: SupervisedConfig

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
        self.__signatures = Signatures()
        self.__denominators = denominators.Denominators()
        self.__labelled_length: int | None = None
        self.losses: dict[str, Any] = {}
        self.__weights: dict[str, float] = {}
        given = loss if isinstance(loss, Mapping) else {} if loss is None else {"loss": loss}
        for name, entry in given.items():
            function, weight = entry if isinstance(entry, tuple) else (entry, 1)
            check_loss(function, entry)
            self.losses[name], self.__weights[name] = function, weight
        if name := next((n for n in self.config.loss_weights if n not in self.losses), None):
            raise ConfigError(f"'loss_weights.{name}' names no loss. {suggest(name, self.losses)}")
        self.__metrics = named_functions(metrics, "metrics")
        self.__aggregates = {
            name: metric if self.world.size == 1 or _joins_ranks(metric) else _replayed(metric)
            for name, metric in self.__metrics.items()
            if hasattr(metric, "update") and hasattr(metric, "compute")
        }

    def train_step(self, batch: Any) -> Any:
        return Weighted(self.__losses(*self.__forward(batch)), factors=self.__factors())

    def valid_step(self, batch: Any) -> Any:
        output, target = self.__forward(batch)
        values = self.__losses(output, target)
        for name, metric in self.__metrics.items():
            if name in self.__aggregates:
                self.__aggregates[name].update(_prediction(output), target)
            else:
                values[name] = metric(_prediction(output), target)
        return Weighted(values, self.__metric_weights(target), self.__factors())

    def batch_weight(self, batch: Any) -> Any:
        """What torch's losses, or a model that takes `labels`, divide by. Else the samples."""
        if not self.losses:
            has_keys = isinstance(batch, Mapping)
            count = denominators.of_labels(self.model, batch) if has_keys else None
            return super().batch_weight(batch) if count is None else count
        target = self.__target(batch)
        found = {name: self.__denominators.of(loss, target) for name, loss in self.losses.items()}
        if len(found) == 1 and None not in found.values():
            return next(iter(found.values()))
        samples = super().batch_weight(batch)
        if set(found.values()) == {None}:
            return samples
        return {name: samples if weight is None else weight for name, weight in found.items()}

    def __target(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self.__target_key(batch))
        return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None

    def __target_key(self, batch: Mapping[str, Any]) -> str:
        return self.config.target_key or next((k for k in _TARGET_KEYS if k in batch), "y")

    def __metric_weights(self, target: Any) -> dict[str, float]:
        """A metric is a mean over the targets that are not ignored, whatever their classes."""
        functions = self.__metrics.keys() - self.__aggregates.keys()
        weighs_classes = [f for f in self.losses.values() if denominators.has_class_weights(f)]
        if not (functions and weighs_classes and inherits(self.batch_weight, SupervisedTrainer)):
            return {}
        count = self.__denominators.of(weighs_classes[0], target, by_class=False)
        return {} if count is None else dict.fromkeys(functions, count)

    def __factors(self) -> dict[str, float]:
        return self.__weights | self.config.loss_weights

    def predict_step(self, batch: Any) -> Any:
        return _prediction(self.__forward(batch, needs_target=False)[0])

    def valid_metrics(self) -> Mapping[str, Any]:
        return self.__aggregates

    def build_optimizer(self) -> Any:
        """Over the model, and any parameters that a loss has of its own."""
        learned = {f"losses.{n}": f for n, f in self.losses.items() if isinstance(f, nn.Module)}
        return factory.optimizer_for(self.config, self.optimizer, self.model, learned)

    def __forward(self, batch: Any, needs_target: bool = True) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            return self.__forward_mapping(
                batch, needs_target and bool(self.losses or self.__metrics)
            )
        parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        if len(parts) == 1 and self.losses and needs_target:
            raise ConfigError(f"expected (x, y) or a dict, but got {batches.describe(batch)}.")
        target = parts[-1] if len(parts) > 1 else None
        required = self.__signatures.of("model", self.model).required
        own_loss = not self.losses and len(required) >= len(parts)
        if needs_target:
            self.__labelled_length = len(parts)
        elif self.__is_unlabelled(len(parts)):
            return self.model(*parts), None
        return self.model(*(parts if own_loss or len(parts) == 1 else parts[:-1])), target

    def __is_unlabelled(self, length: int) -> bool:
        """Whether the last element of a batch to predict from is an input."""
        signature = self.__signatures.of("model", self.model)
        optional = (signature.positional or [])[length - 1 : length]
        if length == 1 or length <= len(signature.required):
            return True
        if self.__labelled_length is not None:
            return length < self.__labelled_length and (bool(optional) or not signature.positional)
        if optional:
            self.__labelled_length = length
            log.warning(
                "predict takes a batch's last element for its target. If it is the model's '%s', "
                "use dict batches, or define predict_step.",
                *optional,
            )
        return False

    def __forward_mapping(self, batch: Mapping[str, Any], needs_target: bool) -> tuple[Any, Any]:
        key = self.__target_key(batch)
        target = pick(batch, [key], "target_key")[key] if needs_target else None
        signature = self.__signatures.of("model", self.model)
        if keys := self.config.input_keys:
            return signature.call(self.model, pick(batch, keys, "input_keys")), target
        inputs = {name: value for name, value in batch.items() if name != key or not self.losses}
        return signature.call_with_its_keys(self.model, inputs), target

    def __losses(self, output: Any, target: Any) -> dict[str, Any]:
        if not self.losses:
            return {"loss": _own_loss(output)}
        values: dict[str, Any] = {}
        logged: dict[str, Any] = {}
        for name, loss in self.losses.items():
            values[name], own = loss_and_terms(loss(_prediction(output), target), f"loss '{name}'")
            logged |= {k if len(self.losses) == 1 else f"{name}/{k}": v for k, v in own.items()}
        weights = self.__factors()
        terms = [v if weights[name] == 1 else weights[name] * v for name, v in values.items()]
        return logged | values | {"loss": sum(terms[1:], terms[0])}


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _prediction(output: Any) -> Any:
    logits = None if isinstance(output, Tensor) else _field(output, "logits")
    return output if logits is None else logits


def _own_loss(output: Any) -> Any:
    if (loss := _field(output, "loss")) is not None:
        return loss
    first = output[0] if isinstance(output, list | tuple) and output else output
    if isinstance(first, Tensor) and first.ndim == 0:
        return first
    found = f"keys {listing(output)}" if isinstance(output, Mapping) else batches.describe(output)
    raise ConfigError(
        f"no loss was passed, and the model returned none of its own: it gave {found}. Pass "
        "loss=, such as torch.nn.functional.cross_entropy."
    )


def _joins_ranks(metric: Any) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(metric).__mro__}
    return bool(packages & {"torchmetrics", "treadle"})


def _replayed(metric: Any) -> Gathered:
    """For an object that knows nothing of ranks: show it the whole set at the end."""

    def compute(*columns: Tensor) -> Any:
        device = next((t.device for t in vars(metric).values() if isinstance(t, Tensor)), "cpu")
        metric.reset()
        metric.update(*(column.to(device) for column in columns))
        return metric.compute()

    return Gathered(compute)
