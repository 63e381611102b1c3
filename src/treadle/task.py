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
    #: An outline of each attribute as `on_epoch_start` last left it. Its entries outlast the call,
    #: so that a later one can tell what the user has set since.
    left_by_epoch_start: dict[Any, Any] = field(default_factory=dict)


class Task:
    """The methods that you override, and the attributes that they read. Subclass `Trainer`."""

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
    total_steps: int | None
    scheduled: ScheduledValues
    _treadle: CurrentCall

    # What to compute

    def train_step(self, batch: Any) -> Any:
        """Compute the loss of one batch. Treadle then calls backward, and steps the optimiser.

        Args:
            batch: What the loader gave, on the device.

        Returns:
            The batch's mean loss, or a dict with "loss" and other values to log. None leaves the
            batch out. For a loss that is no mean over samples, see `Mean` and `Sum`.

        Example:
            ```python
            def train_step(self, batch):
                x, y = batch
                return F.cross_entropy(self.model(x), y)
            ```
        """
        raise ConfigError(f"{type(self).__name__} must define train_step(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """Score one batch, in eval mode and without gradients. By default it calls `train_step`.

        Args:
            batch: What the validation loader gave, on the device.

        Returns:
            The batch's mean loss, or a dict of means. Treadle averages each over the whole set.
        """
        return self.train_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """Compute one batch's output for `predict`. By default it calls the model.

        Args:
            batch: What the loader gave, on the device. By default, the model gets the entries that
                its `forward` needs.

        Returns:
            A tensor with a row for each sample, or a tuple or a dict of those.
        """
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
        """Say how many items a batch's loss is a mean over. By default, those are its samples.

        Args:
            batch: A batch that is still on the CPU.

        Returns:
            A number; or a dict with a number for each term that `train_step` returns.
        """
        count, _ = known_layout(batch)
        return batches.Guess(1 if count is None else count)

    def split_batch(self, batch: Any, size: int) -> Iterable[Any]:
        """Cut a batch into slices, for the options `micro_batch` and `on_oom`.

        Override it for a batch whose tensors do not each have a row for each sample.

        Args:
            batch: A batch that is still on the CPU.
            size: The most samples that a slice may have.

        Returns:
            Slices of about equal size, in order.
        """
        return default_split(batch, size)

    def valid_metrics(self) -> Mapping[str, Any]:
        """Name the metric objects that `valid_step` updates.

        Treadle calls their `reset` before each validation set, and their `compute` after it.

        Returns:
            A dict of objects, whose keys become the names of the metrics.
        """
        return {}

    def log_pictures(self, batch: Any, name: str) -> None:
        """Draw a batch with `log_images`. It runs in eval mode and without gradients.

        Args:
            batch: One of the batches that the option `pictures` selects, on the device.
            name: The name to log under, which tells the set and the batch.
        """

    def backward(self, loss: torch.Tensor) -> None:
        """Run backward for one micro-batch. Override it to pass other arguments to autograd.

        Args:
            loss: The loss, which Treadle has weighted and scaled already.
        """
        torch.autograd.backward(loss)

    def build_optimizer(self) -> Any:
        """Make the optimiser, when `fit` starts. By default it is the one that the config names.

        Returns:
            An optimiser, or a list of optimisers that share one loss.
        """
        return factory.optimizer_for(self.config, self._treadle.passed.optimizer, self.model)

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """Make the scheduler of the learning rate. `self.total_steps` is known by now.

        Args:
            optimizer: What `build_optimizer` has returned.

        Returns:
            A scheduler; a pair of a scheduler and its frequency, which is "step", "epoch" or
            "validation"; a list of those; or None.
        """
        link, section = self._treadle, self.config.scheduler
        reuse.refuse_two(self.config, scheduler=link.passed.scheduler)
        if link.passed.scheduler is not None:
            return reuse.schedulers_for(optimizer, link.passed.scheduler)
        return factory.build_scheduler(section, optimizer, link.length, link.monitored)

    def step_scheduler(self, scheduler: Any, metric: float | None) -> None:
        """Advance a scheduler. Override it for one whose `step` takes unusual arguments.

        Args:
            scheduler: The scheduler that is due.
            metric: The latest value of the monitored metric, if there is one.
        """
        adapters = [
            scheduler
            for optimizer in self._treadle.optimizers
            for scheduler in optimizer.schedulers
        ]
        count = next((adapter.steps for adapter in adapters if adapter.raw is scheduler), 0)
        step_as_usual(scheduler, count, metric)

    def build_source(self, stream: DataStream, strategy: Strategy, seed: int) -> Source:
        """Choose where each step gets its batches. `OnPolicyTrainer` overrides this.

        Args:
            stream: The source that reads `train_loader`, which is the default.
            strategy: What has placed the modules on the device.
            seed: The run's seed.
        """
        return stream

    def phases(self) -> list[Phase]:
        """List the updates that make up one step. Override it to train with several losses.

        Returns:
            The phases, in the order in which they run. By default there is one, named "train".
        """
        return [Phase("train", self.build_optimizer())]

    def init_weights(self) -> None:
        """Fill a model that was built on the meta device. Write it as if no tensor were sharded.

        By default it calls the model's own `init_weights`, or else each module's
        `reset_parameters`.
        """
        meta.initialize(self.model)

    def parallelize(self, mesh: Any) -> None:
        """Call torch's `parallelize_module` on the model, for `distributed.tensor_parallel`.

        Args:
            mesh: The device mesh of this rank's tensor-parallel group.
        """
        raise ConfigError(
            f"distributed.tensor_parallel needs {type(self).__name__}.parallelize(self, mesh), "
            "which calls torch's parallelize_module on the model."
        )

    # Hooks. They run on every rank, and before the callbacks' methods of the same name.

    def on_fit_start(self) -> None:
        """Runs when `fit` begins, after any checkpoint is restored. A resume runs it again."""

    def on_epoch_start(self) -> None:
        """Runs before each epoch. Change the data or freeze layers here, by `self.state.epoch`.

        A resume runs it again for the epoch that was under way.
        """

    def on_step_start(self) -> None:
        """Runs before each step, once the schedules have set its values.

        Under a schedule, a learning rate that you set here lasts for this step only.
        """

    def before_update(self) -> None:
        """Runs between backward and the optimiser's step, if the gradient is finite.

        The gradients are those of the whole step on all ranks. They are unscaled, and not yet
        clipped.
        """

    def on_step_end(self) -> None:
        """Runs after each step. `self.state` counts that step, even if its update was skipped."""

    def on_valid_start(self) -> None:
        """Runs before each validation, in eval mode and with the EMA's weights if there are any."""

    def on_valid_end(self, metrics: dict[str, float]) -> None:
        """Runs after each validation, before Treadle decides whether it is the best.

        Args:
            metrics: The results, under names such as "valid/loss". Whatever you add is logged too,
                and can be monitored.
        """

    def on_epoch_end(self) -> None:
        """Runs after an epoch's last step, and after any validation that is due then."""

    def on_fit_end(self) -> None:
        """Runs when the run has ended and is saved. An exception or a signal skips it."""

    def on_checkpoint(self, path: Any) -> None:
        """Runs between steps, on rank 0 only, once a checkpoint is safely stored.

        Args:
            path: The checkpoint's path, or its URL in an object store.
        """

    # For use in steps and hooks

    def log(self, name: str, value: Any) -> None:
        """Record a number. The log gets its mean since the last row, or over the validation set.

        Args:
            name: Its name, which gets the prefix "train/" or that of the validation set.
            value: A number, a tensor with one element, a `Mean` or a `Sum`.
        """
        self._treadle.metrics.log(name, value)

    def log_images(
        self,
        name: str,
        images: Any,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Log pictures as one grid, and save that in the run's folder `images`.

        Args:
            name: The grid's name.
            images: A tensor shaped (N, C, H, W), (C, H, W) or (H, W). Only rank 0's is used.
            columns: How many pictures a row of the grid has.
            value_range: The values that are drawn as black and as white. By default they are 0
                and 1, widened to hold all values.
        """
        self._treadle.metrics.loggers.images(name, images, columns, value_range)

    def log_histogram(self, name: str, values: Any) -> None:
        """Log a histogram to the loggers that can show one, such as TensorBoard.

        Args:
            name: The histogram's name.
            values: A tensor of any shape. Only rank 0's is used.
        """
        self._treadle.metrics.loggers.histogram(name, values)

    def log_text(self, name: str, text: str) -> None:
        """Log a text to the loggers that can show one, such as TensorBoard.

        Args:
            name: The text's name.
            text: The text. Only rank 0's is used.
        """
        self._treadle.metrics.loggers.text(name, text)

    def stop(self) -> None:
        """End the run after the current step. It is enough for one rank to call this."""
        if self._treadle.requests is not None:
            self._treadle.requests.stop = True

    def save(self, keep: bool = False) -> None:
        """Ask for a checkpoint at the end of the current step. Any rank may call this.

        Args:
            keep: Whether to keep that checkpoint for good, so that no later one displaces it.
        """
        if self._treadle.requests is None:
            raise ConfigError("save needs a running fit. Call it in a step or a hook.")
        self._treadle.requests.save = True
        self._treadle.requests.keep |= keep
