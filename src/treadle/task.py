"""All that a user overrides or reads.

The loop calls this class, which knows nothing of the loop.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from treadle.config import TrainConfig
from treadle.config.edits import EarlierJobs
from treadle.config.length import RunLength
from treadle.config.monitored import Monitored
from treadle.data import batches
from treadle.data.slices import default_split, known_layout
from treadle.data.stream import DataStream, Source
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.loggers.means import MetricLogger
from treadle.model import meta
from treadle.model.signatures import Signatures
from treadle.model.strategy import Strategy
from treadle.optim import factory, reuse
from treadle.optim.optimizer import OptimizerAdapter
from treadle.optim.phase import Phase
from treadle.optim.scheduler import step_as_usual
from treadle.optim.schedules import ScheduledValues
from treadle.state import Requests, State

Loader = Iterable[Any]
ValidLoaders = Loader | Mapping[Any, Loader]


@dataclass
class CurrentCall:
    """What a task's own methods use of the call in progress. That call fills it in."""

    passed: reuse.GivenOptimizer
    #: Where `log` and its kin go. Outside a call, nobody reads it.
    metrics: MetricLogger
    requests: Requests | None = None
    length: RunLength | None = None
    optimizers: Sequence[OptimizerAdapter] = ()
    monitored: Monitored | None = None
    earlier: EarlierJobs = field(default_factory=EarlierJobs)
    #: Whether `check_trainer` has replaced the run's limits, so that no length can match them.
    is_shortened: bool = False
    #: The model's when the trainer was made, by id. Any other has replaced one since.
    known_parameters: Mapping[int, Any] = field(default_factory=dict)
    signatures: Signatures = field(default_factory=Signatures)


