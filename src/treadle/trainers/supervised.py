"""Inputs, targets, losses and metrics."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from treadle.config.loading import ConfigSource
from treadle.data import batches
from treadle.data.by_length import parts_of
from treadle.engine.cross_entropy import count_labels
from treadle.errors import ConfigError, listing, suggest
from treadle.metrics import position
from treadle.model.signatures import (
    Signatures,
    check_loss,
    inherits,
    loss_and_terms,
    named_functions,
    pick,
)
from treadle.optim import factory
from treadle.plugins import Weighted
from treadle.system.snapshot import Snapshot
from treadle.task import Loader, ValidLoaders
from treadle.trainer import Trainer
from treadle.trainers.configs import SupervisedConfig
from treadle.trainers.metric_functions import HeldBatch, WholeSet, call_with_pairs
from treadle.values import Mean, Sum

_TARGET_KEYS = ("y", "target", "targets", "label", "labels")
_CROSS_ENTROPIES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
_OPTIONS = ("weight", "ignore_index", "reduction")
_IGNORED = -100


class SupervisedTrainer(Trainer):
    """Trains on `(x, y)` or dict batches, and needs no subclass.

    Args:
        model: The module to train.
        train_loader: The training batches.
        valid_loader: A loader, or a dict that names several.
        config: The options, as for `Trainer`, with those of `SupervisedConfig`.
        optimizer: An optimiser, as for `Trainer`.
        scheduler: A scheduler, as for `Trainer`.
        callbacks: Objects with hooks, as for `Trainer`.
        loss: A function of the output and the target; or a dict of those, or of pairs of a function
            and its weight. Without one, the model must return its own loss.
        metrics: A list or a dict of functions, which get a whole set's outputs and targets; or of
            objects with `update`, `compute` and `reset`.

    Example:
        ```python
        trainer = SupervisedTrainer(model, train, valid, {"max_epochs": 3}, loss=F.cross_entropy)
        trainer.fit()
        ```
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
        self.__labelled_length: int | None = None
        self.losses: dict[str, Any] = {}
        self.__weights: dict[str, float] = {}
        given = loss if isinstance(loss, Mapping) else {} if loss is None else {"loss": loss}
        for name, entry in given.items():
            function, weight = entry if isinstance(entry, tuple) else (entry, 1)
            check_loss(function, entry)
            self.losses[name], self.__weights[name] = function, weight
        if len(self.losses) > 1:  # Otherwise the terms are known only once they are returned.
            self.__check_weights(self.losses)
        self.__metrics = named_functions(metrics, "metrics")
        self.__aggregates = {
            name: metric
            for name, metric in self.__metrics.items()
            if hasattr(metric, "update") and hasattr(metric, "compute")
        }
        functions = {n: f for n, f in self.__metrics.items() if n not in self.__aggregates}
        self.__whole_set = WholeSet(functions, names_keys=isinstance(metrics, Mapping))
        self.__has_functions = bool(functions)

    def train_step(self, batch: Any) -> Any:
        return Weighted(self.__losses(*self.__forward(batch)), factors=self.__factors())

    def valid_step(self, batch: Any) -> Any:
        output, target = self.__forward(batch)
        # A detector gives its losses only in training mode, and predictions otherwise.
        has_loss = self.losses or not self.__metrics or _own_terms(output)
        values = self.__losses(output, target) if has_loss else {}
        for metric in self.__aggregates.values():
            metric.update(self.__prediction(output), target)
        if self.__has_functions:
            number, indices, samples = position.get()
            samples = samples or batches.sample_count(batch)
            held = HeldBatch(
                self.__prediction(output), target, samples, self.__ignored(), number, indices
            )
            self.__whole_set.add(held.widened())
        weights: dict[str, Any] = {}
        if len(self.losses) == 1 and inherits(self.batch_weight, SupervisedTrainer):
            count = _labels(next(iter(self.losses.values())), target)
            weights = {} if count is None else dict.fromkeys(values, count)
        return Weighted(values, weights, self.__factors())

    def batch_weight(self, batch: Any) -> Any:
        """The samples. Several losses get a count each, if one is a sum or a cross-entropy."""
        samples, losses = super().batch_weight(batch), self.losses
        if len(losses) < 2:
            return samples
        counts = {name: _labels(loss, self.__target(batch)) for name, loss in losses.items()}
        if (
            all(count is None for count in counts.values())
            and len(set(map(_sums, losses.values()))) == 1
        ):
            return samples
        return {name: samples if count is None else count for name, count in counts.items()}

    def __target(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self.__target_key(batch))
        return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None

    def __target_key(self, batch: Mapping[str, Any]) -> str:
        return self.config.target_key or next((k for k in _TARGET_KEYS if k in batch), "y")

    def __ignored(self) -> int:
        """The label that stands for padding."""
        given = [_settings(loss).get("ignore_index", _IGNORED) for loss in self.losses.values()]
        return next((label for label in given if label != _IGNORED), _IGNORED)

    def __factors(self) -> dict[str, float]:
        return self.__weights | self.config.loss_weights

    def predict_step(self, batch: Any) -> Any:
        return self.__prediction(self.__forward(batch, needs_target=False)[0])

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
        signature = self.__signatures.of("model", self.model)
        takes_target = any(n in _TARGET_KEYS for n in signature.names[len(parts) - 1 : len(parts)])
        own_loss = not self.losses and (len(signature.required) >= len(parts) or takes_target)
        if needs_target:
            self.__labelled_length = len(parts)
        elif (inputs := self.__inputs_to_predict_from(parts)) is not None:
            return self.model(*inputs), None
        return self.model(*(parts if own_loss or len(parts) == 1 else parts[:-1])), target

    def __inputs_to_predict_from(self, parts: list[Any]) -> Sequence[Any] | None:
        """The model's inputs within an unlabelled batch.

        Returns None if the batch is like those of training.
        """
        signature, length = self.__signatures.of("model", self.model), len(parts)
        optional = (signature.positional or [])[length - 1 : length]
        if length == 1 or length <= len(signature.required):
            return parts
        if optional and optional[0] in _TARGET_KEYS:
            return parts[:-1]
        loader = self.train_loader
        if self.__labelled_length is None and isinstance(loader, DataLoader | list):
            with Snapshot().generators(self.device):  # A finished run has shown no batch.
                first = parts_of(next(iter(loader), None))[0]
            self.__labelled_length = len(first) if isinstance(first, list | tuple) else None
        if self.__labelled_length is not None:
            is_shorter = length < self.__labelled_length
            return parts if is_shorter and (optional or not signature.positional) else None
        signature.refuse_optional(length - 1)
        return None

    def __forward_mapping(self, batch: Mapping[str, Any], needs_target: bool) -> tuple[Any, Any]:
        key = self.__target_key(batch)
        target = pick(batch, [key], "target_key")[key] if needs_target else None
        signature = self.__signatures.of("model", self.model)
        if keys := self.config.input_keys:
            return signature.call(self.model, pick(batch, keys, "input_keys")), target
        inputs = {name: value for name, value in batch.items() if name != key or not self.losses}
        return signature.call_with_its_keys(self.model, inputs), target

    def __losses(self, output: Any, target: Any) -> dict[str, Any]:
        values = {} if self.losses else _own_terms(output) or _refuse_no_loss(output)
        logged: dict[str, Any] = {}
        for name, loss in self.losses.items():
            value = self.__score(loss, output, target)
            if len(self.losses) == 1 and isinstance(value, Mapping) and "loss" not in value:
                values = dict(value)
                break
            values[name], extra_terms = loss_and_terms(value, f"loss '{name}'")
            logged |= {
                k if len(self.losses) == 1 else f"{name}/{k}": v for k, v in extra_terms.items()
            }
        if weights := self.__factors():
            self.__check_weights(values)
        if len(values) == 1 and isinstance(only := next(iter(values.values())), Mean | Sum):
            factor = weights.get(next(iter(values)), 1)
            return logged | values | {"loss": only._replace(value=only.value * factor)}
        terms = [
            v if weights.get(name, 1) == 1 else weights[name] * v for name, v in values.items()
        ]
        total = sum(terms[1:], terms[0])
        sums = [name for name, loss in self.losses.items() if _sums(loss) and name in values]
        values |= {name: Sum(values[name]) for name in sums}
        return logged | values | {"loss": Sum(total) if len(sums) == len(terms) else total}

    def __check_weights(self, terms: Collection[str]) -> None:
        for name in self.config.loss_weights:
            if name not in terms:
                raise ConfigError(f"'loss_weights.{name}' names no loss. {suggest(name, terms)}")

    def __score(self, function: Any, output: Any, target: Any) -> Any:
        return call_with_pairs(function, self.__prediction(output), target)

    def __prediction(self, output: Any) -> Any:
        if (key := self.config.output_key) is None:
            logits = None if isinstance(output, Tensor) else _field(output, "logits")
            return output if logits is None else logits
        if isinstance(output, list | tuple) and isinstance(key, int):
            prediction = output[key] if -len(output) <= key < len(output) else None
        else:
            prediction = _field(output, str(key))
        if prediction is None:
            raise ConfigError(f"output_key is {key!r}, but the model gave {_described(output)}.")
        return prediction


