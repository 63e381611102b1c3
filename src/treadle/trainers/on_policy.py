"""Training on what the model itself has just produced, as in PPO and GRPO."""

import functools
from typing import Any

import torch

from treadle.compute.calling import inherits
from treadle.compute.strategy import Strategy
from treadle.data.by_length import refuse_pieces
from treadle.data.experience import Experience
from treadle.data.source import Source, Window
from treadle.data.stream import DataStream
from treadle.errors import ConfigError, annotate
from treadle.plugins import Plugin
from treadle.system import seeding
from treadle.trainer import Trainer
from treadle.trainers.options import OnPolicyConfig


class OnPolicyTrainer(Trainer):
    """Subclass it and write `collect` and `train_step`. It takes the arguments of `Trainer`.

    What is collected from a window of the loader is used `passes` times, in shuffled minibatches
    of `minibatch` samples over all ranks. Each minibatch is a step.
    """

    config_class = OnPolicyConfig
    config: OnPolicyConfig

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.__plugin: Plugin[Trainer] = Plugin()
        self.__plugin.weighs_loader_batches = False

    def collect(self, batch: Any) -> Any:
        """Return experience: tensors with a row for each sample, in a dict or a tuple; or None.

        It runs in eval mode, without gradients, under autocast, and with each batch's own noise.
        """
        raise ConfigError(f"{type(self).__name__} must define collect(self, batch).")

    def valid_step(self, batch: Any) -> Any:
        """By default, `train_step` on what is collected from the batch."""
        experience = self.collect(batch)
        return None if experience is None else self.train_step(experience)

    def build_source(self, stream: DataStream, strategy: Strategy, seed: int) -> Source:
        if inherits(self.collect, OnPolicyTrainer):
            self.collect(None)
        collect = functools.partial(self.__collect, strategy, seed)
        order = seeding.derive(seed, "minibatches")
        return Experience(stream, collect, self.config, self.state, self.world.data, order)

    def __collect(self, strategy: Strategy, seed: int, window: Window, attempt: int) -> list[Any]:
        found = []
        step, turns = self.state.step, self.world.max([len(window.loaded)])[0]
        with strategy.modules.eval(), torch.no_grad(), strategy.autocast():
            try:
                for loaded, turn in zip(window.loaded, window.turns, strict=False):
                    refuse_pieces(loaded.batch, "OnPolicyTrainer")
                    stream = seeding.derive(seed, "collect", turn, attempt)
                    seeding.seed_all(seeding.nth(stream, step), self.device)
                    collect = self.collect if loaded.samples != 0 else lambda batch: None
                    found.append(strategy.wrap(collect)(strategy.place(loaded.batch)))
            except Exception as error:
                annotate(error, f"in collect, before step {step}", state_is_whole=True)
                found.append(None)
                raise
            finally:  # A sharded model needs every rank in each pass.
                for _ in range(len(found), int(turns)):
                    strategy.idle()
        return found