class Task:
    """The half of `Trainer` that the loop calls. Users subclass `Trainer`."""

    config_class: ClassVar[type[TrainConfig]] = TrainConfig

    config: TrainConfig
    model: nn.Module
    train_loader: Loader | None
    valid_loader: ValidLoaders | None
    callbacks: list[Any]
    optimizer: Any
    scheduler: Any
    device: torch.device
    world: World
    state: State
    #: The run's length, once `fit` has started and if it can be known.
    total_steps: int | None
    #: The current value of each of the config's `schedules`.
    scheduled: ScheduledValues
    _treadle: CurrentCall

    # What to compute

    def train_step(self, batch: Any) -> Any:
        """Return the batch's mean loss, a dict with "loss" and more to log, or None to skip it."""
        raise ConfigError(f"{type(self).__name__} must define train_step(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """Return a mean, or a dict of means. Runs under `no_grad`."""
        return self.train_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """Return one batch's output. By default, the model's for the inputs that it needs."""
        signature = self._treadle.signatures.of("model", self.model)
        if isinstance(batch, Mapping):
            return signature.call_with_its_keys(self.model, batch)
        if not isinstance(batch, list | tuple):
            return self.model(batch)
        needed = len(signature.required) or 1
        if len(batch) > needed:
            signature.refuse_optional(needed)
        return self.model(*batch[:needed])

    def batch_weight(self, batch: Any) -> Any:
        """What a step's means are over, or a dict for its terms. The batch is not yet moved."""
        count, _ = known_layout(batch)
        return batches.Guess(1 if count is None else count)

    def split_batch(self, batch: Any, size: int) -> Iterable[Any]:
        """Even slices of at most `size` samples each, in order, for `micro_batch` and `on_oom`."""
        return default_split(batch, size)

    def valid_metrics(self) -> Mapping[str, Any]:
        """Objects that `valid_step` updates. Each is `reset` before a set and `compute`d after."""
        return {}

    def log_pictures(self, batch: Any, name: str) -> None:
        """Call `log_images` under `name`. Runs like validation, on the batches of `pictures`."""

    def backward(self, loss: torch.Tensor) -> None:
        """Called for each micro-batch. The loss has been weighted and scaled already."""
        torch.autograd.backward(loss)

    def build_optimizer(self) -> Any:
        """Return an optimiser, or a list of them for one loss."""
        return factory.optimizer_for(self.config, self._treadle.passed.optimizer, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """Return a scheduler, a list of them, or None. `self.total_steps` is set by now."""
        link, section = self._treadle, self.config.scheduler
        reuse.refuse_two(self.config, scheduler=link.passed.scheduler)
        if link.passed.scheduler is not None:
            return reuse.schedulers_for(optimizer, link.passed.scheduler)
        return factory.build_scheduler(section, optimizer, link.length, link.monitored)

    def step_scheduler(self, scheduler: Any, metric: float | None) -> None:
        """Override it for another kind of scheduler. `metric` is the latest monitored value."""
        adapters = [
            scheduler
            for optimizer in self._treadle.optimizers
            for scheduler in optimizer.schedulers
        ]
        count = next((adapter.steps for adapter in adapters if adapter.raw is scheduler), 0)
        step_as_usual(scheduler, count, metric)

    def build_source(self, stream: DataStream, strategy: Strategy, seed: int) -> Source:
        """What gives each step its window. `stream` gives those of `train_loader`."""
        return stream

    def phases(self) -> list[Phase]:
        """The updates within one step, in order."""
        return [Phase("train", self.build_optimizer())]

    def init_weights(self) -> None:
        """Fill a model that was built on the meta device, as if its tensors were whole.

        By default with its own `init_weights`, or else each module's `reset_parameters`.
        """
        meta.initialize(self.model)

    def parallelize(self, mesh: Any) -> None:
        """Under `distributed.tensor_parallel`, call torch's `parallelize_module` with this mesh."""
        raise ConfigError(
            f"distributed.tensor_parallel needs {type(self).__name__}.parallelize(self, mesh), "
            "which calls torch's parallelize_module on the model."
        )

    # Hooks. They run on every rank, and before the callbacks' methods of the same name.

    def on_fit_start(self) -> None:
        """After any checkpoint is restored."""

    def on_epoch_start(self) -> None:
        """The place to change the data, or to freeze layers, by `state.epoch`."""

    def on_step_start(self) -> None:
        """The schedules have set this step's values. A rate that is set here lasts for the step."""

    def before_update(self) -> None:
        """The gradients are reduced and unscaled, but not yet clipped."""

    def on_step_end(self) -> None:
        """The counters include this step, even if its update was skipped."""

    def on_valid_start(self) -> None:
        """In eval mode, with the EMA weights if there are any."""

    def on_valid_end(self, metrics: dict[str, float]) -> None:
        """What you add to `metrics` or `log` joins this validation, and can be monitored."""

    def on_epoch_end(self) -> None:
        """After the epoch's last step, and any validation that is due."""

    def on_fit_end(self) -> None:
        """Once the checkpoints are stored. An exception or a signal skips it."""

    def on_checkpoint(self, path: Any) -> None:
        """On rank 0 alone, between steps, once the checkpoint at `path` is safely stored."""

    # For use in steps and hooks

    def log(self, name: str, value: Any) -> None:
        """Add a scalar to the means of training, or of the set being validated."""
        self._treadle.metrics.log(name, value)

    def log_images(
        self,
        name: str,
        images: Any,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log (N, C, H, W), (C, H, W) or (H, W) as one grid, and save it under `images/`."""
        self._treadle.metrics.loggers.images(name, images, columns, value_range)

    def log_histogram(self, name: str, values: Any) -> None:
        """From rank 0."""
        self._treadle.metrics.loggers.histogram(name, values)

    def log_text(self, name: str, text: str) -> None:
        """From rank 0."""
        self._treadle.metrics.loggers.text(name, text)

    def stop(self) -> None:
        """End the run after this step. One rank's call is enough."""
        if self._treadle.requests is not None:
            self._treadle.requests.stop = True

    def save(self, keep: bool = False) -> None:
        """Ask, on any rank, for a checkpoint at the end of this step; with `keep`, for good."""
        if self._treadle.requests is None:
            raise ConfigError("save needs a running fit. Call it in a step or a hook.")
        self._treadle.requests.save = True
        self._treadle.requests.keep |= keep
