"""Decides whether a loss may be split: it is declared, or plain, or else it is measured."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from treadle.data import batches
from treadle.data.source import Window
from treadle.data.stream import DataStream
from treadle.errors import ConfigError
from treadle.state import Requests
from treadle.system.rollback import Rollback
from treadle.update.pieces import Gradient, Owner, Reduced
from treadle.update.update import Eager, reduced_gradient
from treadle.update.weighing import Basis

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """What the checks need to know of the call of `fit`."""

    owner: Owner
    #: The loader's stream, unless the trainer makes its own windows.
    data: DataStream | None
    requests: Requests
    #: Whether this job has yet to get a loss, and no earlier job of the run has split its steps.
    is_at_start: Callable[[], bool]
    #: Whether the loss is a mean by the user's word, or because a built-in trainer has made it.
    is_declared: bool
    #: `dry_run` and `check_trainer` have every loss measured, whether or not the run splits it.
    always_measures: bool


class SplitCheck:
    """Makes a window's reduced gradient, and checks the first one that the run splits."""

    def __init__(self, eager: Eager, job: Job) -> None:
        self._context, self._eager, self._weigher = eager.context, eager, eager.weigher
        self._job, self._world, self._config = (
            job,
            eager.context.strategy.world,
            eager.context.config,
        )
        self._is_set_to_split = self._world.size > 1 or bool(
            self._config.accumulate > 1 or self._config.global_batch or self._config.micro_batch
        )
        self._is_unchecked = True
        #: The result of the measurement, once there has been one.
        self.verdict: Any = None

    def is_due(self, window: Window) -> bool:
        may_split = len(window.loaded) > 1 or self._context.feeder.micro_batch
        return self._is_unchecked and bool(may_split)

    def __call__(self, gradient: Gradient, window: Window) -> Reduced:
        context, job, setting = self._context, self._job, self._setting(window)
        if setting and any(hasattr(one, "noise_multiplier") for one in context.optimizer.members):
            raise ConfigError(
                "the optimiser clips each sample's gradient, which it takes from the backward of "
                f"one whole batch. Do without {setting}."
            )
        self._is_unchecked &= not (job.is_declared or context.phase.joint_loss)
        if (self._is_unchecked and setting) or (job.always_measures and not self.verdict):
            return self._check(gradient, window, setting)
        return reduced_gradient(context, gradient, window)

    def _setting(self, window: Window) -> str:
        """What splits this step or may split a later one. It is empty if nothing does."""
        config, feeder, ranks = self._config, self._context.feeder, self._world.data.size
        settings = [f"training on {ranks} ranks"] * (ranks > 1)
        if len(window.turns) > 1 and (ranks > 1 or len(window.loaded) > 1):
            name = "global_batch" if config.global_batch else "accumulate"
            settings.insert(0, f"{name}={getattr(config, name)}")
        most = self._job.data and self._job.data.reader.batch_size
        if feeder.micro_batch != config.micro_batch:
            settings.append("on_oom: split")
        elif config.micro_batch and not (most and most <= config.micro_batch):
            settings.append(f"micro_batch={config.micro_batch}")
        return " with ".join(settings)

    def _check(self, gradient: Gradient, window: Window, setting: str) -> Reduced:
        """The real passes come first, since they show the loss's form. They may be taken back."""
        from treadle.update.checking import split

        context, job, owners = self._context, self._job, [self._job.owner, self._job.requests]
        before = Rollback(owners, context.buffers.restore)
        reduced, facts = self._look_at_form(gradient, window)
        has_loss, has_count, is_unusual, has_other_terms = self._world.max(facts)
        self._is_unchecked = not (job.is_declared or (setting and has_loss))
        if not self._config.check_split:
            self._weigher.basis = "alike" if is_unusual else "labels"
        if not (self._config.check_split and has_loss and (is_unusual or job.always_measures)):
            return reduced

        bases: list[Basis] = ["labels", "samples"] if has_count else ["samples"]
        joins = not setting or len(window.loaded) > 1 or self._world.data.size > 1
        trials = split.draw_trials(context, job.data.reader if job.data else None, window, joins)
        verdict, basis = split.measure(context, job.owner, trials, bases, Rollback(owners))
        self.verdict = split.explained(verdict, setting, asks=bool(is_unusual and has_other_terms))
        if not (setting and is_unusual):
            return reduced
        if self.verdict.problem and self._may_refuse():
            before.restore()
            raise ConfigError(self.verdict.problem)
        if self.verdict.problem and self._world.is_main:
            log.warning("%s The run goes on.", self.verdict.problem)
        self._weigher.basis = basis
        if basis == bases[0]:
            return reduced
        before.restore()  # The passes were weighed wrongly, and are made again.
        return reduced_gradient(context, gradient, window)

    def _look_at_form(self, gradient: Gradient, window: Window) -> tuple[Reduced, list[Any]]:
        """Also whether there was a loss; one with a count; one not plain; one not made of means."""
        from treadle.update.checking.form import Form

        form, step = Form(self._context.strategy), self._eager.train_step

        def watched_step(batch: Any) -> Any:
            with form.watching():
                return step(batches.clone(batch))  # The batch may be needed again.

        def observe(loss: Tensor) -> None:
            form.add(loss)
            if not (form.is_plain or self._config.check_split):
                self._weigher.basis = "alike"

        with self._eager.observed(watched_step, observe):
            _, terms, _ = reduced = reduced_gradient(self._context, gradient, window)
        is_unusual = not (form.is_plain or self._job.is_declared)
        return reduced, [
            bool(terms.losses),
            terms.tally["counted"],
            is_unusual,
            not form.ends_in_means,
        ]

    def _may_refuse(self) -> bool:
        """Only before a job's first update, and never for what a hook or `on_oom` has since set."""
        is_for_memory = self._context.feeder.micro_batch != self._config.micro_batch
        is_set_by_first_hook = not (is_for_memory or self._job.owner.state.step)
        return self._job.is_at_start() and (self._is_set_to_split or is_set_by_first_hook)

    def state_dict(self) -> dict[str, Any]:
        checked_under = not self._is_unchecked and [self._config.check_split]
        return {"basis": self._weigher.basis, "checked_under": checked_under}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another value of `check_split` calls for another look."""
        self._is_unchecked = state["checked_under"] != [self._config.check_split]
        self._weigher.basis = "labels" if self._is_unchecked else state["basis"]
