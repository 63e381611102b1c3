"""The checks on a job's first update. All ranks come to one decision."""

import functools
from typing import Any

from treadle.data.source import Window
from treadle.distributed.lockstep import CollectiveError, watching_collectives
from treadle.errors import ConfigError, listing
from treadle.update.pieces import Gradient, PhaseContext, Reduced, Terms
from treadle.update.split_check import Job, SplitCheck
from treadle.update.update import Eager, reduced_gradient


class Checks:
    """One phase's. They last until some rank has had a loss, and `split` until a step is split."""

    def __init__(self, eager: Eager, job: Job) -> None:
        self._context, self._eager, self._job = eager.context, eager, job
        self._world = eager.context.strategy.world
        self.split = SplitCheck(eager, job)
        self._is_first = True
        #: False once only a window of several batches could call for a check.
        self.may_be_due = True

    def __call__(self, context: PhaseContext, gradient: Gradient, window: Window) -> Reduced:
        """Make the reduced gradient, and check it if it is the job's first, or the first split."""
        if self._is_first:
            gradient = functools.partial(self._refuse_inner_backward, gradient)
            if self._would_hang_on_a_collective(window):
                return self._refuse_collectives(gradient, window)
            return self.split(gradient, window)
        job, config = self._job, context.config
        is_by_length = bool(job.data and job.data.reader.by_length)
        is_split = len(window.loaded) > 1 or context.feeder.micro_batch or is_by_length
        self.may_be_due = bool(is_split or job.has_hooks or config.on_oom == "split")
        if is_split and not self.split.is_settled:
            return self.split(gradient, window)
        return reduced_gradient(context, gradient, window)

    def _refuse_inner_backward(self, gradient: Gradient, window: Window) -> Terms:
        """The update leaves such gradients out, as it must for an attack on the inputs."""
        terms, params = gradient(window), self._context.strategy.modules.parameters.items()
        inner = {name for name, param in params if id(param) in self._eager.reached_within}
        trained = {name for name, param in params if param.grad is not None}
        everyones = self._world.gather((bool(terms.losses), inner, trained))
        has_loss, inners, others = zip(*everyones, strict=True)
        self._is_first = not any(has_loss)
        names = sorted(set().union(*inners).difference(*others))
        if names and any(has_loss) and not self._job.owner.state.step:
            raise ConfigError(
                f"only a backward within train_step gives self.{listing(names)} a gradient, and "
                "the update leaves that out. Add that term to the loss that you return, or freeze "
                "what is not meant to train."
            )
        return terms

    def _would_hang_on_a_collective(self, window: Window) -> bool:
        """Whether some step can give one rank fewer micro-batches than another."""
        context, strategy = self._context, self._context.strategy
        owner, data = self._job.owner, self._job.data
        has_own = strategy.sharded or strategy.modules.synced_norms
        # A run with graphs takes only its very first step eagerly, or a resume would differ.
        has_graphs = (context.config.compile == "step" or strategy.records) and owner.state.step
        if self._world.size == 1 or has_own or has_graphs:
            return False
        return len({*self._world.gather(context.feeder.count_passes(window))}) > 1 or (
            data.may_be_uneven(owner.total_steps) if data else not context.config.drop_last_step
        )

    def _refuse_collectives(self, gradient: Gradient, window: Window) -> Reduced:
        step, calls = self._eager.train_step, []

        def watched_step(batch: Any) -> Any:
            try:
                with watching_collectives():
                    return step(batch)
            except CollectiveError:
                calls.append(True)

        with self._eager.observed(watched_step):
            reduced = self.split(gradient, window)
        if self._world.max([bool(calls)])[0]:
            raise ConfigError(
                "train_step calls a collective, which hangs in a step where one rank has fewer "
                "batches than another. Set drop_last_step: true, and give all ranks as many "
                "batches in a step."
            )
        return reduced