def _settings(loss: Any) -> Mapping[str, Any]:
    """The options of one of torch's losses, such as `reduction`."""
    if isinstance(loss, functools.partial):
        return loss.keywords
    return {name: getattr(loss, name) for name in _OPTIONS if hasattr(loss, name)}


def _sums(loss: Any) -> bool:
    return bool(_settings(loss).get("reduction") == "sum")


def _labels(loss: Any, target: Any) -> Any:
    """What one of torch's cross-entropies will divide by. None for any other loss."""
    function = getattr(type(loss), "forward", getattr(loss, "func", loss))
    if function not in _CROSS_ENTROPIES or _sums(loss) or not _are_classes(target):
        return None
    return count_labels(target, _settings(loss))


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _described(output: Any) -> str:
    return f"keys {listing(output)}" if isinstance(output, Mapping) else batches.describe(output)


def _own_terms(output: Any) -> dict[str, Any]:
    """The model's own loss, or the terms of it, by name."""
    if (loss := _field(output, "loss")) is not None:
        return {"loss": loss}
    first = output[0] if isinstance(output, list | tuple) and output else output
    terms = dict(output) if isinstance(output, Mapping) else {"loss": first}
    return terms if all(isinstance(x, Tensor) and x.ndim == 0 for x in terms.values()) else {}


def _refuse_no_loss(output: Any) -> NoReturn:
    raise ConfigError(
        "no loss was passed, and the model returned none of its own: it gave "
        f"{_described(output)}. Pass loss=, such as torch.nn.functional.cross_entropy. To validate "
        "a model that has a loss only in training mode, pass metrics=."
    )


def _are_classes(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())
